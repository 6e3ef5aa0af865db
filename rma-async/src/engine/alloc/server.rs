//! The leases that peers hold of our heap. The server takes no part in dividing them.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::mem::{replace, take};
use std::sync::Arc;
use std::task::Waker;

use rma_core::Rank;
use rma_core::element::Element;
use rma_core::error::{Cause, Checked, ErrorKind, Result, Violation};
use rma_core::holes::Holes;
use rma_core::wire::{self, Descriptor, RegionId, status};

use super::{ALIGN, Alloc, AllocState, LEASE};
use crate::engine::base::{Kick, Link, LinkId};
use crate::engine::region::Role;
use crate::memory::{Account, Fill, Heap, Lent, Raw};

/// A lease is larger than its first block by at most this part of the room that is left, so that
/// mostly empty leases never fill a heap or a quota.
const SURPLUS_SHARES: usize = 16;

#[derive(Default)]
pub(super) struct Server {
    /// The peer has asked for a lease, and may not ask again before the answer.
    is_asked: bool,
    /// The peer has been sent a `Recall`, and has given nothing back since.
    is_recalled: bool,
    /// For each lease, by its index and generation, the offsets that are still the peer's.
    pub(super) undelivered: BTreeMap<(u64, u64), Holes>,
}

/// The peers that have been refused a lease which they could have later.
pub(super) struct Shortage {
    waiters: Vec<Waiter>,
    kick: Waker,
}

struct Waiter {
    peer: Rank,
    least: usize,
    /// The heap's count of frees when there was last no room.
    frees: u64,
    /// The peer's quota has room, so the leases of others are in its way.
    awaits_heap: bool,
}

impl Shortage {
    pub(super) fn new(kick: Waker) -> Self {
        Self { waiters: Vec::new(), kick }
    }
}

/// A request for a lease. It is decided outside the lock, when all that has been released is free.
pub(crate) struct Application {
    peer: Rank,
    least: usize,
    wanted: usize,
    quota: usize,
    account: Account,
    /// The heap's count of frees before any room was looked for, so that no later free is missed.
    frees: u64,
}

impl Application {
    pub(crate) fn allocate(&self, heap: &Arc<Heap>) -> Result<Raw> {
        let Self { peer: rank, least, wanted, quota, ref account, .. } = *self;
        let room = quota.saturating_sub(account.held()) / ALIGN * ALIGN;
        if least > room {
            return Err(Cause::OverQuota { rank, wanted: least, quota: quota as u64 }.into());
        }
        let spare =
            room.min(heap.limit().saturating_sub(heap.used())) / SURPLUS_SHARES / ALIGN * ALIGN;
        let memory = heap
            .allocate(wanted.min(spare).max(least), Fill::Zeros)
            .or_else(|_| heap.allocate(least, Fill::Zeros));
        memory.inspect(|memory| memory.charge(account))
    }
}

impl AllocState {
    #[inline]
    pub(crate) fn has_applications(&self) -> bool {
        !self.applications.is_empty()
    }

    /// Takes a request for at most `most` bytes. [`Alloc::on_memory`] follows.
    pub(crate) fn take_application(&mut self, most: usize) -> Option<Application> {
        self.applications.pop_front_if(|application| application.wanted <= most)
    }

    /// Whether a request of a peer's is being decided.
    pub(crate) fn is_using(&self, link: LinkId) -> bool {
        self.servers[link].is_asked
    }

    #[inline]
    pub(crate) fn is_short(&self) -> bool {
        !self.shortage.waiters.is_empty()
    }
}

impl Alloc<'_> {
    pub(crate) fn set_quota(&mut self, peer: Rank, bytes: usize) {
        let Ok(link) = self.base.connect(peer) else { return };
        link.quota = Some(bytes);
        // What the peer waits for may fit now, or never.
        if self.own.shortage.waiters.extract_if(.., |waiter| waiter.peer == peer).count() > 0 {
            self.base.post(peer, wire::Room { reserved: 0 });
        }
    }

    pub(crate) fn on_lease(&mut self, peer: Rank, lease: wire::Lease) -> Checked {
        let (least, wanted, quota) =
            (lease.least as usize, lease.wanted as usize, self.base.quota_of(peer));
        if self.server(peer).is_asked || !(1..=wanted).contains(&least) {
            return Err(Violation("it asked for a lease out of turn"));
        }
        let frees = self.base.heap.frees(None);
        if let Some(returned) = self.take_dropped_boxes(peer, least) {
            self.base.post(peer, returned);
        } else {
            self.server(peer).is_asked = true;
            let account = self.base.link(peer).account.clone();
            self.own.applications.push_back(Application {
                peer,
                least,
                wanted,
                quota,
                account,
                frees,
            });
            self.base.kick(Kick::Now);
        }
        Ok(())
    }

    /// A lease of `peer` in which dropped boxes have left room for `least` bytes.
    fn lease_with_room(&self, peer: Rank, least: usize) -> Option<RegionId> {
        let leases = self.own.servers[self.base.links.find(peer)?].undelivered.keys();
        let mut ids = leases.map(|&(index, generation)| RegionId { index, generation });
        ids.find(|&id| {
            self.regions.memory_of(id, peer).is_some_and(|memory| memory.has_dropped(least))
        })
    }

    /// Makes that room the peer's again, so that one box which the program keeps does not pin a whole lease.
    fn take_dropped_boxes(&mut self, peer: Rank, least: usize) -> Option<wire::Returned> {
        let lease = self.lease_with_room(peer, least)?;
        let (memory, undelivered) = self.lease_of(peer, lease).ok()?;
        let room = memory.take_dropped(least)?;
        let (offset, len) = (room.start, room.end - room.start);
        memory.zero(offset as usize, len as usize)?;
        // The padding after each box is still in `undelivered`.
        undelivered.take_within(room.clone());
        undelivered.insert(room.clone());
        self.regions().unbar(lease, peer, room);
        Some(wire::Returned { lease, offset, len })
    }

    fn lend(&mut self, peer: Rank, memory: Raw) -> Result<Descriptor> {
        self.regions.reserve()?;
        let mut regions = self.regions();
        let index = regions.export(memory, Element::of::<u8>(), Role::Lease);
        let region =
            regions.admit_holder(index, peer).inspect_err(|_| regions.end_lease(index, peer))?;
        self.server(peer)
            .undelivered
            .entry((region.id.index, region.id.generation))
            .or_default()
            .insert(0..region.len);
        Ok(region)
    }

    pub(crate) fn on_memory(&mut self, application: Application, memory: Result<Raw>) {
        let Application { peer, least, quota, frees, .. } = application;
        self.server(peer).is_asked = false;
        let error = match memory.and_then(|memory| self.lend(peer, memory)) {
            Ok(region) => {
                self.base.post(peer, wire::Leased { region });
                return self.recall_leases();
            }
            Err(error) => error,
        };
        rma_core::log!(debug, rank = self.base.rank, peer, %error, "refused a lease");
        let status = match (error.kind(), error.rank()) {
            (ErrorKind::OutOfMemory, Some(_)) => status::OVER_QUOTA,
            (ErrorKind::OutOfMemory, None) => status::HEAP_FULL,
            _ => status::LIMIT,
        };
        let heap_limit = self.base.heap.limit();
        let ceiling = if status == status::LIMIT { 0 } else { quota.min(heap_limit) };
        self.base.post(
            peer,
            wire::LeaseRefused { status, heap_limit: heap_limit as u64, ceiling: ceiling as u64 },
        );
        if least <= ceiling && quota != self.base.quota_of(peer) {
            self.base.post(peer, wire::Room { reserved: 0 });
        } else if least <= ceiling {
            let waiters = &mut self.own.shortage.waiters;
            match waiters.iter_mut().find(|waiter| waiter.peer == peer) {
                Some(waiter) => waiter.least = waiter.least.min(least),
                None => waiters.push(Waiter { peer, least, frees, awaits_heap: false }),
            }
            self.recall_leases();
            self.announce_room();
        }
    }

    /// While some peer waits for room, asks the peers in its way to keep no empty lease.
    fn recall_leases(&mut self) {
        if !self.own.is_short() {
            return;
        }
        let is_in_the_way = |peer| {
            self.own.shortage.waiters.iter().any(|waiter| waiter.awaits_heap || waiter.peer == peer)
        };
        for peer in
            self.base.links.peers(|_, link| link.account.held() > 0 && is_in_the_way(link.peer))
        {
            if !replace(&mut self.server(peer).is_recalled, true) {
                self.base.post(peer, wire::Recall { reserved: 0 });
            }
        }
    }

    /// Tells the waiting peers if enough has been freed, and has the next free wake the progress task.
    #[cold]
    pub(crate) fn announce_room(&mut self) {
        let (heap, mut is_newly_short) = (&self.base.heap, false);
        let (frees, room) =
            (heap.frees(Some(&self.own.shortage.kick)), heap.limit().saturating_sub(heap.used()));
        let mut waiters = take(&mut self.own.shortage.waiters);
        waiters.retain_mut(|waiter| {
            let Waiter { peer, least, .. } = *waiter;
            if self.base.links.get(peer).is_none_or(Link::is_lost) {
                return false;
            }
            let is_in_quota = least <= self.base.quota_left(peer);
            is_newly_short |= !replace(&mut waiter.awaits_heap, is_in_quota) && is_in_quota;
            let is_due = replace(&mut waiter.frees, frees) != frees
                && (is_in_quota && least <= room || self.lease_with_room(peer, least).is_some());
            if is_due {
                self.base.post(peer, wire::Room { reserved: 0 });
            }
            !is_due
        });
        self.own.shortage.waiters = waiters;
        if is_newly_short {
            self.recall_leases();
        }
    }

    /// A lease of `peer`, and the parts of it that are still the peer's.
    fn lease_of(&mut self, peer: Rank, id: RegionId) -> Checked<(&Lent, &mut Holes)> {
        let undelivered =
            self.own.servers[self.base.id(peer)].undelivered.get_mut(&(id.index, id.generation));
        self.regions
            .memory_of(id, peer)
            .zip(undelivered)
            .ok_or(Violation("it named a lease that it does not hold"))
    }

    pub(crate) fn on_zero(
        &mut self,
        peer: Rank,
        wire::Zero { lease, offset, len }: wire::Zero,
    ) -> Checked {
        let (memory, undelivered) = self.lease_of(peer, lease)?;
        let is_theirs =
            len <= LEASE as u64 && undelivered.contains(offset..offset.saturating_add(len));
        let zeroed = is_theirs.then(|| memory.zero(offset as usize, len as usize)).flatten();
        zeroed.ok_or(Violation("it freed memory that is not its own"))?;
        self.base.post(peer, wire::Zeroed { lease, offset, len });
        Ok(())
    }

    pub(crate) fn on_release(&mut self, peer: Rank, lease: RegionId) -> Checked {
        self.lease_of(peer, lease)?;
        self.regions().end_lease(lease.index as usize, peer);
        let server = self.server(peer);
        server.undelivered.remove(&(lease.index, lease.generation));
        server.is_recalled = false;
        self.recall_leases();
        Ok(())
    }

    /// Takes a delivered block out of its lease, and makes it a message.
    pub(crate) fn on_deliver(&mut self, peer: Rank, deliver: wire::Deliver) -> Checked {
        let wire::Deliver { lease, offset, len, .. } = deliver;
        let (memory, undelivered) = self.lease_of(peer, lease)?;
        if !offset.is_multiple_of(ALIGN as u64)
            || !undelivered.take(offset..offset.saturating_add(len.max(1)))
        {
            return Err(Violation("it delivered memory that is not its own"));
        }
        // SAFETY: the part becomes a `Lent` at once. It has left `undelivered`, so it is not carved or zeroed
        // again while it lives, and the client aims nothing at a block that it has sealed. A lease ends with
        // no operation to give its memory to, so the whole is only dropped.
        let block = Lent::new(unsafe { memory.carve(offset as usize, len as usize) });
        self.messages().on_deliver(peer, deliver, block)
    }
}
