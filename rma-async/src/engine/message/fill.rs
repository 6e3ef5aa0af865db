//! Takes a message, step by step, into the buffer of its receive.

use std::mem::{replace, take};

use rma_core::Rank;
use rma_core::error::{Cause, Error, ErrorKind, Result, lost};
use rma_core::matching::{Tag, world};
use rma_core::ops::OpId;
use rma_core::wire::{self, status};

use super::inbox::{Announced, Envelope, Inbox, Message, Payload};
use super::receive::Stage;
use super::{MessageState, Messages};
use crate::engine::base::Kick;
use crate::engine::rma::Far;
use crate::memory::{Lent, Raw};

const SPARE_BUFFERS: usize = 64;
const LARGEST_SPARE: usize = 16 << 10;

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
    fn buffer_for(&mut self, id: OpId, envelope: &Envelope) -> Result<Raw> {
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
            self.turn_down(
                key,
                source,
                if tag.world == world::LOANS { status::OK } else { status::CLOSED },
            );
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
    fn answer(&mut self, source: Rank, op: u64, status: u64) {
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
    fn fill(&mut self, key: usize, id: OpId, envelope: Envelope) -> Result<()> {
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

    fn start_reading(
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

    fn start_filling(&mut self, key: usize, buffer: Raw, far: Far, announced: Option<Announced>) {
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

    pub(crate) fn on_read(&mut self, key: usize, buffer: Option<Raw>, result: Result<()>) {
        let message = &mut self.own.inbox.messages[key];
        let Payload::Moving { announced, is_undone, .. } = message.body else {
            unreachable!("only this call ends the moving")
        };
        message.is_reachable &= is_undone;
        // A sender that has recalled its buffer refuses reads, and that can overtake its `Retract`.
        let result = result.map_err(|error| match error.kind() {
            ErrorKind::Revoked => Cause::Retracted { rank: message.envelope.source }.into(),
            _ => error,
        });
        let is_cut_short = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled);
        if let Some(announced) =
            announced.filter(|_| is_undone && is_cut_short && !message.is_retracted)
        {
            message.body = Payload::Announced(announced);
            match message.lender.take().filter(|&id| self.base.ops.is_unfinished(id)) {
                Some(recalled) => {
                    self.base.ops[recalled].buffer = buffer;
                    self.base.complete(recalled, result);
                }
                None => self.base.free(buffer),
            }
            return self.advance(key);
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
