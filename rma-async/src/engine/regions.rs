//! The owner's side of regions: who may reach each, and taking the memory back.
//!
//! A region ends when each of its holders is known to have stopped: a mapped one by its hazard
//! slots, any other by its word. If only lost holders are left, the memory is retired instead.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use rma_core::Rank;
use rma_core::control::{self, ControlSegment};
use rma_core::element::Element;
use rma_core::error::{Cause, Result};
use rma_core::holes::Holes;
use rma_core::ops::OpId;
use rma_core::transport::Locator;
use rma_core::wire::{self, Descriptor, RegionId, status};
use rma_shm::SharedWords;
use slab::Slab;
use smallvec::SmallVec;

use super::link::Status;
use super::lock::Kick;
use super::op::{Op, Work};
use super::{Attachment, NETWORK, State};
use crate::memory::fence_all_processes;
use crate::memory::{Chunk, Lent, Raw, Stripes, View};

/// The control segment's generation words are backed this many at a time.
const BACKING_STEP: usize = 8192;
const MOST_QUEUED_GRANTS: usize = 4096;

pub(super) struct Regions {
    memory: SharedWords,
    control: ControlSegment,
    /// How many generation words are backed.
    backed: usize,
    table: Slab<Region>,
    /// Ending regions that a mapped peer is still inside.
    watched: Vec<usize>,
    /// Ending regions with a lost holder that has yet to learn that it is cut off. Were they retired
    /// sooner, its put would succeed and be seen by nobody, and its read would end in zeros.
    lingering: BTreeSet<usize>,
    /// A keyed hash of a counter makes generations that cannot be guessed from one another.
    keys: RandomState,
    count: u64,
    /// Worked out ahead, while an announcement is on its way.
    next_generation: Option<u64>,
}

pub(super) enum Role {
    /// Exposed by the program, to whoever has its token.
    Public,
    /// The source of a rendezvous.
    Message {
        is_announced: bool,
    },
    Lease {
        undelivered: Box<Holes>,
    },
}

pub(super) struct Region {
    pub(super) memory: Lent,
    pub(super) role: Role,
    generation: u64,
    element: Element,
    holders: SmallVec<[Holder; 1]>,
    /// A holder that has been forgotten may still reach it; and that one had it mapped.
    is_haunted: bool,
    is_haunted_in_place: bool,
    /// Set once it is being taken back: who gets the memory, and with what result.
    ending: Option<(Option<OpId>, Result<()>)>,
}

struct Holder {
    peer: Rank,
    /// Its place among the regions of the peer's link.
    slot: usize,
    locator: Locator,
    /// Kept even after the peer is lost, for it may still be running.
    control: Option<ControlSegment>,
    is_lost: bool,
}

impl Region {
    fn is_live(&self, id: RegionId) -> bool {
        self.generation == id.generation && self.ending.is_none()
    }

    fn admits(&self, id: RegionId, peer: Rank) -> bool {
        self.is_live(id)
            && !matches!(self.role, Role::Message { .. })
            && self.holders.iter().any(|holder| holder.peer == peer)
    }
}

impl Regions {
    pub(super) fn new(memory: SharedWords) -> Self {
        let control = ControlSegment::new(memory.words());
        Self {
            memory,
            control,
            backed: 0,
            table: Slab::new(),
            watched: Vec::new(),
            lingering: BTreeSet::new(),
            keys: RandomState::new(),
            count: 0,
            next_generation: None,
        }
    }

    pub(super) fn control(&self) -> &ControlSegment {
        &self.control
    }

    #[inline(always)]
    pub(super) fn is_watching(&self) -> bool {
        !self.watched.is_empty()
    }

    /// Makes sure that the next `insert` has a generation word.
    pub(super) fn reserve(&mut self) -> Result<()> {
        if self.table.len() == control::REGIONS {
            return Err(Cause::TooManyRegions { limit: control::REGIONS }.into());
        }
        if self.table.vacant_key() >= self.backed {
            let backed = self.backed + BACKING_STEP;
            self.memory
                .back(control::generations_end(self.backed)..control::generations_end(backed))?;
            self.backed = backed;
        }
        Ok(())
    }

    fn new_generation(&mut self) -> u64 {
        self.count += 1;
        self.keys.hash_one(self.count).max(1)
    }

    #[inline]
    pub(super) fn insert(&mut self, memory: Raw, element: Element, role: Role) -> usize {
        let generation = self.next_generation.take().unwrap_or_else(|| self.new_generation());
        let region = Region {
            memory: Lent::new(memory),
            role,
            generation,
            element,
            holders: SmallVec::new(),
            is_haunted: false,
            is_haunted_in_place: false,
            ending: None,
        };
        let index = self.table.insert(region);
        self.control.publish(index, generation);
        index
    }

    fn live(&mut self, id: RegionId) -> Option<&mut Region> {
        self.table.get_mut(id.index as usize).filter(|region| region.is_live(id))
    }

    /// The region, if it is live, is not a message, and `peer` may use it.
    pub(super) fn held_by(&mut self, id: RegionId, peer: Rank) -> Option<&mut Region> {
        self.table.get_mut(id.index as usize).filter(|region| region.admits(id, peer))
    }

    /// The region at `index`, if it is a live lease whose memory `suits`.
    pub(super) fn lease_if(&self, index: usize, suits: impl Fn(&Lent) -> bool) -> Option<RegionId> {
        let Region { role, ending, memory, generation, .. } = &self.table[index];
        let is_live = matches!(role, Role::Lease { .. }) && ending.is_none();
        (is_live && suits(memory))
            .then_some(RegionId { index: index as u64, generation: *generation })
    }

    /// As `held_by`, for this `rank` to apply what `peer` has sent.
    pub(super) fn view(&self, id: RegionId, peer: Rank, rank: Rank) -> Option<View<'_>> {
        let (locks, region) = (self.control.locks(rank), id.index as usize);
        let found = self.table.get(region).filter(|found| found.admits(id, peer))?;
        Some(found.memory.view(Some(Stripes { locks, region, thread: 0, may_lock: true })))
    }

    pub(super) fn chunk(&self, id: RegionId) -> Chunk {
        self.table[id.index as usize].memory.chunk()
    }

    /// Puts pages behind these bytes of the control segment.
    pub(super) fn back(&self, bytes: std::ops::Range<usize>) -> Result<()> {
        self.memory.back(bytes)
    }

    pub(super) fn backed_bytes(&self) -> usize {
        control::generations_end(self.backed)
    }

    pub(super) fn len_of(&self, index: usize) -> usize {
        self.table[index].memory.len()
    }

    /// For each operation that is taking a region back, a peer that holds that up, and the region's size.
    pub(super) fn endings(&self) -> impl Iterator<Item = (OpId, (Option<Rank>, usize))> {
        self.table.iter().filter_map(|(_, region)| {
            let holder = region.holders.iter().find(|holder| !holder.is_lost);
            let id = region.ending.as_ref()?.0?;
            Some((id, (holder.map(|holder| holder.peer), region.memory.len())))
        })
    }

    pub(super) fn is_announced(&self, index: usize) -> bool {
        matches!(self.table[index].role, Role::Message { is_announced: true })
    }

    /// Turns away every mapped peer, for good.
    pub(super) fn withdraw_all(&self) {
        self.table.iter().for_each(|(index, _)| self.control.withdraw(index));
    }
}

impl State {
    /// Exposes `memory`, and attaches this rank to it. On failure the memory is given back.
    pub(crate) fn expose(
        &mut self,
        memory: &mut Option<Raw>,
        element: Element,
    ) -> Result<Arc<Attachment>> {
        self.check_running()?;
        self.regions.reserve()?;
        let index = self.regions.insert(
            memory.take().expect("there is memory to expose"),
            element,
            Role::Public,
        );
        let region = self.admit_holder(index, self.rank).expect("the loopback registers anything");
        Ok(self.attachment(self.rank, region).expect("the loopback maps what it has registered"))
    }

    pub(super) fn mark_announced(&mut self, index: usize) {
        self.regions.table[index].role = Role::Message { is_announced: true };
        self.regions.next_generation = Some(self.regions.new_generation());
    }

    /// Lets `peer`, which is connected, reach a region.
    pub(super) fn admit_holder(&mut self, index: usize, peer: Rank) -> Result<Descriptor> {
        let link = self.links.get_mut(peer).expect("the peer has a link");
        link.check_alive()?;
        let Region { memory, role, generation, element, holders, .. } =
            &mut self.regions.table[index];
        let writable = memory.is_writable() && !matches!(role, Role::Message { .. });
        let locator = match holders.iter().find(|holder| holder.peer == peer) {
            Some(holder) => holder.locator,
            None => {
                let locator = self.transports[link.transport].register(
                    peer,
                    memory.extent(0, memory.len()),
                    writable,
                )?;
                let control = link.neighbour.as_ref().map(|neighbour| neighbour.theirs.clone());
                let slot = link.regions.insert(index);
                holders.push(Holder { peer, slot, locator, control, is_lost: false });
                locator
            }
        };
        let id = RegionId { index: index as u64, generation: *generation };
        Ok(Descriptor {
            id,
            locator,
            len: memory.len() as u64,
            element: *element,
            writable: writable.into(),
        })
    }

    /// `peer` is known to have stopped using a region.
    pub(super) fn drop_holder(&mut self, index: usize, peer: Rank) {
        self.drop_holders(index, |holder| holder.peer == peer);
    }

    fn drop_holders(&mut self, index: usize, mut is_done: impl FnMut(&Holder) -> bool) {
        self.regions.table[index].holders.retain(|holder| {
            let is_done = is_done(holder);
            if let Some(link) = self.links.get_mut(holder.peer).filter(|_| is_done) {
                link.regions.remove(holder.slot);
                if let Some(transport) = self.transports.get_mut(link.transport) {
                    transport.deregister(holder.peer, holder.locator);
                }
            }
            !is_done
        });
    }

    /// Ends the region of a message whose receiver has said that it has finished.
    pub(super) fn take_back_message(&mut self, index: usize) -> Raw {
        self.regions.control.withdraw_unused(index);
        self.drop_holders(index, |_| true);
        // SAFETY: the receiver was its only holder, and has stopped.
        unsafe { self.regions.table.remove(index).memory.reclaim() }
    }

    /// Tells `peer` of a region ahead of its asking. That only saves a round trip, so it is left
    /// undone rather than pile up behind a peer that is not reading.
    pub(crate) fn grant(&mut self, region: RegionId, peer: Rank) -> Result<()> {
        let link = self.reach(peer)?;
        if link.outbox.control.len() + link.grants.len() >= MOST_QUEUED_GRANTS {
            return Ok(());
        }
        if matches!(link.status, Status::Open) {
            let region = self.admit_holder(region.index as usize, peer)?;
            self.post(peer, wire::Grant { region });
        } else {
            link.grants.push(region);
        }
        Ok(())
    }

    pub(super) fn on_attach(&mut self, peer: Rank, attach: wire::Attach) {
        let wire::Attach { op, region } = attach;
        match self.offer(region, peer) {
            Ok(region) => self.post(peer, wire::Attached { op, region }),
            Err(status) => self.post(peer, wire::Answer { op, status }),
        }
    }

    /// Admits `peer` to a public region, or gives the status to refuse it with.
    pub(super) fn offer(
        &mut self,
        id: RegionId,
        peer: Rank,
    ) -> std::result::Result<Descriptor, u64> {
        self.regions
            .live(id)
            .filter(|region| matches!(region.role, Role::Public))
            .ok_or(status::REVOKED)?;
        self.admit_holder(id.index as usize, peer).map_err(|error| {
            rma_core::log!(warn, rank = self.rank, peer, %error, "cannot share a region");
            status::LIMIT
        })
    }

    pub(crate) fn start_revoke(&mut self, region: RegionId) -> OpId {
        let id = self.ops.insert(Op::new(
            Work::Revoke { retired: None, is_implicit: false },
            None,
            None,
        ));
        self.end_region(region.index as usize, Some(id), Ok(()));
        id
    }

    /// Starts to take a region back. When that is done, `op` completes with the memory and `result`.
    pub(super) fn end_region(&mut self, index: usize, op: Option<OpId>, result: Result<()>) {
        self.regions.control.withdraw(index);
        let region = &mut self.regions.table[index];
        region.ending = Some((op, result));
        match region.role {
            Role::Public => {
                let id = RegionId { index: index as u64, generation: region.generation };
                for peer in region.holders.iter().map(|holder| holder.peer).collect::<Vec<_>>() {
                    self.post(peer, wire::Revoke { region: id });
                }
            }
            // Its holder has not heard of it.
            Role::Message { is_announced: false } => self.drop_holders(index, |_| true),
            Role::Message { .. } | Role::Lease { .. } => {}
        }
        if self.finish_region_if_free(index) {
            self.regions.watched.push(index);
            self.kick(Kick::IfAsleep);
        }
    }

    pub(super) fn on_drained(&mut self, peer: Rank, id: RegionId) {
        let index = id.index as usize;
        if self
            .regions
            .table
            .get(index)
            .is_some_and(|r| r.generation == id.generation && r.ending.is_some())
        {
            self.drop_holders(index, |holder| holder.peer == peer && holder.control.is_none());
            self.finish_region_if_free(index);
        }
    }

    pub(super) fn recheck_hazards(&mut self) {
        for index in self.regions.watched.clone() {
            if self.regions.watched.contains(&index) && !self.finish_region_if_free(index) {
                self.regions.watched.retain(|&watched| watched != index);
            }
        }
    }

    /// A lost peer has parted, or the transports have been dropped.
    pub(super) fn recheck_lingering(&mut self) {
        let mut next = 0;
        while let Some(&index) = self.regions.lingering.range(next..).next() {
            next = index + 1;
            self.finish_region_if_free(index);
        }
    }

    fn is_parting(&self, peer: Rank) -> bool {
        let guests = &self.links.get(peer).expect("a holder has a link").guests;
        let network = self.transports.get(NETWORK);
        network.is_some_and(|via| guests.iter().chain([&peer]).any(|&lane| via.is_parting(lane)))
    }

    /// Returns whether the region is left waiting for a hazard slot.
    fn finish_region_if_free(&mut self, index: usize) -> bool {
        let generation = self.regions.table[index].generation;
        self.drop_holders(index, |holder| {
            holder.control.as_ref().is_some_and(|control| !control.is_using(generation))
        });
        let Region { holders, is_haunted, is_haunted_in_place, .. } = &self.regions.table[index];
        if holders.iter().any(|holder| !holder.is_lost) {
            return holders.iter().any(|holder| !holder.is_lost && holder.control.is_some());
        }
        if holders.iter().any(|holder| self.is_parting(holder.peer)) {
            self.regions.lingering.insert(index);
            return false;
        }
        let is_reachable = *is_haunted || !holders.is_empty();
        let is_entered =
            *is_haunted_in_place || holders.iter().any(|holder| holder.control.is_some());
        self.drop_holders(index, |_| true);
        if is_entered {
            // Nobody reads a lease that has ended, so it needs none of this wait.
            if !matches!(self.regions.table[index].role, Role::Lease { .. }) {
                fence_all_processes();
            }
            self.evict_lost();
        }
        self.regions.lingering.remove(&index);
        self.regions.watched.retain(|&watched| watched != index);
        let Region { memory, ending, .. } = self.regions.table.remove(index);
        let (op, result) = ending.expect("only an ending region is finished");
        let (buffer, lent) = match is_reachable {
            // SAFETY: the generation is withdrawn, and every holder has stopped or has died. A chunk
            // that a window's handle keeps is not used once its region has ended (W2).
            false => (Some(unsafe { memory.reclaim() }), None),
            true => (None, Some(memory)),
        };
        rma_core::log!(debug, rank = self.rank, index, retired = is_reachable, "region ended");
        let Some(id) = op else {
            // Only a lease ends so. Its room must be free before the peer's next request is looked at.
            drop(buffer);
            return false;
        };
        self.ops[id].buffer = buffer;
        if let Work::Revoke { retired, .. } = &mut self.ops[id].work {
            *retired = lent;
        }
        self.complete(id, result);
        false
    }

    /// Keeps of a lost connection only whether it may still reach each region, so that one which outlives
    /// many does not grow. One that maps us, or has said `Closing`, enters no public region again.
    pub(super) fn forget_holder(&mut self, peer: Rank) {
        let link = self.link(peer);
        let (has_stopped, held) = (link.is_closing, std::mem::take(&mut link.regions));
        for (_, index) in held {
            let region = &mut self.regions.table[index];
            let place = region.holders.iter().position(|holder| holder.peer == peer);
            let Holder { control, .. } = region.holders.remove(place.expect("it holds the region"));
            let is_inside = control.as_ref().map(|control| control.is_using(region.generation));
            region.is_haunted |= is_inside.unwrap_or(!has_stopped);
            region.is_haunted_in_place |= is_inside == Some(true);
        }
    }

    /// Whether a thread of `peer` is inside a region of ours that has not been retired.
    pub(super) fn is_inside_a_region(&self, peer: Rank) -> bool {
        self.links.get(peer).into_iter().flat_map(|link| &link.regions).any(|(_, &index)| {
            let Region { holders, generation, .. } = &self.regions.table[index];
            let mut controls =
                holders.iter().filter(|it| it.peer == peer).filter_map(|it| it.control.as_ref());
            controls.any(|control| control.is_using(*generation))
        })
    }

    /// Takes back the leases of a lost peer, and stops waiting for it.
    pub(super) fn lose_holder(&mut self, peer: Rank, is_silent: bool) {
        let held: Vec<usize> = self.link(peer).regions.iter().map(|(_, &index)| index).collect();
        for &index in &held {
            let holders = self.regions.table[index].holders.iter_mut();
            holders.filter(|holder| holder.peer == peer).for_each(|holder| holder.is_lost = true);
        }
        for index in held {
            if is_silent {
                self.drop_holder(index, peer);
            }
            let region = &self.regions.table[index];
            if region.ending.is_some() {
                self.finish_region_if_free(index);
            } else if matches!(region.role, Role::Lease { .. }) {
                self.end_region(index, None, Ok(()));
            }
        }
    }
}
