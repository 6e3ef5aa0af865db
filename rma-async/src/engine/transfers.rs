//! Puts, gets and accumulates that could not be done inline: large, unmapped, held up, or failing.

use std::sync::Arc;

use rma_core::error::{Cause, Result};
use rma_core::matching::Tag;
use rma_core::ops::OpId;
use rma_core::packet::Action;

use super::moves::{Far, Purpose};
use super::op::{Step, Work};
use super::{Attachment, BlockUse, Plan, State};
use crate::memory::Raw;

/// The place in a peer's memory that a one-sided operation is aimed at.
pub(crate) struct Site<'a> {
    pub(crate) attachment: &'a Arc<Attachment>,
    /// The remote allocation that it lies in, if it does.
    pub(crate) block: Option<&'a BlockUse>,
    /// In bytes from the start of the region, or why the operation cannot start.
    pub(crate) offset: Result<usize>,
}

impl State {
    /// Checks all that the origin can check, and returns the offset. What `is_begun` needs no room in
    /// the queue, since a full one promises that nothing was done.
    pub(super) fn admit_site(
        &mut self,
        site: &Site<'_>,
        writes: bool,
        is_begun: bool,
    ) -> Result<usize> {
        site.attachment.check_open()?;
        let offset = site.offset.clone()?;
        if writes && site.attachment.region.writable == 0 {
            return Err(Cause::ReadOnly { rank: site.attachment.peer }.into());
        }
        let peer = site.attachment.peer;
        if is_begun { self.reach(peer) } else { self.admit(peer) }?;
        site.attachment.check_attached()?;
        Ok(offset)
    }

    pub(crate) fn start_transfer(
        &mut self,
        site: Site<'_>,
        plan: Plan,
        buffer: Result<Raw>,
        notify: Option<Tag>,
    ) -> OpId {
        let peer = site.attachment.peer;
        // The caller may compute from here on, and the progress task must then take over at once.
        let is_offloaded =
            buffer.is_ok() && self.is_offloaded(site.attachment, plan.positions.len());
        if is_offloaded {
            self.ask_for_interrupt();
        }
        let mut op =
            self.aimed(&site, Work::one_sided(Step::Moving(self.moves.vacant_key()), notify, 0));
        match (self.admit_site(&site, plan.action.writes(), plan.positions.start > 0), buffer) {
            (Ok(offset), Ok(mut buffer)) => {
                if let (Action::Put, true, Some(tag)) = (plan.action, plan.is_plain(), notify) {
                    match self.try_carry(&site, offset, buffer, tag) {
                        Ok(id) => return id,
                        Err(unsent) => buffer = unsent,
                    }
                }
                if let Err(error) = site.attachment.enter() {
                    op.buffer = Some(buffer);
                    return self.fail(op, error);
                }
                let id = self.enqueue_one_sided(peer, op, site.block);
                let far = Far::Region { attachment: site.attachment.clone(), offset };
                self.start_move(plan, buffer, far, Purpose::Op(id));

                id
            }
            (admitted, buffer) => {
                let error = admitted
                    .err()
                    .or(buffer.as_ref().err().cloned())
                    .expect("one of the two has failed");
                op.buffer = buffer.ok();
                self.fail(op, error)
            }
        }
    }

    /// Sends the notification of a transfer that was done inline.
    pub(crate) fn start_notice(&mut self, site: &Site<'_>, buffer: Raw, tag: Tag) -> OpId {
        let peer = site.attachment.peer;
        // Credit may have come back unseen, since a loop of inline puts never polls.
        if !self.link(peer).outbox.notice_credit.has(1) {
            self.turn();
        }
        let mut op = self.aimed(site, Work::one_sided(Step::Notice, Some(tag), 0));
        // The data has landed, so a failure leaves its epoch or its box whole.
        (op.buffer, op.owner) = (Some(buffer), None);
        if let Err(error) = self.admit(peer) {
            return self.fail(op, error);
        }
        let id = self.enqueue_one_sided(peer, op, None);
        self.link(peer).outbox.notices.push_back((tag, id));
        self.stir(peer);
        id
    }

    pub(super) fn on_transfer_moved(&mut self, id: OpId, buffer: Option<Raw>, result: Result<()>) {
        let op = &mut self.ops[id];
        op.buffer = buffer;
        let (Work::OneSided { step, notify, .. }, Some(peer)) = (&mut op.work, op.peer) else {
            unreachable!("only one-sided operations move")
        };
        *step = Step::Notice;
        match (*notify, result) {
            (Some(tag), Ok(())) => {
                op.owner = None;
                self.link(peer).outbox.notices.push_back((tag, id));
                self.stir(peer);
            }
            (_, result) => self.complete(id, result),
        }
    }
}
