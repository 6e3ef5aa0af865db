//! The waits for notifications, and the count of those that nobody has awaited yet.

use std::mem::take;
use std::ops::RangeInclusive;

use rma_core::Rank;
use rma_core::error::{Checked, Result};
use rma_core::matching::{Pattern, Posted, Tag, Ticket};
use rma_core::ops::OpId;
use rma_core::tally::Tally;
use rma_core::wants::MOST_HELD_TAGS;

use super::wants::Traffic;
use super::{Arrival, MessageRequest, Messages};
use crate::engine::base::OperationKind;

#[derive(Default)]
pub(super) struct Notices {
    pub(super) posted: Posted<OpId>,
    tally: Tally,
}

pub(super) struct Notified {
    pub(super) pattern: Pattern,
    ticket: Option<Ticket>,
    missing: u64,
    /// What has been collected, by source, so that it can be given back. The latest run is inline, so a
    /// single source allocates nothing.
    latest: (Rank, u64),
    earlier: Vec<(Rank, u64)>,
}

impl Notified {
    /// The last notification collected.
    pub(super) fn arrival(&self) -> Arrival {
        Arrival { source: self.latest.0, tag: self.pattern.tag.value, len: 0 }
    }

    /// The wait's place in the posted queue, if it waits for exactly one notification.
    #[inline]
    pub(super) fn ticket_if_single(&self) -> Option<Ticket> {
        self.ticket.filter(|_| self.missing == 1 && self.latest.1 == 0)
    }

    fn collect(&mut self, source: Rank, count: u64) {
        self.missing -= count;
        if self.latest.0 != source && self.latest.1 > 0 {
            let (other, run) = take(&mut self.latest);
            match self.earlier.iter_mut().find(|entry| entry.0 == other) {
                Some(entry) => entry.1 += run,
                None => self.earlier.push((other, run)),
            }
        }
        self.latest = (source, self.latest.1 + count);
    }
}

impl Messages<'_> {
    #[inline]
    fn notified(&mut self, id: OpId) -> &mut Notified {
        let MessageRequest::Notified(notified) = self.request(id) else {
            unreachable!("only these wait for notifications")
        };
        notified
    }

    /// A sender that is closing, or leaving a world, may go past its credit.
    pub(crate) fn on_last_notify(&mut self, peer: Rank, tag: Tag) -> Checked {
        let ledger = &mut self.peer(peer).notices;
        if ledger.is_spent() && ledger.debt() < MOST_HELD_TAGS {
            ledger.allow_overdraft();
        }
        self.on_notify(peer, tag, true)
    }

    /// A notification that is not `is_due` belongs to a put that was refused, and only its credit goes back.
    pub(crate) fn on_notify(&mut self, peer: Rank, tag: Tag, is_due: bool) -> Checked {
        self.peer(peer).notices.charge(1)?;
        self.on_arrival(Traffic::Notices, peer, tag);
        let is_kept = is_due && self.offer_notices(tag, peer, 1) > 0 && self.is_wanted(tag, peer);
        let holds_credit = is_kept && self.own.notices.tally.arrive(tag, peer);
        self.return_credit(peer, |this| this.notices.release((!holds_credit).into()));
        Ok(())
    }

    /// Gives notifications to the waits for them, and returns how many are left.
    fn offer_notices(&mut self, tag: Tag, source: Rank, mut count: u64) -> u64 {
        while count > 0
            && let Some(id) = self.own.notices.posted.find(tag, source)
        {
            let notified = self.notified(id);
            let taken = count.min(notified.missing);
            notified.collect(source, taken);
            count -= taken;
            if notified.missing == 0 {
                self.unpost_notified(id);
                self.base.complete(id, Ok(()));
            }
        }
        count
    }

    #[inline(always)]
    pub(crate) fn start_notified(&mut self, pattern: Pattern, count: u64) -> OpId {
        let mut notified =
            Notified { pattern, ticket: None, missing: count, latest: (0, 0), earlier: Vec::new() };
        while notified.missing > 0
            && let Some(taken) = self.own.notices.tally.take(pattern, notified.missing)
        {
            notified.collect(taken.source, taken.count);
            self.return_credit(taken.source, |this| {
                this.notices.release(taken.frees_credit.into())
            });
        }
        let is_done = notified.missing == 0;
        let op =
            self.op(MessageRequest::Notified(notified), OperationKind::Notified, pattern.source());
        let id = self.base.ops.insert(op);
        if is_done {
            self.base.complete(id, Ok(()));
        } else if let Err(error) = self.groups().check_can_wait(pattern) {
            self.end_notified(id, Err(error));
        } else {
            self.notified(id).ticket = Some(self.own.notices.posted.push(pattern, id));
            self.on_awaited(Traffic::Notices, pattern);
        }
        id
    }

    fn unpost_notified(&mut self, id: OpId) {
        let Notified { pattern, ticket, .. } = self.notified(id);
        if let (pattern, Some(ticket)) = (*pattern, ticket.take()) {
            self.own.notices.posted.remove(pattern, ticket);
        }
    }

    /// Ends a wait that is short of its count. What it has collected goes to the next wait.
    pub(super) fn end_notified(&mut self, id: OpId, result: Result<()>) {
        self.unpost_notified(id);
        let this = self.notified(id);
        let collected =
            Notified { earlier: take(&mut this.earlier), latest: take(&mut this.latest), ..*this };
        self.base.complete(id, result);
        self.give_back_notices(collected);
    }

    pub(super) fn give_back_notices(&mut self, notified: Notified) {
        let tag = notified.pattern.tag;
        for (source, count) in notified.earlier.into_iter().chain([notified.latest]) {
            let left = self.offer_notices(tag, source, count);
            if left > 0 && self.is_wanted(tag, source) {
                self.own.notices.tally.restore(tag, source, left);
            }
        }
    }

    /// Drops the notifications from `source` with these `values` in `world`, and returns their number.
    /// `None` stands for any source or world.
    pub(crate) fn forget_notices(
        &mut self,
        source: Option<Rank>,
        world: Option<u64>,
        values: RangeInclusive<u64>,
    ) -> u64 {
        let stale = self.own.notices.tally.forget(source, world, values);
        for taken in stale.iter().filter(|taken| taken.frees_credit) {
            self.return_credit(taken.source, |this| this.notices.release(1));
        }
        stale.iter().map(|taken| taken.count).sum()
    }
}
