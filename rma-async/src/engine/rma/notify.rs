//! Sends the notification of a put or a get, after its data has moved.
//!
//! A notification without credit is held here, and its operation ends anyway. The receiver asks for the
//! tags that it awaits. A sender that closes, or leaves a world, sends all that it holds.

use std::collections::VecDeque;

use rma_core::Rank;
use rma_core::credit::{self, Wallet};
use rma_core::error::{Cause, Checked, Result, Violation};
use rma_core::matching::Tag;
use rma_core::ops::OpId;
use rma_core::packet::Action;
use rma_core::wants::{HeldNotices, MOST_HELD_TAGS};
use rma_core::wire::{self, status};

use super::{Rma, RmaRequest, RmaState};
use crate::engine::base::{Busy, LinkId, Service, result_of};
use crate::engine::region::Attachment;
use crate::memory::{Near, Place};

#[derive(Default)]
pub(super) struct OutgoingNotices {
    queue: VecDeque<(Tag, OpId)>,
    held: HeldNotices,
    credit: Wallet<{ credit::NOTICES }>,
}

impl OutgoingNotices {
    /// Whether a notification could go now without overtaking another.
    #[inline]
    fn is_clear(&self) -> bool {
        self.queue.is_empty() && self.credit.has(1)
    }
}

impl RmaState {
    #[inline]
    pub(crate) fn holds_notices(&self, link: LinkId) -> bool {
        !self.peers[link].notices.held.is_empty()
    }

    pub(crate) fn held_notices(&mut self, link: LinkId) -> &mut HeldNotices {
        &mut self.peers[link].notices.held
    }

    pub(crate) fn notice_credit(&mut self, link: LinkId) -> &mut Wallet<{ credit::NOTICES }> {
        &mut self.peers[link].notices.credit
    }
}

impl Rma<'_> {
    /// Notifies `peer` now if nothing stands in the way. Returns true if it did.
    #[inline(always)]
    pub(crate) fn try_notify(&mut self, peer: Rank, tag: Tag) -> bool {
        let Some(link) = self.base.links.find(peer) else { return false };
        let notices = &mut self.own.peers[link].notices;
        let is_sent = self.base.refusal.is_none()
            && self.base.links[link].shut.is_none()
            && notices.is_clear()
            && self.base.send_now(link, wire::Notify { tag }.into(), &[]);
        notices.credit.spend(is_sent.into());
        is_sent
    }

    pub(crate) fn lacks_notice_credit(&self, peer: Rank) -> bool {
        self.base.links.find(peer).is_some_and(|link| !self.own.peers[link].notices.credit.has(1))
    }

    /// Sends a small put to unmapped memory in one frame with its notification, which saves a round trip.
    /// Returns true if it did, and then the next operation to start must be that put.
    pub(super) fn try_inline_put(
        &mut self,
        far: &Attachment,
        offset: usize,
        data: &[u8],
        tag: Tag,
    ) -> bool {
        let link = self.base.id(far.peer);
        let (this, notices) = (&self.base.links[link], &mut self.own.peers[link].notices);
        let put = wire::InlinePut {
            op: self.base.ops.next_id().to_wire(),
            region: far.region.id,
            offset: offset as u64,
            tag,
        };
        let is_sent = far.mapped().is_none()
            && data.len() <= this.room.eager
            && notices.is_clear()
            && this.outbox.may_request()
            && self.base.send_now(link, put.into(), data);
        notices.credit.spend(is_sent.into());
        self.base.links[link].outbox.request_credit.spend(is_sent.into());
        is_sent
    }

    /// Applies and answers a peer's inline put. Returns true if its notification is due.
    pub(crate) fn on_inline_put(
        &mut self,
        peer: Rank,
        put: wire::InlinePut,
        data: &[u8],
    ) -> Checked<bool> {
        let place = Place { offset: put.offset as usize, ..Place::default() };
        let written = self
            .regions
            .view(put.region, peer, self.base)
            .map(|view| view.perform(Action::Put, place, Near::source(data), data.len()));
        let is_written = written
            .transpose()
            .map_err(|_| Violation("it sent a put that is out of bounds or not allowed"))?
            .is_some();
        self.base.post(
            peer,
            wire::Answer {
                op: put.op,
                status: if is_written { status::OK } else { status::REVOKED },
            },
        );
        Ok(is_written)
    }

    pub(crate) fn on_answer(&mut self, peer: Rank, answer: wire::Answer) -> Checked {
        let id = self.base.answered_by(peer, Service::Rma, answer.op);
        let id = id.filter(|&id| matches!(self.request(id), RmaRequest::InlinePut(_)));
        self.base.complete(
            id.ok_or(Violation("it answered what was not asked"))?,
            result_of(peer, answer.status),
        );
        Ok(())
    }

    pub(super) fn queue_notice(&mut self, id: OpId, tag: Tag) {
        *self.request(id) = RmaRequest::Notice(tag);
        // The data has landed, so a failure from here on leaves its epoch or its box whole.
        self.base.ops[id].owner = None;
        let peer = self.base.peer_of(id);
        self.peer(peer).notices.queue.push_back((tag, id));
        self.base.mark_dirty(peer);
    }

    #[inline]
    pub(crate) fn transmit_notices(&mut self, link: LinkId) -> Result<(), Busy> {
        if self.own.holds_notices(link) {
            self.transmit_held_notices(link)?;
        }
        while let Some(&(tag, id)) = self.own.peers[link].notices.queue.front() {
            let (peer, notices) = (self.base.links[link].peer, &mut self.own.peers[link].notices);
            let result = if notices.credit.has(1) {
                self.base.links.transmit(link, wire::Notify { tag }.into(), &[])?;
                notices.credit.spend(1);
                Ok(())
            } else if notices.held.push(tag) {
                // The receiver may have asked for the tag already.
                self.base.mark_dirty(peer);
                Ok(())
            } else {
                Err(Cause::TooManyTags {
                    rank: peer,
                    limit: credit::NOTICES as usize + MOST_HELD_TAGS,
                }
                .into())
            };
            notices.queue.pop_front();
            self.base.complete(id, result);
        }
        Ok(())
    }

    #[cold]
    fn transmit_held_notices(&mut self, link: LinkId) -> Result<(), Busy> {
        let this = &self.base.links[link];
        let is_leaving =
            self.base.closing.is_some() || this.shut.is_some() || this.outbox.leaves > 0;
        let OutgoingNotices { held, credit, .. } = &mut self.own.peers[link].notices;
        loop {
            let (tag, frame) = if let Some(tag) = held.front(credit.has(1)) {
                (tag, wire::Notify { tag }.into())
            } else if let Some(tag) = held.front(is_leaving && credit.debt() < MOST_HELD_TAGS) {
                (tag, wire::LastNotify { tag }.into())
            } else {
                return Ok(());
            };
            self.base.links.transmit(link, frame, &[])?;
            credit.spend(1);
            held.pop(tag);
        }
    }
}
