//! Finds out where a peer is when it is first used. Asking a launcher blocks, so a thread does it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use rma_core::Rank;
use rma_core::error::{Result, system};

use crate::fds::{EventFd, new_eventfd};

/// How to reach a rank of the job.
pub(crate) struct Way {
    /// An index among the job's transports.
    pub(crate) transport: usize,
    pub(crate) address: Option<SocketAddr>,
}

/// The fd of a directory is readable while it has answers.
pub(crate) struct Directory {
    questions: Sender<Rank>,
    answers: Receiver<(Rank, Result<Way>)>,
    eventfd: Arc<EventFd>,
    /// Last, so that the channels are closed before the thread is waited for.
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
        let eventfd = Arc::new(new_eventfd()?);
        let ((questions, asked), (answered, answers), bell) =
            (channel(), channel(), eventfd.clone());
        let (running, ended) = channel();
        let thread = rma_os::thread::spawn("rma-directory", move || {
            for peer in asked {
                if answered.send((peer, look_up(peer))).is_err() {
                    break;
                }
                bell.ring();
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
        self.eventfd.clear();
        self.answers.try_iter().collect()
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}
