//! The control segment: the words that an endpoint shares with the peers that map its memory.
//!
//! It holds one hazard slot for each of the endpoint's threads, then its [stripe locks](crate::stripe),
//! then one generation word for each of its regions, then the lock words of its windows, and last its [staging area](STAGING).
//!
//! A thread writes a region's generation to its own slot, compares it with the owner's word, and only
//! then touches the region. To revoke, the owner clears the word and waits until no slot names the
//! generation. Generations are random and never zero, so one identifies a region among all owners.
//!
//! An owner that sleeps until a word changes marks the word's region as *watched*. A peer that has applied an atomic
//! there takes the mark, and sends a `Poke`.
//!
//! A peer that borrows a region as a slice *pins* it in the owner's segment, in the way that it would enter a hazard.
//! A revoke does not wait for a pin: it leaves the pinned memory as it is for good.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::Rank;
use crate::memory::Words;
use crate::stripe::{self, StripeLocks};
use crate::window::{LOCK_WORDS, LockWords};
use crate::word::{LINE, Word};

pub const SLOTS: usize = 512;
pub const REGIONS: usize = 1 << 20;
pub const LOCK_WINDOWS: usize = 1 << 14;
/// Where the area starts in which the shared-memory transport stages its longer frames, and its length, in bytes.
pub const STAGING: usize = locks_end(LOCK_WINDOWS).next_multiple_of(4096);
pub const STAGING_BYTES: usize = 2 << 20;
pub const BYTES: usize = STAGING + STAGING_BYTES;

/// The size in bytes of the part of a control segment that its first `regions` regions need.
pub const fn generations_end(regions: usize) -> usize {
    (SLOTS * LINE + stripe::WORDS + regions) * 8
}

/// Where the lock words of the first `windows` end, in bytes.
pub const fn locks_end(windows: usize) -> usize {
    generations_end(REGIONS) + windows * LOCK_WORDS * 8
}

/// The word, beside the first slot, that is set when the endpoint goes down.
const DOWN: usize = 1;
/// The word, beside the first slot, with the [bits](region_bit) of the regions that are watched.
const WATCHED: usize = 2;
/// The word, beside each slot, that any peer may fill with the generation of a region that it pins.
const PIN: usize = 6;
/// The word, beside each slot, that says which handle the thread's hazard is for.
const HANDLE: usize = 3;
/// The words for the thread's counts of operations and bytes, which are cheapest in a line that it writes anyway.
const OPERATIONS: usize = 4;
const VOLUME: usize = 5;

/// Stands for `region`, and for some others, in a set of one word.
#[inline(always)]
pub fn region_bit(region: u64) -> u64 {
    1 << (region % 64)
}

#[derive(Clone)]
pub struct ControlSegment<
    S = Words,
    const THREADS: usize = SLOTS,
    const LOCKS: usize = { stripe::WORDS },
>(S);

/// One thread's line of its endpoint's control segment.
pub struct Slot<'a, W>(pub &'a [W; LINE]);

/// While a hazard lives, the owner does not reuse the region.
pub struct Hazard<'a, W: Word>(&'a W);

impl<W: Word, S: Deref<Target = [W]>, const THREADS: usize, const LOCKS: usize>
    ControlSegment<S, THREADS, LOCKS>
{
    const GENERATIONS: usize = THREADS * LINE + LOCKS;

    pub fn new(words: S) -> Self {
        assert!(words.len() >= Self::GENERATIONS);
        Self(words)
    }

    pub fn words(&self) -> &S {
        &self.0
    }

    /// The stripe locks of this control segment's regions, for the use of `rank`.
    #[inline(always)]
    pub fn locks(&self, rank: Rank) -> StripeLocks<'_, W> {
        StripeLocks::new(&self.0[THREADS * LINE..Self::GENERATIONS], rank)
    }

    /// The word that holds the generation of `region`, if there can be such a region.
    pub fn generation(&self, region: usize) -> Option<&W> {
        self.0.get(Self::GENERATIONS..)?.get(region)
    }

    /// `None` if there is no such slot.
    pub fn lock_words(&self, slot: usize) -> Option<LockWords<S>>
    where
        S: Clone,
    {
        LockWords::new(self.0.clone(), locks_end(slot) / 8).filter(|_| slot < LOCK_WINDOWS)
    }

    /// The line of each thread. No two threads may use one at once.
    #[inline(always)]
    pub fn slots(&self) -> &[[W; LINE]; THREADS] {
        self.0.as_chunks().0.first_chunk().expect("`new` has checked the length")
    }

    /// The operations and the bytes that our first `slots` have counted.
    pub fn totals(&self, slots: usize) -> (u64, u64) {
        let counts =
            |word: usize| self.slots()[..slots].iter().map(move |line| line[word].load(Relaxed));
        (counts(OPERATIONS).fold(0, u64::wrapping_add), counts(VOLUME).fold(0, u64::wrapping_add))
    }

    /// Whether one of our first `slots` has a hazard for `handle`. A hazard that this check misses has either ended,
    /// or begins after the check and so sees what the caller had stored.
    pub fn is_using_handle(&self, handle: u64, slots: impl FnOnce() -> usize) -> bool {
        W::fence(); // pairs with the fence in `enter`
        // Acquire pairs with every store to a slot.
        let word = |slot: usize, word: usize| self.0[slot * LINE + word].load(Acquire);
        (0..slots()).any(|slot| word(slot, 0) != 0 && word(slot, HANDLE) == handle)
    }

    pub fn publish(&self, region: usize, generation: u64) {
        self.0[Self::GENERATIONS + region].store(generation, Release);
    }

    /// Withdraws `region`. Then [`Self::is_using`] on a peer's control segment shows if that peer can still touch it.
    pub fn withdraw(&self, region: usize) {
        self.withdraw_unused(region);
        W::fence(); // pairs with the fence in `enter`
    }

    /// As `withdraw`, for a region that no peer is accessing or will access.
    pub fn withdraw_unused(&self, region: usize) {
        self.0[Self::GENERATIONS + region].store(0, Relaxed);
    }

    /// Marks the endpoint as down, so that a peer that later finds a region withdrawn can tell why.
    pub fn mark_down(&self) {
        self.0[DOWN].store(1, Relaxed);
        W::fence(); // pairs with the load of the generation in `enter`
    }

    pub fn is_down(&self) -> bool {
        self.0[DOWN].load(Relaxed) != 0
    }

    /// Marks the regions with these `bits` as watched. The caller then reads its words once more.
    pub fn watch(&self, bits: u64) {
        self.0[WATCHED].store(bits, Relaxed);
        W::fence(); // we see an update, or whoever made it sees the mark
    }

    /// Call this after a sequentially consistent update of `region`.
    #[inline(always)]
    pub fn is_watched(&self, region: u64) -> bool {
        self.0[WATCHED].load(SeqCst) & region_bit(region) != 0
    }

    /// Takes the marks off. Returns true if there were any, and then the caller must poke the owner.
    pub fn take_watch(&self) -> bool {
        self.0[WATCHED].swap(0, SeqCst) != 0
    }

    /// Pins a region, and gives the number of the pin. The pin holds only if the caller then finds that the region
    /// still has `generation`. `None` if all pins are taken.
    pub fn pin(&self, generation: u64) -> Option<usize> {
        let pin = self
            .slots()
            .iter()
            .rposition(|line| line[PIN].load(Relaxed) == 0 && line[PIN].replace(0, generation));
        W::fence(); // pairs with the fence in `withdraw`
        pin
    }

    pub fn unpin(&self, pin: usize, generation: u64) -> bool {
        self.slots()[pin][PIN].replace(generation, 0)
    }

    /// Removes the pins of a region that has been withdrawn. Returns true if it had any.
    pub fn take_pins(&self, generation: u64) -> bool {
        // Acquire pairs with `unpin`.
        let pins = (0..THREADS).filter(|&pin| self.slots()[pin][PIN].load(Acquire) == generation);
        pins.filter(|&pin| self.unpin(pin, generation)).count() > 0
    }

    pub fn is_using(&self, generation: u64) -> bool {
        // Acquire pairs with the stores in `enter` and `Hazard::drop`.
        (0..THREADS).any(|slot| self.0[slot * LINE].load(Acquire) == generation)
    }
}

impl<'a, W: Word> Slot<'a, W> {
    /// Names the `handle` that the next hazard is for.
    #[inline(always)]
    pub fn name_handle(&self, handle: u64) {
        // Release: whoever reads this value has also seen the end of the slot's last use.
        self.0[HANDLE].store(handle, Release);
    }

    /// Enters a region if its owner's [word](ControlSegment::generation) still has `generation`.
    #[inline(always)]
    pub fn enter(&self, word: &W, generation: u64) -> Option<Hazard<'a, W>> {
        let hazard = Hazard(&self.0[0]);
        // Release: an owner that reads this value has also seen the end of the slot's last use.
        hazard.0.store(generation, Release);
        W::fence(); // pairs with the fence in `withdraw`: we see the withdrawal, or the owner sees us
        // Acquire pairs with `publish`.
        (word.load(Acquire) == generation).then_some(hazard)
    }

    #[inline(always)]
    pub fn count(&self, operations: usize, bytes: usize) {
        let add = |sum: &W, more| sum.store(sum.load(Relaxed).wrapping_add(more), Relaxed);
        add(&self.0[OPERATIONS], operations as u64);
        add(&self.0[VOLUME], bytes as u64);
    }

    #[inline(always)]
    pub fn operations(&self) -> u64 {
        self.0[OPERATIONS].load(Relaxed)
    }
}

impl<W: Word> Drop for Hazard<'_, W> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Release); // pairs with the loads in `is_using`
    }
}
