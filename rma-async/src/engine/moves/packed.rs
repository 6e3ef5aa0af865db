//! The pieces of a move that travel in packets.

use std::ops::Range;

use rma_core::Rank;
use rma_core::catalogue::LONGEST;
use rma_core::error::Result;
use rma_core::packet::{Action, Part};

use crate::engine::State;
use crate::engine::packing::{Claimant, Packer};
use crate::memory::Near;

const CHECKED: &str = "the plan was checked against the buffer";

impl State {
    /// Packs as much of `range` as there is room for, and returns the rest.
    pub(in crate::engine) fn pack_part(
        &mut self,
        peer: Rank,
        key: usize,
        range: Range<usize>,
        packer: &mut Packer,
    ) -> Option<Range<usize>> {
        let this = &mut self.moves[key];
        if this.error.is_some() {
            self.on_piece_done(key, Ok(()));
            return None;
        }
        let (plan, (attachment, offset)) = (&this.plan, this.region());
        let layouts =
            &mut self.links.get_mut(peer).expect("the peer has a link").outbox.packing.layouts;
        let slot = match plan.far.as_ref().filter(|shape| shape.pairs() <= LONGEST) {
            Some(shape) => layouts.describe(shape, &mut packer.packet),
            None => Some(0),
        };
        let mut room = packer.packet.room();
        let Some(slot) = slot.filter(|_| room > 0) else { return Some(range) };
        let claim = packer.aim(attachment.region.id, Claimant::Part { key, range: 0..0 });
        // With no slot, each run is an item of its own.
        let mut runs = (slot == 0).then(|| plan.far_at(offset, range.start).cursor());
        let mut at = range.start;
        while at < range.end && room > 0 {
            let len = room.min(range.end - at);
            let part = runs.as_mut().map_or(Part { offset, slot, position: at, len }, |runs| {
                let len = len.min(runs.run());
                Part { offset: runs.take(len), slot, position: 0, len }
            });
            let data = packer.packet.transfer(plan.action, part);
            let (len, data) = (data.len(), Near::destination(data));
            this.local.view(None).perform(Action::Get, plan.near_at(at), data, len).expect(CHECKED);
            (at, room) = (at + part.len, packer.packet.room());
        }
        *packer.claimant(claim) = Claimant::Part { key, range: range.start..at };
        this.outstanding += usize::from(at < range.end);
        (at < range.end).then_some(at..range.end)
    }

    /// `answer` starts with what the part has fetched, if it fetches.
    pub(in crate::engine) fn on_part_answered(
        &mut self,
        key: usize,
        range: Range<usize>,
        answer: &[u8],
        result: Result<()>,
    ) {
        let this = &self.moves[key];
        if this.plan.action.fetches() && result.is_ok() {
            let (place, data) = (this.plan.near_at(range.start), Near::source(answer));
            this.local.view(None).perform(Action::Put, place, data, range.len()).expect(CHECKED);
        }
        self.on_piece_done(key, result);
    }
}
