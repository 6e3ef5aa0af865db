//! Takes a message, step by step, to a receive that is done.

use rma_core::packet::Action;

use super::*;
use crate::engine::Plan;

impl State {
    pub(super) fn pair(&mut self, key: usize, id: OpId) {
        self.inbox.messages[key].receiver = Some(id);
        receive_of(&mut self.ops[id]).stage = Stage::Matched { message: key };
        self.inbox.matched.insert(self.inbox.messages[key].envelope.arrival(), id);
    }

    pub(super) fn unqueue(&mut self, key: usize) {
        let message = &mut self.inbox.messages[key];
        if std::mem::take(&mut message.is_queued) {
            let Envelope { tag, source, ticket, .. } = message.envelope;
            self.inbox.unexpected.remove(tag, source, ticket);
        }
    }

    /// Takes the next step for a message. A receive that cannot take it fails, and the next is tried.
    pub(super) fn advance(&mut self, key: usize) {
        self.rematch();
        // That may have taken it all the way.
        while let Some(&Message { envelope, receiver, .. }) = self.inbox.messages.get(key) {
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
        let id = self.inbox.posted.find(envelope.tag, envelope.source)?;
        self.detach(id);
        self.unqueue(key);
        self.pair(key, id);
        Some(id)
    }

    /// Keeps a message for a later receive, or lets it go if there can be none.
    pub(super) fn shelve(&mut self, key: usize) {
        let Envelope { tag, source, ticket, .. } = self.inbox.messages[key].envelope;
        let (is_wanted, message) = (self.receives(tag, source), &mut self.inbox.messages[key]);
        if is_wanted || message.body.is_busy() {
            if !std::mem::replace(&mut message.is_queued, true) {
                self.inbox.unexpected.insert(tag, source, ticket, key);
            }
            return;
        }
        self.turn_down(key, source);
    }

    fn turn_down(&mut self, key: usize, source: Rank) {
        match self.remove(key) {
            Body::Announced(announced) => {
                self.post(source, wire::Finished { op: announced.op, status: status::CLOSED })
            }
            Body::Stored(buffer) => self.free(Some(buffer)),
            _ => {}
        }
    }

    fn remove(&mut self, key: usize) -> Body {
        self.unqueue(key);
        let message = self.inbox.messages.remove(key);
        self.link(message.envelope.source).inbox_len -= 1;
        if let Some(eager) = message.credit {
            self.release_message_credit(message.envelope.source, eager);
        }
        self.nudge_close();
        message.body
    }

    /// An error leaves the message as it was.
    fn fill(&mut self, key: usize, id: OpId, envelope: Envelope) -> Result<()> {
        let op = &mut self.ops[id];
        let has_buffer = op.buffer.is_some();
        let receive = receive_of(op);
        if !receive.accepts(&envelope) {
            return Err(receive.objection(&envelope));
        }
        if let Some(result) = receive.refusal(&envelope) {
            if !self.inbox.messages[key].body.is_busy() {
                self.detach(id);
                self.turn_down(key, envelope.source);
                self.complete(id, result);
            }
            return Ok(());
        }
        if receive.has_lent {
            return Ok(());
        }
        let is_own = self.inbox.messages[key].lender == Some(id);
        match &mut self.inbox.messages[key].body {
            Body::Allocating(_) | Body::Moving { .. } | Body::Unsealed(_) => {}
            Body::Eager(bytes) => {
                let mut buffer =
                    op.buffer.take().map_or_else(|| envelope.allocate(&self.heap), Ok)?;
                buffer.bytes_mut()[..bytes.len()].copy_from_slice(bytes);
                if let Body::Eager(mut bytes) = self.remove(key)
                    && self.inbox.spare.len() < SPARE_BUFFERS
                    && bytes.capacity() <= LARGEST_SPARE
                {
                    bytes.clear();
                    self.inbox.spare.push(bytes);
                }
                self.hand_over(id, buffer, envelope);
            }
            &mut Body::Announced(announced) => self.start_reading(key, id, announced, envelope)?,
            Body::Stored(stored) if is_own || (!has_buffer && stored.is_aligned()) => {
                let Body::Stored(mut buffer) = self.remove(key) else { unreachable!() };
                if !is_own {
                    self.on_box_received(envelope.source, &buffer);
                    buffer.truncate(envelope.len);
                }
                self.hand_over(id, buffer, envelope);
            }
            Body::Stored(_) => {
                let buffer = op.buffer.take().map_or_else(|| envelope.allocate(&self.heap), Ok)?;
                let moving = Body::Moving { key: None, answer: None };
                let Body::Stored(stored) =
                    std::mem::replace(&mut self.inbox.messages[key].body, moving)
                else {
                    unreachable!()
                };
                self.start_filling(key, buffer, Far::Stored(Lent::new(stored)));
            }
            Body::Failed(..) => {
                let Body::Failed(error, buffer) = self.remove(key) else { unreachable!() };
                receive_of(&mut self.ops[id]).stage = envelope.taken();
                if is_own {
                    self.ops[id].buffer = buffer;
                }
                self.complete(id, Err(error));
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn hand_over(&mut self, id: OpId, buffer: Raw, envelope: Envelope) {
        let op = &mut self.ops[id];
        op.buffer = Some(buffer);
        receive_of(op).stage = envelope.taken();
        self.complete(id, Ok(()));
    }

    fn start_reading(
        &mut self,
        key: usize,
        id: OpId,
        announced: Announced,
        envelope: Envelope,
    ) -> Result<()> {
        if let Err(error) = self.link(envelope.source).check_alive() {
            self.inbox.messages[key].body = Body::Failed(error, None);
            return self.fill(key, id, envelope);
        }
        if self.ops[id].buffer.is_none() && envelope.len >= self.settings.offload_threshold {
            self.inbox.messages[key].body = Body::Allocating(announced);
            self.need_memory(Need::Message { key, len: envelope.len });
            return Ok(());
        }
        let source = self.attachment(envelope.source, announced.source)?;
        let buffer =
            self.ops[id].buffer.take().map_or_else(|| envelope.allocate(&self.heap), Ok)?;
        self.inbox.messages[key].body = Body::Moving { key: None, answer: Some(announced.op) };
        self.start_filling(key, buffer, Far::Region { attachment: source, offset: 0 });
        Ok(())
    }

    /// Reads the announced messages of `peer` whose tag `is_hit` into the heap, as far as its quota allows.
    pub(in crate::engine) fn prefetch_messages(
        &mut self,
        peer: Rank,
        is_hit: impl Fn(Tag) -> bool,
    ) {
        let mut room = self.quota_left(peer);
        for key in self.inbox.unexpected.of_source(peer).collect::<Vec<_>>() {
            let Message { envelope: Envelope { tag, len, .. }, body, is_prefetched, .. } =
                &mut self.inbox.messages[key];
            if let (&mut Body::Announced(announced), true) =
                (&mut *body, is_hit(*tag) && *len <= room)
            {
                (*body, *is_prefetched, room) = (Body::Allocating(announced), true, room - *len);
                let len = *len;
                self.need_memory(Need::Message { key, len });
            }
        }
    }

    /// The memory that a message has asked for has come.
    pub(in crate::engine) fn on_message_memory(&mut self, key: usize, memory: Result<Raw>) {
        let message = &mut self.inbox.messages[key];
        let Body::Allocating(announced) = message.body else {
            unreachable!("only this call ends the allocating")
        };
        message.body = Body::Announced(announced);
        // The receive that asked may have been cancelled, and another may have brought a buffer.
        match (
            message.receiver.filter(|&id| !receive_of(&mut self.ops[id]).has_own_buffer()),
            memory,
        ) {
            (Some(id), Ok(buffer)) => self.ops[id].buffer = Some(buffer),
            (Some(id), Err(error)) => self.fail_receive(id, error),
            (None, Ok(buffer)) if message.is_prefetched && message.receiver.is_none() => {
                let source = message.envelope.source;
                if let Ok(attachment) = self.attachment(source, announced.source) {
                    buffer.charge(&self.link(source).lessor.account);
                    self.inbox.messages[key].body =
                        Body::Moving { key: None, answer: Some(announced.op) };
                    return self.start_filling(key, buffer, Far::Region { attachment, offset: 0 });
                }
            }
            (None, memory) => self.free(memory.ok()),
        }
        self.advance(key);
    }

    /// Moves the message into `buffer`, which is its receiver's.
    fn start_filling(&mut self, key: usize, buffer: Raw, far: Far) {
        let Message { envelope, receiver, .. } = self.inbox.messages[key];
        if let Some(id) = receiver.filter(|&id| receive_of(&mut self.ops[id]).has_own_buffer()) {
            receive_of(&mut self.ops[id]).has_lent = true;
            self.inbox.messages[key].lender = Some(id);
        }
        let next = self.moves.vacant_key();
        if let Body::Moving { key, .. } = &mut self.inbox.messages[key].body {
            *key = Some(next);
        }
        self.start_move(Plan::plain(Action::Get, envelope.len), buffer, far, Purpose::Message(key));
    }

    pub(in crate::engine) fn on_message_moved(
        &mut self,
        key: usize,
        buffer: Option<Raw>,
        result: Result<()>,
    ) {
        let message = &mut self.inbox.messages[key];
        let code = if result.is_ok() { status::OK } else { status::LIMIT };
        let body = match (result, buffer) {
            (Ok(()), Some(buffer)) => Body::Stored(buffer),
            (result, buffer) => {
                Body::Failed(result.err().unwrap_or_else(|| Cause::Closed.into()), buffer)
            }
        };
        if let Body::Moving { answer: Some(op), .. } = std::mem::replace(&mut message.body, body) {
            let source = message.envelope.source;
            self.post(source, wire::Finished { op, status: code });
        }
        let other = self.end_loan(key);
        self.advance(key);
        if let Some(other) = other {
            self.advance(other);
        }
    }
}
