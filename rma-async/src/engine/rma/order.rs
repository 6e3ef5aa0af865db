//! Keeps the accumulates and atomics on a peer's elements in the order of their calls.
//!
//! Small ones keep their order in the packets, and those on mapped memory are over at their call. Any other
//! could be overtaken. So it takes its turn in one queue for the peer, and *holds* that queue until it cannot be
//! overtaken any more: until it is all packed, or on mapped memory until it has ended. Meanwhile a small one joins
//! the queue only if it may reach the same elements.

use std::collections::VecDeque;
use std::mem::{replace, take};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use rma_core::Rank;
use rma_core::control::region_bit;
use rma_core::ops::OpId;
use rma_core::wire;
use smallvec::SmallVec;

use super::packing::{Job, SMALL, Word};
use super::transfer::Purpose;
use super::{Rma, RmaRequest};
use crate::engine::region::Attachment;
use crate::memory::Entry;

#[derive(Default)]
pub(super) struct Order {
    queue: VecDeque<Turn>,
    holder: Option<Holder>,
    /// For each region, a range of bytes that covers what has taken a turn since the queue was last free.
    reach: SmallVec<[(u64, Range<usize>); 2]>,
    is_advancing: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    UntilPacked(OpId),
    UntilEnded(OpId),
}

enum Turn {
    /// The transfer with this key, which counts its turn as an outstanding piece.
    Transfer(usize),
    /// The attachment is present if it is mapped.
    Word(Word, Option<Arc<Attachment>>),
    Batch(Holder, Job),
}

impl Order {
    fn is_free(&self) -> bool {
        self.holder.is_none() && self.queue.is_empty()
    }

    fn reaches(&self, region: u64, bytes: &Range<usize>) -> bool {
        let overlaps = |ours: &Range<usize>| ours.start < bytes.end && bytes.start < ours.end;
        self.reach.iter().any(|(ours, reach)| *ours == region && overlaps(reach))
    }
}

impl Rma<'_> {
    fn order(&mut self, peer: Rank) -> &mut Order {
        &mut self.peer(peer).order
    }

    /// Records that a turn is about to reach `bytes` of `far`.
    fn reach(&mut self, far: &Attachment, bytes: Range<usize>) {
        let (region, reach) = (far.region.id.index, &mut self.order(far.peer).reach);
        match reach.iter_mut().find(|(ours, _)| *ours == region) {
            Some((_, ours)) => *ours = ours.start.min(bytes.start)..ours.end.max(bytes.end),
            None => reach.push((region, bytes)),
        }
        if let (Some(neighbour), Some(_)) = (&self.base.link(far.peer).neighbour, far.mapped()) {
            neighbour.ordered.fetch_or(region_bit(region), Release);
        }
    }

    fn take_turn(&mut self, peer: Rank, turn: Turn) {
        self.order(peer).queue.push_back(turn);
        self.advance_order(peer);
    }

    /// Starts an accumulate, or the put that a signal follows. Returns true if it takes a turn.
    pub(super) fn start_in_order(&mut self, key: usize) -> bool {
        let this = &mut self.own.transfers[key];
        let (far, offset) =
            (this.attachment().expect("it is on a region").clone(), this.region().1);
        let (len, shape) = (this.unclaimed.len(), this.plan.far.as_ref());
        let bytes = offset..offset + shape.map_or(this.unclaimed.end, |shape| shape.extent());
        let order = &self.own.peers[self.base.id(far.peer)].order;
        let is_small = far.mapped().is_none() && len <= SMALL && shape.is_none();
        if is_small && !order.reaches(far.region.id.index, &bytes) {
            let job = this.claim_for_packing(key, this.unclaimed.end);
            self.pack_small(far.peer, job, len);
            return false;
        }
        this.outstanding += 1;
        self.reach(&far, bytes);
        self.take_turn(far.peer, Turn::Transfer(key));
        true
    }

    /// Starts an atomic or a signal. One that `follows` a turn takes one too.
    pub(super) fn start_word(&mut self, far: &Arc<Attachment>, word: Word, follows: bool) {
        let (bytes, mapped) = (word.offset..word.offset + word.amo.number.size(), far.mapped());
        if mapped.is_none()
            && !follows
            && !self.order(far.peer).reaches(far.region.id.index, &bytes)
        {
            return self.pack_word(far.peer, word);
        }
        self.reach(far, bytes);
        self.take_turn(far.peer, Turn::Word(word, mapped.map(|_| far.clone())));
    }

    /// Starts the packet `id` of a batch, which has atomics or accumulates for any bytes of its `targets`.
    pub(super) fn start_batch_in_order<'t>(
        &mut self,
        peer: Rank,
        id: OpId,
        job: Job,
        targets: impl Iterator<Item = &'t Attachment>,
    ) {
        let mut is_mapped = false;
        for far in targets {
            is_mapped |= far.mapped().is_some();
            self.reach(far, 0..usize::MAX);
        }
        let holder = if is_mapped { Holder::UntilEnded(id) } else { Holder::UntilPacked(id) };
        self.take_turn(peer, Turn::Batch(holder, job));
    }

    /// Lets the next turn begin, if `holder` has been holding the queue.
    #[inline]
    pub(super) fn end_turn(&mut self, peer: Rank, holder: Holder) {
        if self.order(peer).holder.take_if(|it| *it == holder).is_some() {
            self.advance_order(peer);
        }
    }

    fn advance_order(&mut self, peer: Rank) {
        // A turn on mapped memory may end as it begins.
        if replace(&mut self.order(peer).is_advancing, true) {
            return;
        }
        while self.order(peer).holder.is_none()
            && let Some(turn) = self.order(peer).queue.pop_front()
        {
            match turn {
                Turn::Transfer(key) => self.begin_transfer(peer, key),
                Turn::Word(word, None) => self.pack_word(peer, word),
                Turn::Word(word, Some(far)) => self.apply_word(&far, word),
                Turn::Batch(holder, job) => {
                    self.order(peer).holder = Some(holder);
                    self.pack_behind_small(peer, job);
                }
            }
        }
        self.order(peer).is_advancing = false;
        if self.order(peer).is_free() {
            self.free_order(peer);
        }
    }

    fn free_order(&mut self, peer: Rank) {
        self.order(peer).reach.clear();
        self.base.link(peer).neighbour.iter().for_each(|it| it.ordered.store(0, Release));
    }

    fn begin_transfer(&mut self, peer: Rank, key: usize) {
        let this = &mut self.own.transfers[key];
        let (Purpose::Op(id), None) = (this.purpose, &this.error) else {
            return self.on_piece_done(key, Ok(()));
        };
        this.outstanding -= 1;
        let (len, holder) =
            (this.unclaimed.len(), &mut self.own.peers[self.base.id(peer)].order.holder);
        if this.region().0.mapped().is_some() {
            *holder = Some(Holder::UntilEnded(id));
            return self.start_copy(key, len);
        }
        *holder = Some(Holder::UntilPacked(id));
        let job = this.claim_for_packing(key, this.unclaimed.end);
        self.pack_behind_small(peer, job);
    }

    /// Applies an atomic or a signal to mapped memory. The owner does that if a stripe is locked, or if packed data goes first.
    fn apply_word(&mut self, far: &Attachment, word: Word) {
        let mapped = far.mapped().filter(|_| word.guard.is_none());
        let apply = |view: &crate::memory::View<'_>| view.apply(word.offset, word.amo);
        let Some(old) = mapped.and_then(|it| it.with_view(Entry::Admitted, apply).ok()) else {
            self.order(far.peer).holder = Some(Holder::UntilEnded(word.id));
            return self.pack_word(far.peer, Word { is_quiet: false, ..word });
        };
        if let RmaRequest::Atomic { result, .. } = self.request(word.id) {
            result.old = old;
        }
        self.poke_if_watched(far);
        self.base.complete(word.id, Ok(()));
    }

    /// Wakes the owner of mapped memory that has just been updated, if it waits for a word there.
    pub(super) fn poke_if_watched(&mut self, far: &Attachment) {
        if far.mapped().is_some_and(|mapped| mapped.must_poke_after_stores()) {
            self.poke(far.peer);
        }
    }

    pub(crate) fn poke(&mut self, peer: Rank) {
        self.base.post(peer, wire::Poke { reserved: 0 });
    }

    /// Drops the turns on a lost peer, and gives the jobs among them.
    pub(super) fn drop_order(&mut self, peer: Rank) -> Vec<Job> {
        let queue = take(self.order(peer)).queue;
        self.free_order(peer);
        let job = |turn| match turn {
            Turn::Transfer(key) => Job::Part { key, range: 0..0 },
            Turn::Word(word, _) => Job::Word(word),
            Turn::Batch(_, job) => job,
        };
        queue.into_iter().map(job).collect()
    }
}
