//! The eventfds that threads wake each other with, and the wait for fds.

use std::time::Duration;

use rma_core::error::{Result, system};
use rma_fork::CloseOnFork;
use rustix::event::{PollFd, Timespec};

pub(crate) type EventFd = rma_os::eventfd::EventFd<CloseOnFork>;

pub(crate) fn new_eventfd() -> Result<EventFd> {
    let fd = CloseOnFork::open(|| rma_os::eventfd::EventFd::new().map(|new| new.0));
    fd.map(rma_os::eventfd::EventFd).map_err(|error| system("make an eventfd", error))
}

/// Waits for at most `timer`.
pub(crate) fn poll(fds: &mut [PollFd<'_>], timer: Option<Duration>) {
    let timer = timer.and_then(|timer| Timespec::try_from(timer).ok());
    // An interruption is only an early wake-up.
    if rustix::event::poll(fds, timer.as_ref()).is_err() {
        fds.iter_mut().for_each(PollFd::clear_revents);
    }
}
