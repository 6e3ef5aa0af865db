//! The origin's side of remote allocation: blocks are fitted into leased chunks, with no message.
//!
//! Leases start small and grow with each request, so that a peer that allocates little holds little.
//!
//! A block is handed out zeroed. In a mapped lease we zero it ourselves when it is reused. In any
//! other, freed blocks pile up until the owner is asked to scrub them all at once.

mod idle;
mod waiting;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::deferred::Owner;
use rma_core::element::Element;
use rma_core::error::Violation;
use rma_core::holes::Holes;
use rma_core::matching::Tag;
use rma_core::ops::OpId;
use rma_core::wire::status;
use rma_core::wire::{self, Descriptor};
use slab::Slab;

use super::mail::Report;
use super::op::{Op, Work};
use super::outbox::Busy;
use super::{Attachment, Engine, State};
use crate::{AllocStats, Fit};
pub(super) use idle::IdleCheck;

/// The first lease and the largest, unless one block needs more or the owner cannot spare that much.
const FIRST_LEASE: usize = 4 << 10;
pub(super) const LEASE: usize = 1 << 20;
const GROWTH: usize = 4;
pub(super) const ALIGN: usize = 64;
/// An address among a peer's leases is a lease's key above this many bits of offset.
const OFFSET_BITS: u32 = 43;

type Checked = std::result::Result<(), Violation>;

#[derive(Default)]
pub(super) struct Lessee {
    free: Holes,
    leases: Slab<Lease>,
    /// Their keys, by the index of their region.
    keys: BTreeMap<u64, usize>,
    leased: usize,
    blocks: usize,
    /// An empty lease that is kept, so that allocating and freeing in a loop sends nothing.
    spare: Option<usize>,
    /// The spare has been used since the last check for idle leases.
    is_spare_fresh: bool,
    /// The owner wants the next one back.
    is_recalled: bool,
    /// Allocations in order. The first is what a lease or a scrub is being asked for.
    waiting: VecDeque<OpId>,
    parked: waiting::Parked,
    /// The size that was last asked for, or zero after a pause; and the size of the latest lease.
    last_wanted: usize,
    last_granted: usize,
    /// The least size of the lease that has been asked for.
    asked: Option<usize>,
    /// Addresses that the owner is scrubbing.
    scrubbing: Holes,
}

struct Lease {
    attachment: Arc<Attachment>,
    /// Blocks and scrubs that keep it from going back.
    users: usize,
    /// Bytes from this offset on have never been handed out, and so are zero.
    fresh: usize,
    /// Offsets that are freed but not scrubbed.
    dirty: Holes,
    /// Offsets that have been delivered, and that the owner may give back.
    delivered: Holes,
}

pub(super) struct Block {
    peer: Rank,
    lease: usize,
    offset: usize,
    len: usize,
    /// One for its [`BlockUse`], and one for a delivery that has not been announced.
    users: usize,
    /// The delivery that has been announced for it.
    delivery: Option<OpId>,
}

/// The one use of a block that the program's handles and the operations on it share, so that lanes
/// need no lock of the first. Whoever ends up with the last share releases the block.
#[derive(Clone)]
pub(crate) struct BlockUse(Arc<usize>);

impl BlockUse {
    pub(crate) fn new(block: usize) -> Self {
        Self(Arc::new(block))
    }

    #[inline(always)]
    pub(crate) fn block(&self) -> usize {
        *self.0
    }

    /// The same for all its shares, and no other's while one lives.
    #[inline(always)]
    pub(crate) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    #[inline]
    fn into_last(self) -> Option<usize> {
        Arc::into_inner(self.0)
    }
}

impl Engine {
    #[inline]
    pub(crate) fn let_go(&self, block: BlockUse) {
        block.into_last().inspect(|&block| self.lock().release_block(block));
    }
}

pub(crate) struct Placement {
    pub(crate) attachment: Arc<Attachment>,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    pub(crate) block: usize,
}

fn size_for(len: usize) -> usize {
    len.max(1).next_multiple_of(ALIGN)
}

fn addresses(lease: usize, offset: usize, len: usize) -> Range<u64> {
    let start = (lease as u64) << OFFSET_BITS | offset as u64;
    start..start + len as u64
}

impl State {
    /// Allocates from the leases that we hold, unless others are waiting first.
    pub(crate) fn alloc_inline(&mut self, peer: Rank, len: usize) -> Option<Placement> {
        self.refusal.is_none().then_some(())?;
        self.links.get(peer).filter(|link| {
            link.shut.is_none() && link.lessee.waiting.is_empty() && link.lessee.parked.is_empty()
        })?;
        self.place(peer, len)
    }

    fn place(&mut self, peer: Rank, len: usize) -> Option<Placement> {
        let (fit, size) = (self.settings.fit, size_for(len));
        let lessee = &mut self.link(peer).lessee;
        let address = match fit {
            Fit::Next => lessee.free.next_fit(size as u64),
            Fit::Best => lessee.free.best_fit(size as u64),
            Fit::Worst => lessee.free.worst_fit(size as u64),
        }?;
        lessee.blocks += 1;
        let (key, offset) =
            ((address >> OFFSET_BITS) as usize, (address % (1 << OFFSET_BITS)) as usize);
        let lease = &mut lessee.leases[key];
        if let Some(mapped) = lease.attachment.mapped.as_ref().filter(|_| offset < lease.fresh) {
            // This fails only if the peer is gone, and then so does every access to the block.
            mapped.zero(offset, size.min(lease.fresh - offset));
        }
        lease.fresh = lease.fresh.max(offset + size);
        lease.users += 1;
        lessee.spare.take_if(|spare| *spare == key);
        let attachment = lease.attachment.clone();
        let block =
            self.blocks.insert(Block { peer, lease: key, offset, len, users: 1, delivery: None });
        Some(Placement { attachment, offset, len, block })
    }

    pub(crate) fn alloc_stats(&self, peer: Rank) -> AllocStats {
        let Some(link) = self.links.get(peer) else { return AllocStats::default() };
        let Lessee { free, leases, scrubbing, leased, blocks, .. } = &link.lessee;
        let dirty = leases.iter().flat_map(|(key, lease)| {
            lease.dirty.iter().map(move |hole| {
                addresses(key, hole.start as usize, (hole.end - hole.start) as usize)
            })
        });
        // What has yet to be scrubbed is free too, and joins the holes beside it.
        let mut all = Holes::default();
        dirty.chain(scrubbing.iter()).for_each(|hole| _ = all.insert(hole));
        if all.total() > 0 {
            free.iter().for_each(|hole| _ = all.insert(hole));
        }
        let all = if all.total() > 0 { &all } else { free };
        let (free, largest_hole, lent) =
            (all.total() as usize, all.largest() as usize, link.lessor.account.held());
        AllocStats {
            leases: leases.len(),
            leased: *leased,
            blocks: *blocks,
            free,
            largest_hole,
            lent,
        }
    }

    fn ask_for_memory(&mut self, peer: Rank, least: usize) {
        // A few freed bytes are not worth a round trip that may have to be repeated at once.
        let &mut Lessee { last_wanted, last_granted, .. } = &mut self.link(peer).lessee;
        if least <= LEASE
            && last_wanted == LEASE
            && self.scrub(peer, last_granted.min(LEASE) as u64 / 4)
        {
            return;
        }
        // It was too small or too used up, and the owner may need the room.
        self.release_spare(peer);
        let wanted = (last_wanted * GROWTH).max(least).clamp(FIRST_LEASE, LEASE);
        let lessee = &mut self.link(peer).lessee;
        (lessee.asked, lessee.last_wanted) = (Some(least), wanted);
        self.request(peer, wire::Lease { least: least as u64, wanted: least.max(wanted) as u64 });
    }

    /// Has the freed blocks scrubbed in each lease that has `enough` of them. Tells whether any had.
    fn scrub(&mut self, peer: Rank, enough: u64) -> bool {
        let link = self.link(peer);
        for (key, lease) in
            link.lessee.leases.iter_mut().filter(|(_, lease)| lease.dirty.total() >= enough.max(1))
        {
            link.lessee.spare.take_if(|spare| *spare == key);
            for hole in std::mem::take(&mut lease.dirty).iter() {
                let (offset, len) = (hole.start, hole.end - hole.start);
                lease.users += 1;
                link.lessee.scrubbing.insert(addresses(key, offset as usize, len as usize));
                link.outbox.requests.push_back(
                    wire::Zero { lease: lease.attachment.region.id, offset, len }.into(),
                );
            }
        }
        let any = link.lessee.scrubbing.total() > 0;
        if any {
            self.stir(peer);
        }
        any
    }

    pub(super) fn on_scrubbed(&mut self, peer: Rank, scrubbed: wire::Zeroed) -> Checked {
        const UNASKED: Violation = Violation("it scrubbed what was not asked");
        let lessee = &mut self.link(peer).lessee;
        let &key = lessee.keys.get(&scrubbed.lease.index).ok_or(UNASKED)?;
        if scrubbed.offset > LEASE as u64 || scrubbed.len > LEASE as u64 {
            return Err(UNASKED);
        }
        // The answer must be one whole request, since each of those counts as one user.
        let range = addresses(key, scrubbed.offset as usize, scrubbed.len as usize);
        if !lessee.scrubbing.take_hole(range.clone()) {
            return Err(UNASKED);
        }
        lessee.free.insert(range);
        self.leave_lease(peer, key);
        Ok(())
    }

    pub(super) fn on_leased(&mut self, peer: Rank, region: Descriptor) -> Checked {
        let least = self
            .link(peer)
            .lessee
            .asked
            .take()
            .ok_or(Violation("it gave a lease that was not asked for"))?;
        let len = region.len as usize;
        let is_new = !self.link(peer).lessee.keys.contains_key(&region.id.index);
        let is_sized = (least..=least.max(LEASE)).contains(&len)
            && len.is_multiple_of(ALIGN)
            && len < 1 << OFFSET_BITS;
        if !is_new || !is_sized || region.writable == 0 {
            return Err(Violation("it gave a lease other than the one asked for"));
        }
        match self.reach_region(peer, region, true) {
            Ok(attachment) => {
                let lessee = &mut self.link(peer).lessee;
                let key = lessee.leases.insert(Lease {
                    attachment,
                    users: 0,
                    fresh: 0,
                    dirty: Holes::default(),
                    delivered: Holes::default(),
                });
                lessee.free.insert(addresses(key, 0, len));
                lessee.keys.insert(region.id.index, key);
                lessee.leased += len;
                lessee.last_granted = len;
                // If a block freed meanwhile serves instead, nothing else would ever give this back.
                self.keep_as_spare(peer, key);
            }
            Err(error) => {
                self.post(peer, wire::Release { lease: region.id });
                self.fail_first_alloc(peer, |_| error);
            }
        }
        Ok(())
    }

    pub(super) fn on_returned(&mut self, peer: Rank, returned: wire::Returned) -> Checked {
        let wire::Returned { lease: id, offset, len } = returned;
        let Lessee { asked, keys, leases, free, .. } = &mut self.link(peer).lessee;
        let least = asked.take().ok_or(Violation("it gave memory that was not asked for"))?;
        // We may have released the lease meanwhile, and then ask again.
        if let Some(&key) =
            keys.get(&id.index).filter(|&&key| leases[key].attachment.region.id == id)
        {
            if len < least as u64
                || !(offset | len).is_multiple_of(ALIGN as u64)
                || !leases[key].delivered.take(offset..offset.saturating_add(len))
            {
                return Err(Violation("it gave back memory that was not delivered"));
            }
            free.insert(addresses(key, offset as usize, len as usize));
        }
        self.stir(peer);
        Ok(())
    }

    /// Drops a share of a block's use. Any lane may.
    pub(super) fn let_go(&mut self, block: BlockUse) {
        if self.lane > 0 && self.has_mail() {
            return self.report(Report::LetGo(block));
        }
        match block.into_last() {
            Some(block) if self.lane == 0 => self.release_block(block),
            Some(block) => self.report(Report::BlockUnused(block)),
            None => {}
        }
    }

    /// Drops one use of a block. After the last it is freed, or sealed if it is being delivered.
    pub(super) fn release_block(&mut self, block: usize) {
        self.blocks[block].users -= 1;
        if self.blocks[block].users > 0 {
            return;
        }
        let Block { peer, lease: key, offset, len, delivery, .. } = self.blocks.remove(block);
        // A delivery to a peer that is lost has failed already.
        let delivery = delivery.filter(|&id| self.ops.is_unfinished(id));
        let failure = self.deferred.end(Owner::Block(block), delivery);
        // A lost peer has no leases.
        let Some(lessee) = self.links.get_mut(peer).map(|link| &mut link.lessee) else { return };
        let Some(lease) = lessee.leases.get_mut(key) else { return };
        lessee.blocks -= 1;
        match delivery {
            Some(id) => {
                lease.delivered.insert(addresses(0, offset, size_for(len)));
                let status = if failure.is_none() { status::OK } else { status::FAILED };
                self.post(peer, wire::Sealed { op: id.to_wire(), status });
                if let Some(error) = failure {
                    self.complete(id, Err(error));
                }
            }
            None if lease.attachment.mapped.is_some() => {
                lessee.free.insert(addresses(key, offset, size_for(len)));
            }
            None => _ = lease.dirty.insert(addresses(0, offset, size_for(len))),
        }
        self.leave_lease(peer, key);
    }

    fn leave_lease(&mut self, peer: Rank, key: usize) {
        let lessee = &mut self.link(peer).lessee;
        let (lease, is_awaited) = (&mut lessee.leases[key], !lessee.parked.is_empty());
        lease.users -= 1;
        if lease.users == 0 {
            let is_kept = lease.attachment.region.len <= LEASE as u64 && !lessee.is_recalled;
            if is_kept { self.keep_as_spare(peer, key) } else { self.release_lease(peer, key) }
        }
        if is_awaited {
            self.stir(peer);
        }
    }

    fn release_lease(&mut self, peer: Rank, key: usize) {
        let lessee = &mut self.link(peer).lessee;
        let region = lessee.leases.remove(key).attachment.region;
        lessee.free.take_within(addresses(key, 0, region.len as usize));
        lessee.keys.remove(&region.id.index);
        (lessee.leased, lessee.is_recalled) = (lessee.leased - region.len as usize, false);
        self.post(peer, wire::Release { lease: region.id });
    }

    /// Takes over the program's share of a block, after `check_can_send`.
    pub(crate) fn start_delivery(&mut self, share: BlockUse, tag: Tag, element: Element) -> OpId {
        let block = share.block();
        self.blocks[block].users += 1;
        self.let_go(share);
        let Block { peer, len, .. } = self.blocks[block];
        self.enqueue_message(
            peer,
            Op::new(Work::Deliver { tag, element, len, block: Some(block) }, Some(peer), None),
        )
    }

    /// Announces a delivery in its turn among the messages. It is sealed when its puts have ended.
    pub(super) fn transmit_delivery(
        &mut self,
        peer: Rank,
        id: OpId,
    ) -> std::result::Result<(), Busy> {
        let Work::Deliver { tag, element, len, block: Some(block) } = self.ops[id].work else {
            unreachable!("a queued delivery has its block")
        };
        let Block { lease, offset, .. } = self.blocks[block];
        let lease = self.link(peer).lessee.leases[lease].attachment.region.id;
        let deliver = wire::Deliver {
            tag,
            op: id.to_wire(),
            lease,
            offset: offset as u64,
            len: len as u64,
            element,
        };
        self.transmit(peer, deliver.into())?;
        self.link(peer).outbox.message_credit.spend(1);
        self.ops[id].work = Work::Deliver { tag, element, len, block: None };
        self.blocks[block].delivery = Some(id);
        self.release_block(block);
        Ok(())
    }

    pub(super) fn on_sealed_sent(&mut self, sealed: wire::Sealed) {
        if let Some(id) = self.ops.unfinished(sealed.op) {
            self.complete(id, Ok(()));
        }
    }
}
