//! Takes the memory of a region back.
//!
//! A region ends when each of its holders is known to have stopped. If only lost holders are left and
//! they may still reach the memory, it is retired instead. So is the part of a window that a peer still has as a slice.
#![allow(unsafe_code)]

use rma_core::Rank;
use rma_core::error::{Result, lost, quarantined};
use rma_core::ops::OpId;
use rma_core::wire::{self, RegionId};

use super::exports::{Export, Role};
use super::holders::{Holder, Reach};
use super::{RegionRequest, RegionState, Regions};
use crate::engine::base::{Base, Errors, Kick, Link, LinkId, Op, OperationKind, Service};
use crate::memory::fence_all_processes;

impl Holder {
    /// Whether a thread of a mapped holder is inside the region. `None` if the holder is not mapped.
    fn is_inside(&self, generation: u64) -> Option<bool> {
        if let Reach::Mapped(control) = &self.reach {
            Some(control.is_using(generation))
        } else {
            None
        }
    }

    /// Whether this side applies every byte for the holder, so that it can stop at once.
    pub(super) fn is_served(&self) -> bool {
        matches!(self.reach, Reach::Streamed | Reach::Frames)
    }

    fn is_mapped(&self) -> bool {
        matches!(self.reach, Reach::Mapped(_))
    }
}

impl RegionState {
    /// Whether a region waits for a hazard slot to clear, which raises no event.
    #[inline]
    pub(crate) fn is_watching(&self) -> bool {
        !self.exports.watched.is_empty()
    }
}

impl Regions<'_> {
    pub(crate) fn start_revoke(&mut self, region: RegionId) -> OpId {
        let id = self.base.ops.insert(Op::new(Service::Base, 0, OperationKind::Revoke, None));
        self.revoke_for(id, region.index as usize, Errors::Covered, Ok(()));
        id
    }

    /// Turns `id`, whose own service has released its request, into a revoke that ends with `result`.
    pub(crate) fn revoke_for(
        &mut self,
        id: OpId,
        index: usize,
        errors: Errors,
        result: Result<()>,
    ) {
        let op = &mut self.base.ops[id];
        op.key = self.own.requests.insert(RegionRequest::Revoke(index)) as u32;
        (op.service, op.kind, op.peer, op.errors) =
            (Service::Region, OperationKind::Revoke, None, errors);
        self.end_region(index, Some(id), result);
    }

    /// Ends a lease that `peer` has given back.
    pub(crate) fn end_lease(&mut self, index: usize, peer: Rank) {
        self.drop_holders(index, |holder| holder.peer == peer);
        self.end_region(index, None, Ok(()));
    }

    /// Starts to take a region back. When that is done, `op` completes with the memory and `result`.
    pub(crate) fn end_region(&mut self, index: usize, op: Option<OpId>, result: Result<()>) {
        self.base.control.withdraw(index);
        let export = &mut self.own.exports.table[index];
        export.ending = Some((op, result));
        match export.role {
            Role::Public => {
                export.is_pinned = self.base.control.take_pins(export.generation);
                let region = RegionId { index: index as u64, generation: export.generation };
                export
                    .holders
                    .iter()
                    .for_each(|holder| self.base.post(holder.peer, wire::Revoke { region }));
            }
            // The holder has not heard of the region.
            Role::Message { is_announced: false } => self.drop_holders(index, |_| true),
            Role::Message { .. } | Role::Lease => {}
        }
        if self.finish_if_free(index) {
            self.own.exports.watched.push(index);
            self.base.kick(Kick::IfAsleep);
        }
    }

    pub(crate) fn on_drained(&mut self, peer: Rank, id: RegionId) {
        let index = id.index as usize;
        let export = self.own.exports.table.get(index);
        if export
            .is_some_and(|export| export.generation == id.generation && export.ending.is_some())
        {
            self.drop_holders(index, |holder| holder.peer == peer && !holder.is_mapped());
            self.finish_if_free(index);
        }
    }

    pub(crate) fn recheck_hazards(&mut self) {
        for index in self.own.exports.watched.clone() {
            if !self.finish_if_free(index) {
                self.own.exports.watched.retain(|&watched| watched != index);
            }
        }
    }

    /// Call this when a lost peer has parted, or the transports have been dropped.
    pub(crate) fn recheck_lingering(&mut self) {
        for index in self.own.exports.lingering.clone() {
            self.finish_if_free(index);
        }
    }

    /// Ends a region unless a holder may still use it. Returns true if it waits for a hazard slot.
    fn finish_if_free(&mut self, index: usize) -> bool {
        let generation = self.own.exports.table[index].generation;
        self.drop_holders(index, |holder| {
            holder.is_served() || holder.is_inside(generation) == Some(false)
        });
        let Export { holders, role, forgotten_holder, .. } = &self.own.exports.table[index];
        if holders.iter().any(|holder| !holder.is_lost) {
            return holders.iter().any(|holder| !holder.is_lost && holder.is_mapped());
        }
        if holders.iter().any(|holder| is_parting(self.base, holder.peer)) {
            self.own.exports.lingering.insert(index);
            return false;
        }
        let lost_holder = holders.first().map(|holder| holder.peer).or(*forgotten_holder);
        let is_entered = holders.iter().any(Holder::is_mapped);
        // Nobody reads a lease that has ended, so a lease needs no fence.
        if is_entered && *role != Role::Lease {
            fence_all_processes();
        }
        self.drop_holders(index, |_| true);
        if is_entered {
            self.evict_lost();
        }
        let exports = &mut self.own.exports;
        exports.lingering.remove(&index);
        exports.watched.retain(|&watched| watched != index);
        let Export { memory, ending, is_pinned, .. } = exports.table.remove(index);
        let (op, mut result) = ending.expect("only an ending region is finished");
        let (buffer, retired) = match lost_holder {
            _ if is_pinned && memory.is_in_heap() => {
                memory.leak();
                (None, Some(Box::new(memory)))
            }
            // SAFETY: the generation is withdrawn, and every holder has stopped or has died. A chunk that
            // a window's handle keeps is not used once its region has ended (W2).
            None => (Some(unsafe { memory.reclaim() }), None),
            Some(_) if memory.is_in_heap() => (None, Some(Box::new(memory))),
            Some(peer) => {
                if memory.page_count().is_some() || result.is_err() {
                    self.base.free(memory.quarantine());
                    result = self.report_quarantine(op, peer, memory.page_count(), result);
                }
                (memory.into_frozen(), None)
            }
        };
        let is_retired = lost_holder.is_some();
        rma_core::log!(debug, rank = self.base.rank, index, retired = is_retired, "region ended");
        // A lease has no operation. Its memory is freed here, before the peer's next request is handled.
        if let Some(id) = op {
            (self.base.ops[id].buffer, self.base.ops[id].retired) = (buffer, retired);
            self.base.complete(id, result);
        }
        false
    }

    /// The result of `op`, whose buffer or `pages` the lost `peer` may still reach.
    #[cold]
    fn report_quarantine(
        &mut self,
        op: Option<OpId>,
        peer: Rank,
        pages: Option<usize>,
        result: Result<()>,
    ) -> Result<()> {
        // Whoever drops a region wants nothing of its pages, so no flush need fail for them.
        if let Some(id) = op.filter(|_| result.is_ok()) {
            self.base.ops[id].errors = Errors::Ignored;
        }
        let loss = self.base.links.get(peer).and_then(|link| link.check_alive().err());
        let error = quarantined(
            peer,
            pages,
            &loss.unwrap_or_else(|| lost(peer, "its connection has ended")),
        );
        rma_core::log!(warn, rank = self.base.rank, peer, %error, "pages quarantined");
        Err(error)
    }

    pub(super) fn lose_holder(&mut self, peer: Rank, is_silent: bool) {
        for index in self.peer(peer).held.iter().map(|(_, &index)| index).collect::<Vec<_>>() {
            let export = &mut self.own.exports.table[index];
            export
                .holders
                .iter_mut()
                .filter(|holder| holder.peer == peer)
                .for_each(|holder| holder.is_lost = true);
            let (is_ending, role) = (export.ending.is_some(), export.role);
            if is_silent {
                self.drop_holders(index, |holder| holder.peer == peer);
            }
            if is_ending {
                self.finish_if_free(index);
            } else if role == Role::Lease {
                self.end_region(index, None, Ok(()));
            }
        }
    }

    /// Replaces a lost connection's holders by one number in each region, so that a region which outlives many
    /// connections does not grow. A peer that has said `Closing` starts no new access.
    pub(crate) fn forget(&mut self, link: LinkId) {
        let Link { peer, is_closing, .. } = self.base.links[link];
        for (_, index) in self.own.peers.take(link).held {
            let export = &mut self.own.exports.table[index];
            let place = export.holders.iter().position(|holder| holder.peer == peer);
            let holder = export.holders.remove(place.expect("the peer holds the region"));
            if matches!(holder.reach, Reach::Rdma) && !is_closing {
                export.forgotten_holder = Some(peer);
            }
        }
        self.recheck_lingering();
    }

    /// Frees or poisons the stripe locks that lost ranks hold.
    pub(crate) fn evict_lost(&self) {
        let base = &*self.base;
        let is_lost = |rank| rank != base.rank && base.links.get(rank).is_some_and(Link::is_lost);
        let is_inside = |rank| {
            base.links.find(rank).into_iter().flat_map(|link| &self.own.peers[link].held).any(
                |(_, &index)| {
                    let Export { holders, generation, .. } = &self.own.exports.table[index];
                    holders
                        .iter()
                        .any(|it| it.peer == rank && it.is_inside(*generation) == Some(true))
                },
            )
        };
        base.control.locks(base.rank).evict(is_lost, is_inside);
    }

    /// Turns away every mapped peer, for good.
    pub(crate) fn withdraw_all(&self) {
        self.own.exports.table.iter().for_each(|(index, _)| self.base.control.withdraw(index));
    }
}

/// Whether a lost `peer`, or one of its lanes, may not know yet that it is cut off.
fn is_parting(base: &mut Base, peer: Rank) -> bool {
    let link = base.id(peer);
    let lanes = base.links[link].remote_lanes.clone();
    base.links
        .rdma(link)
        .is_some_and(|rdma| lanes.into_iter().chain([peer]).any(|lane| rdma.is_parting(lane)))
}
