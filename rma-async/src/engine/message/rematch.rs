//! Keeps messages in order when a receive is cancelled that already has one.
//!
//! Every receive that holds a later message with the same source and tag gives that back too, and all
//! are matched again in their turns. The matching is put off until something could observe it, so that
//! dropping many receives in a row does not shift the messages once for each.

use std::collections::BTreeMap;
use std::mem::take;

use rma_core::error::Result;
use rma_core::matching::Ticket;
use rma_core::ops::OpId;

use super::Messages;
use super::inbox::{Envelope, Payload};
use super::receive::Stage;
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

impl Messages<'_> {
    /// Puts back the message of a receive that has been cancelled.
    pub(super) fn put_back(&mut self, key: usize) {
        let envelope @ Envelope { source, tag, .. } = self.own.inbox.messages[key].envelope;
        let later = self.own.inbox.matched.after(envelope.place());
        if !self.is_wanted(tag, source)
            || later.is_empty() && self.own.inbox.unmatched.messages.is_empty()
        {
            return self.advance(key);
        }
        self.set_aside(key);
        later.iter().for_each(|&id| self.unmatch(id));
        // The first of these receives to be polled does the matching.
        for id in later.into_iter().chain(self.own.inbox.posted.accepting(tag, source)) {
            let waker = self.base.ops.unpark(id);
            self.base.wake(waker);
        }
    }

    fn set_aside(&mut self, key: usize) {
        self.own.inbox.unmatched.messages.insert(self.own.inbox.messages[key].envelope.ticket, key);
        self.shelve(key);
    }

    /// Takes the message from a receive that has not returned it.
    fn unmatch(&mut self, id: OpId) {
        let receive = self.receive(id);
        let (turn, has_own_buffer) = (receive.turn, receive.has_own_buffer());
        let key = match receive.stage {
            Stage::Filled(envelope) => {
                receive.stage = Stage::Idle;
                self.own.inbox.matched.remove(envelope.place());
                let result = self.base.ops.reopen(id);
                let buffer = self.base.ops[id].buffer.take_if(|_| !has_own_buffer);
                let data = result
                    .and_then(|()| buffer.map_or_else(|| self.copy_out(id, envelope.len), Ok));
                self.store(envelope, data.into(), None)
            }
            _ => self.detach(id),
        };
        key.into_iter().for_each(|key| self.set_aside(key));
        self.own.inbox.unmatched.receives.insert(turn, id);
    }

    /// A copy of the message in the buffer of `id`. It may pass the heap's limit, or the message would be lost.
    fn copy_out(&self, id: OpId, len: usize) -> Result<Raw> {
        let buffer =
            self.base.ops[id].buffer.as_ref().expect("a receive that succeeds has its buffer");
        self.base.heap.copy_as(&buffer.bytes()[..len], Fill::Replacement)
    }

    /// The read of a message has ended. If it went into the buffer of a receive that no longer has the
    /// message, this gives the buffer back, and returns the message that the receive has now.
    pub(super) fn end_loan(&mut self, key: usize) -> Option<usize> {
        let id =
            self.own.inbox.messages[key].lender.filter(|&id| self.base.ops.is_unfinished(id))?;
        self.receive(id).has_lent = false;
        let message = &mut self.own.inbox.messages[key];
        message.lender.take_if(|_| message.receiver != Some(id))?;
        let len = message.envelope.len;
        let (result, buffer) = match message.body.take() {
            Payload::Stored(buffer) => (Ok(()), Some(buffer)),
            Payload::Failed(error, buffer) => (Err(error), buffer),
            _ => unreachable!("the read has ended"),
        };
        self.base.ops[id].buffer = buffer;
        self.own.inbox.messages[key].body = result.and_then(|()| self.copy_out(id, len)).into();
        if let Stage::Matched(other) = self.receive(id).stage { Some(other) } else { None }
    }

    /// Call this before anything that matches a message, or reads what a receive has.
    #[inline(always)]
    pub(crate) fn rematch(&mut self) {
        if !self.own.inbox.unmatched.messages.is_empty() {
            self.rematch_now();
        }
    }

    #[cold]
    fn rematch_now(&mut self) {
        let Unmatched { receives, messages } = take(&mut self.own.inbox.unmatched);
        for id in receives.into_values() {
            let pattern = self.receive(id).pattern;
            self.match_or_post(id, pattern, true);
        }
        // The messages that are left go to receives that had none.
        messages.into_values().for_each(|key| self.advance(key));
    }
}
