//! Ends a send or a receive that the program has cancelled.

use rma_core::Rank;
use rma_core::error::Cause;
use rma_core::ops::OpId;
use rma_core::wire;

use super::inbox::{Message, Payload};
use super::receive::{Receive, Stage};
use super::send::Sending;
use super::{MessageRequest, Messages};

impl Messages<'_> {
    pub(super) fn abort_request(&mut self, id: OpId) {
        match *self.request(id) {
            MessageRequest::Send(Sending { tag, .. }) => {
                let peer = self.base.peer_of(id);
                self.base.mark_dirty(peer);
                match self.peer(peer).outgoing.backlog.remove(tag, id) {
                    true => self.fail_send(id, Cause::Aborted.into()),
                    false => self.base.post(peer, wire::Retract { op: id.to_wire() }),
                }
            }
            MessageRequest::Receive(Receive { stage: Stage::Posted, .. }) => {
                self.fail_receive(id, Cause::Aborted.into())
            }
            _ => {}
        }
    }

    /// Takes the program's own memory from an aborted request. Returns false if that is in use until the request ends.
    pub(super) fn recall_request(&mut self, id: OpId) -> bool {
        match *self.request(id) {
            MessageRequest::Send(Sending { region: Some(index), .. }) => {
                let is_in_heap = self.regions.is_in_heap(index);
                let memory = self.regions().empty_message(index);
                memory.map(|memory| self.base.free(Some(memory))).is_some() || is_in_heap
            }
            MessageRequest::Receive(Receive { has_lent, .. }) => {
                let is_free = !has_lent || self.undo_read(id);
                self.receive(id).has_lent = !is_free;
                let message = self.detach(id);
                self.fail_receive(id, Cause::Aborted.into());
                message.into_iter().for_each(|key| self.put_back(key));
                is_free
            }
            _ => true,
        }
    }

    /// Drops a message that no receive has matched, or cuts its read short. Any other has ended or will end by itself.
    pub(crate) fn on_retract(&mut self, peer: Rank, wire::Retract { op }: wire::Retract) {
        self.rematch();
        let Some(key) = self.peer(peer).announced.remove(&op) else { return };
        // The message may have failed, and its key may be another's.
        let message = self.own.inbox.messages.get_mut(key);
        let Some(message) = message.filter(|it| it.envelope.source == peer) else { return };
        message.is_retracted = true;
        match *message {
            Message { body: Payload::Moving { transfer, announced: Some(_), .. }, .. } => {
                self.rma().cancel_transfer(transfer, Cause::Retracted { rank: peer }.into())
            }
            Message { body: Payload::Announced(_), receiver: None, .. } => self.shelve(key),
            _ => {}
        }
    }
}
