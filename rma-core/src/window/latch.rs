//! The words that say who holds a window's locks.
//!
//! Each rank has a word for its part, and the first rank also has one for the whole window, which keeps
//! lock-all apart from exclusive locks. A word's holders are all of one class. A rank that maps the
//! word has a *slot*, a bit that it sets and clears by itself, so the owner can always tell who holds
//! it. The owner sets one more bit on behalf of all the ranks that have asked by message.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::word::{LINE, Word};

/// A cache line for each of the two words.
pub const LOCK_WORDS: usize = 2 * LINE;
pub(super) const SLOTS: u32 = 61;

pub(super) const BY_MESSAGE: u64 = 1 << SLOTS;
const HOLDERS: u64 = (BY_MESSAGE << 1) - 1;
/// Tells the two classes of a word apart.
const UPPER: u64 = 1 << 62;
/// Some rank waits, so new requests must go to the owner, and holders must tell the owner when they release.
pub(super) const QUEUED: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Shared,
    Exclusive,
    /// Has or wants an exclusive lock on some part.
    Writer,
    All,
}

impl Class {
    pub(super) fn from_wire(class: u32) -> Option<Self> {
        [Self::Shared, Self::Exclusive, Self::Writer, Self::All].get(class as usize).copied()
    }

    /// The index of the word that this class locks.
    #[inline(always)]
    pub(super) fn word(self) -> usize {
        self as usize / 2
    }

    #[inline(always)]
    fn mark(self) -> u64 {
        self as u64 % 2 * UPPER
    }

    /// Whether a holder of this class may join the holders in `word`.
    #[inline(always)]
    pub(super) fn fits(self, word: u64) -> bool {
        word & HOLDERS == 0 || (self != Self::Exclusive && word & UPPER == self.mark())
    }

    /// Returns `word` with `holder` added. This class must fit `word`.
    #[inline(always)]
    pub(super) fn join(self, word: u64, holder: u64) -> u64 {
        word | holder | self.mark()
    }
}

/// `word` without `holder`. A free word is zero, so that taking it needs no load first.
#[inline(always)]
pub(super) fn without(word: u64, holder: u64) -> u64 {
    let rest = word & !holder;
    if rest & HOLDERS == 0 { rest & QUEUED } else { rest }
}

/// The two words of one rank.
#[derive(Clone)]
pub struct LockWords<S> {
    words: S,
    first: usize,
}

impl<W: Word, S: Deref<Target = [W]>> LockWords<S> {
    /// `None` if they do not lie within `words`.
    pub fn new(words: S, first: usize) -> Option<Self> {
        (first.checked_add(LOCK_WORDS)? <= words.len()).then_some(Self { words, first })
    }

    #[inline(always)]
    pub(super) fn get(&self, word: usize) -> &W {
        &self.words[self.first + word * LINE]
    }

    pub(super) fn clear(&self) {
        // The frame that gives a slot comes after this.
        (0..2).for_each(|word| self.get(word).store(0, Release));
    }
}

/// A rank's own bit in one of another rank's words. Its tasks share the bit.
#[derive(Clone)]
pub(super) struct Slot<S> {
    words: LockWords<S>,
    bit: u64,
    holds: u32,
}

impl<W: Word, S: Deref<Target = [W]>> Slot<S> {
    pub(super) fn new(words: LockWords<S>, slot: u32) -> Option<Self> {
        (slot < SLOTS).then(|| Self { words, bit: 1 << slot, holds: 0 })
    }

    /// Takes the word, unless that means waiting or overtaking a waiter. Returns true if it did.
    #[inline(always)]
    pub(super) fn take(&mut self, class: Class) -> bool {
        let (word, holds) = (self.words.get(class.word()), &mut self.holds);
        let is_taken = seize(word, class, self.bit);
        *holds += u32::from(is_taken);
        is_taken
    }

    /// Releases the word. Returns true if the owner must be told.
    #[inline(always)]
    pub(super) fn release(&mut self, class: Class) -> bool {
        let (word, holds) = (self.words.get(class.word()), &mut self.holds);
        *holds -= 1;
        *holds == 0 && leave(word, class, self.bit)
    }
}

/// Sets the bit of `holder`, unless that means waiting.
#[inline(always)]
fn seize(word: &impl Word, class: Class, holder: u64) -> bool {
    // The exchange acquires what the last holder released by its own.
    word.replace(0, class.join(0, holder)) || join(word, class, holder)
}

/// Clears the bit of `holder`. Returns true if the owner must be told.
#[inline(always)]
fn leave(word: &impl Word, class: Class, holder: u64) -> bool {
    !word.replace(class.join(0, holder), 0)
        && update(word, move |old| without(old, holder)) & QUEUED != 0
}

/// Joins the holders of a word that was not free.
#[inline(never)]
fn join(word: &impl Word, class: Class, holder: u64) -> bool {
    let admits = |old| old & QUEUED == 0 && class.fits(old);
    admits(update(word, |old| if admits(old) { class.join(old, holder) } else { old }))
}

/// Applies `change` to the word, and returns what the word held before.
#[inline(never)]
pub(super) fn update(word: &impl Word, change: impl Fn(u64) -> u64) -> u64 {
    loop {
        let old = word.load(Relaxed);
        if word.replace(old, change(old)) {
            return old;
        }
    }
}
