//! The job's transport in an endpoint that is in no job.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rma_core::Rank;
use rma_core::error::{Result, lost, system};
use rma_core::memory::Extent;
use rma_core::transport::{Event, Locator, Post, Sleep, Transport, Usage};
use rustix::event::epoll::{self, CreateFlags};

pub(crate) struct Nobody(OwnedFd);

impl Nobody {
    pub(crate) fn new() -> Result<Self> {
        epoll::create(CreateFlags::CLOEXEC)
            .map(Self)
            .map_err(|error| system("wait for connections", error))
    }
}

impl Transport for Nobody {
    fn name(&self) -> &str {
        "none"
    }

    fn connect(&mut self, peer: Rank) -> Result<()> {
        Err(lost(peer, "there is no such rank"))
    }

    fn disconnect(&mut self, _peer: Rank) {}

    fn send(&mut self, _peer: Rank, _head: &[u8], _body: &[u8]) -> Post {
        Post::Busy
    }

    fn register(&mut self, peer: Rank, _extent: Extent<'_>, _writable: bool) -> Result<Locator> {
        Err(lost(peer, "there is no such rank"))
    }

    fn poll(&mut self, _frame: &mut [u8]) -> Option<Event> {
        None
    }

    fn arm(&mut self) -> Sleep {
        Sleep::UntilReadable
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }

    fn count(&self, usage: &mut Usage) {
        usage.fds += 1;
    }
}
