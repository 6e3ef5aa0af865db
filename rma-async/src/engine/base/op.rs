//! An operation's life in the table: its start, its completion, and the loss of its future.
//!
//! The table holds what all operations have in common. The rest is a *request*, which the service that
//! started the operation keeps under [`Op::key`].

use std::mem::take;

use rma_core::Rank;
use rma_core::contain::{Contained, contain};
use rma_core::deferred::Owner;
use rma_core::error::{Error, Result};
use rma_core::ops::{Completed, OpId};

use super::Base;
use super::clock::Moment;
use super::deferred::{Errors, Reports};
use super::pending::{OperationKind, Pending};
use super::upcall::Upcall;
use super::waits::Effects;
use crate::memory::{Lent, Raw};

/// Names the service that holds an operation's request.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Service {
    /// The operation has no request.
    #[default]
    Base,
    Composite,
    Region,
    Rma,
    Message,
    Alloc,
    Pipe,
    Collective,
    Window,
    Connection,
    Shutdown,
}

/// What the driver asks of a service about that service's own operations.
pub(crate) trait Handler {
    /// The future of an unfinished operation has been dropped. By default the operation goes on.
    fn cancel(&mut self, _id: OpId) {}

    /// The program wants an unfinished operation to end soon, and to give back its buffer. By default it goes on.
    fn abort(&mut self, _id: OpId) {}

    /// After an abort, the program gives up an unfinished operation, and wants its own memory out of use. Returns
    /// the operation that ends once it is, unless it is so now. By default the operation has no such memory.
    fn recall(&mut self, _id: OpId) -> Option<OpId> {
        None
    }

    /// The link of a [tracked](Base::track) operation is lost.
    fn fail(&mut self, id: OpId, error: Error);

    /// An operation that `id` has [adopted](Base::adopt) has ended.
    fn on_part(&mut self, _id: OpId, _part: &mut Part) {}

    /// Frees a request whose future has its result.
    fn release(&mut self, key: usize);

    /// Frees a request that no future will claim, and undoes whatever it has gained.
    fn discard(&mut self, op: &mut Op, _result: &Result<()>) {
        self.release(op.key());
    }

    /// Says what an unfinished operation waits for, and corrects `pending`. `None` hides the operation.
    fn inspect(&mut self, id: OpId, pending: &mut Pending) -> Option<&'static str>;
}

/// An adopted operation that has ended. The driver frees its buffer unless the parent takes it.
pub(crate) struct Part {
    pub(crate) op: Op,
    pub(crate) result: Result<()>,
}

pub(crate) struct Op {
    pub(crate) service: Service,
    pub(crate) key: u32,
    pub(crate) kind: OperationKind,
    pub(crate) peer: Option<Rank>,
    /// The program's buffer, while no transfer or region has it.
    pub(crate) buffer: Option<Raw>,
    /// Takes the place of `buffer` if a lost peer may still reach the memory.
    pub(crate) retired: Option<Box<Lent>>,
    pub(crate) errors: Errors,
    pub(crate) reports: Reports,
    /// The epoch or box that also reports this operation's error.
    pub(crate) owner: Option<Owner>,
    /// How many flushes had started before this operation.
    pub(crate) flushes: u64,
    pub(crate) parent: Option<OpId>,
    /// The operation's place in its link's table, if it is tracked.
    pub(crate) slot: Option<u32>,
    pub(crate) started: Moment,
    pub(crate) span: Option<Box<Contained<tracing::Span>>>,
}

/// What a link keeps for each operation that its loss must find.
pub(super) struct Tracked {
    pub(super) id: OpId,
    /// How many operations it counts as against the queue limit.
    weight: usize,
    pub(super) effects: Option<Effects>,
}

impl Op {
    #[inline]
    pub(crate) fn new(
        service: Service,
        key: usize,
        kind: OperationKind,
        peer: Option<Rank>,
    ) -> Self {
        let span = tracing::level_enabled!(tracing::Level::TRACE).then(|| open_span(kind, peer));
        Self {
            service,
            key: key as u32,
            kind,
            peer,
            started: Moment::now(),
            span,
            ..Self::default()
        }
    }

    #[inline]
    pub(crate) fn key(&self) -> usize {
        self.key as usize
    }
}

impl Default for Op {
    #[inline]
    fn default() -> Self {
        Self {
            service: Service::Base,
            key: 0,
            kind: OperationKind::Flush,
            peer: None,
            buffer: None,
            retired: None,
            errors: Errors::Ignored,
            reports: Reports::Nothing,
            owner: None,
            flushes: u64::MAX,
            parent: None,
            slot: None,
            started: Moment::default(),
            span: None,
        }
    }
}

#[cold]
fn open_span(kind: OperationKind, peer: Option<Rank>) -> Box<Contained<tracing::Span>> {
    let span = contain(|| tracing::trace_span!("operation", %kind, peer));
    Box::new(Contained::new(span.unwrap_or_else(tracing::Span::none)))
}

impl Base {
    #[inline]
    pub(crate) fn key(&self, id: OpId) -> usize {
        self.ops[id].key()
    }

    /// The peer of an operation that is aimed at one.
    pub(crate) fn peer_of(&self, id: OpId) -> Rank {
        self.ops[id].peer.expect("the operation has a peer")
    }

    /// Enters an operation that has failed at the call, so that a flush gets the error if its future is dropped.
    #[cold]
    pub(crate) fn fail(&mut self, op: Op, error: Error) -> OpId {
        let id = self.ops.insert(op);
        self.complete(id, Err(error));
        id
    }

    /// The unfinished operation of `service` that `peer` names in an answer, if it was aimed at that peer.
    pub(crate) fn answered_by(&self, peer: Rank, service: Service, wire: u64) -> Option<OpId> {
        self.ops
            .unfinished(wire)
            .filter(|&id| (self.ops[id].peer, self.ops[id].service) == (Some(peer), service))
    }

    /// Enters an operation that counts against the queue limit of its peer. [`Self::admit`] has found room.
    #[inline]
    pub(crate) fn enqueue(&mut self, op: Op) -> OpId {
        let id = self.ops.insert(op);
        self.track_as(id, 1, None);
        id
    }

    /// Lets the loss of its peer find `id`.
    pub(crate) fn track(&mut self, id: OpId) {
        self.track_as(id, 0, None);
    }

    #[inline]
    pub(super) fn track_as(&mut self, id: OpId, weight: usize, effects: Option<Effects>) {
        let link = self.link(self.peer_of(id));
        link.queued += weight;
        self.ops[id].slot = Some(link.ops.insert(Tracked { id, weight, effects }) as u32);
    }

    /// The tracked operations on `peer`.
    pub(crate) fn ops_on(&mut self, peer: Rank) -> Vec<OpId> {
        self.link(peer).ops.iter().map(|(_, tracked)| tracked.id).collect()
    }

    #[inline]
    pub(crate) fn complete(&mut self, id: OpId, result: Result<()>) {
        match self.ops[id].slot {
            Some(slot) => self.complete_tracked(id, slot, result),
            None => self.resolve(id, result),
        }
    }

    #[inline]
    fn resolve(&mut self, id: OpId, result: Result<()>) {
        if let Err(error) = &result {
            self.on_failure(id, error);
        }
        match self.ops.complete(id, result) {
            Completed::Awaited(None) => {}
            Completed::Awaited(waker) => self.wake(waker),
            Completed::Orphaned(op, result) => {
                let op = take(op);
                self.orphan(id, op, result);
            }
        }
    }

    fn complete_tracked(&mut self, id: OpId, slot: u32, result: Result<()>) {
        let (peer, limit) = (self.peer_of(id), self.settings.queue_limit);
        self.resolve(id, result);
        let link = self.link(peer);
        let Tracked { weight, effects, .. } = link.ops.remove(slot as usize);
        link.queued -= weight;
        let is_shut = link.shut.is_some();
        // A batch may have taken the queue past the limit.
        if !link.wants_room.is_empty() && link.queued < limit {
            let room = link.check_alive();
            for waiter in take(&mut link.wants_room).into_values() {
                self.resolve(waiter, room.clone());
            }
        }
        if let Some(effects) = effects {
            self.end_effects(peer, effects);
        }
        if is_shut {
            self.mark_dirty(peer);
        }
    }

    /// Gives up the future of `id`. Returns true if the operation is unfinished.
    pub(crate) fn abandon(&mut self, id: OpId) -> bool {
        match self.ops.abandon(id) {
            Completed::Orphaned(op, result) => {
                let op = take(op);
                self.orphan(id, op, result);
                false
            }
            Completed::Awaited(waker) => {
                self.drop_waker(waker);
                self.count_as_dropped(id);
                true
            }
        }
    }

    /// Makes a new operation a part of `parent`, which may be in another lane. A part has no future.
    pub(crate) fn adopt(&mut self, parent: OpId, part: OpId) {
        self.ops[part].parent = Some(parent);
        self.abandon(part);
    }

    #[inline(never)]
    fn orphan(&mut self, id: OpId, op: Op, result: Result<()>) {
        if let Err(error) = &result {
            self.keep_error(id, &op, error);
        }
        self.upcall(Upcall::Orphaned(Part { op, result }));
    }
}
