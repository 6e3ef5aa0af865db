//! Makes a vectorised accumulate atomic against atomics on single words, across processes.
//!
//! Each stripe of a region has a lock in its owner's control segment. An accumulate takes the lock, and
//! waits until no slot names the stripe. An atomic names the stripe in a slot, and checks that the lock is
//! free. So atomics do not exclude each other. Every wait is bounded, because the rank in the way may be
//! stopped. Locks and slots name their holder, so that the owner can free those of a lost rank.
//!
//! A lost holder that is only stopped would resume with stale sums, and undo what others had added.
//! So while it is inside a live region its lock stays taken, and is marked as *poisoned*.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::Rank;
use crate::word::{LINE, Word};

/// The bytes that one stripe lock covers, which bounds how long it is locked.
pub const STRIPE: usize = 64 << 10;
const SLOTS: usize = 32;
const LOCKS: usize = 512;
/// Spins before a wait gives up: some tens of microseconds, enough to accumulate several stripes.
const PATIENCE: usize = 1000;
pub const WORDS: usize = SLOTS * LINE + LOCKS;

/// A slot has its holder above this many bits, which hold the stripe lock's number and whether the holder waits.
const HOLDER_SHIFT: u32 = 16;
const WAITING: u64 = 1 << 15;
/// In a stripe lock, the `WAITING` bit means that the lock is poisoned.
const POISONED: u64 = WAITING;

/// A line for each slot, and then the stripe locks, as one rank uses them.
pub struct StripeLocks<'a, W, const SLOTTED: usize = SLOTS, const SPINS: usize = PATIENCE> {
    words: &'a [W],
    holder: u64,
}

/// While this guard lives, no accumulate is in the stripe.
pub struct Slot<'a, W: Word>(&'a W);

/// While this guard lives, no atomic or other accumulate is in the stripe.
pub struct Locked<'a, W: Word>(&'a W, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// Another accumulate has kept the stripe locked.
    Locked,
    /// An atomic has stayed in the stripe, so other atomics can still run there.
    Entered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StripeId(usize);

impl StripeId {
    /// The stripe lock of the byte at `offset` in the region with this index.
    #[inline(always)]
    pub fn of(region: usize, offset: usize) -> Self {
        Self(region.wrapping_mul(73).wrapping_add(offset / STRIPE) % LOCKS)
    }
}

impl<'a, W: Word, const SLOTTED: usize, const SPINS: usize> StripeLocks<'a, W, SLOTTED, SPINS> {
    #[inline(always)]
    pub fn new(words: &'a [W], rank: Rank) -> Self {
        Self { words, holder: (u64::from(rank) + 1) << HOLDER_SHIFT }
    }

    #[inline(always)]
    fn stripe(&self, StripeId(stripe): StripeId) -> &'a W {
        &self.words[SLOTTED * LINE + stripe]
    }

    /// Threads that differ in `thread` mostly get different slots. `None` if the stripe lock stays taken.
    #[inline(always)]
    pub fn enter(&self, id: StripeId, thread: usize) -> Option<Slot<'a, W>> {
        let (mark, first) = (self.holder | id.0 as u64, (self.holder >> HOLDER_SHIFT) as usize * 5);
        let slot = (0..SLOTTED).find_map(|probe| {
            let word = &self.words[(first + thread + probe) % SLOTTED * LINE];
            // Acquire and release, so that an accumulate that reads this has seen the slot's last use.
            word.replace(0, mark).then(|| Slot(word))
        })?;
        W::fence_for_loom();
        // Pairs with the fence in `lock`: we see the lock taken, or its holder sees us. It also
        // acquires from the exchange in `Locked::drop`.
        (self.stripe(id).load(SeqCst) == 0 || self.wait_in_slot(id, slot.0, mark)).then_some(slot)
    }

    #[cold]
    fn wait_in_slot(&self, id: StripeId, slot: &W, mark: u64) -> bool {
        slot.store(mark | WAITING, Release);
        Self::spin(|| {
            if self.stripe(id).load(Relaxed) != 0 {
                return false;
            }
            slot.store(mark, Release);
            W::fence(); // pairs with the fence in `lock`
            let is_free = self.stripe(id).load(Acquire) == 0;
            if !is_free {
                slot.store(mark | WAITING, Release);
            }
            is_free
        })
    }

    pub fn lock(&self, id: StripeId) -> Result<Locked<'a, W>, Obstacle> {
        // Atomics that wait go first, or one accumulate after another would starve them.
        Self::spin(|| !self.is_named(id.0 as u64 | WAITING));
        let stripe = self.stripe(id);
        if !Self::spin(|| stripe.load(Relaxed) == 0 && stripe.replace(0, self.holder)) {
            return Err(Obstacle::Locked);
        }
        let locked = Locked(stripe, self.holder);
        W::fence(); // pairs with the exchange and the load in `enter`
        Self::spin(|| !self.is_named(id.0 as u64)).then_some(locked).ok_or(Obstacle::Entered)
    }

    fn is_named(&self, low_bits: u64) -> bool {
        // Acquire pairs with every store to a slot.
        let mut marks = (0..SLOTTED).map(|slot| self.words[slot * LINE].load(Acquire));
        marks.any(|mark| mark != 0 && mark % (1 << HOLDER_SHIFT) == low_bits)
    }

    fn spin(mut is_done: impl FnMut() -> bool) -> bool {
        (0..SPINS).any(|_| {
            is_done() || {
                std::hint::spin_loop();
                false
            }
        })
    }

    /// Frees the locks and the slots of a rank that has died.
    pub fn bury(&self, dead: Rank) {
        Self::free(self.words, |rank| rank == dead);
    }

    /// Frees the locks of lost ranks that may yet resume, or poisons them if the rank `is_inside` a live region.
    /// Those ranks keep their slots, unless no other slot is left: a rank releases a slot with a plain store,
    /// which would evict whoever had taken it since, and a slot that is kept only makes accumulates slower.
    pub fn evict(&self, is_lost: impl Fn(Rank) -> bool, is_inside: impl Fn(Rank) -> bool) {
        let (slots, locks) = self.words.split_at(SLOTTED * LINE);
        let is_kept = |slot: &W| Self::holder_of(slot.load(Relaxed)).is_some_and(&is_lost);
        if slots.iter().step_by(LINE).all(is_kept) {
            Self::free(slots, &is_lost);
        }
        for stripe in locks {
            // Acquire pairs with the exchange in `lock`, which follows its holder's hazard.
            let mark = stripe.load(Acquire);
            if let Some(holder) = Self::holder_of(mark).filter(|&holder| is_lost(holder)) {
                stripe.replace(mark, if is_inside(holder) { mark | POISONED } else { 0 });
            }
        }
    }

    pub fn is_poisoned(&self, id: StripeId) -> bool {
        self.stripe(id).load(Relaxed) & POISONED != 0
    }

    fn holder_of(mark: u64) -> Option<Rank> {
        (mark >> HOLDER_SHIFT).checked_sub(1).map(|rank| rank as Rank)
    }

    fn free(words: &[W], is_gone: impl Fn(Rank) -> bool) {
        for word in words {
            let mark = word.load(Relaxed);
            if Self::holder_of(mark).is_some_and(&is_gone) {
                word.replace(mark, 0);
            }
        }
    }
}

impl<W: Word> Drop for Slot<'_, W> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

impl<W: Word> Drop for Locked<'_, W> {
    fn drop(&mut self) {
        // If we have been evicted, another rank may hold the lock by now.
        _ = self.0.replace(self.1, 0) || self.0.replace(self.1 | POISONED, 0);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;

    #[test]
    fn the_stripe_of_a_lost_rank_that_could_do_harm_is_poisoned_until_it_leaves() {
        let words: Vec<AtomicU64> = (0..WORDS).map(|_| 0.into()).collect();
        let ([ours, theirs], stripe): ([StripeLocks<'_, _>; 2], _) =
            ([0, 1].map(|rank| StripeLocks::new(&words, rank)), StripeId::of(7, 0));
        let late = theirs.lock(stripe).ok().unwrap();
        ours.evict(|rank| rank == 1, |_| true);
        assert!(ours.is_poisoned(stripe) && ours.enter(stripe, 0).is_none());
        drop(late);
        assert!(!ours.is_poisoned(stripe) && ours.lock(stripe).is_ok());
    }

    #[test]
    fn what_a_lost_rank_holds_is_in_the_way_until_it_is_evicted() {
        let words: Vec<AtomicU64> = (0..WORDS).map(|_| 0.into()).collect();
        let [ours, theirs]: [StripeLocks<'_, _>; 2] =
            [0, 1].map(|rank| StripeLocks::new(&words, rank));
        let [locked, slotted, free] = [0, 1, 2].map(|stripe| StripeId::of(7, stripe * STRIPE));
        let late = theirs.lock(locked).ok().unwrap();
        std::mem::forget(theirs.enter(slotted, 0).unwrap());
        assert!(ours.enter(locked, 0).is_none());
        assert_eq!(ours.lock(locked).err(), Some(Obstacle::Locked));
        assert_eq!(ours.lock(slotted).err(), Some(Obstacle::Entered));
        assert!(ours.enter(slotted, 0).is_some() && ours.lock(free).is_ok());

        ours.evict(|rank| rank == 1, |_| false);
        assert_eq!(ours.lock(slotted).err(), Some(Obstacle::Entered));
        let _ours = ours.lock(locked).ok().unwrap();
        drop(late);
        assert!(ours.enter(locked, 0).is_none());
        ours.bury(1);
        assert!(ours.lock(slotted).is_ok());

        (0..SLOTS).for_each(|_| std::mem::forget(theirs.enter(slotted, 0).unwrap()));
        assert!(ours.enter(free, 0).is_none());
        ours.evict(|rank| rank == 1, |_| false);
        assert!(ours.enter(free, 0).is_some());
    }
}
