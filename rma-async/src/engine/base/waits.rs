//! The operations that only wait: flushes, and the waits for room in a queue and for a peer's close.
//!
//! With several lanes, a flush or a wait for room is a composite request with one part in each lane.

use rma_core::Rank;
use rma_core::error::{Error, Result};
use rma_core::flush::Flushes;
use rma_core::ops::OpId;

use super::Base;
use super::EARLIER_OPERATIONS;
use super::deferred::Reports;
use super::mail::{BlockUse, Order};
use super::op::{Handler, Op, Part, Service};
use super::pending::{OperationKind, Pending};

/// Which one-sided operations a flush waits for.
#[derive(Clone, Copy)]
pub(crate) enum FlushOf {
    All,
    Peer(Rank),
    /// Those on ranks of the job that have no future. A barrier waits for these.
    Dropped,
}

/// What a one-sided operation holds up until it ends: its place in each flush count, and its block.
pub(super) struct Effects {
    peer_epoch: u64,
    world_epoch: u64,
    dropped_epoch: Option<u64>,
    block: Option<BlockUse>,
}

/// A request that ends with the last of its parts, and with the first of their errors.
pub(crate) struct Composite {
    pub(crate) parts: usize,
    error: Option<Error>,
}

impl Composite {
    pub(crate) fn new(parts: usize) -> Self {
        Self { parts, error: None }
    }

    /// Counts the end of a part, and gives the result after the last.
    pub(crate) fn end_part(&mut self, error: Option<Error>) -> Option<Result<()>> {
        self.error = self.error.take().or(error);
        self.parts -= 1;
        (self.parts == 0).then(|| self.error.take().map_or(Ok(()), Err))
    }
}

impl Base {
    /// As `enqueue`, for an operation that flushes wait for and that keeps its `block` allocated.
    pub(crate) fn enqueue_one_sided(
        &mut self,
        op: Op,
        weight: usize,
        block: Option<&BlockUse>,
    ) -> OpId {
        let id = self.ops.insert(op);
        let effects = Effects {
            peer_epoch: self.link(self.peer_of(id)).flushes.begin(),
            world_epoch: self.flushes.begin(),
            dropped_epoch: None,
            block: block.cloned(),
        };
        self.track_as(id, weight, Some(effects));
        id
    }

    /// Makes barriers wait for `id`, if it is a one-sided operation on a rank of the job.
    pub(super) fn count_as_dropped(&mut self, id: OpId) {
        if let Op { peer: Some(peer), slot: Some(slot), .. } = self.ops[id]
            && peer < self.size
            && let Some(link) = self.links.get_mut(peer)
            && let Some(effects) = &mut link.ops[slot as usize].effects
        {
            effects.dropped_epoch = Some(self.dropped.begin());
        }
    }

    pub(super) fn end_effects(&mut self, peer: Rank, effects: Effects) {
        self.end_in(FlushOf::Peer(peer), effects.peer_epoch);
        self.end_in(FlushOf::All, effects.world_epoch);
        if let Some(epoch) = effects.dropped_epoch {
            self.end_in(FlushOf::Dropped, epoch);
        }
        if let Some(block) = effects.block {
            self.let_go(block);
        }
    }

    #[inline]
    fn end_in(&mut self, scope: FlushOf, epoch: u64) {
        self.flushes_of(scope).end(epoch);
        self.resolve_flushes(scope);
    }

    #[inline]
    fn flushes_of(&mut self, scope: FlushOf) -> &mut Flushes<OpId> {
        match scope {
            FlushOf::All => &mut self.flushes,
            FlushOf::Peer(peer) => &mut self.link(peer).flushes,
            FlushOf::Dropped => &mut self.dropped,
        }
    }

    #[inline]
    fn resolve_flushes(&mut self, scope: FlushOf) {
        while let Some(id) = self.flushes_of(scope).take_flushed() {
            self.complete(id, Ok(()));
        }
    }

    /// Whether this lane has nothing that a flush of `scope` would wait for.
    #[inline]
    pub(crate) fn is_flushed(&mut self, scope: FlushOf) -> bool {
        self.flushes_of(scope).is_idle()
    }

    /// A flush of the program's, which also reports deferred errors.
    pub(crate) fn start_flush(&mut self, peer: Option<Rank>) -> OpId {
        let id = self.flush(peer.map_or(FlushOf::All, FlushOf::Peer));
        self.make_report(id, Reports::Flush)
    }

    pub(crate) fn flush(&mut self, scope: FlushOf) -> OpId {
        let peer = if let FlushOf::Peer(peer) = scope { Some(peer) } else { None };
        let id = self.ops.insert(Op::new(Service::Base, 0, OperationKind::Flush, peer));
        if peer.is_some_and(|peer| self.links.find(peer).is_none()) {
            self.complete(id, Ok(()));
            return id;
        }
        match peer {
            Some(peer) => self.ask_for_answers(peer),
            None => self.ask_all_for_answers(),
        }
        self.flushes_of(scope).flush(id);
        self.resolve_flushes(scope);
        self.in_all_lanes(id, |parent| Order::Flush(parent, scope))
    }

    /// A signal is about to go to `peer`, and asks for no answer unless the queue is filling up.
    pub(crate) fn expect_no_answer(&mut self, peer: Rank) {
        let (limit, link) = (self.settings.queue_limit, self.link(peer));
        link.wants_answers =
            (link.wants_answers && !link.flushes.is_idle()) || 2 * (link.queued + 2) >= limit;
        if !std::mem::replace(&mut link.has_signals, true) {
            self.signalled.push(peer);
        }
    }

    /// Has `peer` answer the signals that it has been sent, and those that follow until none is left.
    #[inline]
    pub(crate) fn ask_for_answers(&mut self, peer: Rank) {
        if let Some(link) =
            self.links.get_mut(peer).filter(|link| link.has_signals && !link.flushes.is_idle())
        {
            link.wants_answers = true;
            self.mark_dirty(peer);
        }
    }

    pub(crate) fn ask_all_for_answers(&mut self) {
        while let Some(peer) = self.signalled.pop() {
            self.ask_for_answers(peer);
            self.link(peer).has_signals = false;
        }
    }

    /// Makes a composite request of `own` and of the part that `order` has each further lane start.
    fn in_all_lanes(&mut self, own: OpId, order: impl FnOnce(OpId) -> Order) -> OpId {
        if self.other_lanes == 0 {
            return own;
        }
        let key = self.composites.insert(Composite::new(self.other_lanes + 1));
        let id = self.ops.insert(Op::new(
            Service::Composite,
            key,
            self.ops[own].kind,
            self.ops[own].peer,
        ));
        self.order(order(id));
        self.adopt(id, own);
        id
    }

    pub(crate) fn end_part(&mut self, id: OpId, error: Option<Error>) {
        let key = self.key(id);
        if let Some(result) = self.composites[key].end_part(error) {
            self.composites.remove(key);
            self.ops[id].service = Service::Base;
            self.complete(id, result);
        }
    }

    /// Waits for room in the queue for `peer`. In a further lane, the wait is a part of `parent`.
    pub(crate) fn start_ready(&mut self, peer: Rank, parent: Option<OpId>) -> OpId {
        let own = self.ops.insert(Op::new(Service::Base, 0, OperationKind::Ready, Some(peer)));
        let limit = self.settings.queue_limit;
        let is_full = self.reach(peer).map(|link| link.queued >= limit);
        let waits = matches!(is_full, Ok(true));
        if !waits {
            self.complete(own, is_full.map(drop));
        }
        let id = self.in_all_lanes(own, |parent| Order::Ready(parent, peer));
        if waits {
            self.ask_for_answers(peer);
            self.link(peer).wants_room.insert(parent.unwrap_or(id), own);
        }
        id
    }

    /// Ends the wait for room `id` in every lane.
    pub(crate) fn cancel_ready(&mut self, id: OpId, peer: Rank) {
        self.order(Order::CancelReady(id, peer));
        if let Some(waiter) = self.links.get_mut(peer).and_then(|link| link.wants_room.remove(&id))
        {
            self.complete(waiter, Ok(()));
        }
    }

    pub(crate) fn start_closed(&mut self, peer: Rank) -> OpId {
        let id = self.ops.insert(Op::new(Service::Base, 0, OperationKind::Closed, Some(peer)));
        if self.links.get(peer).is_some_and(|link| link.is_closing) {
            self.complete(id, Ok(()));
        } else if let Err(error) = self.reach(peer) {
            self.complete(id, Err(error));
        } else {
            self.track(id);
        }
        id
    }

    /// Ends the waits for `peer` to close.
    pub(crate) fn on_peer_closed(&mut self, peer: Rank) {
        for id in self.ops_on(peer) {
            if self.ops[id].kind == OperationKind::Closed {
                self.complete(id, Ok(()));
            }
        }
    }

    /// A live rank on which one-sided operations are unfinished.
    pub(crate) fn busy_peer(&self) -> Option<Rank> {
        self.links
            .iter()
            .find(|link| !link.is_lost() && !link.flushes.is_idle())
            .map(|link| link.peer)
    }
}

impl Handler for &mut Base {
    fn cancel(&mut self, id: OpId) {
        match self.ops[id].kind {
            OperationKind::Ready => self.cancel_ready(id, self.peer_of(id)),
            OperationKind::Closed | OperationKind::Call => self.complete(id, Ok(())),
            _ => {}
        }
    }

    fn fail(&mut self, id: OpId, error: Error) {
        self.complete(id, Err(error));
    }

    fn on_part(&mut self, id: OpId, part: &mut Part) {
        self.end_part(id, part.result.clone().err());
    }

    fn release(&mut self, _key: usize) {}

    fn inspect(&mut self, _id: OpId, pending: &mut Pending) -> Option<&'static str> {
        pending.peer = pending.peer.or_else(|| self.busy_peer());
        Some(match pending.kind {
            OperationKind::Closed => "the peer to close",
            OperationKind::Call => "the peer's clock, to check the deadline of a call",
            _ => EARLIER_OPERATIONS,
        })
    }
}
