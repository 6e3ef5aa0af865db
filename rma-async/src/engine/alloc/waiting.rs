//! Allocations that the leases in hand cannot serve. They wait for the server's answer, and then for room.

use rma_core::Rank;
use rma_core::error::{Cause, Checked, Error, Result, Violation};
use rma_core::ops::OpId;
use rma_core::queue::Queue;
use rma_core::wire::{self, status};

use super::client::{Client, size_for};
use super::{Alloc, AllocRequest};
use crate::engine::base::{LinkId, Op, OperationKind, Service, refusal};

/// The allocations that wait for room, in order. An allocation that does not wait passes them.
#[derive(Default)]
pub(super) struct Parked {
    queue: Queue<OpId>,
    /// The first has left the queue to ask again.
    retry: Option<OpId>,
    /// The server has refused, and will say when it is worth asking again.
    is_futile: bool,
    /// The most that the server could ever lease, as it last said.
    ceiling: usize,
}

impl Parked {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn contains(&self, id: OpId) -> bool {
        self.queue.contains(id)
    }
}

impl Alloc<'_> {
    pub(crate) fn start_alloc(&mut self, peer: Rank, len: Result<usize>, waits: bool) -> OpId {
        let key = self.own.requests.insert(AllocRequest::Alloc {
            len: *len.as_ref().unwrap_or(&0),
            waits,
            placed: None,
        });
        let op = Op::new(Service::Alloc, key, OperationKind::Alloc, Some(peer));
        if let Err(error) = len.and_then(|_| self.base.admit(peer)) {
            return self.base.fail(op, error);
        }
        let id = self.base.enqueue(op);
        self.client(peer).waiting.push_back(id);
        self.base.mark_dirty(peer);
        id
    }

    /// The length of an allocation, and whether it waits for room.
    fn terms_of(&mut self, id: OpId) -> (usize, bool) {
        let AllocRequest::Alloc { len, waits, .. } = *self.request(id) else {
            unreachable!("only allocations wait here")
        };
        (len, waits)
    }

    fn try_place(&mut self, peer: Rank, id: OpId) -> bool {
        let (len, waits) = self.terms_of(id);
        let Some(placement) = self.place(peer, len) else { return false };
        *self.request(id) = AllocRequest::Alloc { len, waits, placed: Some(placement) };
        true
    }

    /// Places the waiting allocations in order, and asks for more memory for the first that does not fit.
    #[inline]
    pub(crate) fn serve(&mut self, link: LinkId) {
        loop {
            let (peer, client) = (self.base.links[link].peer, &self.own.clients[link]);
            let goes_on = match (client.waiting.front(), client.parked.queue.front()) {
                _ if client.asked.is_some() || client.zeroing.total() > 0 => false,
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
        let ((len, waits), Client { parked, waiting, .. }) = (self.terms_of(id), self.client(peer));
        if waits
            && !parked.is_empty()
            && parked.retry != Some(id)
            && size_for(len) <= parked.ceiling
        {
            waiting.pop_front();
            parked.queue.push_back(id);
        } else if self.try_place(peer, id) {
            self.client(peer).waiting.pop_front();
            self.base.complete(id, Ok(()));
        } else {
            self.ask_for_memory(peer, size_for(len));
            return false;
        }
        true
    }

    fn serve_parked(&mut self, peer: Rank, id: OpId) -> bool {
        let (is_placed, Client { parked, waiting, .. }) =
            (self.try_place(peer, id), self.client(peer));
        if !is_placed && parked.is_futile {
            // What we have freed may make room, here or at the server.
            self.release_spare(peer);
            self.zero_freed(peer, 1);
            return false;
        }
        parked.queue.pop_front();
        parked.is_futile = false;
        if is_placed {
            self.base.complete(id, Ok(()));
        } else {
            parked.retry = Some(id);
            waiting.push_back(id);
        }
        true
    }

    pub(crate) fn on_lease_refused(&mut self, peer: Rank, refused: wire::LeaseRefused) -> Checked {
        let wire::LeaseRefused { status, heap_limit, ceiling } = refused;
        let is_open = self.base.reach(peer).is_ok_and(|link| !link.is_closing);
        let client = self.client(peer);
        let size =
            client.asked.take().ok_or(Violation("it refused a lease that was not asked for"))?;
        let (&id, is_possible) =
            (client.waiting.front().expect("an allocation has asked"), size as u64 <= ceiling);
        // Blocks may have been freed while we waited, and now even a few bytes are worth zeroing.
        if client.free.fits(size as u64) || (is_possible && self.zero_freed(peer, 1)) {
            return Ok(());
        }
        if is_possible && is_open && self.terms_of(id).1 {
            let Client { waiting, parked, .. } = self.client(peer);
            waiting.pop_front();
            if parked.retry == Some(id) {
                parked.queue.push_front(id)
            } else {
                parked.queue.push_back(id)
            }
            (parked.is_futile, parked.ceiling) = (true, ceiling as usize);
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
        if let Some(id) = self.client(peer).waiting.pop_front() {
            let error = error(self.terms_of(id).0);
            self.base.complete(id, Err(error));
        }
    }

    pub(crate) fn on_room(&mut self, peer: Rank) {
        self.client(peer).parked.is_futile = false;
        self.base.mark_dirty(peer);
    }

    /// Ends a cancelled allocation that waits for room. One that awaits the server's answer goes on until that has come.
    pub(super) fn stop_waiting(&mut self, id: OpId) {
        let peer = self.base.peer_of(id);
        let queue = &mut self.client(peer).parked.queue;
        let was_first = queue.front() == Some(id);
        if queue.remove(id) {
            self.base.complete(id, Ok(()));
        }
        // The next allocation may ask for less.
        if was_first {
            self.on_room(peer);
        }
    }

    pub(crate) fn fail_parked(&mut self, peer: Rank, error: &Error) {
        self.client(peer)
            .parked
            .queue
            .take_all()
            .for_each(|id| self.base.complete(id, Err(error.clone())));
    }
}
