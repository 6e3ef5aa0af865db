//! Notifications: sent after the data of a put or get has moved, and counted at the target.
//!
//! One that finds no credit waits at its sender, and holds up nothing: its operation ends, and a wait
//! for its tag [asks for it](super::wants).

use std::ops::RangeInclusive;

use rma_core::Rank;
use rma_core::credit::NOTICES;
use rma_core::error::Cause;
use rma_core::error::{Result, Violation};
use rma_core::matching::{Pattern, Posted, Tag, Ticket};
use rma_core::ops::OpId;
use rma_core::tally::Tally;
use rma_core::wants::MOST_HELD_TAGS;
use rma_core::wire;

use super::link::Status;
use super::op::{Found, Op, Work};
use super::outbox::{Busy, Outbox};
use super::wants::Traffic;
use super::{LOOPBACK, State};

#[derive(Default)]
pub(super) struct Notices {
    pub(super) posted: Posted<OpId>,
    tally: Tally,
}

pub(crate) struct Notified {
    pub(super) pattern: Pattern,
    ticket: Option<Ticket>,
    missing: u64,
    /// What has been collected, kept by source so that it can be given back. The latest run is
    /// inline, so a single source allocates nothing.
    latest: (Rank, u64),
    earlier: Vec<(Rank, u64)>,
}

impl Notified {
    /// The last notification collected.
    #[inline(always)]
    pub(super) fn found(&self) -> Found {
        Found::Arrival { source: self.latest.0, tag: self.pattern.tag.value, len: 0 }
    }

    /// Where it is posted, if it is, and waits for just one.
    #[inline(always)]
    pub(super) fn place_if_simple(&self) -> Option<(Pattern, Ticket)> {
        Some((self.pattern, self.ticket.filter(|_| self.missing == 1 && self.latest.1 == 0)?))
    }

    fn collect(&mut self, source: Rank, count: u64) {
        self.missing -= count;
        if self.latest.0 != source && self.latest.1 > 0 {
            let (other, run) = std::mem::take(&mut self.latest);
            match self.earlier.iter_mut().find(|entry| entry.0 == other) {
                Some(entry) => entry.1 += run,
                None => self.earlier.push((other, run)),
            }
        }
        self.latest = (source, self.latest.1 + count);
    }

    /// Moves all that has been collected into a value of its own.
    fn take(&mut self) -> Self {
        Self {
            earlier: std::mem::take(&mut self.earlier),
            latest: std::mem::take(&mut self.latest),
            ..*self
        }
    }
}

#[inline(always)]
fn notified_of(op: &mut Op) -> &mut Notified {
    match &mut op.work {
        Work::Notified(notified) => notified,
        _ => unreachable!("only these wait for notifications"),
    }
}

impl State {
    /// Notifies `peer` now if nothing stands in the way.
    #[inline]
    pub(crate) fn try_notify(&mut self, peer: Rank, tag: Tag) -> bool {
        let Some(link) = self.links.get_mut(peer) else { return false };
        let (outbox, transport) = (&mut link.outbox, link.transport);
        let sent = self.refusal.is_none()
            && matches!(link.status, Status::Open)
            && link.shut.is_none()
            && outbox.notices.is_empty()
            && outbox.notice_credit.has(1)
            && outbox
                .transmit(&mut *self.transports[transport], peer, wire::Notify { tag }.into(), &[])
                .is_ok();
        outbox.notice_credit.spend(sent.into());
        if transport == LOOPBACK {
            self.unsettle();
        }
        sent
    }

    pub(super) fn pump_notices(&mut self, peer: Rank) -> std::result::Result<(), Busy> {
        while let Outbox { held_notices, notice_credit, .. } = &self.link(peer).outbox
            && let Some(tag) = held_notices.front(notice_credit.has(1))
        {
            self.transmit_notice(peer, tag)?;
            self.link(peer).outbox.held_notices.pop(tag);
        }
        while let Some(&(tag, id)) = self.link(peer).outbox.notices.front() {
            let outbox = &mut self.link(peer).outbox;
            let result = if outbox.notice_credit.has(1) {
                Ok(self.transmit_notice(peer, tag)?)
            } else if outbox.held_notices.push(tag) {
                // It may have been asked for.
                self.stir(peer);
                Ok(())
            } else {
                Err(Cause::TooManyTags { rank: peer, limit: NOTICES as usize + MOST_HELD_TAGS }
                    .into())
            };
            self.link(peer).outbox.notices.pop_front();
            self.complete(id, result);
        }
        Ok(())
    }

    fn transmit_notice(&mut self, peer: Rank, tag: Tag) -> std::result::Result<(), Busy> {
        self.transmit(peer, wire::Notify { tag }.into())?;
        self.link(peer).outbox.notice_credit.spend(1);
        Ok(())
    }

    pub(super) fn on_notify(&mut self, peer: Rank, tag: Tag) -> std::result::Result<(), Violation> {
        self.link(peer).notices.charge(1)?;
        self.on_arrival(Traffic::Notices, peer, tag);
        let is_kept = self.offer_notices(tag, peer, 1) > 0 && self.receives(tag, peer);
        let holds_credit = is_kept && self.notices.tally.arrive(tag, peer);
        self.return_credit(peer, |link| link.notices.release((!holds_credit).into()));
        Ok(())
    }

    /// Gives notifications to those who wait, and returns how many are left.
    fn offer_notices(&mut self, tag: Tag, source: Rank, mut count: u64) -> u64 {
        while count > 0
            && let Some(id) = self.notices.posted.find(tag, source)
        {
            let notified = notified_of(&mut self.ops[id]);
            let taken = count.min(notified.missing);
            notified.collect(source, taken);
            count -= taken;
            if notified.missing == 0 {
                self.unpost_notified(id);
                self.complete(id, Ok(()));
            }
        }
        count
    }

    #[inline]
    pub(crate) fn start_notified(&mut self, pattern: Pattern, count: u64) -> OpId {
        let mut notified =
            Notified { pattern, ticket: None, missing: count, latest: (0, 0), earlier: Vec::new() };
        while notified.missing > 0
            && let Some(taken) = self.notices.tally.take(pattern, notified.missing)
        {
            notified.collect(taken.source, taken.count);
            self.return_credit(taken.source, |link| {
                link.notices.release(taken.frees_credit.into())
            });
        }
        let is_done = notified.missing == 0;
        let id = self.enter_op(pattern.source(), None, || Work::Notified(notified));
        if is_done {
            self.complete(id, Ok(()));
        } else if let Err(error) = self.check_can_wait(pattern) {
            self.end_notified(id, Err(error));
        } else {
            notified_of(&mut self.ops[id]).ticket = Some(self.notices.posted.push(pattern, id));
            self.on_awaited(Traffic::Notices, pattern);
        }
        id
    }

    #[inline(always)]
    fn unpost_notified(&mut self, id: OpId) {
        let notified = notified_of(&mut self.ops[id]);
        if let Some(ticket) = notified.ticket.take() {
            self.notices.posted.remove(notified.pattern, ticket);
        }
    }

    /// Ends a wait that is short of its count. What it had collected is there for the next.
    pub(super) fn end_notified(&mut self, id: OpId, result: Result<()>) {
        self.unpost_notified(id);
        let collected = notified_of(&mut self.ops[id]).take();
        self.complete(id, result);
        self.give_back_notices(collected);
    }

    /// Drops those that have come from `source` with these `values` in `world`, and tells how many they were.
    /// `None` stands for any source or world. Their senders may be waiting for the credit.
    pub(crate) fn forget_notices(
        &mut self,
        source: Option<Rank>,
        world: Option<u64>,
        values: RangeInclusive<u64>,
    ) -> u64 {
        let stale = self.notices.tally.forget(source, world, values);
        for taken in stale.iter().filter(|taken| taken.frees_credit) {
            self.return_credit(taken.source, |link| link.notices.release(1));
        }
        stale.iter().map(|taken| taken.count).sum()
    }

    pub(super) fn give_back_notices(&mut self, notified: Notified) {
        let tag = notified.pattern.tag;
        for (source, count) in notified.earlier.into_iter().chain([notified.latest]) {
            match self.offer_notices(tag, source, count) {
                left @ 1.. if self.receives(tag, source) => {
                    self.notices.tally.restore(tag, source, left)
                }
                _ => {}
            }
        }
    }
}
