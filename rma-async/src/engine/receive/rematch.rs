//! Keeps messages in order when a receive is cancelled that already has one.
//!
//! Every receive that holds a later message with the same source and tag gives that back too, and all
//! are matched again in their turns. The matching is put off until something could observe it, so that
//! dropping many receives in a row does not shift the messages once for each.

use std::collections::BTreeMap;

use rma_core::error::Result;
use rma_core::matching::Ticket;
use rma_core::ops::OpId;

use super::{Body, Envelope, Stage, receive_of};
use crate::engine::State;
use crate::memory::{Fill, Raw};

/// What waits to be matched again: receives by their turns, and messages by their arrival.
#[derive(Default)]
pub(super) struct Unmatched {
    receives: BTreeMap<Ticket, OpId>,
    messages: BTreeMap<Ticket, usize>,
}

impl Unmatched {
    pub(super) fn remove(&mut self, turn: Ticket) {
        self.receives.remove(&turn);
    }
}

impl State {
    /// Puts back the message of a receive that has been cancelled.
    pub(super) fn put_back(&mut self, key: usize) {
        let envelope @ Envelope { source, tag, .. } = self.inbox.messages[key].envelope;
        let later = self.inbox.matched.after(envelope.arrival());
        if !self.receives(tag, source)
            || later.is_empty() && self.inbox.unmatched.messages.is_empty()
        {
            return self.advance(key);
        }
        self.set_aside(key);
        later.iter().for_each(|&id| self.unmatch(id));
        // The first of these to be polled does the matching.
        let pending: Vec<OpId> = self.inbox.posted.accepting(tag, source).collect();
        for id in later.into_iter().chain(pending) {
            if let Some(waker) = self.ops.unpark(id) {
                self.wake(waker);
            }
        }
    }

    fn set_aside(&mut self, key: usize) {
        self.inbox.unmatched.messages.insert(self.inbox.messages[key].envelope.ticket, key);
        self.shelve(key);
    }

    /// Takes its message from a receive that has not returned it.
    fn unmatch(&mut self, id: OpId) {
        let receive = receive_of(&mut self.ops[id]);
        let (turn, tag, has_own_buffer) =
            (receive.turn, receive.pattern.tag, receive.has_own_buffer());
        let key = match receive.stage {
            Stage::Filled { source, len, element, ticket } => {
                let envelope = Envelope { source, tag, len, element, ticket };
                receive.stage = Stage::Idle;
                self.inbox.matched.remove(envelope.arrival());
                let result = self.ops.reopen(id);
                let buffer = self.ops[id].buffer.take_if(|_| !has_own_buffer);
                let data = result.and_then(|()| buffer.map_or_else(|| self.copy_out(id, len), Ok));
                self.store(envelope, body_of(data), None)
            }
            _ => self.detach(id),
        };
        key.into_iter().for_each(|key| self.set_aside(key));
        self.inbox.unmatched.receives.insert(turn, id);
    }

    /// A copy of the message in the buffer of `id`. It may pass the heap's limit, or the message would be lost.
    fn copy_out(&self, id: OpId, len: usize) -> Result<Raw> {
        let buffer = self.ops[id].buffer.as_ref().expect("a receive that succeeds has its buffer");
        self.heap.copy_as(&buffer.bytes()[..len], Fill::Replacement)
    }

    /// A message has been moved. If that was into the buffer of a receive that no longer has the message,
    /// gives the buffer back, and returns the message that the receive has now.
    pub(super) fn end_loan(&mut self, key: usize) -> Option<usize> {
        let message = &mut self.inbox.messages[key];
        let id = message.lender.filter(|&id| self.ops.is_unfinished(id))?;
        receive_of(&mut self.ops[id]).has_lent = false;
        message.lender.take_if(|_| message.receiver != Some(id))?;
        let len = message.envelope.len;
        let data = match std::mem::replace(&mut message.body, Body::Eager(Vec::new())) {
            Body::Stored(buffer) => {
                self.ops[id].buffer = Some(buffer);
                self.copy_out(id, len)
            }
            Body::Failed(error, buffer) => {
                self.ops[id].buffer = buffer;
                Err(error)
            }
            _ => unreachable!("its move has ended"),
        };
        self.inbox.messages[key].body = body_of(data);
        if let Stage::Matched { message } = receive_of(&mut self.ops[id]).stage {
            Some(message)
        } else {
            None
        }
    }

    /// Called before anything that matches a message, or looks at what a receive has.
    #[inline(always)]
    pub(crate) fn rematch(&mut self) {
        if !self.inbox.unmatched.messages.is_empty() {
            self.rematch_now();
        }
    }

    #[cold]
    fn rematch_now(&mut self) {
        let Unmatched { receives, messages } = std::mem::take(&mut self.inbox.unmatched);
        for id in receives.into_values() {
            let pattern = receive_of(&mut self.ops[id]).pattern;
            self.match_or_post(id, pattern, true);
        }
        // What is left goes to receives that had no message.
        for key in messages.into_values() {
            self.advance(key);
        }
    }
}

fn body_of(data: Result<Raw>) -> Body {
    data.map_or_else(|error| Body::Failed(error, None), Body::Stored)
}
