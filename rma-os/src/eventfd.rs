//! An fd that one thread or process makes readable for another.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

/// `F` owns the descriptor.
#[derive(Debug)]
pub struct EventFd<F = OwnedFd>(pub F);

impl EventFd {
    pub fn new() -> rustix::io::Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Self)
    }
}

impl<F: AsFd> EventFd<F> {
    pub fn ring(&self) {
        // The write fails only when the count is full, and then the fd is readable anyway.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl<F: AsFd> AsFd for EventFd<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
