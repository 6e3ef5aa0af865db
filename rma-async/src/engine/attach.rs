//! The origin's side of regions: which of a peer's we may use, and letting go when it asks.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};

use rma_core::Rank;
use rma_core::control::REGIONS;
use rma_core::deferred::Owner;
use rma_core::element::Element;
use rma_core::error::{Cause, Error, Result, Violation, lost};
use rma_core::ops::OpId;
use rma_core::wire::{self, Descriptor, RegionId};

use super::BlockUse;
use super::State;
use super::link::Link;
use super::mail::Report;
use super::op::{Op, Work};
use crate::memory::Mapped;

/// A region of a peer, as we reach it.
pub(crate) struct Attachment {
    pub(crate) mapped: Option<Mapped>,
    /// Transfers of fewer bytes than this are copied inline, if it is mapped.
    pub(crate) inline_limit: usize,
    pub(crate) peer: Rank,
    pub(crate) region: Descriptor,
    /// A lease ends when we say so, and is not among the link's attachments.
    pub(super) is_lease: bool,
    /// Present if the owner relies on us to stop, having no hazard slots to look at.
    users: Option<Arc<Users>>,
    /// Whether it is [a pass](super::windows).
    is_pass: bool,
    /// For a pass: its epoch has ended; an operation has come to the engine.
    is_shut: AtomicBool,
    is_touched: AtomicBool,
    /// Its small puts wait a little, for the end of its epoch to ride on.
    pub(super) holds_puts: bool,
}

pub(super) struct Attached {
    region: Descriptor,
    users: Arc<Users>,
}

/// Counts the moves on a region, in all lanes, and has this bit once it is revoked.
#[derive(Default)]
struct Users(AtomicUsize);
const REVOKED: usize = 1 << (usize::BITS - 1);

impl Users {
    fn is_revoked(&self) -> bool {
        self.0.load(Acquire) >= REVOKED
    }
}

impl Attachment {
    fn revoked(&self) -> Error {
        Cause::Revoked { rank: self.peer }.into()
    }

    pub(super) fn check_attached(&self) -> Result<()> {
        if self.users.as_ref().is_some_and(|users| users.is_revoked()) {
            Err(self.revoked())
        } else {
            Ok(())
        }
    }

    /// What reports the error of an operation on this, or on a `block` of it, beside the flushes.
    ///
    /// Called for every operation that comes to the engine, under the lock of its lane. The flush
    /// that follows a `shut` takes that lock too, so the operation fails `check_open` or is waited for.
    #[inline]
    pub(super) fn owner(&self, block: Option<&BlockUse>) -> Option<Owner> {
        if !self.is_touched.load(Relaxed) {
            self.is_touched.store(true, Relaxed);
        }
        let epoch = || (self.is_pass && !self.is_shut()).then(|| self.as_owner());
        block.map(|block| Owner::Block(block.block())).or_else(epoch)
    }

    pub(super) fn as_owner(&self) -> Owner {
        Owner::Epoch(std::ptr::from_ref(self).addr())
    }

    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        if self.is_shut() { Err(Cause::EpochEnded.into()) } else { Ok(()) }
    }

    /// Whether all that was done through it is over and has succeeded, and nobody can do more.
    #[inline(always)]
    pub(crate) fn is_untouched(this: &Arc<Self>) -> bool {
        let is_last = Arc::strong_count(this) == 1;
        fence(Acquire); // pairs with the drop of the last other handle
        is_last && !this.is_touched.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn is_shut(&self) -> bool {
        self.is_shut.load(Relaxed)
    }

    /// Nothing new starts through it.
    pub(super) fn shut(&self) {
        self.is_shut.store(true, Relaxed);
        self.mapped.iter().for_each(Mapped::shut);
    }

    /// Whether an inline access that began before `shut` may still be going on.
    pub(super) fn is_entered(&self) -> bool {
        self.mapped.as_ref().is_some_and(Mapped::is_entered)
    }

    /// Counts a move, until `leave_attachment`.
    pub(super) fn enter(&self) -> Result<()> {
        let Some(users) = &self.users else { return Ok(()) };
        let entered =
            users.0.fetch_update(AcqRel, Acquire, |count| (count < REVOKED).then(|| count + 1));
        entered.map(drop).map_err(|_| self.revoked())
    }
}

impl Link {
    fn attached(&self, id: RegionId) -> Option<&Attached> {
        self.attachments.get(&id.index).filter(|attached| attached.region.id == id)
    }
}

impl State {
    /// `None` if the memory of `peer` cannot be mapped.
    #[inline(always)]
    pub(super) fn map_region(&mut self, peer: Rank, region: &Descriptor) -> Result<Option<Mapped>> {
        let link = self.link(peer);
        link.check_alive()?;
        let (Some(neighbour), transport) = (link.neighbour.clone(), link.transport) else {
            return Ok(None);
        };
        let memory = self.transports[transport].map(peer, region.locator.key)?;
        let mapped = Mapped::new(neighbour, memory, region);
        mapped.map(Some).ok_or_else(|| lost(peer, "it named memory that it does not have"))
    }

    pub(super) fn reach_region(
        &mut self,
        peer: Rank,
        region: Descriptor,
        is_lease: bool,
    ) -> Result<Arc<Attachment>> {
        let mapped = self.map_region(peer, &region)?;
        let inline_limit = self.settings.offload_threshold;
        let attached = self.link(peer).attached(region.id).filter(|_| mapped.is_none());
        Ok(Arc::new(Attachment {
            users: attached.map(|attached| attached.users.clone()),
            mapped,
            inline_limit,
            peer,
            region,
            is_lease,
            is_pass: false,
            is_shut: false.into(),
            is_touched: false.into(),
            holds_puts: false,
        }))
    }

    pub(super) fn attachment(&mut self, peer: Rank, region: Descriptor) -> Result<Arc<Attachment>> {
        self.reach_region(peer, region, false)
    }

    /// Another attachment to a region that `peer` has granted, unless it has been revoked since.
    pub(super) fn attach_again(
        &mut self,
        peer: Rank,
        region: Descriptor,
        has_riders: bool,
    ) -> Result<Arc<Attachment>> {
        let link = self.link(peer);
        link.check_alive()?;
        link.attached(region.id).ok_or(Cause::Revoked { rank: peer })?;
        let mut new = self.attachment(peer, region)?;
        let pass = Arc::get_mut(&mut new).expect("it is new");
        pass.is_pass = true;
        pass.holds_puts = has_riders && pass.mapped.is_none() && self.settings.coalesces;
        Ok(new)
    }

    /// What the tokens of `rank` carry to tell them from those of other ranks and runs.
    fn incarnation_of(&self, rank: Rank) -> u64 {
        let connection = self.links.get(rank).and_then(|link| link.connection.as_ref());
        connection.map_or(self.incarnation.wrapping_add(rank.into()), |it| it.incarnation)
    }

    pub(crate) fn start_attach(
        &mut self,
        peer: Rank,
        incarnation: u64,
        region: RegionId,
        element: Element,
    ) -> OpId {
        let op = Op::new(Work::Attach { element, found: None }, Some(peer), None);
        if incarnation != self.incarnation_of(peer) {
            return self.fail(op, Cause::ForeignToken { rank: peer }.into());
        }
        let known = match self.admit(peer) {
            Ok(link) => link
                .attached(region)
                .filter(|attached| !attached.users.is_revoked())
                .map(|attached| attached.region),
            Err(error) => return self.fail(op, error),
        };
        let id = self.enqueue(peer, op);
        match known {
            Some(region) => self.finish_attach(peer, id, region),
            None => self.request(peer, wire::Attach { op: id.to_wire(), region }),
        }
        id
    }

    fn finish_attach(&mut self, peer: Rank, id: OpId, region: Descriptor) {
        let attachment = self.attachment(peer, region);
        let Work::Attach { element, found } = &mut self.ops[id].work else {
            unreachable!("it was checked to be one")
        };
        let result = if region.element.fits(*element) {
            attachment.map(|attachment| *found = Some(attachment))
        } else {
            Err(Cause::ElementMismatch { rank: peer, theirs: region.element, ours: *element }
                .into())
        };
        self.complete(id, result);
    }

    pub(super) fn on_attached(
        &mut self,
        peer: Rank,
        attached: wire::Attached,
    ) -> std::result::Result<(), Violation> {
        let is_attach = |&id: &OpId| matches!(self.ops[id].work, Work::Attach { .. });
        let id = self.answered_by(peer, attached.op).filter(is_attach);
        let id = id.ok_or(Violation("it answered an attach that was not asked"))?;
        self.on_grant(peer, attached.region)?;
        self.finish_attach(peer, id, attached.region);
        Ok(())
    }

    pub(super) fn on_grant(
        &mut self,
        peer: Rank,
        region: Descriptor,
    ) -> std::result::Result<(), Violation> {
        if region.id.index >= REGIONS as u64 || region.len > isize::MAX as u64 {
            return Err(Violation("it described an impossible region"));
        }
        let entry = self.link(peer).attachments.entry(region.id.index);
        if entry.or_insert(Attached { region, users: Arc::default() }).region != region {
            return Err(Violation("it replaced a region without revoking it"));
        }
        Ok(())
    }

    pub(super) fn on_revoke(&mut self, peer: Rank, region: RegionId) {
        let attached = self.link(peer).attached(region);
        if attached.is_some_and(|attached| attached.users.0.fetch_or(REVOKED, AcqRel) == 0) {
            self.finish_draining(peer, region);
        }
    }

    pub(super) fn leave_attachment(&mut self, attachment: &Attachment) {
        let (peer, region) = (attachment.peer, attachment.region.id);
        match attachment.users.as_ref().map(|users| users.0.fetch_sub(1, AcqRel) - 1) {
            Some(REVOKED) if self.lane == 0 => self.finish_draining(peer, region),
            Some(REVOKED) => self.report(Report::Drained(peer, region)),
            _ => {}
        }
    }

    pub(super) fn finish_draining(&mut self, peer: Rank, region: RegionId) {
        let link = self.link(peer);
        if link.attachments.remove(&region.index).is_some() && link.neighbour.is_none() {
            self.post(peer, wire::Drained { region });
        }
    }
}
