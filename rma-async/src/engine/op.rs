//! An operation's life in the table: its start, its completion, and the loss of its future.

use std::sync::Arc;

use rma_core::Rank;
use rma_core::contain::{Contained, contain};
use rma_core::deferred::Owner;
use rma_core::element::Element;
use rma_core::error::{Error, Result};
use rma_core::matching::{Tag, world};
use rma_core::ops::{Completed, OpId};

use super::flush::Effects;
use super::joints::{Joint, JointKind};
use super::notify::Notified;
use super::receive::Receive;
use super::windows::WindowWork;
use super::{
    Attachment, Ending, Grant, ListenerId, Opened, PipeId, Placement, SharedLoad, Site, State,
};
use crate::diagnosis::Moment;
use crate::memory::{Chunk, Lent, Raw};

pub(crate) struct Op {
    pub(crate) work: Work,
    pub(super) peer: Option<Rank>,
    /// The program's buffer, while no transfer or region has it.
    pub(crate) buffer: Option<Raw>,
    /// How many operations it counts as against the queue limit, once it is queued.
    pub(super) weight: u32,
    /// Its place among the operations of its peer's link, if the end of that link must find it.
    slot: Option<u32>,
    /// The epoch or box that also reports its error, and how many flushes had started before it.
    pub(super) owner: Option<Owner>,
    pub(super) flushes: u64,
    /// What it is a [part](super::joints) of.
    pub(super) parent: Option<OpId>,
    pub(super) started: Moment,
    span: Option<Box<Contained<tracing::Span>>>,
}

pub(crate) enum Work {
    /// A put, get, accumulate, atomic, or packet of a batch. `value` is an atomic's answer, and `expected` what it was compared with.
    OneSided {
        effects: Option<Effects>,
        step: Step,
        notify: Option<Tag>,
        value: u64,
        expected: u64,
    },
    /// `region` is where the receiver reads it, once it has been announced.
    Send {
        tag: Tag,
        element: Element,
        region: Option<usize>,
    },
    Receive(Receive),
    Notified(Notified),
    Attach {
        element: Element,
        found: Option<Arc<Attachment>>,
    },
    Alloc {
        len: usize,
        /// It waits for room.
        waits: bool,
        placed: Option<Box<Placement>>,
    },
    /// It holds a use of `block` until it has been announced.
    Deliver {
        tag: Tag,
        element: Element,
        len: usize,
        block: Option<usize>,
    },
    /// `retired` holds the memory if a lost peer may still reach it. One that `is_implicit` ends a
    /// window that the program has dropped.
    Revoke {
        retired: Option<Lent>,
        is_implicit: bool,
    },
    /// A call that has failed before it became anything else.
    Failed,
    Joint(Joint),
    Flush,
    Collective {
        context: u64,
        sequel: Sequel,
    },
    /// Tells `peer` that we have left a split world.
    Leave {
        world: u64,
        peer: Rank,
    },
    Window(WindowWork),
    /// It has ended, with something that must be undone if no future takes it.
    Won(Option<Prize>),
    Connect,
    Accept(ListenerId),
    /// The writing end of a pipe waits for a reader with this name.
    OpenPipe {
        name: [u64; 2],
        element: Element,
    },
    /// An end of a pipe waits for the other.
    Pipe(PipeId),
    Ready,
    Closed,
    /// Of the endpoint, or of the connection to its peer.
    Close,
}

/// What a collective does beside meeting.
#[derive(Clone, Copy)]
pub(crate) enum Sequel {
    Nothing,
    /// It founds the world with this number.
    Split(u64),
    /// It reports errors as a flush does.
    Flush,
}

/// What a future gets of its operation.
pub(crate) struct Outcome {
    pub(crate) result: Result<()>,
    pub(crate) buffer: Option<Raw>,
    pub(crate) found: Found,
}

/// The whole-word discriminant keeps its copies aligned with the stores that fill it.
#[repr(u64)]
pub(crate) enum Found {
    Nothing,
    /// A message of `len` bytes, or a notification.
    Arrival {
        source: Rank,
        tag: u64,
        len: usize,
    },
    Word {
        old: u64,
        expected: u64,
    },
    Attachment(Arc<Attachment>),
    Placement(Box<Placement>),
    /// A batch that has finished, and what it has fetched.
    Batch(Arc<SharedLoad>, Vec<u8>),
    /// The memory of a revoked region, which a lost peer may still reach.
    Retired(Lent),
    Prize(Prize),
}

impl Found {
    pub(crate) fn into_prize(self) -> Option<Prize> {
        if let Self::Prize(prize) = self { Some(prize) } else { None }
    }
}

#[repr(u64)]
pub(crate) enum Prize {
    /// A world that has been split off.
    World(u64),
    /// A window, and this rank's part of it.
    Window(u64, Chunk),
    Pass(Arc<Attachment>),
    /// A window, and an epoch of it.
    Epoch(u64, u32),
    Lock(Box<Grant>),
    Connection(Rank),
    Pipe(Box<Opened>),
}

/// What a one-sided operation is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Moving(usize),
    /// The answer to its packet, in which it has this many bytes, or to the frame that has carried it.
    Answer(usize),
    Carried,
    Notice,
}

impl Work {
    pub(super) fn one_sided(step: Step, notify: Option<Tag>, expected: u64) -> Self {
        Self::OneSided { effects: None, step, notify, value: 0, expected }
    }

    pub(super) fn spans_lanes(&self) -> bool {
        match self {
            Self::Joint(joint) => !matches!(joint.kind, JointKind::Batch(_)),
            Self::Window(work) => work.is_draining(),
            work => matches!(work, Self::Close | Self::Collective { sequel: Sequel::Flush, .. }),
        }
    }

    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::OneSided { .. } => "one-sided",
            Self::Send { .. } => "send",
            Self::Receive(_) => "receive",
            Self::Notified(_) => "notified",
            Self::Attach { .. } => "attach",
            Self::Alloc { .. } => "alloc",
            Self::Deliver { .. } => "deliver",
            Self::Revoke { .. } => "revoke",
            Self::Joint(_) => "joint",
            Self::Failed => "failed",
            Self::Collective { .. } => "collective",
            Self::Window(_) | Self::Won(_) => "window",
            Self::Leave { .. } => "farewell",
            Self::Connect => "connect",
            Self::Accept(_) => "accept",
            Self::OpenPipe { .. } | Self::Pipe(_) => "pipe",
            Self::Flush => "flush",
            Self::Ready => "ready",
            Self::Closed => "closed",
            Self::Close => "close",
        }
    }
}

impl Op {
    #[inline(always)]
    pub(super) fn new(work: Work, peer: Option<Rank>, buffer: Option<Raw>) -> Self {
        let mut op = Self::at(Moment::now(), work, peer, buffer);
        op.trace();
        op
    }

    #[inline(always)]
    fn at(started: Moment, work: Work, peer: Option<Rank>, buffer: Option<Raw>) -> Self {
        Self {
            work,
            peer,
            buffer,
            weight: 0,
            slot: None,
            owner: None,
            flushes: u64::MAX,
            parent: None,
            started,
            span: None,
        }
    }

    #[inline(always)]
    fn trace(&mut self) {
        if tracing::level_enabled!(tracing::Level::TRACE) {
            self.span = Some(open_span(self.work.name(), self.peer));
        }
    }

    #[inline(always)]
    pub(super) fn is_traced(&self) -> bool {
        self.span.is_some()
    }

    /// Leaves an operation that owns nothing.
    #[inline(never)]
    pub(super) fn take(&mut self) -> Self {
        std::mem::take(self)
    }
}

impl Default for Op {
    #[inline(always)]
    fn default() -> Self {
        Self::at(Moment::default(), Work::Flush, None, None)
    }
}

#[cold]
fn open_span(kind: &'static str, peer: Option<Rank>) -> Box<Contained<tracing::Span>> {
    let span = contain(|| tracing::trace_span!("operation", kind, peer));
    Box::new(Contained::new(span.unwrap_or_else(tracing::Span::none)))
}

impl State {
    /// Enters an operation whose latency matters: its `work` is made in its place in the table.
    #[inline(always)]
    pub(super) fn enter_op(
        &mut self,
        peer: Option<Rank>,
        buffer: Option<Raw>,
        work: impl FnOnce() -> Work,
    ) -> OpId {
        let now = Moment::now();
        let id = self.ops.insert_with(
            #[inline(always)]
            || Op::at(now, work(), peer, buffer),
        );
        self.ops[id].trace();
        id
    }

    /// An operation on the memory at `site`.
    #[inline(always)]
    pub(super) fn aimed(&self, site: &Site<'_>, work: Work) -> Op {
        let mut op = Op::new(work, Some(site.attachment.peer), None);
        (op.owner, op.flushes) = (site.attachment.owner(site.block), self.deferred.flushes());
        op
    }

    /// Enters an operation that has failed at the call. It still goes through the table, so that
    /// its error is kept for `flush` if its future is dropped.
    #[cold]
    pub(super) fn fail(&mut self, op: Op, error: Error) -> OpId {
        let id = self.ops.insert(op);
        self.complete(id, Err(error));
        id
    }

    /// The operation that `peer` names in an answer, if it is unfinished and was aimed at that peer.
    pub(super) fn answered_by(&self, peer: Rank, wire: u64) -> Option<OpId> {
        self.ops.unfinished(wire).filter(|&id| self.ops[id].peer == Some(peer))
    }

    /// Enters an operation that `admit` has found room for.
    pub(super) fn enqueue(&mut self, peer: Rank, op: Op) -> OpId {
        let id = self.ops.insert(op);
        self.count_as_queued(peer, id);
        id
    }

    #[inline(always)]
    pub(super) fn count_as_queued(&mut self, peer: Rank, id: OpId) {
        let op = &mut self.ops[id];
        op.weight = op.weight.max(1);
        let weight = op.weight as usize;
        self.link(peer).queued += weight;
        self.track(peer, id);
    }

    /// Lets the end of the link to `peer` find `id`.
    #[inline(always)]
    pub(super) fn track(&mut self, peer: Rank, id: OpId) {
        self.ops[id].slot = Some(self.link(peer).ops.insert(id) as u32);
    }

    /// The unfinished operations on `peer` that are queued or [tracked](Self::track).
    pub(super) fn ops_on(&mut self, peer: Rank) -> Vec<OpId> {
        self.link(peer).ops.iter().map(|(_, &id)| id).collect()
    }

    #[inline(always)]
    pub(super) fn complete(&mut self, id: OpId, result: Result<()>) {
        if let Some(slot) = self.ops[id].slot {
            self.complete_tracked(id, slot, result);
        } else {
            self.resolve(id, result);
        }
    }

    #[inline(always)]
    pub(super) fn award(&mut self, id: OpId, prize: Prize) {
        self.ops[id].work = Work::Won(Some(prize));
        self.resolve(id, Ok(()));
    }

    fn give_back(&mut self, prize: Prize) {
        match prize {
            Prize::World(world) => self.drop_world(world, None),
            Prize::Window(window, _) => self.drop_window(window, Ending::Dropped),
            Prize::Pass(_) => {}
            Prize::Epoch(window, epoch) => self.give_back_epoch(window, epoch),
            Prize::Lock(grant) => self.drop_lock(*grant),
            Prize::Connection(peer) => self.offer_connection(peer, true),
            Prize::Pipe(opened) => self.give_back_pipe(*opened),
        }
    }

    #[inline(always)]
    pub(super) fn resolve(&mut self, id: OpId, result: Result<()>) {
        if let Err(error) = &result {
            self.on_failure(id, error);
        }
        match self.ops.complete(id, result) {
            Completed::Awaited(None) => {}
            Completed::Awaited(Some(waker)) => self.wake(waker),
            Completed::Orphaned(op, result) => {
                let op = op.take();
                self.discard(id, op, result);
            }
        }
    }

    fn complete_tracked(&mut self, id: OpId, slot: u32, result: Result<()>) {
        let op = &mut self.ops[id];
        let (peer, weight) = (op.peer.expect("a tracked operation has a peer"), op.weight);
        let effects =
            if let Work::OneSided { effects, .. } = &mut op.work { effects.take() } else { None };
        self.resolve(id, result);
        let limit = self.settings.queue_limit;
        let link = self.link(peer);
        link.ops.remove(slot as usize);
        link.queued -= weight as usize;
        // A batch may have taken it past the limit.
        if !link.wants_room.is_empty() && link.queued < limit {
            let room = link.check_alive();
            for waiter in std::mem::take(&mut link.wants_room).into_values() {
                self.resolve(waiter, room.clone());
            }
        }
        if let Some(effects) = effects {
            self.end_effects(peer, effects);
        }
        self.review_connection(peer);
        self.nudge_close();
    }

    /// Hands a finished operation to its future.
    #[inline(always)]
    pub(crate) fn claim(&mut self, id: OpId) -> Outcome {
        self.leave_turns(id);
        let (op, mut result) = self.ops.claim(id);
        if op.span.is_some() {
            op.span = None;
        }
        if result.is_err() {
            self.deferred.on_returned(id, op.owner);
        }
        let (buffer, peer, number) = (op.buffer.take(), op.peer, op.flushes);
        let found = match &mut op.work {
            Work::Receive(receive) => {
                self.inbox.on_claimed(receive);
                receive.found()
            }
            Work::Notified(notified) => notified.found(),
            &mut Work::OneSided { value, expected, .. } => Found::Word { old: value, expected },
            Work::Attach { found, .. } => found.take().map_or(Found::Nothing, Found::Attachment),
            Work::Alloc { placed, .. } => placed.take().map_or(Found::Nothing, Found::Placement),
            Work::Revoke { retired, .. } => retired.take().map_or(Found::Nothing, Found::Retired),
            Work::Joint(Joint { kind: JointKind::Batch(round), .. }) => round.found(),
            &mut Work::Joint(Joint { kind: JointKind::Flush(scope), .. }) => {
                result = self
                    .report_deferred(self.flushed_ranks(scope.peer()), number, false)
                    .and(result);
                Found::Nothing
            }
            Work::Won(prize) => prize.take().map_or(Found::Nothing, Found::Prize),
            Work::Flush | Work::Collective { sequel: Sequel::Flush, .. } => {
                result = self.report_deferred(self.flushed_ranks(peer), number, false).and(result);
                Found::Nothing
            }
            Work::Close => {
                let peers = peer.map_or(0..=Rank::MAX, |peer| peer..=peer);
                result = self.report_deferred(peers, number, true).and(result);
                Found::Nothing
            }
            _ => Found::Nothing,
        };
        Outcome { result, buffer, found }
    }

    /// The future of `id` is being dropped.
    pub(crate) fn abandon(&mut self, id: OpId) {
        self.leave_turns(id);
        match self.ops.abandon(id) {
            Completed::Orphaned(op, result) => {
                let op = op.take();
                return self.discard(id, op, result);
            }
            Completed::Awaited(waker) => self.drop_waker(waker),
        }
        // Those that only wait end here. The rest go on.
        match self.ops[id].work {
            Work::Receive(ref receive) if !receive.discards() => self.cancel_receive(id),
            Work::Notified(_) => self.end_notified(id, Ok(())),
            Work::Ready => self.cancel_ready(id, self.ops[id].peer.expect("`ready` has a peer")),
            Work::Joint(Joint { kind: JointKind::Ready(peer), .. }) => self.cancel_ready(id, peer),
            Work::Closed | Work::Connect => self.complete(id, Ok(())),
            Work::Accept(listener) => self.cancel_accept(id, listener),
            Work::Alloc { .. } => self.cancel_alloc(id),
            Work::OpenPipe { .. } | Work::Pipe(_) => self.cancel_pipe_wait(id),
            Work::Window(_) => self.cancel_window_wait(id, Ok(())),
            _ => self.count_as_dropped(id),
        }
    }

    /// Undoes or records the outcome of an operation that no future will claim.
    #[inline(never)]
    pub(super) fn discard(&mut self, id: OpId, mut op: Op, result: Result<()>) {
        if let Work::Receive(receive) = &op.work {
            self.inbox.on_claimed(receive);
        }
        if result.is_err() {
            self.deferred.update(|table| table.hold(id, None));
        }
        if op.parent.is_some() {
            self.ended_parts.push_back((op, result));
            return self.unsettle();
        }
        if let (
            Work::Receive(Receive { pattern, .. }) | Work::Notified(Notified { pattern, .. }),
            Err(error),
        ) = (&op.work, &result)
            && !matches!(&op.work, Work::Receive(receive) if receive.has_taken())
        {
            self.give_back_death(*pattern, error);
        }
        if let Err(error) = &result {
            self.keep_error(id, &op, error);
        }
        match (op.work, result) {
            (Work::Receive(receive), result) => {
                self.give_back_message(receive, result, &mut op.buffer)
            }
            (Work::Notified(notified), _) => self.give_back_notices(notified),
            (Work::Send { tag: tag @ Tag { world: world::PIPES, .. }, .. }, result) => {
                self.on_spill_ended(op.peer.expect("a send has a peer"), tag, result)
            }
            (Work::Alloc { placed: Some(placed), .. }, _) => self.release_block(placed.block),
            (Work::Won(Some(prize)), _) => self.give_back(prize),
            _ => {}
        }
        self.free(op.buffer);
    }
}
