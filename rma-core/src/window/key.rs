//! A lock on one part, prepared so that any thread can take and release it with nothing but exchanges.
//!
//! In a small world each [seat](super::latch) has a second bit, for keys. To the owner that is one more
//! holder. A key sets the bit only if it is clear, so one key at a time has it, and one thread that key.
//! Nothing stops a thread in the middle, so each word counts its keys, and is not reused while it has any.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::Hold;
use super::latch::{Class, LockWords, leave, seize_alone, update};
use crate::Rank;
use crate::word::Word;

pub struct Key<W: Word, S: Deref<Target = [W]>> {
    pub(super) part: Bolt<W, S>,
    /// The word for the whole window, if the lock is exclusive.
    pub(super) whole: Option<Bolt<W, S>>,
    pub(super) hold: Hold,
    /// An owner is gone, or this rank is closing. A thread that misses it has come just before that.
    pub(super) is_recalled: Arc<AtomicBool>,
}

/// A word has been left while somebody waited, and its owner [must be told](super::Locks::nudge).
pub struct Nudge(pub(super) Rank, pub(super) Class);

pub(super) struct Bolt<W: Word, S: Deref<Target = [W]>> {
    words: LockWords<S>,
    owner: Rank,
    bit: u64,
}

impl<W: Word, S: Deref<Target = [W]>> Bolt<W, S> {
    pub(super) fn new(words: LockWords<S>, owner: Rank, bit: u64) -> Self {
        update(words.keys(), |count| count.wrapping_add(1));
        Self { words, owner, bit }
    }

    #[inline(always)]
    fn take(&self, class: Class) -> bool {
        seize_alone(self.words.get(class.word()), class, self.bit)
    }

    #[inline(always)]
    fn release(&self, class: Class, nudge: impl FnOnce(Nudge)) {
        if leave(self.words.get(class.word()), class, self.bit) {
            nudge(Nudge(self.owner, class));
        }
    }
}

impl<W: Word, S: Deref<Target = [W]>> Drop for Bolt<W, S> {
    fn drop(&mut self) {
        update(self.words.keys(), |count| count.wrapping_sub(1));
    }
}

impl<W: Word, S: Deref<Target = [W]>> Key<W, S> {
    /// What it holds once it is taken. That may also be released [the general way](super::Locks::release).
    pub fn hold(&self) -> Hold {
        self.hold
    }

    #[inline(always)]
    pub fn is_recalled(&self) -> bool {
        self.is_recalled.load(Relaxed)
    }

    /// Takes the lock unless that means waiting, or another key has one of its bits.
    #[inline(always)]
    pub fn take(&self, nudge: impl FnOnce(Nudge)) -> bool {
        let Some(whole) = &self.whole else { return self.part.take(Class::Shared) };
        if !whole.take(Class::Writer) {
            return false;
        }
        self.part.take(Class::Exclusive) || {
            whole.release(Class::Writer, nudge);
            false
        }
    }

    #[inline(always)]
    pub fn release(&self, nudge: impl Fn(Nudge)) {
        let Some(whole) = &self.whole else { return self.part.release(Class::Shared, nudge) };
        self.part.release(Class::Exclusive, &nudge);
        whole.release(Class::Writer, nudge);
    }
}
