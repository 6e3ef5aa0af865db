//! How the rest of the process wakes the progress task, with a system call only if it sleeps.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use rma_core::error::Result;

use crate::fds::{EventFd, new_eventfd};

const AWAKE: u8 = 0;
/// The task has been asked to check the engine before it next sleeps.
const KICKED: u8 = 1;
/// Asleep, with a timer.
const ON_TIMER: u8 = 2;
const ASLEEP: u8 = 3;

/// Every change is one read-modify-write of `state`, so a kick either finds the task asleep and
/// wakes it, or comes first and keeps it from sleeping.
pub(crate) struct Parker {
    state: AtomicU8,
    eventfd: EventFd,
}

impl Parker {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { state: AWAKE.into(), eventfd: new_eventfd()? })
    }

    pub(crate) fn kick(&self) {
        if matches!(self.state.swap(KICKED, AcqRel), ON_TIMER | ASLEEP) {
            self.eventfd.ring();
        }
    }

    /// The task becomes `ASLEEP` only under the engine's lock. So a caller that has just released that lock
    /// either sees `ASLEEP` here, or made its changes before the task last checked the engine.
    pub(crate) fn kick_if_asleep(&self) {
        if self.state.load(Acquire) == ASLEEP {
            self.kick();
        }
    }

    /// Marks the task as awake. Returns true if it has been kicked since the last call.
    pub(super) fn wake_up(&self) -> bool {
        self.state.load(Acquire) != AWAKE && self.state.swap(AWAKE, AcqRel) == KICKED
    }

    /// Marks the task as asleep. Returns false if it has been kicked, and so must not sleep.
    pub(super) fn try_sleep(&self, has_timer: bool) -> bool {
        self.state
            .compare_exchange(AWAKE, if has_timer { ON_TIMER } else { ASLEEP }, AcqRel, Acquire)
            .is_ok()
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }

    pub(super) fn clear_fd(&self) {
        self.eventfd.clear();
    }
}

impl std::task::Wake for Parker {
    fn wake(self: std::sync::Arc<Self>) {
        self.kick();
    }
}
