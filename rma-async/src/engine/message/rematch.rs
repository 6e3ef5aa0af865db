//! Keeps messages in order when a receive is cancelled that already has one.
//!
//! Every receive that holds a later message with the same source and tag gives that back too, and all
//! are matched again in their turns. The matching is put off until something could observe it, so that
//! dropping many receives in a row does not shift the messages once for each.
//!
//! A receive moves up only among the messages of one sender. One with another length or type of element
//! might not cover what the receive has written to the program's buffer, so that write can be [undone](Undo).

use std::collections::BTreeMap;
use std::mem::{replace, take};

use rma_core::Rank;
use rma_core::error::{Result, is_quarantine};
use rma_core::matching::{Pattern, Ticket};
use rma_core::ops::OpId;

use super::Messages;
use super::inbox::{Envelope, Message, Payload};
use super::receive::{Accepts, Stage};
use crate::memory::{Fill, Raw};

/// What waits to be matched again: receives by their turns, each with the sender of the message
/// that it had, and messages by their arrival.
#[derive(Default)]
pub(super) struct Unmatched {
    receives: BTreeMap<Ticket, (OpId, Rank)>,
    messages: BTreeMap<Ticket, usize>,
}

impl Unmatched {
    pub(super) fn remove(&mut self, turn: Ticket) {
        self.receives.remove(&turn);
    }
}

/// What it takes to remove a message from the program's buffer again.
pub(super) enum Undo {
    /// Any message that the receive could move up to would overwrite the same bytes.
    Needless,
    /// The bytes must be saved before a message overwrites them.
    Unsaved,
    Saved(Box<[u8]>),
}

impl Undo {
    /// Call this before a message of `len` bytes is written to `buffer`.
    #[inline]
    pub(super) fn save(&mut self, buffer: &Raw, len: usize) {
        if matches!(self, Self::Unsaved) {
            *self = Self::Saved(buffer.gather(0..len).into());
        }
    }

    fn restore(&mut self, buffer: &mut Raw) {
        if let Self::Saved(bytes) = self {
            buffer.write(0, bytes);
            *self = Self::Unsaved;
        }
    }
}

impl Messages<'_> {
    /// Records that the receive `id` has a message, and decides whether its write must be undoable.
    #[inline(always)]
    pub(super) fn hold(&mut self, id: OpId, envelope: &Envelope) {
        if self.own.inbox.matched.insert(envelope.place(), (envelope.len, envelope.element), id) {
            let receive = self.receive(id);
            if matches!((receive.accepts, &receive.undo), (Accepts::AtMost(_), Undo::Needless)) {
                receive.undo = Undo::Unsaved;
            }
        }
    }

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
        later.iter().for_each(|&id| self.unmatch(id, source));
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

    /// Takes the message of `source` from a receive that has not returned it.
    fn unmatch(&mut self, id: OpId, source: Rank) {
        let receive = self.receive(id);
        let (turn, has_own_buffer) = (receive.turn, receive.has_own_buffer());
        let key = match receive.stage {
            Stage::Filled(envelope) => {
                receive.stage = Stage::Idle;
                self.own.inbox.matched.remove(envelope.place());
                let result = self.base.ops.reopen(id);
                let is_spoiled = has_own_buffer && self.base.ops[id].buffer.is_none();
                self.receive(id).failure = result.clone().err().filter(|_| is_spoiled);
                let buffer = self.base.ops[id].buffer.take_if(|_| !has_own_buffer);
                let data = result
                    .and_then(|()| buffer.map_or_else(|| self.copy_out(id, envelope.len), Ok));
                self.store(envelope, data.into(), None)
            }
            _ => self.detach(id),
        };
        key.into_iter().for_each(|key| self.set_aside(key));
        self.restore_buffer(id);
        self.own.inbox.unmatched.receives.insert(turn, (id, source));
    }

    /// Undoes the write of a message that `id` no longer has. A buffer that is lent is restored when it comes back.
    fn restore_buffer(&mut self, id: OpId) {
        if let Some(mut buffer) = self.base.ops[id].buffer.take() {
            self.receive(id).undo.restore(&mut buffer);
            self.base.ops[id].buffer = Some(buffer);
        }
    }

    /// A copy of the message in the buffer of `id`.
    fn copy_out(&self, id: OpId, len: usize) -> Result<Raw> {
        let buffer = self.base.ops[id].buffer.as_ref();
        self.copy_message(buffer.expect("a receive that succeeds has its buffer"), len)
    }

    /// The copy may pass the heap's limit, or the message would be lost.
    fn copy_message(&self, buffer: &Raw, len: usize) -> Result<Raw> {
        let mut copy = self.base.heap.allocate(len, Fill::Replacement)?;
        let mut room = copy.bytes_mut();
        for run in buffer.runs(0..len) {
            room.split_off_mut(..run.len()).expect("the copy is as long").copy_from_slice(run);
        }
        Ok(copy)
    }

    /// Takes a message out of the pages of a receive that has been dropped, so that those return to their pool.
    pub(super) fn release_pages(&mut self, key: usize) {
        let Message { envelope, body, .. } = &mut self.own.inbox.messages[key];
        let len = envelope.len;
        let (body, pages) = match body.take() {
            Payload::Stored(pages) if pages.page_count().is_some() => {
                (self.copy_message(&pages, len).into(), Some(pages))
            }
            Payload::Failed(error, buffer) => (Payload::Failed(error, None), buffer),
            body => (body, None),
        };
        self.own.inbox.messages[key].body = body;
        self.base.free(pages);
    }

    /// The read of a message has ended. If it went into the buffer of a receive that no longer has the
    /// message, this gives the buffer back, and returns the message that the receive has now.
    pub(super) fn end_loan(&mut self, key: usize) -> Option<usize> {
        let id = self.own.inbox.messages[key].lender?;
        if !self.base.ops.is_unfinished(id) {
            self.release_pages(key);
            return None;
        }
        self.receive(id).has_lent = false;
        let message = &mut self.own.inbox.messages[key];
        message.lender.take_if(|_| message.receiver != Some(id))?;
        let len = message.envelope.len;
        let (result, buffer) = match message.body.take() {
            Payload::Stored(buffer) => (Ok(()), Some(buffer)),
            Payload::Failed(error, buffer) => (Err(error), buffer),
            _ => unreachable!("the read has ended"),
        };
        let quarantine = result.clone().err().filter(is_quarantine);
        self.base.ops[id].buffer = buffer;
        self.own.inbox.messages[key].body = result.and_then(|()| self.copy_out(id, len)).into();
        self.restore_buffer(id);
        if let Some(error) = replace(&mut self.receive(id).failure, quarantine) {
            self.fail_receive(id, error);
            return None;
        }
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
        receives.into_values().for_each(|(id, source)| self.move_up(id, source));
        // The messages that are left go to receives that had none.
        messages.into_values().for_each(|key| self.advance(key));
    }

    /// Gives the receive `id` the first free message of `source`.
    fn move_up(&mut self, id: OpId, source: Rank) {
        let pattern = self.receive(id).pattern;
        let Some(key) = self.own.inbox.unexpected.find(Pattern::new(pattern.tag, Some(source)))
        else {
            return self.match_or_post(id, pattern, true);
        };
        let envelope = self.own.inbox.messages[key].envelope;
        // If `advance` failed the receive, it would offer the message to a posted one, out of turn.
        match self.receive(id).check(&envelope) {
            Ok(()) => {
                self.pair(key, id);
                self.advance(key);
            }
            Err(error) => self.fail_receive(id, error),
        }
    }
}
