//! Runs the progress task on a thread, or on the user's runtime.

use std::future::poll_fn;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Poll;
use std::time::Duration;

use rma_core::error::{Result, invalid, system};
use rma_fork::CloseOnFork;
use rustix::event::{PollFd, PollFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tracing::Instrument;

use super::Engine;
use super::background::{Background, Next};
use super::thread::{self, LaneTask};
use crate::fds::poll;
use crate::settings::ProgressPlace;

/// Where the progress of an endpoint's lanes runs.
#[derive(Default)]
pub(crate) struct Places {
    /// New lanes that the progress thread has not picked up yet.
    new_lanes: Mutex<Vec<LaneTask>>,
    has_new_lanes: AtomicBool,
    runtime: OnceLock<tokio::runtime::Handle>,
    /// The number of duplicated fds that this lane's progress task sleeps on.
    fds: AtomicUsize,
}

impl Places {
    /// The number of fds in use: the duplicates, and the parker's eventfd.
    pub(crate) fn fds(&self) -> usize {
        1 + self.fds.load(SeqCst)
    }

    fn new_lanes(&self) -> MutexGuard<'_, Vec<LaneTask>> {
        self.new_lanes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn has_new_lanes(&self) -> bool {
        self.has_new_lanes.load(SeqCst)
    }

    pub(super) fn take_new_lanes(&self) -> Vec<LaneTask> {
        self.has_new_lanes.store(false, SeqCst);
        std::mem::take(&mut self.new_lanes())
    }
}

pub(crate) fn start(engine: &Arc<Engine>) -> Result<()> {
    start_lane(engine, engine)?;
    if engine.settings.place == ProgressPlace::Thread {
        let (span, first) = (span_of(engine), engine.clone());
        let run = move || span.in_scope(|| thread::run(&first));
        if let Err(error) = rma_os::thread::spawn("rma-progress", run) {
            drop(engine.places.take_new_lanes());
            return Err(system("start the progress thread", error));
        }
    }
    Ok(())
}

fn span_of(engine: &Engine) -> tracing::Span {
    tracing::info_span!("progress", rank = engine.rank)
}

/// Starts the progress task of the lane `engine`, on the same thread or runtime as that of the `first` lane.
pub(crate) fn start_lane(first: &Engine, engine: &Arc<Engine>) -> Result<()> {
    match engine.settings.place {
        ProgressPlace::Manual => {}
        ProgressPlace::Thread => {
            let fds = wait_fds(engine)?;
            let task = LaneTask::new(Background::new(engine.clone()), fds);
            first.places.new_lanes().push(task);
            first.places.has_new_lanes.store(true, SeqCst);
            first.parker.kick();
        }
        ProgressPlace::Runtime => {
            let needs = || {
                invalid("progress on the runtime needs a tokio runtime with I/O and time enabled")
            };
            if first.places.runtime.get().is_none() {
                _ = first
                    .places
                    .runtime
                    .set(tokio::runtime::Handle::try_current().map_err(|_| needs())?);
            }
            let runtime = first.places.runtime.get().expect("it has just been set");
            let _entered = runtime.enter();
            let fds = wait_fds(engine)?.into_iter();
            // A panic is tokio's only way to report that its I/O or time driver is disabled.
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
            runtime
                .spawn(run_task(Background::new(engine.clone()), fds).instrument(span_of(engine)));
        }
    }
    Ok(())
}

/// Duplicates the fds to sleep on, so that they outlast the transports. The parker's fd comes first.
fn wait_fds(engine: &Engine) -> Result<Vec<CloseOnFork>> {
    let state = engine.lock();
    let all = [engine.parker.fd()]
        .into_iter()
        .chain(state.base.links.routes.wait_fd())
        .chain(engine.launcher.iter().map(AsFd::as_fd));
    let copies: std::io::Result<Vec<_>> =
        all.map(|fd| CloseOnFork::open(|| fd.try_clone_to_owned())).collect();
    let copies = copies.map_err(|error| system("start the progress task", error))?;
    engine.places.fds.store(copies.len(), SeqCst);
    Ok(copies)
}

/// Returns whether any of a lane's fds is readable, and whether any other than the parker's is.
pub(super) fn check_fds(background: &Background, fds: &[PollFd<'_>]) -> (bool, bool) {
    let is_readable = |fd: &PollFd<'_>| !fd.revents().is_empty();
    if is_readable(&fds[0]) {
        background.engine.parker.clear_fd();
    }
    (fds.iter().any(is_readable), fds[1..].iter().any(is_readable))
}

async fn run_task(mut background: Background, fds: Vec<AsyncFd<CloseOnFork>>) {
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
            poll(&mut levels, Some(Duration::ZERO));
            (is_readable, has_news) = check_fds(&background, &levels);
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
                poll(&mut levels, Some(Duration::ZERO));
                has_news = check_fds(&background, &levels).1;
                continue;
            }
        }
        tokio::task::yield_now().await;
    }
}
