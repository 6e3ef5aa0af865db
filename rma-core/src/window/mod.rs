//! One rank's side of a window's protocols, except its fences, which are a [collective context](crate::collective).
//!
//! Each protocol keeps state only for the peers that it has dealt with. A call is known by a ticket of
//! the caller's choice, and all that follows from calls and frames comes out as [`Event`]s.

mod directory;
mod keeper;

mod latch;
mod locks;
mod pscw;

use std::collections::VecDeque;

pub use directory::Directory;

pub use latch::{LOCK_WORDS, LockWords};
pub use locks::{Hold, Locks, MOST_REQUESTS, Manner, Scope, unanswered_release};
pub use pscw::{Pscw, Target, Terms};

use crate::Rank;
use crate::error::Result;
use crate::wire::Frame;

pub type Ticket = u64;

pub enum Event {
    Send(Rank, Box<Frame>),
    /// The directory has the part that was sought.
    Found(Ticket, Result<()>),
    /// All the targets of a start have posted.
    Started(Ticket, Result<Vec<Target>>),
    /// All the origins have completed.
    Waited(Ticket, Result<()>),
    /// A lock request has ended. `None` means that a try found the lock taken. Without a hold, `Unlocked` follows.
    Locked(Ticket, Result<Option<Hold>>),
    Unlocked(Ticket),
}

#[derive(Default)]
pub struct Events(VecDeque<Event>);

impl Events {
    #[inline]
    pub fn take(&mut self) -> Option<Event> {
        self.0.pop_front()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(always)]
    fn push(&mut self, event: Event) {
        self.0.push_back(event);
    }

    #[inline(never)]
    pub fn send(&mut self, to: Rank, frame: impl Into<Frame>) {
        self.push(Event::Send(to, Box::new(frame.into())));
    }
}
