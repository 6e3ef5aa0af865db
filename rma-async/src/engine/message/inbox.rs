//! The messages that have come and that no future has returned yet, and the frames that bring them.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::mem::replace;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::credit::eager_cost;
use rma_core::element::Element;
use rma_core::error::{Cause, Checked, Error, Result, Violation};
use rma_core::matching::{self, Matched, Posted, Tag, Ticket, Unexpected};
use rma_core::ops::OpId;
use rma_core::wire::{self, Descriptor, access, status};
use slab::Slab;

use super::rematch::Unmatched;
use super::wants::Traffic;
use super::{MessageState, Messages};
use crate::engine::region::Access;
use crate::memory::{Fill, Heap, Lent, Raw};

#[derive(Default)]
pub(super) struct Inbox {
    /// The receives without a message, the messages without a receive, and the receives that have one.
    pub(super) posted: Posted<OpId>,
    pub(super) unexpected: Unexpected<usize>,
    pub(super) matched: Matched<OpId>,
    pub(super) unmatched: Unmatched,
    pub(super) messages: Slab<Message>,
    /// The delivered boxes that may not be read yet, by sender and by the sender's operation, each with its key.
    unsealed: BTreeMap<(Rank, u64), (usize, wire::Deliver)>,
    arrivals: Ticket,
    /// Emptied eager buffers, kept so that an early message allocates nothing.
    pub(super) spare: Vec<Vec<u8>>,
    /// The large messages that wait for memory, which is allocated outside the lock.
    pub(super) allocating: VecDeque<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub(super) source: Rank,
    pub(super) tag: Tag,
    /// In bytes.
    pub(super) len: usize,
    pub(super) element: Element,
    /// The message's place in the order of arrival.
    pub(super) ticket: Ticket,
}

impl Envelope {
    #[inline]
    pub(super) fn place(&self) -> matching::Arrival {
        (self.source, self.tag, self.ticket)
    }

    /// Whether the message is a small one of a call. The library only decodes it, so it needs no place in the heap.
    #[inline]
    pub(super) fn is_private(&self) -> bool {
        Fill::for_message(self.tag, self.len) == Fill::Replacement
    }

    pub(super) fn allocate(&self, heap: &Arc<Heap>) -> Result<Raw> {
        heap.allocate(self.len, Fill::for_message(self.tag, self.len))
    }
}

pub(super) struct Message {
    pub(super) envelope: Envelope,
    pub(super) body: Payload,
    pub(super) receiver: Option<OpId>,
    /// The receive whose own buffer the message is being read into, or has just been.
    pub(super) lender: Option<OpId>,
    /// Whether the message is in `unexpected`.
    pub(super) is_queued: bool,
    /// The message is read into the heap even if no receive has matched it.
    pub(super) is_prefetched: bool,
    /// The message is a box that its sender could still reach, so the program gets a copy.
    pub(super) is_reachable: bool,
    /// The sender has cancelled it, so it is dropped if it has to wait for a receive.
    pub(super) is_retracted: bool,
    /// The eager credit that the message holds beside its message credit. `None` if it holds neither.
    pub(super) credit: Option<u32>,
}

/// Where an announced message is, and the sender's operation.
#[derive(Clone, Copy)]
pub(super) struct Announced {
    pub(super) source: Descriptor,
    pub(super) op: u64,
}

pub(super) enum Payload {
    Eager(Vec<u8>),
    Announced(Announced),
    Allocating(Announced),
    /// It was `announced`, unless the transfer copies from `Stored`.
    Moving {
        transfer: usize,
        announced: Option<Announced>,
        is_into_pages: bool,
        /// The transfer has been cut short, and the message will be as it was before.
        is_undone: bool,
    },
    Unsealed(Lent),
    Stored(Raw),
    /// The matching receive gets the error, and the buffer if there is one.
    Failed(Error, Option<Raw>),
}

impl Payload {
    /// Whether something is under way that will take the message's next step.
    pub(super) fn is_busy(&self) -> bool {
        matches!(self, Self::Allocating(_) | Self::Moving { .. } | Self::Unsealed(_))
    }

    pub(super) fn take(&mut self) -> Self {
        replace(self, Self::Eager(Vec::new()))
    }
}

impl From<Result<Raw>> for Payload {
    fn from(data: Result<Raw>) -> Self {
        data.map_or_else(|error| Self::Failed(error, None), Self::Stored)
    }
}

impl MessageState {
    pub(crate) fn is_inbox_empty(&self) -> bool {
        self.inbox.messages.is_empty()
    }
}

impl Messages<'_> {
    pub(super) fn envelope(
        &mut self,
        source: Rank,
        tag: Tag,
        element: Element,
        len: usize,
    ) -> Envelope {
        self.own.inbox.arrivals += 1;
        Envelope { source, tag, len, element, ticket: self.own.inbox.arrivals }
    }

    /// Checks a new message, and charges it to its sender's credit.
    fn admit(
        &mut self,
        source: Rank,
        tag: Tag,
        element: Element,
        len: usize,
        eager: u32,
    ) -> Checked<Envelope> {
        if !element.divides(len) {
            return Err(Violation("it sent a message that is not whole elements"));
        }
        let this = self.peer(source);
        this.messages.charge(1)?;
        this.eager.charge(eager)?;
        self.on_arrival(Traffic::Messages, source, tag);
        Ok(self.envelope(source, tag, element, len))
    }

    pub(crate) fn on_brief(
        &mut self,
        peer: Rank,
        wire::Brief { tag, element }: wire::Brief,
        payload: &[u8],
    ) -> Checked {
        let tag = Tag { value: tag, world: self.peer(peer).world };
        self.on_eager(peer, wire::Eager { tag, element }, payload)
    }

    pub(crate) fn on_eager(
        &mut self,
        peer: Rank,
        wire::Eager { tag, element }: wire::Eager,
        payload: &[u8],
    ) -> Checked {
        self.peer(peer).world = tag.world;
        let cost = eager_cost(payload.len());
        let envelope = self.admit(peer, tag, element, payload.len(), cost)?;
        let copy = |_: &mut Self, room: &mut [u8]| {
            room.copy_from_slice(payload);
            true
        };
        let is_taken = match envelope.is_private() {
            true => self.hand_over_at_once(envelope, payload),
            false => self.fill_at_once(envelope, copy),
        };
        if is_taken {
            self.release_message_credit(peer, cost);
            return Ok(());
        }
        // A large spare under a small message would hold more memory than the credit accounts for.
        let spare =
            self.own.inbox.spare.pop().filter(|spare| spare.capacity() <= 2 * payload.len() + 64);
        let mut bytes = spare.unwrap_or_default();
        bytes.extend_from_slice(payload);
        self.arrive(envelope, Payload::Eager(bytes), Some(cost));
        Ok(())
    }

    pub(crate) fn on_announce(
        &mut self,
        peer: Rank,
        wire::Announce { tag, op, source }: wire::Announce,
    ) -> Checked {
        let envelope = self.admit(peer, tag, source.element, source.len as usize, 0)?;
        let copy = |this: &mut Self, room: &mut [u8]| this.copy_mapped(peer, &source, room);
        if self.is_short(&source) && self.fill_at_once(envelope, copy) {
            self.base.post(peer, wire::Finished { op, status: status::OK });
            self.release_message_credit(peer, 0);
        } else {
            let key = self.own.inbox.messages.vacant_key();
            self.peer(peer).announced.insert(op, key);
            self.arrive(envelope, Payload::Announced(Announced { source, op }), Some(0));
        }
        Ok(())
    }

    /// Whether an announced message is mapped, and short enough to copy under the lock.
    pub(super) fn is_short(&self, source: &Descriptor) -> bool {
        source.access == access::MAPPED && source.len < self.base.settings.offload_threshold as u64
    }

    pub(super) fn copy_mapped(&mut self, peer: Rank, source: &Descriptor, room: &mut [u8]) -> bool {
        matches!(self.regions().access(peer, source), Ok(Access::Mapped(it)) if it.read_message(room))
    }

    /// A peer delivers `block`, which may be read once it is sealed.
    pub(crate) fn on_deliver(
        &mut self,
        peer: Rank,
        deliver: wire::Deliver,
        block: Lent,
    ) -> Checked {
        if self.own.inbox.unsealed.contains_key(&(peer, deliver.op)) {
            return Err(Violation("it delivered a message twice"));
        }
        let envelope = self.admit(peer, deliver.tag, deliver.element, deliver.len as usize, 0)?;
        self.own
            .inbox
            .unsealed
            .insert((peer, deliver.op), (self.own.inbox.messages.vacant_key(), deliver));
        self.arrive(envelope, Payload::Unsealed(block), Some(0));
        Ok(())
    }

    pub(crate) fn on_sealed(&mut self, peer: Rank, sealed: wire::Sealed) -> Checked {
        let Some(&(key, wire::Deliver { lease, offset, len, .. })) =
            self.own.inbox.unsealed.get(&(peer, sealed.op))
        else {
            return Ok(());
        };
        self.regions().bar(lease, peer, offset..offset + len.max(1))?;
        self.own.inbox.unsealed.remove(&(peer, sealed.op));
        let Message { body, is_reachable, .. } = &mut self.own.inbox.messages[key];
        *is_reachable = self.base.may_misuse_keys(peer);
        if let Payload::Unsealed(lent) = body.take() {
            // SAFETY: the sender seals a block when its last handle and its last operation are gone. After a
            // write that has failed and may still land, it cuts the link instead. A block that
            // is reachable all the same is only lent to the transfer that copies it.
            let block = unsafe { lent.reclaim() };
            if sealed.status == status::OK {
                *body = Payload::Stored(block);
            } else {
                let what = "delivered a box on which an operation had failed";
                *body = Payload::Failed(Cause::Unfinished { rank: peer, what }.into(), None);
                self.base.free(Some(block));
            }
        }
        self.advance(key);
        Ok(())
    }

    /// Fails the deliveries of a lost peer, which will never be sealed.
    pub(super) fn fail_unsealed(&mut self, peer: Rank, error: &Error) {
        let keys: Vec<_> =
            self.own.inbox.unsealed.extract_if((peer, 0)..=(peer, u64::MAX), |_, _| true).collect();
        let link = self.base.id(peer);
        let is_let_go = self.base.links.ends_all_access(link);
        for (_, (key, _)) in keys {
            let failed = Payload::Failed(error.clone(), None);
            if let (Payload::Unsealed(lent), true) =
                (replace(&mut self.own.inbox.messages[key].body, failed), is_let_go)
            {
                // SAFETY: only this process has ever applied the sender's bytes, and the link has ended.
                self.base.free(Some(unsafe { lent.reclaim() }));
            }
            self.advance(key);
        }
    }

    /// Takes in a message of a pipe that has come in pieces and found no room in the ring. The pipe's own credit covers it.
    pub(crate) fn on_spilled(&mut self, source: Rank, tag: Tag, bytes: Vec<u8>) {
        let envelope = self.envelope(source, tag, Element::of::<u8>(), bytes.len());
        self.arrive(envelope, Payload::Eager(bytes), None);
    }

    /// Puts a message in the inbox, unless the link of its sender has been forgotten.
    pub(super) fn store(
        &mut self,
        envelope: Envelope,
        body: Payload,
        credit: Option<u32>,
    ) -> Option<usize> {
        self.own.peers[self.base.links.find(envelope.source)?].inbox_len += 1;
        let (receiver, lender, is_queued, is_prefetched, is_reachable, is_retracted) =
            Default::default();
        Some(self.own.inbox.messages.insert(Message {
            envelope,
            body,
            receiver,
            lender,
            is_queued,
            is_prefetched,
            is_reachable,
            is_retracted,
            credit,
        }))
    }

    fn arrive(&mut self, envelope: Envelope, body: Payload, credit: Option<u32>) {
        let key = self.store(envelope, body, credit).expect("the peer has a link");
        self.advance(key);
        // If the message has taken the sender's last credit, what we owe cannot wait for a batch.
        self.return_credit(envelope.source, |_| {});
    }

    #[inline]
    pub(super) fn release_message_credit(&mut self, peer: Rank, eager: u32) {
        self.return_credit(peer, |this| {
            this.messages.release(1);
            this.eager.release(eager);
        });
    }

    /// Drops the messages that no receive can take any more, of `source` or of every sender.
    pub(crate) fn review_messages(&mut self, source: Option<Rank>) {
        self.rematch();
        let Inbox { unexpected, messages, .. } = &self.own.inbox;
        let keys: Vec<usize> = match source {
            Some(source) => unexpected.of_source(source).collect(),
            None => messages.iter().map(|(key, _)| key).collect(),
        };
        keys.into_iter().for_each(|key| self.advance(key));
    }
}
