//! Runs the progress task on a thread, or on the user's runtime.

use std::future::poll_fn;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use rma_core::error::{Result, invalid, system};
use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tracing::Instrument;

use super::aside::Aside;
use super::background::{Background, Next};
use crate::engine::Engine;
use crate::settings::ProgressPlace;

pub(crate) fn start(engine: &Arc<Engine>) -> Result<()> {
    let span = tracing::info_span!("progress", rank = engine.rank);
    match engine.settings.place {
        ProgressPlace::Manual => {}
        ProgressPlace::Thread => {
            let (fds, background) = (wait_fds(engine)?, Background::new(engine.clone()));
            let thread = std::thread::Builder::new().name("rma-progress".into());
            thread
                .spawn(move || span.in_scope(|| run_thread(background, &fds)))
                .map_err(|error| system("start the progress thread", error))?;
        }
        ProgressPlace::Runtime => {
            let needs = || {
                invalid("progress on the runtime needs a tokio runtime with I/O and time enabled")
            };
            let runtime = tokio::runtime::Handle::try_current().map_err(|_| needs())?;
            let fds = wait_fds(engine)?.into_iter();
            // A panic is tokio's only way of saying that a driver is off.
            let fds = catch_unwind(AssertUnwindSafe(|| {
                drop(tokio::time::sleep(Duration::ZERO));
                #[allow(
                    deprecated,
                    reason = "it is unsound only for fds that are not owned, and its successor is too new"
                )]
                fds.map(|fd| AsyncFd::with_interest(fd, Interest::READABLE))
                    .collect::<std::io::Result<_>>()
            }));
            let fds =
                fds.map_err(|_| needs())?.map_err(|error| system("wait on the runtime", error))?;
            runtime.spawn(run_task(Background::new(engine.clone()), fds).instrument(span));
        }
    }
    Ok(())
}

/// Copies of all the fds to sleep on, so that they outlast the transports. The parker's is first.
fn wait_fds(engine: &Engine) -> Result<Vec<OwnedFd>> {
    let state = engine.lock();
    let all = [engine.parker.fd()]
        .into_iter()
        .chain(state.wait_fds())
        .chain(engine.launcher.iter().map(AsFd::as_fd));
    all.map(|fd| fd.try_clone_to_owned().map_err(|error| system("start the progress task", error)))
        .collect()
}

/// Waits for at most `timer`, and tells whether any fd was readable and whether that is news.
fn look(background: &Background, fds: &mut [PollFd<'_>], timer: Option<Duration>) -> (bool, bool) {
    let timer = timer.and_then(|timer| Timespec::try_from(timer).ok());
    // An interruption is only an early wake-up.
    if rustix::event::poll(fds, timer.as_ref()).unwrap_or(0) == 0 {
        return (false, false);
    }
    if !fds[0].revents().is_empty() {
        background.engine.parker.clear_fd();
    }
    (true, fds[1..].iter().any(|fd| !fd.revents().is_empty()))
}

fn run_thread(mut background: Background, fds: &[OwnedFd]) {
    let mut fds: Vec<_> = fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    let (mut has_news, mut aside) = (false, Aside::default());
    loop {
        aside.avoid(&background.engine.busy_core);
        match background.step(std::mem::take(&mut has_news)) {
            Next::Work => {}
            Next::Spin => rustix::thread::sched_yield(),
            Next::Rest(timer) => {
                if timer.is_none() {
                    aside.restore();
                }
                has_news = look(&background, &mut fds, timer).1;
            }
            Next::Stop => return,
        }
    }
}

async fn run_task(mut background: Background, fds: Vec<AsyncFd<OwnedFd>>) {
    let mut levels: Vec<_> =
        fds.iter().map(|fd| PollFd::new(fd.get_ref(), PollFlags::IN)).collect();
    let mut has_news = false;
    loop {
        let timer = match background.step(std::mem::take(&mut has_news)) {
            Next::Work | Next::Spin => Some(Duration::ZERO),
            Next::Rest(timer) => timer,
            Next::Stop => return,
        };
        if timer != Some(Duration::ZERO) {
            // tokio reports edges, so an fd that is readable already would never wake us.
            let is_readable;
            (is_readable, has_news) = look(&background, &mut levels, Some(Duration::ZERO));
            if !is_readable {
                let edge = poll_fn(|cx| {
                    let cleared = fds.iter().filter(|fd| {
                        fd.poll_read_ready(cx).map_ok(|mut r| r.clear_ready()).is_ready()
                    });
                    if cleared.count() > 0 { Poll::Ready(()) } else { Poll::Pending }
                });
                match timer {
                    Some(timer) => _ = tokio::time::timeout(timer, edge).await,
                    None => edge.await,
                }
                has_news = look(&background, &mut levels, Some(Duration::ZERO)).1;
                continue;
            }
        }
        tokio::task::yield_now().await;
    }
}
