//! Allocations that the leases in hand cannot serve: they wait for the owner's answer, and then for room.

use rma_core::Rank;
use rma_core::error::{Cause, Error, Result, Violation};
use rma_core::ops::OpId;
use rma_core::queue::Queue;
use rma_core::wire::{self, status};

use super::{Checked, Lessee, size_for};
use crate::engine::State;
use crate::engine::op::{Op, Work};
use crate::engine::send::refusal;

/// Allocations that wait for room, in order. One that does not wait passes them.
#[derive(Default)]
pub(super) struct Parked {
    queue: Queue<OpId>,
    /// The first has left the queue, to ask again.
    retry: Option<OpId>,
    /// The owner has refused, and will say when it is worth asking again.
    is_futile: bool,
    /// The most that the owner could ever lease, as it last said.
    ceiling: usize,
}

impl Parked {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}

impl Lessee {
    pub(in crate::engine) fn is_parked(&self, id: OpId) -> bool {
        self.parked.queue.contains(id)
    }
}

impl State {
    pub(crate) fn start_alloc(&mut self, peer: Rank, len: Result<usize>, waits: bool) -> OpId {
        let work = Work::Alloc { len: *len.as_ref().unwrap_or(&0), waits, placed: None };
        let op = Op::new(work, Some(peer), None);
        if let Err(error) = len.and_then(|_| self.admit(peer)) {
            return self.fail(op, error);
        }
        let id = self.enqueue(peer, op);
        self.link(peer).lessee.waiting.push_back(id);
        self.stir(peer);
        id
    }

    /// Its length, and whether it waits for room.
    fn terms_of(&self, id: OpId) -> (usize, bool) {
        let Work::Alloc { len, waits, .. } = self.ops[id].work else {
            unreachable!("only allocations wait here")
        };
        (len, waits)
    }

    fn try_place(&mut self, peer: Rank, id: OpId) -> bool {
        let (len, waits) = self.terms_of(id);
        let Some(placement) = self.place(peer, len) else { return false };
        self.ops[id].work = Work::Alloc { len, waits, placed: Some(placement.into()) };
        true
    }

    /// Places the waiting allocations in order, and asks for more memory for the first that does not fit.
    #[inline]
    pub(in crate::engine) fn serve_allocs(&mut self, peer: Rank) {
        loop {
            let lessee = &mut self.link(peer).lessee;
            if lessee.asked.is_some() || lessee.scrubbing.total() > 0 {
                return;
            }
            let goes_on = match (lessee.waiting.front(), lessee.parked.queue.front()) {
                (Some(&id), _) => self.serve_waiting(peer, id),
                (None, Some(id)) => self.serve_parked(peer, id),
                (None, None) => false,
            };
            if !goes_on {
                return;
            }
        }
    }

    fn serve_waiting(&mut self, peer: Rank, id: OpId) -> bool {
        let (len, waits) = self.terms_of(id);
        let lessee = &mut self.link(peer).lessee;
        let parked = &mut lessee.parked;
        if waits
            && !parked.is_empty()
            && parked.retry != Some(id)
            && size_for(len) <= parked.ceiling
        {
            lessee.waiting.pop_front();
            parked.queue.push_back(id);
        } else if self.try_place(peer, id) {
            self.link(peer).lessee.waiting.pop_front();
            self.complete(id, Ok(()));
        } else {
            self.ask_for_memory(peer, size_for(len));
            return false;
        }
        true
    }

    fn serve_parked(&mut self, peer: Rank, id: OpId) -> bool {
        let is_placed = self.try_place(peer, id);
        let lessee = &mut self.link(peer).lessee;
        if !is_placed && lessee.parked.is_futile {
            // Room may come of what we have freed, here or at the owner.
            self.release_spare(peer);
            self.scrub(peer, 1);
            return false;
        }
        lessee.parked.queue.pop_front();
        lessee.parked.is_futile = false;
        if is_placed {
            self.complete(id, Ok(()));
        } else {
            lessee.parked.retry = Some(id);
            lessee.waiting.push_back(id);
        }
        true
    }

    pub(in crate::engine) fn on_lease_refused(
        &mut self,
        peer: Rank,
        refused: wire::LeaseRefused,
    ) -> Checked {
        let wire::LeaseRefused { status, heap_limit, ceiling } = refused;
        let is_open = self.refusal.is_none()
            && self.link(peer).check_usable().is_ok()
            && !self.link(peer).is_closing;
        let lessee = &mut self.link(peer).lessee;
        let size =
            lessee.asked.take().ok_or(Violation("it refused a lease that was not asked for"))?;
        let (&id, is_possible) =
            (lessee.waiting.front().expect("it has asked"), size as u64 <= ceiling);
        // Blocks may have been freed while we waited, and now even a few bytes are worth scrubbing.
        if lessee.free.fits(size as u64) || (is_possible && self.scrub(peer, 1)) {
            return Ok(());
        }
        if is_possible && is_open && self.terms_of(id).1 {
            let lessee = &mut self.link(peer).lessee;
            lessee.waiting.pop_front();
            let Parked { queue, retry, .. } = &mut lessee.parked;
            if *retry == Some(id) {
                queue.push_front(id)
            } else {
                queue.push_back(id)
            }
            (lessee.parked.is_futile, lessee.parked.ceiling) = (true, ceiling as usize);
            return Ok(());
        }
        self.fail_first_alloc(peer, |wanted| match status {
            status::OVER_QUOTA if ceiling < heap_limit => {
                Cause::OverQuota { rank: peer, wanted, quota: ceiling }.into()
            }
            status::OVER_QUOTA | status::HEAP_FULL => {
                Cause::PeerHeapFull { rank: peer, wanted, limit: heap_limit }.into()
            }
            other => refusal(peer, other),
        });
        Ok(())
    }

    pub(super) fn fail_first_alloc(&mut self, peer: Rank, error: impl FnOnce(usize) -> Error) {
        if let Some(id) = self.link(peer).lessee.waiting.pop_front() {
            self.complete(id, Err(error(self.terms_of(id).0)));
        }
    }

    pub(in crate::engine) fn on_room(&mut self, peer: Rank) {
        self.link(peer).lessee.parked.is_futile = false;
        self.stir(peer);
    }

    /// One that awaits the owner's answer goes on until that has come.
    pub(in crate::engine) fn cancel_alloc(&mut self, id: OpId) {
        let op = &mut self.ops[id];
        let (Work::Alloc { waits, .. }, Some(peer)) = (&mut op.work, op.peer) else {
            unreachable!("it is one")
        };
        *waits = false;
        let parked = &mut self.link(peer).lessee.parked;
        let was_first = parked.queue.front() == Some(id);
        if parked.queue.remove(id) {
            self.complete(id, Ok(()));
            // The next may ask for less.
            if was_first {
                self.on_room(peer);
            }
        }
    }

    pub(in crate::engine) fn fail_parked_allocs(&mut self, peer: Rank, error: &Error) {
        for id in self.link(peer).lessee.parked.queue.take_all() {
            self.complete(id, Err(error.clone()));
        }
    }
}
