//! The life of a receive.
//!
//! A receive is filled as soon as it matches, but the message is the program's only when the future
//! returns it. Until then, cancelling puts the message back in its place, and the receives that have
//! later messages are [matched again](super::rematch).

use std::mem::replace;

use rma_core::element::Element;
use rma_core::error::{Cause, Error, ErrorKind, Result};
use rma_core::matching::{Pattern, Ticket};
use rma_core::ops::OpId;

use super::inbox::{Envelope, Inbox, Message, Payload};
use super::rematch::Undo;
use super::wants::Traffic;
use super::{Arrival, MessageRequest, Messages};
use crate::engine::base::{Op, OperationKind, Pending};
use crate::memory::Raw;

/// The lengths, in bytes, that a receive accepts.
#[derive(Clone, Copy)]
pub(crate) enum Accepts {
    Any,
    One,
    /// Up to this many, into the program's own buffer.
    AtMost(usize),
    /// Up to this many, into a new buffer. A longer message is dropped.
    Capped(usize),
    /// Any message is dropped. Such a receive goes on without its future.
    Discard,
}

pub(super) struct Receive {
    pub(super) pattern: Pattern,
    pub(super) element: Element,
    pub(super) accepts: Accepts,
    pub(super) stage: Stage,
    /// The receive's place in the order of receives.
    pub(super) turn: Ticket,
    /// A message is being read into the receive's own buffer.
    pub(super) has_lent: bool,
    pub(super) undo: Undo,
    /// The error that the receive ends with once its buffer is back, or the one with which that was quarantined.
    pub(super) failure: Option<Error>,
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    Idle,
    Posted,
    /// The receive has the message with this key.
    Matched(usize),
    /// The receive has completed with this message, or with its failure.
    Filled(Envelope),
}

impl Receive {
    pub(super) fn arrival(&self) -> Option<Arrival> {
        let Stage::Filled(Envelope { source, tag, len, .. }) = self.stage else { return None };
        Some(Arrival { source, tag: tag.value, len })
    }

    pub(super) fn discards(&self) -> bool {
        matches!(self.accepts, Accepts::Discard)
    }

    pub(super) fn has_own_buffer(&self) -> bool {
        matches!(self.accepts, Accepts::AtMost(_))
    }

    /// Fails if the receive must leave the message for another.
    pub(super) fn check(&self, envelope: &Envelope) -> Result<()> {
        let (rank, size) = (envelope.source, self.element.size());
        Err(match self.accepts {
            _ if !envelope.element.fits(self.element) => {
                Cause::ElementMismatch { rank, theirs: envelope.element, ours: self.element }
            }
            Accepts::AtMost(room) if envelope.len > room => {
                Cause::TooLong { rank, len: envelope.len / size, room: room / size }
            }
            Accepts::One if envelope.len != size => {
                Cause::NotOne { rank, len: envelope.len / size }
            }
            _ => return Ok(()),
        }
        .into())
    }

    /// The result of the receive, if it drops the message unread.
    pub(super) fn result_if_dropped(&self, envelope: &Envelope) -> Option<Result<()>> {
        match self.accepts {
            Accepts::Discard => Some(Ok(())),
            Accepts::Capped(limit) if envelope.len > limit => {
                let (rank, len, limit) = (envelope.source, envelope.len as u64, limit as u64);
                Some(Err(Cause::TooLarge { rank, what: "message", len, limit }.into()))
            }
            _ => None,
        }
    }
}

impl Inbox {
    /// `receive` has returned its message, or has been dropped with it.
    #[inline]
    pub(super) fn on_claimed(&mut self, receive: &Receive) {
        if let Stage::Filled(envelope) = receive.stage {
            self.matched.remove(envelope.place());
        }
    }

    pub(super) fn inspect(&self, receive: &Receive, pending: &mut Pending) -> &'static str {
        let Stage::Matched(key) = receive.stage else { return "a matching message" };
        let Message { envelope, body, .. } = &self.messages[key];
        (pending.peer, pending.size) = (Some(envelope.source), envelope.len);
        match body {
            Payload::Allocating(_) => "this rank's progress to allocate its buffer",
            Payload::Unsealed(_) => "the peer's operations on the box that it delivers",
            _ => "its data",
        }
    }
}

impl Messages<'_> {
    #[inline]
    pub(super) fn receive(&mut self, id: OpId) -> &mut Receive {
        let MessageRequest::Receive(receive) = self.request(id) else {
            unreachable!("only receives are matched")
        };
        receive
    }

    #[inline(always)]
    pub(super) fn add_receive(
        &mut self,
        pattern: Pattern,
        element: Element,
        accepts: Accepts,
        buffer: Option<Raw>,
    ) -> OpId {
        let turn = self.own.inbox.posted.next_ticket();
        let (stage, undo) = (Stage::Idle, Undo::Needless);
        let receive = Receive {
            pattern,
            element,
            accepts,
            stage,
            turn,
            has_lent: false,
            undo,
            failure: None,
        };
        let op = Op {
            buffer,
            ..self.op(MessageRequest::Receive(receive), OperationKind::Receive, pattern.source())
        };
        self.base.ops.insert(op)
    }

    #[inline(always)]
    pub(crate) fn start_receive(
        &mut self,
        pattern: Pattern,
        element: Element,
        accepts: Accepts,
        buffer: Option<Raw>,
    ) -> OpId {
        self.rematch();
        let id = self.add_receive(pattern, element, accepts, buffer);
        self.match_or_post(
            id,
            pattern,
            self.base.refusal.is_none() && self.groups.has(pattern.tag.world),
        );
        id
    }

    #[inline(always)]
    pub(super) fn match_or_post(&mut self, id: OpId, pattern: Pattern, may_match: bool) {
        if may_match && let Some(key) = self.own.inbox.unexpected.find(pattern) {
            self.pair(key, id);
            self.advance(key);
        } else if let Err(error) = self.groups().check_can_wait(pattern) {
            self.base.complete(id, Err(error));
        } else {
            self.post_receive(pattern, id);
        }
    }

    #[inline(always)]
    fn post_receive(&mut self, pattern: Pattern, id: OpId) {
        let receive = self.receive(id);
        receive.stage = Stage::Posted;
        let turn = receive.turn;
        self.own.inbox.posted.insert(pattern, turn, id);
        self.on_awaited(Traffic::Messages, pattern);
    }

    /// Whether the receive `id` still waits for a message.
    pub(crate) fn is_posted(&mut self, id: OpId) -> bool {
        matches!(self.receive(id).stage, Stage::Posted)
    }

    /// Takes a receive off the posted queue, or parts it from its message and returns that.
    #[inline]
    pub(super) fn detach(&mut self, id: OpId) -> Option<usize> {
        let receive = self.receive(id);
        let (stage, pattern, turn) =
            (replace(&mut receive.stage, Stage::Idle), receive.pattern, receive.turn);
        let inbox = &mut self.own.inbox;
        match stage {
            Stage::Posted => inbox.posted.remove(pattern, turn),
            Stage::Matched(key) => {
                inbox.messages[key].receiver = None;
                inbox.matched.remove(inbox.messages[key].envelope.place());
                return Some(key);
            }
            Stage::Idle => inbox.unmatched.remove(turn),
            Stage::Filled(_) => {}
        }
        None
    }

    pub(super) fn fail_receive(&mut self, id: OpId, error: Error) {
        self.detach(id);
        match self.receive(id) {
            Receive { has_lent: true, failure, .. } => _ = failure.get_or_insert(error),
            Receive { failure, .. } => {
                let error = failure.take().unwrap_or(error);
                self.base.complete(id, Err(error))
            }
        }
    }

    pub(super) fn cancel_receive(&mut self, id: OpId) {
        if self.receive(id).has_lent {
            self.undo_read(id);
        }
        let message = self.detach(id);
        self.base.complete(id, Ok(()));
        if let Some(key) = message {
            self.put_back(key);
        }
    }

    /// Queues again whatever a dropped receive was filled with. That may be the failure of a message,
    /// without which the next message would seem to follow the one before.
    pub(super) fn give_back_message(
        &mut self,
        receive: &Receive,
        result: &Result<()>,
        buffer: &mut Option<Raw>,
    ) {
        let Stage::Filled(envelope) = receive.stage else {
            return self.give_back_death(receive.pattern, result);
        };
        // The sender knows that a message which it has cancelled has not arrived.
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled) {
            return;
        }
        let data =
            result.clone().map(|()| buffer.take().expect("a receive that succeeds has its buffer"));
        if let Some(key) = self.store(envelope, data.into(), None) {
            self.release_pages(key);
            self.put_back(key);
        }
    }

    /// The transfer that is filling an operation of this service, if there is one.
    pub(crate) fn transfer_of(&mut self, id: OpId) -> Option<usize> {
        let MessageRequest::Receive(Receive { stage: Stage::Matched(key), .. }) = *self.request(id)
        else {
            return None;
        };
        if let Payload::Moving { transfer, .. } = self.own.inbox.messages[key].body {
            Some(transfer)
        } else {
            None
        }
    }
}
