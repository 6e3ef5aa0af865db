//! Reads a large message with a transfer, from its sender or from where it is stored, and undoes such a read.

use std::mem::replace;

use rma_core::Rank;
use rma_core::error::{Cause, Error, ErrorKind, Result};
use rma_core::matching::Tag;
use rma_core::ops::OpId;
use rma_core::wire::status;

use super::inbox::{Announced, Envelope, Inbox, Message, Payload};
use super::{MessageState, Messages};
use crate::engine::base::Kick;
use crate::engine::rma::Far;
use crate::memory::Raw;

impl MessageState {
    #[inline]
    pub(crate) fn needs_memory(&self) -> bool {
        !self.inbox.allocating.is_empty()
    }

    /// Takes the key and the length of a message that needs at most `most` bytes. [`Messages::on_memory`] follows.
    pub(crate) fn take_allocation(&mut self, most: usize) -> Option<(usize, usize)> {
        let Inbox { allocating, messages, .. } = &mut self.inbox;
        let key = allocating.pop_front_if(|key| messages[*key].envelope.len <= most)?;
        Some((key, messages[key].envelope.len))
    }
}

impl Messages<'_> {
    pub(super) fn start_reading(
        &mut self,
        key: usize,
        id: OpId,
        announced: Announced,
        envelope: Envelope,
    ) -> Result<()> {
        if let Err(error) = self.base.link(envelope.source).check_alive() {
            self.own.inbox.messages[key].body = Payload::Failed(error, None);
            return self.fill(key, id, envelope);
        }
        if self.base.ops[id].buffer.is_none()
            && envelope.len >= self.base.settings.offload_threshold
        {
            self.ask_for_memory(key, announced);
            return Ok(());
        }
        let source = self.regions().attachment(envelope.source, announced.source)?;
        let buffer = self.buffer_for(id, &envelope)?;
        self.start_filling(key, buffer, Far::Region(source.into(), 0), Some(announced));
        Ok(())
    }

    fn ask_for_memory(&mut self, key: usize, announced: Announced) {
        self.own.inbox.messages[key].body = Payload::Allocating(announced);
        self.own.inbox.allocating.push_back(key);
        self.base.kick(Kick::Now);
    }

    /// Reads the announced messages of `peer` whose tag `is_hit` into the heap, as far as its quota allows.
    pub(crate) fn prefetch(&mut self, peer: Rank, is_hit: impl Fn(Tag) -> bool) {
        let mut room = self.base.quota_left(peer);
        for key in self.own.inbox.unexpected.of_source(peer).collect::<Vec<_>>() {
            let Message { envelope, body, is_prefetched, .. } = &mut self.own.inbox.messages[key];
            if let (&Payload::Announced(announced), true) =
                (&*body, is_hit(envelope.tag) && envelope.len <= room)
            {
                (*is_prefetched, room) = (true, room - envelope.len);
                self.ask_for_memory(key, announced);
            }
        }
    }

    pub(crate) fn on_memory(&mut self, key: usize, memory: Result<Raw>) {
        let Message {
            envelope, body: Payload::Allocating(announced), receiver, is_prefetched, ..
        } = self.own.inbox.messages[key]
        else {
            unreachable!("only this call ends the allocating")
        };
        self.own.inbox.messages[key].body = Payload::Announced(announced);
        // The receive that asked may have been cancelled, and another may have brought its own buffer.
        match (receiver.filter(|&id| !self.receive(id).has_own_buffer()), memory) {
            (Some(id), Ok(buffer)) => self.base.ops[id].buffer = Some(buffer),
            (Some(id), Err(error)) => self.fail_receive(id, error),
            (None, Ok(buffer)) if is_prefetched && receiver.is_none() => {
                if let Ok(source) = self.regions().attachment(envelope.source, announced.source) {
                    buffer.charge(&self.base.link(envelope.source).account);
                    self.start_filling(key, buffer, Far::Region(source.into(), 0), Some(announced));
                }
            }
            (None, memory) => self.base.free(memory.ok()),
        }
        self.advance(key);
    }

    pub(super) fn start_filling(
        &mut self,
        key: usize,
        buffer: Raw,
        far: Far,
        announced: Option<Announced>,
    ) {
        let Message { envelope, receiver, .. } = self.own.inbox.messages[key];
        if let Some(id) = receiver.filter(|&id| self.receive(id).has_own_buffer()) {
            self.receive(id).has_lent = true;
            self.own.inbox.messages[key].lender = Some(id);
        }
        let (transfer, is_into_pages) = (self.rma.next_transfer(), buffer.page_count().is_some());
        self.own.inbox.messages[key].body =
            Payload::Moving { transfer, announced, is_into_pages, is_undone: false };
        self.rma().start_read(key, envelope.len, buffer, far);
    }

    /// Cuts short the read into the pages of the dropped receive `id`, so that the next receive reads the message afresh.
    /// Returns false if a NIC or a copy may write those pages until the read ends.
    pub(super) fn undo_read(&mut self, id: OpId) -> bool {
        let mut lent = self.own.inbox.messages.iter_mut().filter(|(_, it)| it.lender == Some(id));
        let transfer = lent.find_map(|(_, message)| match &mut message.body {
            Payload::Moving { transfer, is_into_pages: true, is_undone, .. } => {
                Some((*transfer, replace(is_undone, true)))
            }
            _ => None,
        });
        let Some((transfer, was_undone)) = transfer else { return true };
        if !was_undone {
            self.rma().cancel_transfer(transfer, Cause::Aborted.into());
        }
        self.rma().free_if_cancelled(transfer)
    }

    /// The message is `body` again. A receive that has been recalled waits for its `buffer`.
    fn on_undone(&mut self, key: usize, body: Payload, buffer: Option<Raw>) {
        let message = &mut self.own.inbox.messages[key];
        message.body = body;
        match message.lender.take().filter(|&id| self.base.ops.is_unfinished(id)) {
            Some(recalled) => {
                self.base.ops[recalled].buffer = buffer;
                self.base.complete(recalled, Err(Cause::Aborted.into()));
            }
            None => self.base.free(buffer),
        }
        self.advance(key);
    }

    pub(crate) fn on_uncopied(&mut self, key: usize, stored: Raw, buffer: Raw) {
        self.on_undone(key, Payload::Stored(stored), Some(buffer));
    }

    pub(crate) fn on_read(&mut self, key: usize, buffer: Option<Raw>, result: Result<()>) {
        let message = &mut self.own.inbox.messages[key];
        let Payload::Moving { announced, is_undone, .. } = message.body else {
            unreachable!("only this call ends the moving")
        };
        message.is_reachable = false;
        // A sender that has recalled its buffer refuses reads, and that can overtake its `Retract`.
        let result = result.map_err(|error| match error.kind() {
            ErrorKind::Revoked => Cause::Retracted { rank: message.envelope.source }.into(),
            _ => error,
        });
        let is_cut_short = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled);
        if let Some(announced) =
            announced.filter(|_| is_undone && is_cut_short && !message.is_retracted)
        {
            return self.on_undone(key, Payload::Announced(announced), buffer);
        }
        let code = match result.as_ref().map_err(Error::kind) {
            Ok(()) => status::OK,
            Err(ErrorKind::Cancelled) => status::CANCELLED,
            Err(_) => status::LIMIT,
        };
        let body = match (result, buffer) {
            (Ok(()), Some(buffer)) => Payload::Stored(buffer),
            (result, buffer) => {
                Payload::Failed(result.err().unwrap_or_else(|| Cause::Closed.into()), buffer)
            }
        };
        let message = &mut self.own.inbox.messages[key];
        message.body = body;
        if let Some(Announced { op, .. }) = announced {
            let source = message.envelope.source;
            self.answer(source, op, code);
        }
        let other = self.end_loan(key);
        [key].into_iter().chain(other).for_each(|key| self.advance(key));
    }
}
