//! The owner's side of remote allocation: it leases zeroed chunks, and takes no part in dividing them.
#![allow(unsafe_code)]

use rma_core::Rank;
use rma_core::element::Element;
use rma_core::error::{ErrorKind, Result, Violation};
use rma_core::holes::Holes;
use rma_core::wire::{self, RegionId, status};

use super::State;
use super::chores::Need;
use super::lessee::{ALIGN, LEASE};
use super::regions::Role;
use crate::memory::{Lent, Raw};

type Checked<T = ()> = std::result::Result<T, Violation>;

impl State {
    pub(super) fn on_lease(&mut self, peer: Rank, lease: wire::Lease) -> Checked {
        if std::mem::replace(&mut self.link(peer).wants_lease, true) || lease.least > lease.wanted {
            return Err(Violation("it asked for a lease out of turn"));
        }
        self.need_memory(Need::Lease {
            peer,
            least: lease.least as usize,
            wanted: lease.wanted as usize,
        });
        Ok(())
    }

    pub(super) fn on_lease_memory(&mut self, peer: Rank, memory: Result<Raw>) {
        self.link(peer).wants_lease = false;
        let leased = memory.and_then(|memory| {
            self.regions.reserve()?;
            let mut undelivered = Box::<Holes>::default();
            undelivered.insert(0..memory.len() as u64);
            let index =
                self.regions.insert(memory, Element::of::<u8>(), Role::Lease { undelivered });
            self.admit_holder(index, peer).inspect_err(|_| self.end_region(index, None, Ok(())))
        });
        match leased {
            Ok(region) => self.post(peer, wire::Leased { region }),
            Err(error) => {
                tracing::debug!(rank = self.rank, peer, %error, "refused a lease");
                let status = if error.kind() == ErrorKind::OutOfMemory {
                    status::HEAP_FULL
                } else {
                    status::LIMIT
                };
                self.post(
                    peer,
                    wire::LeaseRefused { status, heap_limit: self.heap.limit() as u64 },
                );
            }
        }
    }

    /// A lease of `peer`, and the parts of it that are still the peer's.
    fn lease_of(&mut self, peer: Rank, id: RegionId) -> Checked<(&Lent, &mut Holes)> {
        match self.regions.held_by(id, peer).map(|region| (&region.memory, &mut region.role)) {
            Some((memory, Role::Lease { undelivered })) => Ok((memory, undelivered)),
            _ => Err(Violation("it named a lease that it does not hold")),
        }
    }

    pub(super) fn on_scrub(&mut self, peer: Rank, scrub: wire::Scrub) -> Checked {
        let wire::Scrub { lease, offset, len } = scrub;
        let (memory, undelivered) = self.lease_of(peer, lease)?;
        let is_theirs =
            len <= LEASE as u64 && undelivered.contains(offset..offset.saturating_add(len));
        let zeroed = is_theirs.then(|| memory.zero(offset as usize, len as usize)).flatten();
        zeroed.ok_or(Violation("it freed memory that is not its own"))?;
        self.post(peer, wire::Scrubbed { lease, offset, len });
        Ok(())
    }

    pub(super) fn on_release(&mut self, peer: Rank, lease: RegionId) -> Checked {
        self.lease_of(peer, lease)?;
        self.drop_holder(lease.index as usize, peer);
        self.end_region(lease.index as usize, None, Ok(()));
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
        // or scrubbed again, and the lessee aims nothing at a block that it has sealed. A lease
        // ends with no operation to give its memory to, so the whole is only dropped.
        Ok(Lent::new(unsafe { memory.carve(offset as usize, len as usize) }))
    }
}
