//! Takes a message, step by step, into the buffer of its receive.

use std::mem::{replace, take};

use rma_core::Rank;
use rma_core::error::{ErrorKind, Result, lost};
use rma_core::matching::world;
use rma_core::ops::OpId;
use rma_core::wire::{self, status};

use super::Messages;
use super::inbox::{Announced, Envelope, Message, Payload};
use super::receive::Stage;
use crate::engine::rma::Far;
use crate::memory::{Lent, Raw};

const SPARE_BUFFERS: usize = 64;
const LARGEST_SPARE: usize = 16 << 10;

impl Messages<'_> {
    /// Gives a new message straight to the receive that waits for it, so that it never enters the inbox.
    /// Returns false if anything is amiss, and then `advance` finds out what.
    #[inline(always)]
    pub(super) fn fill_at_once(
        &mut self,
        envelope: Envelope,
        fill: impl FnOnce(&mut Self, &mut [u8]) -> bool,
    ) -> bool {
        let Some(id) = self.ready_receive(&envelope) else { return false };
        if self.base.ops[id].buffer.as_ref().is_some_and(|buffer| !buffer.is_contiguous()) {
            return false;
        }
        let has_buffer = self.base.ops[id].buffer.is_some();
        self.hold(id, &envelope);
        if let Ok(mut buffer) = self.buffer_for(id, &envelope) {
            if fill(self, &mut buffer.bytes_mut()[..envelope.len]) {
                self.detach(id);
                self.hand_over(id, Some(buffer), envelope, Ok(()));
                return true;
            } else if has_buffer {
                self.base.ops[id].buffer = Some(buffer);
            } else {
                self.base.free(Some(buffer));
            }
        }
        self.own.inbox.matched.remove(envelope.place());
        false
    }

    /// As `fill_at_once`, for a message that [is private](Envelope::is_private).
    pub(super) fn hand_over_at_once(&mut self, envelope: Envelope, bytes: &[u8]) -> bool {
        let Some(id) = self.ready_receive(&envelope) else { return false };
        self.hold(id, &envelope);
        self.detach(id);
        self.hand_over(id, Some(Raw::private(bytes.into())), envelope, Ok(()));
        true
    }

    /// The receive that waits for a new message, if it can take that now.
    #[inline(always)]
    fn ready_receive(&mut self, envelope: &Envelope) -> Option<OpId> {
        self.rematch();
        let id = self.own.inbox.posted.find(envelope.tag, envelope.source)?;
        let receive = self.receive(id);
        (!receive.has_lent
            && receive.check(envelope).is_ok()
            && receive.result_if_dropped(envelope).is_none())
        .then_some(id)
    }

    /// The buffer of the receive `id`, or a new one.
    #[inline]
    pub(super) fn buffer_for(&mut self, id: OpId, envelope: &Envelope) -> Result<Raw> {
        let Some(buffer) = self.base.ops[id].buffer.take() else {
            return envelope.allocate(&self.base.heap);
        };
        self.receive(id).undo.save(&buffer, envelope.len);
        Ok(buffer)
    }

    pub(super) fn pair(&mut self, key: usize, id: OpId) {
        self.unqueue(key);
        self.receive(id).stage = Stage::Matched(key);
        let message = &mut self.own.inbox.messages[key];
        message.receiver = Some(id);
        let envelope = message.envelope;
        self.hold(id, &envelope);
    }

    fn unqueue(&mut self, key: usize) {
        let message = &mut self.own.inbox.messages[key];
        if take(&mut message.is_queued) {
            let Envelope { tag, source, ticket, .. } = message.envelope;
            self.own.inbox.unexpected.remove(tag, source, ticket);
        }
    }

    /// Takes the next step for a message, if it is still there. A receive that cannot take it fails, and the next is tried.
    pub(super) fn advance(&mut self, key: usize) {
        self.rematch();
        while let Some(&Message { envelope, receiver, .. }) = self.own.inbox.messages.get(key) {
            let Some(id) = receiver.or_else(|| self.find_receiver(key, &envelope)) else {
                return self.shelve(key);
            };
            match self.fill(key, id, envelope) {
                Ok(()) => return,
                Err(error) => self.fail_receive(id, error),
            }
        }
    }

    fn find_receiver(&mut self, key: usize, envelope: &Envelope) -> Option<OpId> {
        let id = self.own.inbox.posted.find(envelope.tag, envelope.source)?;
        self.detach(id);
        self.pair(key, id);
        Some(id)
    }

    /// Keeps a message for a later receive, or drops it if there can be none.
    pub(super) fn shelve(&mut self, key: usize) {
        let Envelope { tag, source, ticket, .. } = self.own.inbox.messages[key].envelope;
        let (is_wanted, message) = (self.is_wanted(tag, source), &mut self.own.inbox.messages[key]);
        let is_retracted = match &message.body {
            Payload::Announced(_) => message.is_retracted,
            Payload::Failed(error, _) => error.kind() == ErrorKind::Cancelled,
            _ => false,
        };
        if is_retracted {
            self.turn_down(key, source, status::CANCELLED);
        } else if !is_wanted && !message.body.is_busy() {
            // A loan that is declined has done its part.
            let status = if tag.world == world::LOANS { status::OK } else { status::CLOSED };
            self.turn_down(key, source, status);
        } else if !replace(&mut message.is_queued, true) {
            self.own.inbox.unexpected.insert(tag, source, ticket, key);
        }
    }

    /// Drops a message. If its sender waits, it is answered with `status`.
    fn turn_down(&mut self, key: usize, source: Rank, status: u64) {
        match self.remove(key) {
            Payload::Announced(Announced { op, .. }) => self.answer(source, op, status),
            Payload::Stored(buffer) | Payload::Failed(_, Some(buffer)) => {
                self.base.free(Some(buffer))
            }
            _ => {}
        }
    }

    /// Tells the sender of an announced message that we read no more of it.
    pub(super) fn answer(&mut self, source: Rank, op: u64, status: u64) {
        self.peer(source).announced.remove(&op);
        self.base.post(source, wire::Finished { op, status });
    }

    fn remove(&mut self, key: usize) -> Payload {
        self.unqueue(key);
        let Message { envelope, body, credit, .. } = self.own.inbox.messages.remove(key);
        self.peer(envelope.source).inbox_len -= 1;
        if let Some(eager) = credit {
            self.release_message_credit(envelope.source, eager);
        }
        body
    }

    /// An error leaves the message as it was.
    pub(super) fn fill(&mut self, key: usize, id: OpId, envelope: Envelope) -> Result<()> {
        let receive = self.receive(id);
        receive.check(&envelope)?;
        let (if_dropped, has_lent) = (receive.result_if_dropped(&envelope), receive.has_lent);
        let has_own_buffer = receive.has_own_buffer();
        let Message { body, lender, is_reachable, .. } = &self.own.inbox.messages[key];
        let (is_own, has_buffer) = (*lender == Some(id), self.base.ops[id].buffer.is_some());
        match (body, if_dropped) {
            (Payload::Allocating(_) | Payload::Moving { .. } | Payload::Unsealed(_), _) => {}
            (_, Some(result)) => {
                self.detach(id);
                self.turn_down(key, envelope.source, status::CLOSED);
                self.base.complete(id, result);
            }
            _ if has_lent => {}
            // The receive has moved up from a read that was cut off and has kept its buffer.
            _ if has_own_buffer && !has_buffer && !is_own => {
                return Err(lost(
                    envelope.source,
                    "a read of its message has kept this receive's buffer",
                ));
            }
            (Payload::Eager(_), _) if envelope.is_private() => {
                let Payload::Eager(bytes) = self.remove(key) else { unreachable!() };
                self.hand_over(id, Some(Raw::private(bytes)), envelope, Ok(()));
            }
            (Payload::Eager(_), _) => {
                let mut buffer = self.buffer_for(id, &envelope)?;
                let Payload::Eager(mut bytes) = self.remove(key) else { unreachable!() };
                buffer.write(0, &bytes);
                if self.own.inbox.spare.len() < SPARE_BUFFERS && bytes.capacity() <= LARGEST_SPARE {
                    bytes.clear();
                    self.own.inbox.spare.push(bytes);
                }
                self.hand_over(id, Some(buffer), envelope, Ok(()));
            }
            (&Payload::Announced(announced), _) => {
                self.start_reading(key, id, announced, envelope)?
            }
            (Payload::Stored(stored), _)
                if is_own || (!has_buffer && !is_reachable && stored.is_aligned()) =>
            {
                let Payload::Stored(mut buffer) = self.remove(key) else { unreachable!() };
                if !is_own {
                    self.on_box_received(envelope.source, &buffer);
                    buffer.truncate(envelope.len);
                }
                self.hand_over(id, Some(buffer), envelope, Ok(()));
            }
            (Payload::Stored(_), _) => {
                let buffer = self.buffer_for(id, &envelope)?;
                let Payload::Stored(stored) = self.own.inbox.messages[key].body.take() else {
                    unreachable!()
                };
                self.start_filling(key, buffer, Far::Stored(Lent::new(stored)), None);
            }
            (Payload::Failed(..), _) => {
                let Payload::Failed(error, buffer) = self.remove(key) else { unreachable!() };
                self.hand_over(id, buffer.filter(|_| is_own), envelope, Err(error));
            }
        }
        Ok(())
    }

    /// The default share bounds what a connection holds unasked, so a box that the program has received stops counting.
    fn on_box_received(&self, peer: Rank, block: &Raw) {
        if self.base.is_outsider(peer) && self.base.chosen_quota(peer).is_none() {
            block.waive_charge();
        }
    }

    #[inline]
    fn hand_over(&mut self, id: OpId, buffer: Option<Raw>, envelope: Envelope, result: Result<()>) {
        self.receive(id).stage = Stage::Filled(envelope);
        if buffer.is_some() {
            self.base.ops[id].buffer = buffer;
        }
        self.base.complete(id, result);
    }
}
