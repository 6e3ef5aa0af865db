//! When to try again to pass files.
//!
//! Linux counts the descriptors that a user has in flight in all Unix sockets, and refuses more with
//! `ETOOMANYREFS` while that exceeds the sender's `ulimit -n`. Root is exempt. No event tells of room,
//! so a timer makes the transport's wait fd readable.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::door::RETRY;

/// A pause is as long as the wait so far, within these bounds.
const SHORTEST: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_millis(50);

pub(crate) struct Retry {
    timer: OwnedFd,
    is_set: bool,
    /// The pauses since a file last went. Unlike a clock, they do not run on while this process is stopped.
    waited: Duration,
    patience: Duration,
}

impl Retry {
    pub(crate) fn new(epoll: &OwnedFd, patience: Duration) -> rustix::io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        epoll::add(epoll, &timer, EventData::new_u64(RETRY), EventFlags::IN)?;
        Ok(Self { timer, is_set: false, waited: Duration::ZERO, patience })
    }

    pub(crate) fn schedule(&mut self) {
        if !std::mem::replace(&mut self.is_set, true) {
            let pause = self.waited.clamp(SHORTEST, LONGEST);
            self.waited += pause;
            let it_value = Timespec { tv_sec: 0, tv_nsec: pause.subsec_nanos().into() };
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            // It fails only for a time that is out of range.
            let _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
        }
    }

    pub(crate) fn on_timer(&mut self) {
        let _ = rustix::io::read(&self.timer, &mut [0; 8]);
        self.is_set = false;
    }

    /// A file has gone, or none waits any more.
    pub(crate) fn reset(&mut self) {
        self.waited = Duration::ZERO;
    }

    pub(crate) fn is_overdue(&self) -> bool {
        self.waited > self.patience
    }
}
