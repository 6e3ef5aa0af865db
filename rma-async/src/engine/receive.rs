//! The receiver's side of messages.
//!
//! A receive is filled as soon as it matches, but the message is the program's only when the future
//! returns it. Until then, cancelling puts the message back in its place, in the buffer that was filled,
//! and the receives that have later messages are [matched again](rematch).

use std::collections::BTreeMap;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::element::Element;
use rma_core::error::{Cause, Error, Result, Violation};
use rma_core::matching::{Arrival, Matched, Pattern, Posted, Tag, Ticket, Unexpected, world};
use rma_core::ops::OpId;
use rma_core::wire::{self, Descriptor, status};
use slab::Slab;

use super::State;
use super::chores::Need;
use super::link::Link;
use super::lock::Kick;
use super::moves::{Far, Purpose};
use super::op::{Found, Op, Work};
use super::wants::Traffic;
use crate::diagnosis::Pending;
use crate::memory::{Fill, Heap, Lent, Raw};

/// Emptied eager buffers that are kept, so that a message that comes early allocates nothing.
const SPARE_BUFFERS: usize = 64;
const LARGEST_SPARE: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Inbox {
    pub(super) posted: Posted<OpId>,
    unexpected: Unexpected<usize>,
    matched: Matched<OpId>,
    unmatched: rematch::Unmatched,
    messages: Slab<Message>,
    /// Deliveries that may not be read yet, by sender and its operation.
    unsealed: BTreeMap<(Rank, u64), usize>,
    arrivals: Ticket,
    spare: Vec<Vec<u8>>,
}

impl Inbox {
    /// `receive` has returned its message, or has been dropped with it.
    #[inline(always)]
    pub(super) fn on_claimed(&mut self, receive: &Receive) {
        if let Stage::Filled { source, ticket, .. } = receive.stage {
            self.matched.remove((source, receive.pattern.tag, ticket));
        }
    }
}

#[derive(Clone, Copy)]
struct Envelope {
    source: Rank,
    tag: Tag,
    /// In bytes.
    len: usize,
    element: Element,
    ticket: Ticket,
}

impl Envelope {
    #[inline(always)]
    fn taken(self) -> Stage {
        let Self { source, len, element, ticket, .. } = self;
        Stage::Filled { source, len, element, ticket }
    }

    #[inline(always)]
    fn arrival(&self) -> Arrival {
        (self.source, self.tag, self.ticket)
    }

    fn allocate(&self, heap: &Arc<Heap>) -> Result<Raw> {
        heap.allocate(self.len, Fill::for_message(self.tag, self.len))
    }
}

struct Message {
    envelope: Envelope,
    body: Body,
    receiver: Option<OpId>,
    /// The receive whose own buffer it is being moved into, or has just been.
    lender: Option<OpId>,
    /// Whether it is in `unexpected`.
    is_queued: bool,
    /// It is read into the heap even if no receive has matched it.
    is_prefetched: bool,
    /// The eager credit that it holds beside its message credit, if it still holds that.
    credit: Option<u32>,
}

/// Where an announced message is, and what to call it when answering.
#[derive(Clone, Copy)]
struct Announced {
    source: Descriptor,
    op: u64,
}

enum Body {
    Eager(Vec<u8>),
    Announced(Announced),
    Allocating(Announced),
    /// `answer` is the sender's operation, unless this is a copy from `Stored`.
    Moving {
        key: Option<usize>,
        answer: Option<u64>,
    },
    Unsealed(Lent),
    Stored(Raw),
    /// The receive that matches this gets the error, and the buffer if there is one.
    Failed(Error, Option<Raw>),
}

impl Body {
    /// Something is using it that will take its next step.
    fn is_busy(&self) -> bool {
        matches!(self, Self::Allocating(_) | Self::Moving { .. } | Self::Unsealed(_))
    }
}

/// The lengths that a receive accepts.
#[derive(Clone, Copy)]
pub(crate) enum Shape {
    Any,
    One,
    AtMost(usize),
    /// Up to this many bytes, into a new buffer. A longer message is dropped.
    Capped(usize),
    /// Whatever comes is dropped. Such a receive goes on without its future.
    Discard,
}

pub(crate) struct Receive {
    pub(super) pattern: Pattern,
    pub(super) element: Element,
    shape: Shape,
    stage: Stage,
    /// Its place in the order of receives.
    turn: Ticket,
    /// Its own buffer is with a message.
    has_lent: bool,
}

#[derive(Clone, Copy)]
enum Stage {
    Idle,
    Posted,
    Matched {
        message: usize,
    },
    /// With the message or its failure. The envelope, but for the tag: every operation is as large as the largest.
    Filled {
        source: Rank,
        len: usize,
        element: Element,
        ticket: Ticket,
    },
}

impl Receive {
    #[inline(always)]
    fn new(pattern: Pattern, element: Element, shape: Shape, turn: Ticket) -> Self {
        Self { pattern, element, shape, stage: Stage::Idle, turn, has_lent: false }
    }

    #[inline(always)]
    pub(super) fn found(&self) -> Found {
        match self.stage {
            Stage::Filled { source, len, .. } => {
                Found::Arrival { source, tag: self.pattern.tag.value, len }
            }
            _ => Found::Nothing,
        }
    }

    pub(super) fn discards(&self) -> bool {
        matches!(self.shape, Shape::Discard)
    }

    pub(super) fn has_taken(&self) -> bool {
        matches!(self.stage, Stage::Filled { .. })
    }

    /// Whether the program has given it the buffer.
    fn has_own_buffer(&self) -> bool {
        matches!(self.shape, Shape::AtMost(_))
    }

    /// Where it is posted, if it is, and takes any length that its buffer has room for.
    #[inline(always)]
    pub(super) fn place_if_simple(&self) -> Option<(Pattern, Ticket)> {
        matches!((self.stage, self.shape), (Stage::Posted, Shape::AtMost(_)))
            .then_some((self.pattern, self.turn))
    }

    fn accepts(&self, envelope: &Envelope) -> bool {
        envelope.element.fits(self.element)
            && match self.shape {
                Shape::Any | Shape::Capped(_) | Shape::Discard => true,
                Shape::One => envelope.len == self.element.size(),
                Shape::AtMost(room) => envelope.len <= room,
            }
    }

    /// How it ends, if it drops the message unread.
    fn refusal(&self, envelope: &Envelope) -> Option<Result<()>> {
        match self.shape {
            Shape::Discard => Some(Ok(())),
            Shape::Capped(limit) if envelope.len > limit => {
                let (rank, len, limit) = (envelope.source, envelope.len as u64, limit as u64);
                Some(Err(Cause::TooLarge { rank, what: "message", len, limit }.into()))
            }
            _ => None,
        }
    }

    fn objection(&self, envelope: &Envelope) -> Error {
        let (rank, size) = (envelope.source, self.element.size());
        match self.shape {
            _ if !envelope.element.fits(self.element) => {
                Cause::ElementMismatch { rank, theirs: envelope.element, ours: self.element }.into()
            }
            Shape::AtMost(room) => {
                Cause::TooLong { rank, len: envelope.len / size, room: room / size }.into()
            }
            _ => Cause::NotOne { rank, len: envelope.len / size }.into(),
        }
    }
}

#[inline(always)]
fn receive_of(op: &mut Op) -> &mut Receive {
    match &mut op.work {
        Work::Receive(receive) => receive,
        _ => unreachable!("only receives are matched"),
    }
}

mod arrive;
mod at_once;
mod fill;
mod rematch;

impl State {
    #[inline]
    pub(crate) fn start_receive(
        &mut self,
        pattern: Pattern,
        element: Element,
        shape: Shape,
        buffer: Option<Raw>,
    ) -> OpId {
        self.rematch();
        let turn = self.inbox.posted.next_ticket();
        let receive = || Work::Receive(Receive::new(pattern, element, shape, turn));
        let id = self.enter_op(pattern.source(), buffer, receive);
        let may_match = self.refusal.is_none() && self.worlds.has(pattern.tag.world);
        // Nobody may be polling when a large message comes, and its copy should start at once.
        if self.match_or_post(id, pattern, may_match)
            && matches!(shape, Shape::AtMost(room) if room >= self.settings.offload_threshold)
        {
            self.ask_for_interrupt();
        }
        id
    }

    /// Returns true if the receive has been posted.
    #[inline(always)]
    fn match_or_post(&mut self, id: OpId, pattern: Pattern, may_match: bool) -> bool {
        if may_match && let Some(key) = self.inbox.unexpected.find(pattern) {
            self.unqueue(key);
            self.pair(key, id);
            self.advance(key);
        } else if let Err(error) = self.check_can_wait(pattern) {
            self.complete(id, Err(error));
        } else {
            self.post_receive(pattern, id);
            return true;
        }
        false
    }

    /// A receive for [a collective](super::exchange), whose message has not come.
    pub(super) fn start_private_receive(&mut self, peer: Rank, tag: Tag, buffer: Raw) -> OpId {
        let (pattern, shape) = (Pattern::new(tag, Some(peer)), Shape::AtMost(buffer.len()));
        let receive =
            Receive::new(pattern, Element::of::<u8>(), shape, self.inbox.posted.next_ticket());
        let id = self.ops.insert(Op::new(Work::Receive(receive), Some(peer), Some(buffer)));
        match self.link(peer).check_alive() {
            Ok(()) => self.post_receive(pattern, id),
            lost => self.complete(id, lost),
        }
        // Asking for an interrupt handles events, and this is called in the middle of a step.
        self.kick(Kick::IfAsleep);
        id
    }

    #[inline(always)]
    fn post_receive(&mut self, pattern: Pattern, id: OpId) {
        let receive = receive_of(&mut self.ops[id]);
        receive.stage = Stage::Posted;
        self.inbox.posted.insert(pattern, receive.turn, id);
        self.on_awaited(Traffic::Messages, pattern);
    }

    /// Takes a receive off the posted queue, or parts it from its message, which it returns.
    #[inline(always)]
    fn detach(&mut self, id: OpId) -> Option<usize> {
        let receive = receive_of(&mut self.ops[id]);
        match std::mem::replace(&mut receive.stage, Stage::Idle) {
            Stage::Posted => self.inbox.posted.remove(receive.pattern, receive.turn),
            Stage::Matched { message, .. } => {
                self.inbox.messages[message].receiver = None;
                self.inbox.matched.remove(self.inbox.messages[message].envelope.arrival());
                return Some(message);
            }
            Stage::Idle => self.inbox.unmatched.remove(receive.turn),
            Stage::Filled { .. } => {}
        }
        None
    }

    pub(super) fn fail_receive(&mut self, id: OpId, error: Error) {
        self.detach(id);
        self.complete(id, Err(error));
    }

    pub(super) fn cancel_receive(&mut self, id: OpId) {
        let message = self.detach(id);
        self.complete(id, Ok(()));
        if let Some(key) = message {
            self.put_back(key);
        }
    }

    /// Fails the receives that are still posted for a lost peer, which are the library's own.
    pub(super) fn fail_posted(&mut self, peer: Rank, error: &Error) {
        for (_, id) in self.inbox.posted.naming(Some(peer)).collect::<Vec<_>>() {
            self.fail_receive(id, error.clone());
        }
    }

    /// Queues again what a receive was filled with, if anything. That may be the failure of a message,
    /// without which the next would seem to follow the one before.
    pub(super) fn give_back_message(
        &mut self,
        receive: Receive,
        result: Result<()>,
        buffer: &mut Option<Raw>,
    ) {
        let Stage::Filled { source, len, element, ticket } = receive.stage else { return };
        let body = match result {
            Ok(()) => buffer.take().map(Body::Stored),
            Err(error) => Some(Body::Failed(error, None)),
        };
        if let Some(body) = body {
            let envelope = Envelope { source, tag: receive.pattern.tag, len, element, ticket };
            if let Some(key) = self.store(envelope, body, None) {
                self.put_back(key);
            }
        }
    }

    /// The move that is filling the receive `id`.
    pub(super) fn move_of_receive(&self, receive: &Receive) -> Option<usize> {
        let Stage::Matched { message, .. } = receive.stage else { return None };
        if let Body::Moving { key, .. } = self.inbox.messages[message].body { key } else { None }
    }

    /// What a receive [waits for](super::inspect).
    pub(super) fn inspect_receive(&self, receive: &Receive, pending: &mut Pending) -> &'static str {
        let Stage::Matched { message, .. } = receive.stage else { return "a matching message" };
        let Message { envelope, body, .. } = &self.inbox.messages[message];
        (pending.peer, pending.size) = (Some(envelope.source), envelope.len);
        match body {
            Body::Allocating(_) => "this rank's progress to allocate its buffer",
            Body::Unsealed(_) => "the peer's operations on the box that it delivers",
            _ => "its data",
        }
    }

    /// Whether the program can still ask for what comes with `tag`.
    #[inline(always)]
    pub(super) fn receives(&self, tag: Tag, source: Rank) -> bool {
        let is_heard = |link: &Link| {
            link.connection.as_ref().is_none_or(|connection| !connection.is_hung_up)
                && (tag.world != world::PIPES || link.pipes.is_reading(tag))
        };
        self.refusal.is_none()
            && self.worlds.has(tag.world)
            && (!world::is_fixed(tag.world)
                || self.links.get(source).is_some_and(|link| is_heard(link)))
    }

    /// Whether a message is on its way into memory of ours.
    pub(super) fn is_receiving(&self) -> bool {
        !self.inbox.messages.is_empty()
    }

    /// Looks at every message again, after a change in who can still take or send them.
    pub(super) fn review_messages(&mut self) {
        self.review(self.inbox.messages.iter().map(|(key, _)| key).collect());
    }

    /// The same for the messages of `peer` that no receive has.
    pub(super) fn review_messages_of(&mut self, peer: Rank) {
        self.review(self.inbox.unexpected.of_source(peer).collect());
    }

    fn review(&mut self, keys: Vec<usize>) {
        self.rematch();
        for key in keys {
            if self.inbox.messages.contains(key) {
                self.advance(key);
            }
        }
    }

    /// The sender of these deliveries is lost, so they will never be sealed.
    pub(super) fn fail_unsealed(&mut self, peer: Rank, error: &Error) {
        while let Some((&place, &key)) =
            self.inbox.unsealed.range((peer, 0)..=(peer, u64::MAX)).next()
        {
            self.inbox.unsealed.remove(&place);
            self.inbox.messages[key].body = Body::Failed(error.clone(), None);
            self.advance(key);
        }
    }
}
