//! The frames that bring a message.
#![allow(unsafe_code)]

use rma_core::error::Cause;

use super::*;
use crate::engine::wants::Traffic;

type Checked<T = ()> = std::result::Result<T, Violation>;

impl State {
    fn envelope(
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
        let link = self.link(source);
        link.messages.charge(1)?;
        link.eager.charge(eager)?;
        self.on_arrival(Traffic::Messages, source, tag);
        self.inbox.arrivals += 1;
        Ok(Envelope { source, tag, len, element, ticket: self.inbox.arrivals })
    }

    pub(in crate::engine) fn on_eager(
        &mut self,
        peer: Rank,
        eager: wire::Eager,
        payload: &[u8],
    ) -> Checked {
        let wire::Eager { tag, element } = eager;
        self.link(peer).world = tag.world;
        let cost = rma_core::credit::eager_cost(payload.len());
        let envelope = self.envelope(peer, tag, element, payload.len(), cost)?;
        if self.copy_at_once(envelope, payload) {
            self.release_message_credit(peer, cost);
            return Ok(());
        }
        // A large spare under a small message would hold more than the credit accounts for.
        let spare =
            self.inbox.spare.pop().filter(|spare| spare.capacity() <= 2 * payload.len() + 64);
        let mut bytes = spare.unwrap_or_default();
        bytes.extend_from_slice(payload);
        self.arrive(envelope, Body::Eager(bytes), Some(cost));
        Ok(())
    }

    pub(in crate::engine) fn on_announce(
        &mut self,
        peer: Rank,
        announce: wire::Announce,
    ) -> Checked {
        let wire::Announce { tag, op, source } = announce;
        let envelope = self.envelope(peer, tag, source.element, source.len as usize, 0)?;
        if self.read_at_once(envelope, &source) {
            self.post_at_once(peer, wire::Finished { op, status: status::OK }.into());
            self.release_message_credit(peer, 0);
        } else {
            self.arrive(envelope, Body::Announced(Announced { source, op }), Some(0));
        }
        Ok(())
    }

    pub(in crate::engine) fn on_deliver(&mut self, peer: Rank, deliver: wire::Deliver) -> Checked {
        if self.inbox.unsealed.contains_key(&(peer, deliver.op)) {
            return Err(Violation("it delivered a message twice"));
        }
        let envelope =
            self.envelope(peer, deliver.tag, deliver.element, deliver.len as usize, 0)?;
        let body = Body::Unsealed(self.carve_lease(peer, &deliver)?);
        self.inbox.unsealed.insert((peer, deliver.op), self.inbox.messages.vacant_key());
        self.arrive(envelope, body, Some(0));
        Ok(())
    }

    pub(in crate::engine) fn on_sealed(&mut self, peer: Rank, sealed: wire::Sealed) {
        let Some(key) = self.inbox.unsealed.remove(&(peer, sealed.op)) else { return };
        let body = &mut self.inbox.messages[key].body;
        if let Body::Unsealed(lent) = std::mem::replace(body, Body::Eager(Vec::new())) {
            // SAFETY: the sender seals a block when its last handle and its last operation are gone. After a
            // write that has failed and may yet land, it cuts the link instead.
            let block = unsafe { lent.reclaim() };
            if sealed.status == status::OK {
                *body = Body::Stored(block);
            } else {
                let what = "delivered a box on which an operation had failed";
                *body = Body::Failed(Cause::Unfinished { rank: peer, what }.into(), None);
                self.free(Some(block));
            }
        }
        self.advance(key);
    }

    /// A message of a pipe has come in pieces, and found no hole in the ring. The pipe's own credit covers it.
    pub(in crate::engine) fn on_spilled(&mut self, source: Rank, tag: Tag, bytes: Vec<u8>) {
        self.inbox.arrivals += 1;
        let (len, element, ticket) = (bytes.len(), Element::of::<u8>(), self.inbox.arrivals);
        self.arrive(Envelope { source, tag, len, element, ticket }, Body::Eager(bytes), None);
    }

    /// Puts a message in the inbox, unless the link of its sender has been forgotten.
    pub(super) fn store(
        &mut self,
        envelope: Envelope,
        body: Body,
        credit: Option<u32>,
    ) -> Option<usize> {
        self.links.get_mut(envelope.source)?.inbox_len += 1;
        let message = Message {
            envelope,
            body,
            receiver: None,
            lender: None,
            is_queued: false,
            is_prefetched: false,
            credit,
        };
        Some(self.inbox.messages.insert(message))
    }

    fn arrive(&mut self, envelope: Envelope, body: Body, credit: Option<u32>) {
        let key = self.store(envelope, body, credit).expect("the peer has a link");
        self.advance(key);
        // It may have taken the sender's last credit, and then what we owe cannot wait for a batch.
        self.return_credit(envelope.source, |_| {});
    }

    #[inline(always)]
    pub(super) fn release_message_credit(&mut self, peer: Rank, eager: u32) {
        self.return_credit(peer, |link| {
            link.messages.release(1);
            link.eager.release(eager);
        });
    }
}
