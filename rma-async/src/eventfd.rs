//! An fd that one thread makes readable for another, and the wait for fds.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rma_core::error::{Result, system};
use rma_fork::CloseOnFork;
use rustix::event::{EventfdFlags, PollFd, Timespec};

pub(crate) struct EventFd(CloseOnFork);

impl EventFd {
    pub(crate) fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let fd = CloseOnFork::open(|| rustix::event::eventfd(0, flags));
        fd.map(Self).map_err(|error| system("make an eventfd", error))
    }

    pub(crate) fn ring(&self) {
        // It can only fail when its count is full, and then it is readable anyway.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(crate) fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Waits for at most `timer`.
pub(crate) fn poll(fds: &mut [PollFd<'_>], timer: Option<Duration>) {
    let timer = timer.and_then(|timer| Timespec::try_from(timer).ok());
    // An interruption is only an early wake-up.
    if rustix::event::poll(fds, timer.as_ref()).is_err() {
        fds.iter_mut().for_each(PollFd::clear_revents);
    }
}
