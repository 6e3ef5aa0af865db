//! Work that is put off: until the current handler has returned, or until the lock is released.

use std::task::Waker;

use rma_core::error::Result;
use rma_core::ops::OpId;
use rma_core::transport::Event;

use super::Base;
use super::loss::{Exit, Loss};
use super::mail::Mail;
use super::op::Part;
use crate::memory::Raw;

/// How a result travels up. The driver handles every upcall before the lock is released, so no
/// handler ever runs inside another.
pub(crate) enum Upcall {
    /// An operation with no future has ended. Its table entry is already free.
    Orphaned(Part),
    /// A link has been marked as lost, and each service must now end what waited on it.
    Lost(Loss),
    /// The read of the message with this key has ended, and gives back its buffer.
    Read(usize, Option<Raw>, Result<()>),
    /// The copy of a `stored` message into `buffer` has been cut short.
    Uncopied { key: usize, stored: Raw, buffer: Raw },
    /// The collective that another service ran for this operation has ended.
    Met(OpId, Result<()>),
    /// The last user of this allocated block has gone.
    BlockUnused(usize),
    /// A spin has polled an event that it was not waiting for.
    Stray(Event),
}

/// How urgently the progress task is needed.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kick {
    #[default]
    No,
    /// The task must run before it next sleeps without a timer.
    IfAsleep,
    Now,
}

/// Work for when the lock is released. A waker may run any code, even as it is dropped, and
/// freeing a buffer may take a system call.
#[derive(Default)]
pub(crate) struct After {
    /// Whether any other field is set, so that the common case costs one test.
    pub(crate) is_due: bool,
    /// Kept apart so that waking one future allocates nothing.
    pub(crate) first_waker: Option<Waker>,
    pub(crate) wakers: Vec<Waker>,
    pub(crate) stale_wakers: Vec<Waker>,
    pub(crate) buffers: Vec<Raw>,
    pub(crate) mail: Vec<Mail>,
    pub(crate) kick: Kick,
    /// Set if this rank has gone without the others, so that ranks in the same process are told.
    pub(crate) left: Option<Exit>,
}

impl Base {
    pub(crate) fn upcall(&mut self, upcall: Upcall) {
        self.upcalls.push_back(upcall);
        self.needs_drain = true;
    }

    #[inline]
    pub(crate) fn next_upcall(&mut self) -> Option<Upcall> {
        self.upcalls.pop_front()
    }

    pub(crate) fn wake(&mut self, waker: Option<Waker>) {
        if let Some(waker) = waker {
            self.after.is_due = true;
            self.after.wakers.extend(self.after.first_waker.replace(waker));
        }
    }

    #[inline]
    pub(crate) fn has_woken(&self) -> bool {
        self.after.first_waker.is_some()
    }

    pub(crate) fn drop_waker(&mut self, waker: Option<Waker>) {
        self.after.is_due |= waker.is_some();
        self.after.stale_wakers.extend(waker);
    }

    pub(crate) fn free(&mut self, buffer: Option<Raw>) {
        self.after.is_due |= buffer.is_some();
        self.after.buffers.extend(buffer);
    }

    pub(crate) fn kick(&mut self, kick: Kick) {
        self.after.is_due = true;
        self.after.kick = self.after.kick.max(kick);
    }
}
