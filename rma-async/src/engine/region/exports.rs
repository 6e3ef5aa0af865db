//! The owner's table of regions, and who may reach each.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::control;
use rma_core::element::Element;
use rma_core::error::{Cause, Checked, Result};
use rma_core::holes::Holes;
use rma_core::ops::OpId;
use rma_core::transport::Usage;
use rma_core::wire::{self, Descriptor, RegionId, status};
use rma_shm::SharedWords;
use slab::Slab;
use smallvec::SmallVec;

use super::attach::Attachment;
use super::holders::Holder;
use super::{RegionState, Regions};
use crate::engine::base::Base;
use crate::memory::{Chunk, Lent, Raw, Stripes, View};

/// The generation words of the control segment are backed this many at a time.
const BACKING_STEP: usize = 8192;
const MOST_QUEUED_GRANTS: usize = 4096;

pub(super) struct Exports {
    control: SharedWords,
    /// How many generation words are backed.
    backed: usize,
    pub(super) table: Slab<Export>,
    /// Ending regions that a mapped peer is still inside.
    pub(super) watched: Vec<usize>,
    /// Ending regions with a lost holder that does not know yet that it is cut off. If they were retired
    /// now, its put would succeed and be seen by nobody, and its read would end in zeros.
    pub(super) lingering: BTreeSet<usize>,
    /// A keyed hash of a counter makes generations that cannot be guessed from one another.
    keys: RandomState,
    count: u64,
    /// Computed ahead, while an announcement is on its way.
    next_generation: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// The program has exposed it, to whoever has its token.
    Public,
    /// The source of a rendezvous, which only its receiver may read.
    Message { is_announced: bool },
    /// A chunk that one peer allocates from. It ends when that peer is lost.
    Lease,
}

pub(super) struct Export {
    pub(super) memory: Lent,
    pub(super) role: Role,
    pub(super) generation: u64,
    pub(super) element: Element,
    pub(super) holders: SmallVec<[Holder; 1]>,
    /// The boxes that a connection has delivered from this lease, and so may reach no more.
    barred: Option<Box<Holes>>,
    /// A holder whose link has been forgotten, and which may still reach the memory.
    pub(super) forgotten_holder: Option<Rank>,
    /// A peer had the region as a slice when it was withdrawn.
    pub(super) is_pinned: bool,
    /// Set once the region is being taken back: the operation that gets the memory, and its result.
    pub(super) ending: Option<(Option<OpId>, Result<()>)>,
}

impl Export {
    fn is_live(&self, id: RegionId) -> bool {
        self.generation == id.generation && self.ending.is_none()
    }

    pub(super) fn is_writable(&self) -> bool {
        self.memory.is_writable() && !matches!(self.role, Role::Message { .. })
    }
}

impl Exports {
    pub(super) fn new(control: SharedWords) -> Self {
        Self {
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

    fn new_generation(&mut self) -> u64 {
        self.count += 1;
        self.keys.hash_one(self.count).max(1)
    }
}

impl RegionState {
    fn held_by(&self, id: RegionId, peer: Rank) -> Option<&Export> {
        let export = self.exports.table.get(id.index as usize)?;
        (export.is_live(id) && export.holders.iter().any(|holder| holder.peer == peer))
            .then_some(export)
    }

    /// The memory of a live region that `peer` holds.
    pub(crate) fn memory_of(&self, id: RegionId, peer: Rank) -> Option<&Lent> {
        self.held_by(id, peer).map(|export| &export.memory)
    }

    /// The same as a view with the rights of `peer`, through which we apply what it has sent.
    pub(crate) fn view<'a>(&'a self, id: RegionId, peer: Rank, base: &'a Base) -> Option<View<'a>> {
        let export = self.held_by(id, peer)?;
        let stripes =
            Stripes { locks: base.control.locks(base.rank), region: id.index as usize, thread: 0 };
        Some(
            export
                .memory
                .view(Some(stripes))
                .writable_if(export.is_writable())
                .without(export.barred.as_deref().filter(|barred| barred.total() > 0)),
        )
    }

    pub(crate) fn chunk(&self, id: RegionId) -> Chunk {
        self.exports.table[id.index as usize].memory.chunk()
    }

    /// Puts pages behind these bytes of the control segment.
    pub(crate) fn back(&self, bytes: Range<usize>) -> Result<()> {
        self.exports.control.back(bytes)
    }

    pub(crate) fn count(&self, usage: &mut Usage) {
        usage.fds += 1;
        usage.bytes += control::generations_end(self.exports.backed);
    }

    pub(crate) fn len_of(&self, index: usize) -> usize {
        self.exports.table[index].memory.len()
    }

    pub(crate) fn is_in_heap(&self, index: usize) -> bool {
        self.exports.table[index].memory.is_in_heap()
    }

    pub(super) fn live_holder(&self, index: usize) -> Option<Rank> {
        self.exports.table[index]
            .holders
            .iter()
            .find(|holder| !holder.is_lost)
            .map(|holder| holder.peer)
    }

    pub(crate) fn is_announced(&self, index: usize) -> bool {
        self.exports.table[index].role == Role::Message { is_announced: true }
    }

    pub(crate) fn mark_announced(&mut self, index: usize) {
        self.exports.table[index].role = Role::Message { is_announced: true };
        self.exports.next_generation = Some(self.exports.new_generation());
    }

    /// Makes sure that the next [`Regions::export`] has a generation word.
    pub(crate) fn reserve(&mut self) -> Result<()> {
        let Exports { table, backed, control: memory, .. } = &mut self.exports;
        if table.len() == control::REGIONS {
            return Err(Cause::TooManyRegions { limit: control::REGIONS }.into());
        }
        if table.vacant_key() >= *backed {
            memory.back(
                control::generations_end(*backed)..control::generations_end(*backed + BACKING_STEP),
            )?;
            *backed += BACKING_STEP;
        }
        Ok(())
    }
}

impl Regions<'_> {
    /// Adds a region with no holder, after [`RegionState::reserve`], and gives its index.
    #[inline]
    pub(crate) fn export(&mut self, memory: Raw, element: Element, role: Role) -> usize {
        let exports = &mut self.own.exports;
        let generation = exports.next_generation.take().unwrap_or_else(|| exports.new_generation());
        let index = exports.table.insert(Export {
            memory: Lent::new(memory),
            role,
            generation,
            element,
            holders: SmallVec::new(),
            forgotten_holder: None,
            barred: None,
            is_pinned: false,
            ending: None,
        });
        self.base.control.publish(index, generation);
        index
    }

    /// Exposes `memory`, and attaches this rank to it. On failure the memory stays with the caller.
    pub(crate) fn expose(
        &mut self,
        memory: &mut Option<Raw>,
        element: Element,
    ) -> Result<Arc<Attachment>> {
        self.base.check_running()?;
        self.own.reserve()?;
        let index =
            self.export(memory.take().expect("there is memory to expose"), element, Role::Public);
        let region =
            self.admit_holder(index, self.base.rank).expect("the loopback reaches anything");
        Ok(Arc::new(
            self.attachment(self.base.rank, region).expect("the loopback maps what it has shared"),
        ))
    }

    /// Keeps a connection out of a box that it has delivered from `lease`, unless it reaches that by RDMA.
    pub(crate) fn bar(&mut self, lease: RegionId, peer: Rank, range: Range<u64>) -> Checked {
        let Some((barred, key)) = self.bars(lease, peer) else { return Ok(()) };
        barred.insert(range.clone());
        let (link, mut outcome) = (self.base.id(peer), Ok(()));
        self.base
            .links
            .for_each_channel(link, |it| outcome = outcome.and(it.bar(key, range.clone())));
        outcome
    }

    /// Undoes [`Self::bar`] for bytes that are the connection's again.
    pub(crate) fn unbar(&mut self, lease: RegionId, peer: Rank, range: Range<u64>) {
        let Some((barred, key)) = self.bars(lease, peer) else { return };
        barred.take_within(range.clone());
        let link = self.base.id(peer);
        self.base.links.for_each_channel(link, |channel| channel.unbar(key, range.clone()));
    }

    /// What packets may not reach of a connection's lease, and the key by which transfers reach it.
    fn bars(&mut self, lease: RegionId, peer: Rank) -> Option<(&mut Holes, u64)> {
        self.own.held_by(lease, peer).filter(|_| self.base.is_outsider(peer))?;
        let Export { barred, holders, .. } = &mut self.own.exports.table[lease.index as usize];
        Some((barred.get_or_insert_default(), holders[0].locator.key))
    }

    /// Ends the region of a message whose receiver has said that it has finished reading.
    pub(crate) fn take_back_message(&mut self, index: usize) -> Raw {
        self.base.control.withdraw_unused(index);
        self.drop_holders(index, |_| true);
        // SAFETY: the receiver was the region's only holder, and has stopped.
        unsafe { self.own.exports.table.remove(index).memory.reclaim() }
    }

    /// Takes the memory out of the region of a message, unless its receiver reaches that directly. Reads are then refused.
    pub(crate) fn empty_message(&mut self, index: usize) -> Option<Raw> {
        self.drop_holders(index, Holder::is_served);
        let Export { memory, holders, forgotten_holder, .. } = &mut self.own.exports.table[index];
        // SAFETY: we applied every byte for the only holder, which is one no more.
        (holders.is_empty() && forgotten_holder.is_none()).then(|| unsafe { memory.take() })
    }

    /// Tells `peer` of a region before it asks. That only saves a round trip, so it is skipped rather
    /// than pile up behind a peer that is not reading.
    pub(crate) fn grant(&mut self, region: RegionId, peer: Rank) -> Result<()> {
        let link = self.base.reach(peer)?;
        let (is_open, queued) = (link.is_open(), link.outbox.queued_control());
        if queued + self.peer(peer).grants.len() >= MOST_QUEUED_GRANTS {
            return Ok(());
        }
        if is_open {
            let region = self.admit_holder(region.index as usize, peer)?;
            self.base.post(peer, wire::Grant { region });
        } else {
            self.peer(peer).grants.push(region);
        }
        Ok(())
    }

    pub(crate) fn on_connected(&mut self, peer: Rank) {
        for id in take(&mut self.peer(peer).grants) {
            if let Ok(region) = self.offer(id, peer) {
                self.base.post(peer, wire::Grant { region });
            }
        }
    }

    pub(crate) fn on_attach(&mut self, peer: Rank, wire::Attach { op, region }: wire::Attach) {
        match self.offer(region, peer) {
            Ok(region) => self.base.post(peer, wire::Attached { op, region }),
            Err(status) => self.base.post(peer, wire::AttachRefused { op, status }),
        }
    }

    /// Admits `peer` to a public region, or gives the status to refuse it with.
    pub(crate) fn offer(&mut self, id: RegionId, peer: Rank) -> Result<Descriptor, u64> {
        let export = self.own.exports.table.get(id.index as usize);
        export
            .filter(|export| export.is_live(id) && export.role == Role::Public)
            .ok_or(status::REVOKED)?;
        self.admit_holder(id.index as usize, peer).map_err(|error| {
            rma_core::log!(warn, rank = self.base.rank, peer, %error, "cannot share a region");
            status::LIMIT
        })
    }
}
