//! The origin's side of regions: which of a peer's we may use, and letting go when the owner revokes one.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};

use rma_core::deferred::Owner;
use rma_core::element::Element;
use rma_core::error::{Cause, Checked, Error, Result, Violation, lost};
use rma_core::layout::Shape;
use rma_core::ops::OpId;
use rma_core::transport::Locator;
use rma_core::wire::{self, Descriptor, RegionId, access, paging};
use rma_core::{Rank, control};

use super::{RegionRequest, Regions};
use crate::engine::base::{BlockUse, Op, OperationKind, Report, Service, refusal};
use crate::memory::Mapped;

/// How we reach one region of one peer.
pub(crate) enum Access {
    /// We copy through a mapping.
    Mapped(Mapped),
    /// The transport reads and writes the memory in place. If the region is scattered, the locator is that of its pool.
    Rdma(Locator, Option<Arc<Shape>>),
    /// The transport streams long runs in place, and the owner's applies them. The rest goes in packets.
    Streamed(Locator),
    /// We send packets, which the owner applies.
    Frames,
}

/// A region of a peer, as we reach it.
pub(crate) struct Attachment {
    pub(crate) access: Access,
    /// Transfers of fewer bytes than this are copied at the call, if the region is mapped.
    pub(crate) inline_limit: usize,
    pub(crate) peer: Rank,
    pub(crate) region: Descriptor,
    /// A lease ends only when we release it, so it is never revoked.
    pub(crate) is_lease: bool,
    /// Present if the region is public and not mapped, so that only a frame tells us of a revoke.
    users: Option<Arc<Users>>,
    /// The attachment is the handle of a window's epoch, and the epoch reports its errors.
    pub(crate) is_epoch: bool,
    /// The epoch has ended.
    is_shut: AtomicBool,
    /// An operation on the attachment has entered the engine.
    is_touched: AtomicBool,
    /// Small puts wait for the next poll, so that the end of the epoch can piggyback on them.
    pub(crate) holds_puts: bool,
    /// The start and the end of the bytes that the owner keeps to itself in this epoch. The start is `WHOLE` if there are none.
    interior: [AtomicU64; 2],
}

const WHOLE: u64 = u64::MAX;

pub(super) struct Attached {
    region: Descriptor,
    users: Arc<Users>,
}

/// Counts the transfers on a region in all lanes, and has the bit `REVOKED` once it is revoked.
#[derive(Default)]
struct Users(AtomicUsize);

const REVOKED: usize = 1 << (usize::BITS - 1);

impl Users {
    fn is_revoked(&self) -> bool {
        self.0.load(Acquire) >= REVOKED
    }
}

impl Attachment {
    #[inline(always)]
    pub(crate) fn mapped(&self) -> Option<&Mapped> {
        if let Access::Mapped(mapped) = &self.access { Some(mapped) } else { None }
    }

    /// Whether the region is a set of pages.
    pub(crate) fn is_pages(&self) -> bool {
        self.region.paging != paging::NONE
    }

    fn revoked(&self) -> Error {
        Cause::Revoked { rank: self.peer }.into()
    }

    pub(crate) fn check_attached(&self) -> Result<()> {
        if self.users.as_ref().is_some_and(|users| users.is_revoked()) {
            Err(self.revoked())
        } else {
            Ok(())
        }
    }

    /// The epoch or box that reports the error of an operation on this attachment, or on a `block` of it.
    ///
    /// Every operation that enters the engine calls this under the lock of its lane. The flush that
    /// follows a `shut` takes that lock too, so the operation either fails `check_open` or is waited for.
    #[inline]
    pub(crate) fn owner(&self, block: Option<&BlockUse>) -> Option<Owner> {
        if !self.is_touched.load(Relaxed) {
            self.is_touched.store(true, Relaxed);
        }
        let epoch = || (self.is_epoch && self.check_open().is_ok()).then(|| self.as_owner());
        block.map(|block| Owner::Block(block.block())).or_else(epoch)
    }

    pub(crate) fn as_owner(&self) -> Owner {
        Owner::Epoch(std::ptr::from_ref(self).addr())
    }

    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        if self.is_shut.load(Relaxed) { Err(Cause::EpochEnded.into()) } else { Ok(()) }
    }

    /// Whether every access through the attachment has succeeded, and nobody else can start another.
    #[inline]
    pub(crate) fn is_untouched(this: &Arc<Self>) -> bool {
        let is_last = Arc::strong_count(this) == 1;
        fence(Acquire); // pairs with the drop of the last other handle
        is_last && !this.is_touched.load(Relaxed)
    }

    /// Call this under the lock, before an epoch gives out its handle.
    #[inline]
    pub(crate) fn set_interior(&self, interior: Option<[u64; 2]>) {
        let bounds = interior.map_or([WHOLE, 0], |[start, end]| [start.min(WHOLE - 1), end]);
        self.interior.iter().zip(bounds).for_each(|(word, bound)| word.store(bound, Relaxed));
    }

    #[inline]
    pub(crate) fn interior(&self) -> Option<[usize; 2]> {
        let [start, end] = self.interior.each_ref().map(|word| word.load(Relaxed));
        (start != WHOLE).then_some([start as usize, end as usize])
    }

    /// Refuses new accesses, because the epoch has ended.
    pub(crate) fn shut(&self) {
        self.is_shut.store(true, Relaxed);
        self.mapped().inspect(|mapped| mapped.shut());
    }

    /// Whether an inline access that began before `shut` may still be going on.
    pub(crate) fn is_entered(&self) -> bool {
        self.mapped().is_some_and(Mapped::is_entered)
    }

    /// Counts a transfer until [`Regions::leave_attachment`].
    pub(crate) fn enter(&self) -> Result<()> {
        let Some(users) = &self.users else { return Ok(()) };
        let entered =
            users.0.fetch_update(AcqRel, Acquire, |count| (count < REVOKED).then(|| count + 1));
        entered.map(drop).map_err(|_| self.revoked())
    }
}

impl Regions<'_> {
    fn attached(&mut self, peer: Rank, id: RegionId) -> Option<&Attached> {
        self.peer(peer).attachments.get(&id.index).filter(|attached| attached.region.id == id)
    }

    /// Prepares the access that the owner has chosen for `region`.
    #[inline]
    pub(crate) fn access(&mut self, peer: Rank, region: &Descriptor) -> Result<Access> {
        let (link, links) = (self.base.id(peer), &mut self.base.links);
        links[link].check_alive()?;
        let access = match (region.access, links[link].neighbour.clone(), links.mapping(link)) {
            (access::MAPPED, Some(neighbour), Some(mapping)) => {
                Mapped::new(neighbour, mapping.map(peer, region.locator.key)?, region)
                    .map(Access::Mapped)
            }
            (access::RDMA, ..) => {
                let pages = match region.paging {
                    paging::TABLE => self.own.peers[link].tables.of(region).map(Some),
                    _ => Some(None),
                };
                let rdma = links.rdma(link).filter(|rdma| !rdma.is_streamed());
                rdma.and(pages).map(|pages| Access::Rdma(region.locator, pages))
            }
            (access::STREAMED, ..) => (links.rdma(link).filter(|rdma| rdma.is_streamed()))
                .map(|_| Access::Streamed(region.locator)),
            (access::FRAMES, ..) => Some(Access::Frames),
            _ => None,
        };
        access.ok_or_else(|| lost(peer, "it named memory that it does not have"))
    }

    pub(crate) fn attachment(&mut self, peer: Rank, region: Descriptor) -> Result<Attachment> {
        let access = self.access(peer, &region)?;
        let attached = self.attached(peer, region.id).filter(|_| region.access != access::MAPPED);
        Ok(Attachment {
            users: attached.map(|attached| attached.users.clone()),
            access,
            inline_limit: self.base.settings.offload_threshold,
            peer,
            region,
            is_lease: false,
            is_epoch: false,
            is_shut: false.into(),
            is_touched: false.into(),
            holds_puts: false,
            interior: [WHOLE, 0].map(Into::into),
        })
    }

    /// A further attachment to a region that `peer` has granted, unless it has been revoked since.
    pub(crate) fn attach_again(&mut self, peer: Rank, region: Descriptor) -> Result<Attachment> {
        self.base.link(peer).check_alive()?;
        self.attached(peer, region.id).ok_or(Cause::Revoked { rank: peer })?;
        self.attachment(peer, region)
    }

    pub(crate) fn start_attach(
        &mut self,
        peer: Rank,
        incarnation: u64,
        region: RegionId,
        element: Element,
    ) -> OpId {
        let key = self.own.requests.insert(RegionRequest::Attach { element, found: None });
        let op = Op::new(Service::Region, key, OperationKind::Attach, Some(peer));
        if incarnation != self.base.incarnation_of(peer) {
            return self.base.fail(op, Cause::ForeignToken { rank: peer }.into());
        }
        if let Err(error) = self.base.admit(peer) {
            return self.base.fail(op, error);
        }
        let id = self.base.enqueue(op);
        match self.attached(peer, region).filter(|attached| !attached.users.is_revoked()) {
            Some(&Attached { region, .. }) => self.finish_attach(peer, id, region),
            None => self.base.request(peer, wire::Attach { op: id.to_wire(), region }),
        }
        id
    }

    fn finish_attach(&mut self, peer: Rank, id: OpId, region: Descriptor) {
        let attachment = self.attachment(peer, region);
        let RegionRequest::Attach { element, found } = self.request(id) else {
            unreachable!("a revoke has no peer")
        };
        let result = match region.element.fits(*element) {
            true => attachment.map(|attachment| *found = Some(Arc::new(attachment))),
            false => {
                Err(Cause::ElementMismatch { rank: peer, theirs: region.element, ours: *element }
                    .into())
            }
        };
        self.base.complete(id, result);
    }

    /// The result of an attach that has succeeded.
    pub(crate) fn take_attachment(&mut self, id: OpId) -> Option<Arc<Attachment>> {
        if let RegionRequest::Attach { found, .. } = self.request(id) { found.take() } else { None }
    }

    /// The owner has answered the attach `op`, with a region or with the status of its refusal.
    pub(crate) fn on_attached(
        &mut self,
        peer: Rank,
        op: u64,
        answer: Result<Descriptor, u64>,
    ) -> Checked {
        let id = self.base.answered_by(peer, Service::Region, op);
        let id = id.ok_or(Violation("it answered an attach that was not asked"))?;
        match answer {
            Ok(region) => {
                self.on_grant(peer, region)?;
                self.finish_attach(peer, id, region);
            }
            Err(status) => self.base.complete(id, Err(refusal(peer, status))),
        }
        Ok(())
    }

    pub(crate) fn on_grant(&mut self, peer: Rank, region: Descriptor) -> Checked {
        if region.id.index >= control::REGIONS as u64 || region.len > isize::MAX as u64 {
            return Err(Violation("it described an impossible region"));
        }
        let entry = self.peer(peer).attachments.entry(region.id.index);
        if entry.or_insert(Attached { region, users: Arc::default() }).region != region {
            return Err(Violation("it replaced a region without revoking it"));
        }
        Ok(())
    }

    /// Only with RDMA does the owner wait for our transfers. Otherwise it refuses what is left of them.
    pub(crate) fn on_revoke(&mut self, peer: Rank, id: RegionId) {
        self.peer(peer).tables.remove(id);
        let Some(&Attached { region, ref users }) = self.attached(peer, id) else { return };
        if users.0.fetch_or(REVOKED, AcqRel) == 0 || region.access != access::RDMA {
            self.finish_draining(peer, id);
        } else {
            self.base.ask_for_answers(peer);
        }
        if region.access == access::STREAMED {
            let link = self.base.id(peer);
            self.base.links.for_each_channel(link, |it| it.on_revoked(region.locator.key));
        }
    }

    pub(crate) fn leave_attachment(&mut self, attachment: &Attachment) {
        let (peer, region) = (attachment.peer, attachment.region.id);
        match attachment.users.as_ref().map(|users| users.0.fetch_sub(1, AcqRel) - 1) {
            Some(REVOKED) if self.base.lane == 0 => self.finish_draining(peer, region),
            Some(REVOKED) => self.base.report(Report::Drained(peer, region)),
            _ => {}
        }
    }

    /// Forgets a revoked region, and tells its owner if that is waiting.
    pub(crate) fn finish_draining(&mut self, peer: Rank, region: RegionId) {
        let Some(is_awaited) =
            self.attached(peer, region).map(|it| it.region.access == access::RDMA)
        else {
            return;
        };
        self.peer(peer).attachments.remove(&region.index);
        if is_awaited {
            self.base.post(peer, wire::Drained { region });
        }
    }
}
