//! The origin's side of remote allocation: next-fit within leased chunks, with no message.
//!
//! A block is handed out zeroed. In a mapped lease we zero it ourselves when it is reused. In any
//! other, freed blocks pile up until the owner is asked to scrub them all at once.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::element::Element;
use rma_core::error::{Cause, Error, Result, Violation};
use rma_core::holes::Holes;
use rma_core::matching::Tag;
use rma_core::ops::OpId;
use rma_core::wire::{self, Descriptor, status};
use slab::Slab;

use super::mail::Report;
use super::op::{Op, Work};
use super::outbox::Busy;
use super::send::refusal;
use super::{Attachment, Engine, State};

/// The size of a lease, unless one block needs more or the owner cannot spare it.
pub(super) const LEASE: usize = 1 << 20;
pub(super) const ALIGN: usize = 64;
/// An address among a peer's leases is a lease's key above this many bits of offset.
const OFFSET_BITS: u32 = 43;

type Checked = std::result::Result<(), Violation>;

#[derive(Default)]
pub(super) struct Lessee {
    free: Holes,
    leases: Slab<Lease>,
    /// An empty lease that is kept, so that allocating and freeing in a loop sends nothing.
    spare: Option<usize>,
    /// Allocations in order. The first is what a lease or a scrub is being asked for.
    waiting: VecDeque<OpId>,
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
    pub(crate) fn try_alloc(&mut self, peer: Rank, len: usize) -> Option<Placement> {
        self.refusal.is_none().then_some(())?;
        self.links.get(peer).filter(|link| link.lessee.waiting.is_empty())?;
        self.place(peer, len)
    }

    fn place(&mut self, peer: Rank, len: usize) -> Option<Placement> {
        let (lessee, size) = (&mut self.link(peer).lessee, size_for(len));
        let address = lessee.free.next_fit(size as u64)?;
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

    pub(crate) fn start_alloc(&mut self, peer: Rank, len: Result<usize>) -> OpId {
        let op = Op::new(
            Work::Alloc { len: *len.as_ref().unwrap_or(&0), placed: None },
            Some(peer),
            None,
        );
        if let Err(error) = len.and_then(|_| self.admit(peer)) {
            return self.fail(op, error);
        }
        let id = self.enqueue(peer, op);
        self.link(peer).lessee.waiting.push_back(id);
        self.stir(peer);
        id
    }

    fn first_waiting(&mut self, peer: Rank) -> Option<(OpId, usize)> {
        let id = *self.link(peer).lessee.waiting.front()?;
        let Work::Alloc { len, .. } = self.ops[id].work else {
            unreachable!("only allocations wait here")
        };
        Some((id, len))
    }

    /// Places the waiting allocations in order, and asks for more memory for the first that does not fit.
    pub(super) fn serve_allocs(&mut self, peer: Rank) {
        while let Some((id, len)) = self.first_waiting(peer) {
            let lessee = &self.link(peer).lessee;
            if lessee.asked.is_some() || lessee.scrubbing.total() > 0 {
                return;
            }
            let Some(placement) = self.place(peer, len) else {
                return self.ask_for_memory(peer, size_for(len));
            };
            self.link(peer).lessee.waiting.pop_front();
            self.ops[id].work = Work::Alloc { len, placed: Some(placement.into()) };
            self.complete(id, Ok(()));
        }
    }

    fn ask_for_memory(&mut self, peer: Rank, least: usize) {
        // A few freed bytes are not worth a round trip that may have to be repeated at once.
        if least <= LEASE && self.scrub(peer, LEASE as u64 / 4) {
            return;
        }
        // It was too small or too used up, and the owner may need the room.
        if let Some(spare) = self.link(peer).lessee.spare.take() {
            self.release_lease(peer, spare);
        }
        self.link(peer).lessee.asked = Some(least);
        self.request(peer, wire::Lease { least: least as u64, wanted: least.max(LEASE) as u64 });
    }

    /// Has the freed blocks scrubbed in each lease that has `enough` of them. Tells whether any had.
    fn scrub(&mut self, peer: Rank, enough: u64) -> bool {
        let link = self.link(peer);
        for (key, lease) in
            link.lessee.leases.iter_mut().filter(|(_, lease)| lease.dirty.total() >= enough)
        {
            link.lessee.spare.take_if(|spare| *spare == key);
            for hole in std::mem::take(&mut lease.dirty).iter() {
                let (offset, len) = (hole.start, hole.end - hole.start);
                lease.users += 1;
                link.lessee.scrubbing.insert(addresses(key, offset as usize, len as usize));
                link.outbox.requests.push_back(
                    wire::Scrub { lease: lease.attachment.region.id, offset, len }.into(),
                );
            }
        }
        let any = link.lessee.scrubbing.total() > 0;
        if any {
            self.stir(peer);
        }
        any
    }

    pub(super) fn on_scrubbed(&mut self, peer: Rank, scrubbed: wire::Scrubbed) -> Checked {
        const UNASKED: Violation = Violation("it scrubbed what was not asked");
        let lessee = &mut self.link(peer).lessee;
        let (key, _) = lessee
            .leases
            .iter()
            .find(|(_, l)| l.attachment.region.id == scrubbed.lease)
            .ok_or(UNASKED)?;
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
        if (len != least && len != least.max(LEASE))
            || len >= 1 << OFFSET_BITS
            || region.writable == 0
        {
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
                });
                lessee.free.insert(addresses(key, 0, len));
                // If a block freed meanwhile serves instead, nothing else would ever give this back.
                self.keep_or_release(peer, key, true);
            }
            Err(error) => {
                self.post(peer, wire::Release { lease: region.id });
                self.fail_first_alloc(peer, |_| error);
            }
        }
        Ok(())
    }

    pub(super) fn on_lease_refused(&mut self, peer: Rank, refused: wire::LeaseRefused) -> Checked {
        self.link(peer)
            .lessee
            .asked
            .take()
            .ok_or(Violation("it refused a lease that was not asked for"))?;
        // Blocks may have been freed while we waited, and now even a few bytes are worth scrubbing.
        let fits = self
            .first_waiting(peer)
            .is_some_and(|(_, len)| self.link(peer).lessee.free.fits(size_for(len) as u64));
        if !fits && !self.scrub(peer, 1) {
            self.fail_first_alloc(peer, |wanted| match refused.status {
                status::HEAP_FULL => {
                    Cause::PeerHeapFull { rank: peer, wanted, limit: refused.heap_limit }.into()
                }
                other => refusal(peer, other),
            });
        }
        Ok(())
    }

    fn fail_first_alloc(&mut self, peer: Rank, error: impl FnOnce(usize) -> Error) {
        if let Some((id, len)) = self.first_waiting(peer) {
            self.link(peer).lessee.waiting.pop_front();
            self.complete(id, Err(error(len)));
        }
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
        let lessee = &mut self.link(peer).lessee;
        // A lost peer has no leases.
        let Some(lease) = lessee.leases.get_mut(key) else { return };
        match delivery {
            Some(id) => self.post(peer, wire::Sealed { op: id.to_wire() }),
            None if lease.attachment.mapped.is_some() => {
                lessee.free.insert(addresses(key, offset, size_for(len)));
            }
            None => _ = lease.dirty.insert(addresses(0, offset, size_for(len))),
        }
        self.leave_lease(peer, key);
    }

    fn leave_lease(&mut self, peer: Rank, key: usize) {
        let lease = &mut self.link(peer).lessee.leases[key];
        lease.users -= 1;
        if lease.users == 0 {
            let is_standard = lease.attachment.region.len == LEASE as u64;
            self.keep_or_release(peer, key, is_standard);
        }
    }

    /// Makes an empty lease the spare, or gives it back.
    fn keep_or_release(&mut self, peer: Rank, key: usize, keep: bool) {
        let surplus = if keep { self.link(peer).lessee.spare.replace(key) } else { Some(key) };
        if let Some(surplus) = surplus {
            self.release_lease(peer, surplus);
        }
    }

    fn release_lease(&mut self, peer: Rank, key: usize) {
        let lessee = &mut self.link(peer).lessee;
        let region = lessee.leases.remove(key).attachment.region;
        lessee.free.take_within(addresses(key, 0, region.len as usize));
        self.post(peer, wire::Release { lease: region.id });
    }

    /// Takes over the program's share of a block, after `check_can_send`.
    pub(crate) fn start_delivery(&mut self, share: BlockUse, tag: Tag, element: Element) -> OpId {
        let block = share.block();
        self.blocks[block].users += 1;
        self.let_go(share);
        let peer = self.blocks[block].peer;
        self.enqueue_message(
            peer,
            Op::new(Work::Deliver { tag, element, block: Some(block) }, Some(peer), None),
        )
    }

    /// Announces a delivery in its turn among the messages. It is sealed when its puts have ended.
    pub(super) fn transmit_delivery(
        &mut self,
        peer: Rank,
        id: OpId,
    ) -> std::result::Result<(), Busy> {
        let Work::Deliver { tag, element, block: Some(block) } = self.ops[id].work else {
            unreachable!("a queued delivery has its block")
        };
        let Block { lease, offset, len, .. } = self.blocks[block];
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
        self.ops[id].work = Work::Deliver { tag, element, block: None };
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
