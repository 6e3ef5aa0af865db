//! Finds out where a peer is when it is first used. Asking a launcher blocks, so a thread does it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use rma_core::Rank;
use rma_core::error::{Result, system};
use rustix::event::EventfdFlags;

pub(crate) struct Way {
    /// It shares our host.
    pub(crate) is_near: bool,
    pub(crate) address: SocketAddr,
}

/// Its fd is readable while there are answers.
pub(crate) struct Directory {
    questions: Sender<Rank>,
    answers: Receiver<(Rank, Result<Way>)>,
    eventfd: Arc<OwnedFd>,
    /// Last, so that the channels are closed by the time that it is waited for.
    _thread: Ended,
}

/// Waits for the thread, which holds the connection to the launcher and must close it before the
/// process exits. A launcher that does not answer is not waited for.
struct Ended(Receiver<Infallible>);

impl Drop for Ended {
    fn drop(&mut self) {
        let _ = self.0.recv_timeout(Duration::from_secs(2));
    }
}

impl Directory {
    pub(crate) fn start(look_up: impl Fn(Rank) -> Result<Way> + Send + 'static) -> Result<Self> {
        let eventfd = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let eventfd = Arc::new(eventfd.map_err(|error| system("make an eventfd", error))?);
        let ((questions, asked), (answered, answers), bell) =
            (channel(), channel(), eventfd.clone());
        let (running, ended) = channel();
        let thread = std::thread::Builder::new().name("rma-directory".into()).spawn(move || {
            for peer in asked {
                if answered.send((peer, look_up(peer))).is_err() {
                    break;
                }
                // It can only fail when its count is full, and then it is readable anyway.
                let _ = rustix::io::write(&bell, &1u64.to_ne_bytes());
            }
            drop((look_up, running));
        });
        thread.map_err(|error| system("start a thread", error))?;
        Ok(Self { questions, answers, eventfd, _thread: Ended(ended) })
    }

    pub(super) fn ask(&self, peer: Rank) {
        self.questions.send(peer).expect("the thread runs until the directory is dropped");
    }

    pub(super) fn answers(&self) -> Vec<(Rank, Result<Way>)> {
        let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
        self.answers.try_iter().collect()
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}
