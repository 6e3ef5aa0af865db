//! The words that say who holds a window's locks.
//!
//! Each rank has a word for its part, and the first also one for the whole window, which keeps
//! lock-all apart from exclusive locks. A word's holders are all of one class. A rank that maps the
//! word has a *seat*, a bit that it sets and clears by itself, so the owner can always tell who holds
//! it. The owner holds one more bit on behalf of all who have asked by message.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::word::{LINE, Word};

/// A line for each of the two.
pub const LOCK_WORDS: usize = 2 * LINE;
pub(super) const SEATS: u32 = 61;

/// Whether a world is so small that each seat comes with the next, for its rank's [keys](super::Key).
pub fn has_keys(ranks: usize) -> bool {
    ranks <= SEATS as usize / 2
}

pub(super) const BY_MESSAGE: u64 = 1 << SEATS;
const HOLDERS: u64 = (BY_MESSAGE << 1) - 1;
/// Tells the two classes of a word apart.
const UPPER: u64 = 1 << 62;
/// Somebody waits, so newcomers must ask the owner, and those who leave must tell it.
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

    /// Which of the two words it is a class of.
    #[inline(always)]
    pub(super) fn word(self) -> usize {
        self as usize / 2
    }

    #[inline(always)]
    fn mark(self) -> u64 {
        self as u64 % 2 * UPPER
    }

    /// Whether one of this class may join the holders in `word`.
    #[inline(always)]
    pub(super) fn fits(self, word: u64) -> bool {
        word & HOLDERS == 0 || (self != Self::Exclusive && word & UPPER == self.mark())
    }

    /// `word`, which it fits, with one more `holder`.
    #[inline(always)]
    pub(super) fn join(self, word: u64, holder: u64) -> u64 {
        word | holder | self.mark()
    }
}

/// `word` without `holder`. A free word is zero, so that taking it needs no look first.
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

    /// How many [keys](super::key) may touch them.
    pub(super) fn keys(&self) -> &W {
        &self.words[self.first + 1]
    }

    pub(super) fn clear(&self) {
        // The frame that gives a seat comes after this.
        (0..2).for_each(|word| self.get(word).store(0, Release));
    }
}

/// A rank's own way to another's words. Its tasks share the one bit.
pub(super) struct Seat<S> {
    pub(super) words: LockWords<S>,
    bit: u64,
    holds: [u32; 2],
    /// Its second bit stays set there, for a hold that could not be released.
    is_forfeit: [bool; 2],
}

impl<W: Word, S: Deref<Target = [W]>> Seat<S> {
    /// `width` is how many bits a seat has.
    pub(super) fn new(words: LockWords<S>, seat: u32, width: u32) -> Option<Self> {
        (seat <= SEATS - width).then(|| Self {
            words,
            bit: 1 << seat,
            holds: [0; 2],
            is_forfeit: [false; 2],
        })
    }

    /// Its second bit, if it has one.
    pub(super) fn key_bit(&self) -> u64 {
        self.bit << 1
    }

    pub(super) fn forfeit_key(&mut self, class: Class) {
        self.is_forfeit[class.word()] = true;
    }

    pub(super) fn is_held_by_key(&self) -> bool {
        let has_bit = |word| self.words.get(word).load(Relaxed) & self.key_bit() != 0;
        (0..2).any(|word| !self.is_forfeit[word] && has_bit(word))
    }

    /// Takes the word unless that means waiting, or passing those who do.
    #[inline(always)]
    pub(super) fn take(&mut self, class: Class) -> bool {
        let (word, holds) = (self.words.get(class.word()), &mut self.holds[class.word()]);
        let is_taken = seize(word, class, self.bit, QUEUED);
        *holds += u32::from(is_taken);
        is_taken
    }

    /// Tells whether the owner must hear of it.
    #[inline(always)]
    pub(super) fn release(&mut self, class: Class) -> bool {
        let (word, holds) = (self.words.get(class.word()), &mut self.holds[class.word()]);
        *holds -= 1;
        *holds == 0 && leave(word, class, self.bit)
    }

    /// The same for what a key has taken.
    pub(super) fn release_key(&self, class: Class) -> bool {
        leave(self.words.get(class.word()), class, self.key_bit())
    }
}

/// Sets the bit of `holder`, unless that means waiting or one of `bars` is set.
#[inline(always)]
fn seize(word: &impl Word, class: Class, holder: u64, bars: u64) -> bool {
    // The exchange acquires what the last holder released by its own.
    word.replace(0, class.join(0, holder)) || join(word, class, holder, bars)
}

/// The same for a bit that is not shared, and so must be clear.
#[inline(always)]
pub(super) fn seize_alone(word: &impl Word, class: Class, holder: u64) -> bool {
    seize(word, class, holder, QUEUED | holder)
}

/// Clears the bit of `holder`, and tells whether the owner must hear of it.
#[inline(always)]
pub(super) fn leave(word: &impl Word, class: Class, holder: u64) -> bool {
    !word.replace(class.join(0, holder), 0)
        && update(word, move |old| without(old, holder)) & QUEUED != 0
}

/// Joins the holders of a word that was not free.
#[inline(never)]
fn join(word: &impl Word, class: Class, holder: u64, bars: u64) -> bool {
    let admits = |old| old & bars == 0 && class.fits(old);
    admits(update(word, |old| if admits(old) { class.join(old, holder) } else { old }))
}

/// Gives what the word held before.
#[inline(never)]
pub(super) fn update(word: &impl Word, change: impl Fn(u64) -> u64) -> u64 {
    loop {
        let old = word.load(Relaxed);
        if word.replace(old, change(old)) {
            return old;
        }
    }
}
