//! Finds out where a peer is when it is first used. Asking a launcher blocks, so a thread does it.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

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
    _thread: Joined,
}

/// The thread holds the connection to the launcher, which must be closed before the process exits.
struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        self.0.take().map(JoinHandle::join);
    }
}

impl Directory {
    pub(crate) fn start(look_up: impl Fn(Rank) -> Result<Way> + Send + 'static) -> Result<Self> {
        let eventfd = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let eventfd = Arc::new(eventfd.map_err(|error| system("make an eventfd", error))?);
        let ((questions, asked), (answered, answers), bell) =
            (channel(), channel(), eventfd.clone());
        let thread = std::thread::Builder::new().name("rma-directory".into()).spawn(move || {
            for peer in asked {
                if answered.send((peer, look_up(peer))).is_err() {
                    return;
                }
                // It can only fail when its count is full, and then it is readable anyway.
                let _ = rustix::io::write(&bell, &1u64.to_ne_bytes());
            }
        });
        let thread = thread.map_err(|error| system("start a thread", error))?;
        Ok(Self { questions, answers, eventfd, _thread: Joined(Some(thread)) })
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
