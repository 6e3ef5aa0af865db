//! Makes a vectorised accumulate atomic against atomics on single words, across processes.
//!
//! Each stripe of a region has a gate on its owner's board. An accumulate closes the gate, and waits
//! until no seat names it. An atomic names the gate in a seat, and checks that it is open. So atomics
//! do not exclude each other. Every wait is bounded, since whoever is in the way may be stopped; and
//! gates and seats name their holder, so that the owner can take them from one that it has lost.
//!
//! A lost holder that is only stopped would resume with stale sums, and undo what others had added.
//! So while it is inside a live region its gate stays closed, and is marked as *poisoned*.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::Rank;
use crate::word::{LINE, Word};

/// The bytes that one gate covers, which bounds how long it is closed.
pub const STRIPE: usize = 64 << 10;
const SEATS: usize = 32;
const GATES: usize = 512;
/// Some tens of microseconds, which is several stripes' worth.
const PATIENCE: usize = 1000;
pub const WORDS: usize = SEATS * LINE + GATES;

/// A seat holds its holder above these bits, which are the gate's number and whether it only waits.
const HOLDER_SHIFT: u32 = 16;
const WAITING: u64 = 1 << 15;
/// The same bit in a gate.
const POISONED: u64 = WAITING;

/// A line for each seat, and then the gates, as one rank uses them.
pub struct Gates<'a, W, const SEATED: usize = SEATS, const SPINS: usize = PATIENCE> {
    words: &'a [W],
    holder: u64,
}

/// While it lives, no accumulate is in the stripe.
pub struct Seat<'a, W: Word>(&'a W);

/// While it lives, no atomic or other accumulate is in the stripe.
pub struct Closed<'a, W: Word>(&'a W, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// Another accumulate stays in the stripe.
    Closed,
    /// An atomic stays in it, which leaves room for more atomics.
    Seated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GateId(usize);

impl GateId {
    /// The gate of the byte at `offset` in the region with this index.
    #[inline(always)]
    pub fn of(region: usize, offset: usize) -> Self {
        Self(region.wrapping_mul(73).wrapping_add(offset / STRIPE) % GATES)
    }
}

impl<'a, W: Word, const SEATED: usize, const SPINS: usize> Gates<'a, W, SEATED, SPINS> {
    #[inline(always)]
    pub fn new(words: &'a [W], rank: Rank) -> Self {
        Self { words, holder: (u64::from(rank) + 1) << HOLDER_SHIFT }
    }

    #[inline(always)]
    fn gate(&self, GateId(gate): GateId) -> &'a W {
        &self.words[SEATED * LINE + gate]
    }

    /// Threads that differ in `thread` mostly get different seats. `None` if the gate stays closed.
    #[inline(always)]
    pub fn sit(&self, id: GateId, thread: usize) -> Option<Seat<'a, W>> {
        let (mark, first) = (self.holder | id.0 as u64, (self.holder >> HOLDER_SHIFT) as usize * 5);
        let seat = (0..SEATED).find_map(|probe| {
            let word = &self.words[(first + thread + probe) % SEATED * LINE];
            // Acquire and release, so that an accumulate that reads this has seen the seat's last use.
            word.replace(0, mark).then(|| Seat(word))
        })?;
        W::fence_for_loom();
        // Pairs with the fence in `close`: we see the gate closed, or the closer sees us. It also
        // acquires from the exchange in `Closed::drop`.
        (self.gate(id).load(SeqCst) == 0 || self.wait_seated(id, seat.0, mark)).then_some(seat)
    }

    #[cold]
    fn wait_seated(&self, id: GateId, seat: &W, mark: u64) -> bool {
        seat.store(mark | WAITING, Release);
        Self::spin(|| {
            if self.gate(id).load(Relaxed) != 0 {
                return false;
            }
            seat.store(mark, Release);
            W::fence(); // pairs with the fence in `close`
            let is_open = self.gate(id).load(Acquire) == 0;
            if !is_open {
                seat.store(mark | WAITING, Release);
            }
            is_open
        })
    }

    pub fn close(&self, id: GateId) -> Result<Closed<'a, W>, Obstacle> {
        // Atomics that wait go first, or one accumulate after another would starve them.
        Self::spin(|| !self.is_named(id.0 as u64 | WAITING));
        let gate = self.gate(id);
        if !Self::spin(|| gate.load(Relaxed) == 0 && gate.replace(0, self.holder)) {
            return Err(Obstacle::Closed);
        }
        let closed = Closed(gate, self.holder);
        W::fence(); // pairs with the exchange and the load in `sit`
        Self::spin(|| !self.is_named(id.0 as u64)).then_some(closed).ok_or(Obstacle::Seated)
    }

    fn is_named(&self, low_bits: u64) -> bool {
        // Acquire pairs with every store to a seat.
        let mut marks = (0..SEATED).map(|seat| self.words[seat * LINE].load(Acquire));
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

    /// Opens the gates and frees the seats of a rank that has died.
    pub fn bury(&self, dead: Rank) {
        Self::free(self.words, |rank| rank == dead);
    }

    /// Opens the gates of ranks that are lost and may yet resume, or poisons them if the rank `is_inside` a
    /// live region. A seat is left with a plain store, which would turn out whoever had taken it since; and
    /// it only makes accumulates slower. So those ranks keep their seats, unless that leaves none.
    pub fn evict(&self, is_lost: impl Fn(Rank) -> bool, is_inside: impl Fn(Rank) -> bool) {
        let (seats, gates) = self.words.split_at(SEATED * LINE);
        let is_kept = |seat: &W| Self::holder_of(seat.load(Relaxed)).is_some_and(&is_lost);
        if seats.iter().step_by(LINE).all(is_kept) {
            Self::free(seats, &is_lost);
        }
        for gate in gates {
            // Acquire pairs with the exchange in `close`, which follows its holder's hazard.
            let mark = gate.load(Acquire);
            if let Some(holder) = Self::holder_of(mark).filter(|&holder| is_lost(holder)) {
                gate.replace(mark, if is_inside(holder) { mark | POISONED } else { 0 });
            }
        }
    }

    pub fn is_poisoned(&self, id: GateId) -> bool {
        self.gate(id).load(Relaxed) & POISONED != 0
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

impl<W: Word> Drop for Seat<'_, W> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

impl<W: Word> Drop for Closed<'_, W> {
    fn drop(&mut self) {
        // If we have been evicted, it may be another's by now.
        _ = self.0.replace(self.1, 0) || self.0.replace(self.1 | POISONED, 0);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;

    #[test]
    fn the_gate_of_a_lost_rank_that_could_do_harm_is_poisoned_until_it_leaves() {
        let words: Vec<AtomicU64> = (0..WORDS).map(|_| 0.into()).collect();
        let ([ours, theirs], gate): ([Gates<'_, _>; 2], _) =
            ([0, 1].map(|rank| Gates::new(&words, rank)), GateId::of(7, 0));
        let late = theirs.close(gate).ok().unwrap();
        ours.evict(|rank| rank == 1, |_| true);
        assert!(ours.is_poisoned(gate) && ours.sit(gate, 0).is_none());
        drop(late);
        assert!(!ours.is_poisoned(gate) && ours.close(gate).is_ok());
    }

    #[test]
    fn what_a_lost_rank_holds_is_in_the_way_until_it_is_evicted() {
        let words: Vec<AtomicU64> = (0..WORDS).map(|_| 0.into()).collect();
        let [ours, theirs]: [Gates<'_, _>; 2] = [0, 1].map(|rank| Gates::new(&words, rank));
        let [closed, seated, free] = [0, 1, 2].map(|stripe| GateId::of(7, stripe * STRIPE));
        let late = theirs.close(closed).ok().unwrap();
        std::mem::forget(theirs.sit(seated, 0).unwrap());
        assert!(ours.sit(closed, 0).is_none());
        assert_eq!(ours.close(closed).err(), Some(Obstacle::Closed));
        assert_eq!(ours.close(seated).err(), Some(Obstacle::Seated));
        assert!(ours.sit(seated, 0).is_some() && ours.close(free).is_ok());

        ours.evict(|rank| rank == 1, |_| false);
        assert_eq!(ours.close(seated).err(), Some(Obstacle::Seated));
        let _ours = ours.close(closed).ok().unwrap();
        drop(late);
        assert!(ours.sit(closed, 0).is_none());
        ours.bury(1);
        assert!(ours.close(seated).is_ok());

        (0..SEATS).for_each(|_| std::mem::forget(theirs.sit(seated, 0).unwrap()));
        assert!(ours.sit(free, 0).is_none());
        ours.evict(|rank| rank == 1, |_| false);
        assert!(ours.sit(free, 0).is_some());
    }
}
