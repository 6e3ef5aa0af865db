//! Starts puts, gets, accumulates and atomics.

use std::sync::Arc;

use rma_core::Rank;
use rma_core::amo::Amo;
use rma_core::error::{Cause, Error, Result, lost};
use rma_core::matching::Tag;
use rma_core::ops::OpId;
use rma_core::packet::Action;

use super::order::Holder;
use super::packing::Word;
use super::transfer::{Far, Plan, Purpose};
use super::{Fetched, Rma, RmaRequest};
use crate::engine::base::{BlockUse, Op, OperationKind};
use crate::engine::region::Attachment;
use crate::memory::{Mapped, Raw};

/// The place in a peer's memory that a one-sided operation is aimed at.
pub(crate) struct Site<'a> {
    pub(crate) attachment: &'a Arc<Attachment>,
    /// The remote allocation that the place lies in, if any.
    pub(crate) block: Option<&'a BlockUse>,
    /// In bytes from the start of the region, or the reason why the operation cannot start.
    pub(crate) offset: Result<usize>,
}

impl Rma<'_> {
    pub(super) fn aimed(
        &mut self,
        site: &Site<'_>,
        request: RmaRequest,
        kind: OperationKind,
    ) -> Op {
        Op {
            owner: site.attachment.owner(site.block),
            ..self.op(request, kind, site.attachment.peer)
        }
    }

    /// Enters a call on `site` that has failed before it became an operation.
    #[cold]
    pub(crate) fn start_failed(
        &mut self,
        site: &Site<'_>,
        buffer: Option<Raw>,
        error: Error,
    ) -> OpId {
        let (owner, flushes) = (site.attachment.owner(site.block), self.base.deferred.flushes());
        self.base
            .fail(Op { owner, flushes, buffer, ..Op::failed(Some(site.attachment.peer)) }, error)
    }

    /// Checks all that the origin can check, and returns the offset. An operation that `is_begun` needs no
    /// room in the queue, because the error for a full queue promises that nothing was done.
    pub(super) fn admit_site(
        &mut self,
        site: &Site<'_>,
        writes: bool,
        is_begun: bool,
    ) -> Result<usize> {
        site.attachment.check_open()?;
        let (offset, peer) = (site.offset.clone()?, site.attachment.peer);
        if writes && site.attachment.region.writable == 0 {
            return Err(Cause::ReadOnly { rank: peer }.into());
        }
        if is_begun { self.base.reach(peer) } else { self.base.admit(peer) }?;
        site.attachment.check_attached().map(|()| offset)
    }

    pub(crate) fn start_transfer(
        &mut self,
        site: Site<'_>,
        plan: Plan,
        buffer: Result<Raw>,
        notify: Option<Tag>,
    ) -> OpId {
        let (offset, buffer) = match (
            self.admit_site(&site, plan.action.writes(), plan.positions.start > 0),
            buffer,
        ) {
            (Ok(offset), Ok(buffer)) => (offset, buffer),
            (Err(error), buffer) => return self.start_failed(&site, buffer.ok(), error),
            (_, Err(error)) => return self.start_failed(&site, None, error),
        };
        if let Some(tag) = notify.filter(|_| plan.action == Action::Put && plan.is_plain())
            && buffer.is_contiguous()
            && self.try_inline_put(site.attachment, offset, buffer.bytes(), tag)
        {
            let op = Op {
                buffer: Some(buffer),
                ..self.aimed(&site, RmaRequest::InlinePut(tag), OperationKind::Put)
            };
            return self.base.enqueue_one_sided(op, 1, site.block);
        }
        if let Err(error) = site.attachment.enter() {
            return self.start_failed(&site, Some(buffer), error);
        }
        let kind = match plan.action {
            Action::Put => OperationKind::Put,
            Action::Get => OperationKind::Get,
            Action::Accumulate(_) | Action::GetAccumulate(_) => OperationKind::Accumulate,
        };
        let op = self.aimed(&site, RmaRequest::Moving(self.own.next_transfer(), notify), kind);
        let id = self.base.enqueue_one_sided(op, 1, site.block);
        self.add_transfer(
            plan,
            buffer,
            Far::Region(site.attachment.clone(), offset),
            Purpose::Op(id),
        );
        id
    }

    pub(super) fn on_transfer_done(&mut self, id: OpId, buffer: Option<Raw>, result: Result<()>) {
        self.base.ops[id].buffer = buffer;
        let peer = self.base.peer_of(id);
        match (&*self.request(id), result) {
            (&RmaRequest::Moving(_, Some(tag)), Ok(())) => self.queue_notice(id, tag),
            (_, result) => self.base.complete(id, result),
        }
        self.end_turn(peer, Holder::UntilEnded(id));
    }

    /// Sends a notification by itself, or that of a transfer that was done inline with `buffer`.
    pub(crate) fn start_notice(&mut self, peer: Rank, buffer: Option<Raw>, tag: Tag) -> OpId {
        let op = Op { buffer, ..self.op(RmaRequest::Notice(tag), OperationKind::Notify, peer) };
        if let Err(error) = self.base.admit(peer) {
            return self.base.fail(op, error);
        }
        let id = self.base.enqueue_one_sided(op, 1, None);
        self.queue_notice(id, tag);
        id
    }

    /// As `admit_site`, for an atomic. One on mapped memory comes here if it has to wait, or has been turned away.
    pub(super) fn admit_word(&mut self, site: &Site<'_>, amo: Amo) -> Result<usize> {
        let (offset, far) = (self.admit_site(site, amo.writes(), false)?, site.attachment);
        match far.mapped().is_none_or(Mapped::is_within_reach) {
            true => Ok(offset),
            false => Err(self.why_unreachable(far.peer, !far.is_lease)),
        }
    }

    /// An atomic travels in a packet. The owner applies it as mapped peers do, so all are atomic against each other.
    pub(crate) fn start_atomic(&mut self, site: Site<'_>, amo: Amo) -> OpId {
        let offset = match self.admit_word(&site, amo) {
            Ok(offset) => offset,
            Err(error) => return self.start_failed(&site, None, error),
        };
        let request = RmaRequest::Atomic {
            size: amo.number.size(),
            result: Fetched { old: 0, expected: amo.expected },
        };
        let op = self.aimed(&site, request, OperationKind::Atomic);
        let (id, region) =
            (self.base.enqueue_one_sided(op, 1, site.block), site.attachment.region.id);
        let word = Word { id, region, offset, amo, is_signal: false, guard: None, is_quiet: false };
        self.start_word(site.attachment, word, false);
        id
    }

    pub(crate) fn take_fetched(&mut self, id: OpId) -> Option<Fetched> {
        if let RmaRequest::Atomic { result, .. } = *self.request(id) { Some(result) } else { None }
    }

    /// Why a mapped region of `peer` has turned away an access that was in bounds and allowed. The refusal
    /// can precede the news of a loss, and only a loss ends a lease or a message early.
    pub(super) fn why_unreachable(&mut self, peer: Rank, is_public: bool) -> Error {
        let link = self.base.link(peer);
        let is_down =
            link.neighbour.as_ref().is_some_and(|it| it.has_cut_us_off() || it.theirs.is_down());
        let why = "it has gone, or has disconnected this rank; what was under way may or may not have been applied";
        match link.check_alive() {
            Err(error) => error,
            Ok(()) if is_public && !is_down => Cause::Revoked { rank: peer }.into(),
            Ok(()) => lost(peer, why),
        }
    }
}
