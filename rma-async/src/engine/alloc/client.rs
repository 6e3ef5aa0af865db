//! The leases that we hold of a peer, and fitting blocks into them.
//!
//! Leases start small and grow with each request, so a peer that allocates little holds little. A block
//! is handed out zeroed. In a mapped lease we zero it ourselves when it is reused. In any other, freed
//! blocks pile up until the server is asked to zero them all at once.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rma_core::Rank;
use rma_core::error::{Checked, Violation};
use rma_core::holes::Holes;
use rma_core::ops::OpId;
use rma_core::wire::{self, Descriptor};
use slab::Slab;

use super::blocks::Block;
use super::stats::AllocStats;
use super::waiting::Parked;
use super::{ALIGN, Alloc, LEASE, Placement};
use crate::engine::base::Kick;
use crate::engine::region::Attachment;
use crate::settings::Fit;

const FIRST_LEASE: usize = 4 << 10;
const GROWTH: usize = 4;
/// An address among a peer's leases is the key of a lease, above this many bits of offset.
const OFFSET_BITS: u32 = 43;
/// A spare lease goes back when it has lain unused from one check to the next.
const IDLE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Client {
    pub(super) free: Holes,
    pub(super) leases: Slab<Lease>,
    /// The keys of the leases, by the index of their region.
    keys: BTreeMap<u64, usize>,
    leased: usize,
    pub(super) blocks: usize,
    /// An empty lease that is kept, so that allocating and freeing in a loop sends nothing.
    spare: Option<usize>,
    /// The spare has been used since the last check for idle leases.
    is_spare_fresh: bool,
    /// The server wants the next empty lease back.
    is_recalled: bool,
    /// The allocations in order. A lease or a zeroing is being asked for the first.
    pub(super) waiting: VecDeque<OpId>,
    pub(super) parked: Parked,
    /// The size that was last asked for, or zero after a pause, and the size of the latest lease.
    last_wanted: usize,
    last_granted: usize,
    /// The least size of the lease that has been asked for.
    pub(super) asked: Option<usize>,
    /// The addresses that the server is zeroing.
    pub(super) zeroing: Holes,
}

pub(super) struct Lease {
    pub(super) attachment: Arc<Attachment>,
    /// How many blocks and zeroings keep the lease from going back.
    users: usize,
    /// The bytes from this offset on have never been handed out, and so are zero.
    fresh: usize,
    /// The offsets that are freed but not zeroed.
    pub(super) dirty: Holes,
    /// The offsets that have been delivered, and that the server may give back.
    pub(super) delivered: Holes,
}

pub(super) fn size_for(len: usize) -> usize {
    len.max(1).next_multiple_of(ALIGN)
}

pub(super) fn addresses(lease: usize, offset: usize, len: usize) -> Range<u64> {
    let start = (lease as u64) << OFFSET_BITS | offset as u64;
    start..start + len as u64
}

impl Alloc<'_> {
    /// Allocates from the leases that we hold, unless other allocations are waiting.
    pub(crate) fn alloc_inline(&mut self, peer: Rank, len: usize) -> Option<Placement> {
        let link = self.base.links.find(peer)?;
        let Client { waiting, parked, .. } = &self.own.clients[link];
        let is_open = self.base.refusal.is_none() && self.base.links[link].shut.is_none();
        (is_open && waiting.is_empty() && parked.is_empty()).then(|| self.place(peer, len))?
    }

    pub(super) fn place(&mut self, peer: Rank, len: usize) -> Option<Placement> {
        let (fit, size, client) = (self.base.settings.fit, size_for(len), self.client(peer));
        let address = match fit {
            Fit::Next => client.free.next_fit(size as u64),
            Fit::Best => client.free.best_fit(size as u64),
            Fit::Worst => client.free.worst_fit(size as u64),
        }?;
        client.blocks += 1;
        let (key, offset) =
            ((address >> OFFSET_BITS) as usize, (address % (1 << OFFSET_BITS)) as usize);
        let lease = &mut client.leases[key];
        if let Some(mapped) = lease.attachment.mapped().filter(|_| offset < lease.fresh) {
            // This fails only if the peer is gone, and then so does every access to the block.
            mapped.zero(offset, size.min(lease.fresh - offset));
        }
        lease.fresh = lease.fresh.max(offset + size);
        lease.users += 1;
        client.spare.take_if(|spare| *spare == key);
        let attachment = lease.attachment.clone();
        let block = self.own.blocks.insert(Block {
            peer,
            lease: key,
            offset,
            len,
            users: 1,
            delivery: None,
        });
        Some(Placement { attachment, offset, len, block })
    }

    pub(crate) fn stats(&self, peer: Rank) -> AllocStats {
        let Some(link) = self.base.links.find(peer) else { return AllocStats::default() };
        let Client { free, leases, zeroing, leased, blocks, .. } = &self.own.clients[link];
        let dirty = leases.iter().flat_map(|(key, lease)| {
            lease.dirty.iter().map(move |hole| {
                addresses(key, hole.start as usize, (hole.end - hole.start) as usize)
            })
        });
        // Bytes that wait to be zeroed are free too, and join the holes beside them.
        let mut all = Holes::default();
        dirty.chain(zeroing.iter()).for_each(|hole| _ = all.insert(hole));
        if all.total() > 0 {
            free.iter().for_each(|hole| _ = all.insert(hole));
        }
        let all = if all.total() > 0 { &all } else { free };
        let (free, largest_hole, lent) =
            (all.total() as usize, all.largest() as usize, self.base.links[link].account.held());
        AllocStats {
            leases: leases.len(),
            leased: *leased,
            blocks: *blocks,
            free,
            largest_hole,
            lent,
        }
    }

    pub(super) fn ask_for_memory(&mut self, peer: Rank, least: usize) {
        let &mut Client { last_wanted, last_granted, .. } = self.client(peer);
        // A few freed bytes are not worth a round trip that may have to be repeated at once.
        if least <= LEASE
            && last_wanted == LEASE
            && self.zero_freed(peer, last_granted.min(LEASE) as u64 / 4)
        {
            return;
        }
        // The spare was too small or too used up, and the server may need the room.
        self.release_spare(peer);
        let wanted = (last_wanted * GROWTH).max(least).clamp(FIRST_LEASE, LEASE);
        let client = self.client(peer);
        (client.asked, client.last_wanted) = (Some(least), wanted);
        self.base
            .request(peer, wire::Lease { least: least as u64, wanted: least.max(wanted) as u64 });
    }

    /// Has the server zero the freed blocks of each lease with `enough` freed bytes. Returns true if any zeroing is under way.
    pub(super) fn zero_freed(&mut self, peer: Rank, enough: u64) -> bool {
        let client = &mut self.own.clients[self.base.id(peer)];
        for (key, lease) in
            client.leases.iter_mut().filter(|(_, lease)| lease.dirty.total() >= enough.max(1))
        {
            client.spare.take_if(|spare| *spare == key);
            for hole in take(&mut lease.dirty).iter() {
                let (offset, len) = (hole.start, hole.end - hole.start);
                lease.users += 1;
                client.zeroing.insert(addresses(key, offset as usize, len as usize));
                self.base
                    .request(peer, wire::Zero { lease: lease.attachment.region.id, offset, len });
            }
        }
        client.zeroing.total() > 0
    }

    pub(crate) fn on_zeroed(
        &mut self,
        peer: Rank,
        wire::Zeroed { lease, offset, len }: wire::Zeroed,
    ) -> Checked {
        const UNASKED: Violation = Violation("it zeroed what was not asked");
        let client = self.client(peer);
        let &key = client
            .keys
            .get(&lease.index)
            .filter(|_| offset.max(len) <= LEASE as u64)
            .ok_or(UNASKED)?;
        // The answer must cover one whole request, since each request counts as one user.
        let range = addresses(key, offset as usize, len as usize);
        client.zeroing.take_hole(range.clone()).then_some(()).ok_or(UNASKED)?;
        client.free.insert(range);
        self.leave_lease(peer, key);
        Ok(())
    }

    pub(crate) fn on_leased(&mut self, peer: Rank, region: Descriptor) -> Checked {
        let (client, len) = (self.client(peer), region.len as usize);
        let least =
            client.asked.take().ok_or(Violation("it gave a lease that was not asked for"))?;
        let is_sized = (least..=least.max(LEASE)).contains(&len)
            && len.is_multiple_of(ALIGN)
            && len < 1 << OFFSET_BITS;
        if client.keys.contains_key(&region.id.index) || !is_sized || region.writable == 0 {
            return Err(Violation("it gave a lease other than the one asked for"));
        }
        match self.regions().attachment(peer, region) {
            Ok(mut attachment) => {
                attachment.is_lease = true;
                let (client, (users, fresh, dirty, delivered)) =
                    (self.client(peer), Default::default());
                let key = client.leases.insert(Lease {
                    attachment: attachment.into(),
                    users,
                    fresh,
                    dirty,
                    delivered,
                });
                client.free.insert(addresses(key, 0, len));
                client.keys.insert(region.id.index, key);
                (client.leased, client.last_granted) = (client.leased + len, len);
                // If a block that was freed meanwhile serves instead, nothing else would give this lease back.
                self.keep_as_spare(peer, key);
            }
            Err(error) => {
                self.base.post(peer, wire::Release { lease: region.id });
                self.fail_first_alloc(peer, |_| error);
            }
        }
        Ok(())
    }

    pub(crate) fn on_returned(
        &mut self,
        peer: Rank,
        wire::Returned { lease, offset, len }: wire::Returned,
    ) -> Checked {
        let Client { asked, keys, leases, free, .. } = self.client(peer);
        let least = asked.take().ok_or(Violation("it gave memory that was not asked for"))?;
        // If we have released the lease meanwhile, we ask again.
        if let Some(&key) =
            keys.get(&lease.index).filter(|&&key| leases[key].attachment.region.id == lease)
        {
            let is_sized = len >= least as u64 && (offset | len).is_multiple_of(ALIGN as u64);
            if !is_sized || !leases[key].delivered.take(offset..offset.saturating_add(len)) {
                return Err(Violation("it gave back memory that was not delivered"));
            }
            free.insert(addresses(key, offset as usize, len as usize));
        }
        Ok(())
    }

    /// A block or a zeroing no longer uses a lease.
    pub(super) fn leave_lease(&mut self, peer: Rank, key: usize) {
        let client = self.client(peer);
        let (lease, is_awaited) = (&mut client.leases[key], !client.parked.is_empty());
        lease.users -= 1;
        if lease.users == 0 {
            let is_kept = lease.attachment.region.len <= LEASE as u64 && !client.is_recalled;
            if is_kept { self.keep_as_spare(peer, key) } else { self.release_lease(peer, key) }
        }
        if is_awaited {
            self.base.mark_dirty(peer);
        }
    }

    fn release_lease(&mut self, peer: Rank, key: usize) {
        let client = self.client(peer);
        let region = client.leases.remove(key).attachment.region;
        client.free.take_within(addresses(key, 0, region.len as usize));
        client.keys.remove(&region.id.index);
        (client.leased, client.is_recalled) = (client.leased - region.len as usize, false);
        self.base.post(peer, wire::Release { lease: region.id });
    }

    fn keep_as_spare(&mut self, peer: Rank, key: usize) {
        self.client(peer).is_spare_fresh = true;
        if let Some(surplus) = self.client(peer).spare.replace(key) {
            self.release_lease(peer, surplus);
        }
        if self.own.has_clock && self.own.idle_check.is_none() {
            self.own.idle_check = Some(Instant::now() + IDLE_INTERVAL);
            self.base.kick(Kick::IfAsleep);
        }
    }

    pub(super) fn release_spare(&mut self, peer: Rank) {
        if let Some(spare) = self.client(peer).spare.take() {
            self.release_lease(peer, spare);
        }
    }

    pub(crate) fn on_recall(&mut self, peer: Rank) {
        let client = self.client(peer);
        (client.is_recalled, client.last_wanted) = (true, 0);
        // A new lease is the spare until the allocation that asked for it is placed.
        if client.waiting.is_empty() {
            self.release_spare(peer);
        }
    }

    pub(crate) fn return_idle_leases(&mut self) {
        if self.own.idle_check.take_if(|due| *due <= Instant::now()).is_none() {
            return;
        }
        for peer in self.base.links.peers(|link, _| self.own.clients[link].spare.is_some()) {
            if take(&mut self.client(peer).is_spare_fresh) {
                self.own.idle_check = Some(Instant::now() + IDLE_INTERVAL);
            } else {
                self.client(peer).last_wanted = 0;
                self.release_spare(peer);
            }
        }
    }
}
