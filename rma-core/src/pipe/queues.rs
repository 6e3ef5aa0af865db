//! The words that the two ends of a pipe share.
//!
//! | words | hold |
//! |---|---|
//! | `0..` | what the writer reads after each message: the reader's bell, and whether the reader is gone |
//! | `APART..` | what the reader reads: the writer's bell, and whether the writer is a stand-in |
//! | `SLOTS..` | entries that have been sent, and then as many that have been freed |
//!
//! A slot's top bit changes with each lap, so that neither side needs the other's position. The
//! writer's [budget](super::Budget) keeps both queues from overflowing.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Entry, MOST_MESSAGES};
use crate::racy;
use crate::word::{LINE, Word};

/// Lines are prefetched in pairs, so words with different writers stand two lines apart.
const APART: usize = 2 * LINE;
const GONE: usize = 1;
const STAND_IN: usize = APART + 1;
const SLOTS: usize = 2 * APART;
const LAP: u64 = 1 << 63;
const AHEAD: u64 = 2 * LINE as u64;

/// How an end asks to be woken. The end arms its bell, polls once more, and only then waits.
#[derive(Clone, Copy)]
pub enum Bell {
    Reader = 0,
    Writer = APART as isize,
}

#[derive(Clone)]
pub struct Queues<S> {
    words: S,
    /// The number of slots in each queue; a power of two.
    slots: usize,
}

/// The slots for a ring of `cells`, including one for the entry that ends the pipe.
fn slots(cells: usize) -> usize {
    (cells.min(MOST_MESSAGES) + 1).next_power_of_two()
}

impl Queues<()> {
    /// How many words a ring of `cells` needs, in whole pairs of lines.
    pub fn words(cells: usize) -> usize {
        (SLOTS + 2 * slots(cells)).next_multiple_of(APART)
    }
}

impl<W: Word, S: Deref<Target = [W]>> Queues<S> {
    /// The words are zero at first.
    pub fn new(words: S, cells: usize) -> Self {
        assert!(words.len() >= Queues::words(cells));
        Self { words, slots: slots(cells) }
    }

    /// The slot of a queue, and the top bit that it has once that position is filled.
    #[inline(always)]
    fn slot(&self, queue: usize, position: u64) -> (&W, u64) {
        let lap = if position as usize & self.slots == 0 { LAP } else { 0 };
        (&self.words[SLOTS + queue * self.slots + (position as usize & (self.slots - 1))], lap)
    }

    #[inline(always)]
    fn get(&self, queue: usize, position: u64) -> Option<Entry> {
        let (slot, lap) = self.slot(queue, position);
        let word = slot.load(Acquire); // pairs with the store in `put`
        (word & LAP == lap).then_some(Entry(word & !LAP))
    }

    /// Writes `entry` to a queue and disarms `bell`. Returns true if the bell was armed.
    #[inline(always)]
    fn put(&self, queue: usize, position: u64, entry: Entry, bell: Bell) -> bool {
        let (slot, lap) = self.slot(queue, position);
        if position.is_multiple_of(LINE as u64) {
            // The other end has read that line, and the fence would wait for us to take it back.
            racy::prefetch_to_write(
                std::ptr::from_ref(self.slot(queue, position + AHEAD).0).cast(),
            );
        }
        slot.store(entry.0 | lap, Release); // pairs with the load in `get`
        W::fence(); // pairs with the fence in `arm`: we see the bell armed, or its owner sees the entry
        let bell = &self.words[bell as usize];
        bell.load(Relaxed) != 0 && bell.swap(0, Relaxed) != 0
    }

    /// Returns true if the reader must be woken.
    #[inline(always)]
    #[must_use]
    pub fn send(&self, position: u64, entry: Entry) -> bool {
        self.put(0, position, entry, Bell::Reader)
    }

    #[inline(always)]
    pub fn sent(&self, position: u64) -> Option<Entry> {
        self.get(0, position)
    }

    /// Returns true if the writer must be woken.
    #[inline(always)]
    #[must_use]
    pub fn free(&self, position: u64, entry: Entry) -> bool {
        self.put(1, position, entry, Bell::Writer)
    }

    #[inline(always)]
    pub fn freed(&self, position: u64) -> Option<Entry> {
        self.get(1, position)
    }

    pub fn arm(&self, bell: Bell) {
        self.words[bell as usize].swap(1, Relaxed);
        W::fence(); // pairs with the fence in `put`
    }

    /// Records that the reader is gone, having `taken` that many messages. This and `mark_stand_in` order nothing.
    pub fn mark_reader_gone(&self, taken: u64) {
        self.words[GONE].store(taken + 1, Relaxed);
    }

    pub fn mark_stand_in(&self) {
        self.words[STAND_IN].store(1, Relaxed);
    }

    #[inline(always)]
    pub fn is_reader_gone(&self) -> bool {
        self.words[GONE].load(Relaxed) != 0
    }

    /// How many messages the reader had taken, once it is gone.
    pub fn taken_by_gone_reader(&self) -> Option<u64> {
        self.words[GONE].load(Relaxed).checked_sub(1)
    }

    pub fn has_stand_in(&self) -> bool {
        self.words[STAND_IN].load(Relaxed) != 0
    }
}
