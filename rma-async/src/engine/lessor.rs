//! The owner's side of remote allocation: it leases zeroed chunks, and takes no part in dividing them.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::task::Waker;

use rma_core::Rank;
use rma_core::element::Element;
use rma_core::error::{Cause, ErrorKind, Result, Violation};
use rma_core::holes::Holes;
use rma_core::wire::{self, RegionId, status};

use super::State;
use super::chores::Need;
use super::lessee::{ALIGN, LEASE};
use super::regions::Role;
use crate::memory::{Account, Fill, Heap, Lent, Raw};

type Checked<T = ()> = std::result::Result<T, Violation>;

/// By default a connection may hold this part of the heap.
const SHARES: usize = 8;
/// A lease is larger than its first block only up to this part of the room that is left, so that
/// leases which are mostly empty never fill a heap or a quota.
const SURPLUS_SHARES: usize = 16;

/// What the owner keeps for one peer.
#[derive(Default)]
pub(super) struct Lessor {
    /// The peer has asked for a lease, and may not ask again before the answer.
    pub(super) is_asked: bool,
    /// If it differs from the default.
    quota: Option<usize>,
    /// Its leases count until they end, and its delivered boxes until they are freed.
    pub(super) account: Account,
    /// It has been sent a `Recall`, and has given nothing back since.
    is_recalled: bool,
}

/// Peers that have been refused a lease which they could have later.
pub(super) struct Shortage {
    waiters: Vec<Waiter>,
    /// Brings the progress task.
    kick: Waker,
}

struct Waiter {
    peer: Rank,
    least: usize,
    /// The heap's count of frees when there was last no room for it.
    frees: u64,
    /// Its quota has room, so the leases of others are in its way.
    awaits_heap: bool,
}

impl Shortage {
    pub(super) fn new(kick: Waker) -> Self {
        Self { waiters: Vec::new(), kick }
    }

    #[inline(always)]
    pub(super) fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }
}

/// A request for a lease, which is decided outside the lock: what has been released by then is free.
pub(crate) struct Application {
    peer: Rank,
    least: usize,
    pub(super) wanted: usize,
    quota: usize,
    account: Account,
}

impl Application {
    pub(super) fn allocate(&self, heap: &Arc<Heap>) -> Result<Raw> {
        let Self { peer: rank, least, wanted, quota, ref account } = *self;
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

impl State {
    fn chosen_quota(&self, peer: Rank) -> Option<usize> {
        self.links.get(peer).and_then(|link| link.lessor.quota).or(self.settings.peer_quota)
    }

    fn quota_of(&self, peer: Rank) -> usize {
        let default = if self.is_outsider(peer) { self.heap.limit() / SHARES } else { usize::MAX };
        self.chosen_quota(peer).unwrap_or(default)
    }

    /// How much more of our memory `peer` may hold.
    pub(crate) fn quota_left(&mut self, peer: Rank) -> usize {
        self.quota_of(peer).saturating_sub(self.link(peer).lessor.account.held())
    }

    /// The default share bounds what a connection holds unasked, so a box that the program has received stops counting.
    pub(super) fn on_box_received(&self, peer: Rank, block: &Raw) {
        if self.is_outsider(peer) && self.chosen_quota(peer).is_none() {
            block.waive_charge();
        }
    }

    pub(crate) fn set_quota(&mut self, peer: Rank, bytes: usize) {
        let Ok(link) = self.connect(peer) else { return };
        link.lessor.quota = Some(bytes);
        // What it waits for may now fit, or never.
        if self.shortage.waiters.extract_if(.., |waiter| waiter.peer == peer).count() > 0 {
            self.post(peer, wire::Room { reserved: 0 });
        }
    }

    pub(super) fn on_lease(&mut self, peer: Rank, lease: wire::Lease) -> Checked {
        let (least, wanted, quota) =
            (lease.least as usize, lease.wanted as usize, self.quota_of(peer));
        let lessor = &mut self.link(peer).lessor;
        if std::mem::replace(&mut lessor.is_asked, true) || !(1..=wanted).contains(&least) {
            return Err(Violation("it asked for a lease out of turn"));
        }
        let account = lessor.account.clone();
        if let Some(returned) = self.take_dropped_boxes(peer, least) {
            self.link(peer).lessor.is_asked = false;
            self.post(peer, returned);
            return Ok(());
        }
        self.need_memory(Need::Lease(Application { peer, least, wanted, quota, account }));
        Ok(())
    }

    /// A lease of `peer` in which the boxes that have been dropped have left room for `least` bytes.
    fn lease_with_room(&self, peer: Rank, least: usize) -> Option<RegionId> {
        let mut held = self.links.get(peer)?.regions.iter();
        held.find_map(|(_, &index)| {
            self.regions.lease_if(index, |memory| memory.has_dropped(least))
        })
    }

    /// Makes that room the peer's again, so that a block which it keeps does not pin a whole lease.
    fn take_dropped_boxes(&mut self, peer: Rank, least: usize) -> Option<wire::Returned> {
        let lease = self.lease_with_room(peer, least)?;
        let (memory, undelivered) = self.lease_of(peer, lease).ok()?;
        let room = memory.take_dropped(least)?;
        let (offset, len) = (room.start, room.end - room.start);
        memory.zero(offset as usize, len as usize)?;
        // The padding after each box has stayed there.
        undelivered.take_within(room.clone());
        undelivered.insert(room);
        Some(wire::Returned { lease, offset, len })
    }

    /// `frees` is the heap's count from before the allocation.
    pub(super) fn on_lease_memory(
        &mut self,
        application: Application,
        memory: Result<Raw>,
        frees: u64,
    ) {
        let Application { peer, least, quota, .. } = application;
        self.link(peer).lessor.is_asked = false;
        let leased = memory.and_then(|memory| {
            self.regions.reserve()?;
            let mut undelivered = Box::<Holes>::default();
            undelivered.insert(0..memory.len() as u64);
            let index =
                self.regions.insert(memory, Element::of::<u8>(), Role::Lease { undelivered });
            self.admit_holder(index, peer).inspect_err(|_| self.end_region(index, None, Ok(())))
        });
        let error = match leased {
            Ok(region) => {
                self.post(peer, wire::Leased { region });
                return self.recall_leases();
            }
            Err(error) => error,
        };
        rma_core::log!(debug, rank = self.rank, peer, %error, "refused a lease");
        let status = match (error.kind(), error.rank()) {
            (ErrorKind::OutOfMemory, Some(_)) => status::OVER_QUOTA,
            (ErrorKind::OutOfMemory, None) => status::HEAP_FULL,
            _ => status::LIMIT,
        };
        let ceiling = if status == status::LIMIT { 0 } else { quota.min(self.heap.limit()) };
        self.post(
            peer,
            wire::LeaseRefused {
                status,
                heap_limit: self.heap.limit() as u64,
                ceiling: ceiling as u64,
            },
        );
        if least <= ceiling && quota != self.quota_of(peer) {
            self.post(peer, wire::Room { reserved: 0 });
        } else if least <= ceiling {
            match self.shortage.waiters.iter_mut().find(|waiter| waiter.peer == peer) {
                Some(waiter) => waiter.least = waiter.least.min(least),
                None => {
                    self.shortage.waiters.push(Waiter { peer, least, frees, awaits_heap: false })
                }
            }
            self.recall_leases();
            self.announce_room();
        }
    }

    /// While some peer waits for room, asks those in its way to keep no empty lease.
    fn recall_leases(&mut self) {
        if !self.shortage.has_waiters() {
            return;
        }
        let waiters = &self.shortage.waiters;
        let holders = self.links.iter_mut().filter_map(|(peer, link)| {
            let is_due = link.lessor.account.held() > 0
                && waiters.iter().any(|waiter| waiter.awaits_heap || waiter.peer == peer)
                && !std::mem::replace(&mut link.lessor.is_recalled, true);
            is_due.then_some(peer)
        });
        for peer in holders.collect::<Vec<_>>() {
            self.post(peer, wire::Recall { reserved: 0 });
        }
    }

    /// Tells those who wait if enough has been freed, and has the next free bring the progress task.
    #[cold]
    pub(super) fn announce_room(&mut self) {
        let frees = self.heap.frees(Some(&self.shortage.kick));
        let room = self.heap.limit().saturating_sub(self.heap.used());
        let mut waiters = std::mem::take(&mut self.shortage.waiters);
        let mut is_newly_short = false;
        waiters.retain_mut(
            |&mut Waiter { peer, least, frees: ref mut seen, ref mut awaits_heap }| {
                if self.links.get(peer).is_none_or(|link| link.is_lost()) {
                    return false;
                }
                let is_in_quota = least <= self.quota_left(peer);
                is_newly_short |= !std::mem::replace(awaits_heap, is_in_quota) && is_in_quota;
                let is_due = std::mem::replace(seen, frees) != frees
                    && (is_in_quota && least <= room
                        || self.lease_with_room(peer, least).is_some());
                if is_due {
                    self.post(peer, wire::Room { reserved: 0 });
                }
                !is_due
            },
        );
        self.shortage.waiters = waiters;
        if is_newly_short {
            self.recall_leases();
        }
    }

    /// A lease of `peer`, and the parts of it that are still the peer's.
    fn lease_of(&mut self, peer: Rank, id: RegionId) -> Checked<(&Lent, &mut Holes)> {
        match self.regions.held_by(id, peer).map(|region| (&region.memory, &mut region.role)) {
            Some((memory, Role::Lease { undelivered })) => Ok((memory, undelivered)),
            _ => Err(Violation("it named a lease that it does not hold")),
        }
    }

    pub(super) fn on_scrub(&mut self, peer: Rank, scrub: wire::Zero) -> Checked {
        let wire::Zero { lease, offset, len } = scrub;
        let (memory, undelivered) = self.lease_of(peer, lease)?;
        let is_theirs =
            len <= LEASE as u64 && undelivered.contains(offset..offset.saturating_add(len));
        let zeroed = is_theirs.then(|| memory.zero(offset as usize, len as usize)).flatten();
        zeroed.ok_or(Violation("it freed memory that is not its own"))?;
        self.post(peer, wire::Zeroed { lease, offset, len });
        Ok(())
    }

    pub(super) fn on_release(&mut self, peer: Rank, lease: RegionId) -> Checked {
        self.lease_of(peer, lease)?;
        self.drop_holder(lease.index as usize, peer);
        self.end_region(lease.index as usize, None, Ok(()));
        self.link(peer).lessor.is_recalled = false;
        self.recall_leases();
        Ok(())
    }

    /// Takes a delivered block out of its lease.
    pub(super) fn carve_lease(&mut self, peer: Rank, deliver: &wire::Deliver) -> Checked<Lent> {
        let wire::Deliver { lease, offset, len, .. } = *deliver;
        let (memory, undelivered) = self.lease_of(peer, lease)?;
        if !offset.is_multiple_of(ALIGN as u64)
            || !undelivered.take(offset..offset.saturating_add(len.max(1)))
        {
            return Err(Violation("it delivered memory that is not its own"));
        }
        // SAFETY: the part becomes a `Lent` at once. It has left `undelivered`, so it is not carved
        // or scrubbed again while it lives, and the lessee aims nothing at a block that it has sealed. A lease
        // ends with no operation to give its memory to, so the whole is only dropped.
        Ok(Lent::new(unsafe { memory.carve(offset as usize, len as usize) }))
    }
}
