//! How a connection from outside the job ends, and is forgotten.
//!
//! Either side closes it, and from then on neither starts anything there. Each says `Closing` after
//! its last message and one-sided operation, and `Quiet` once its messages have been taken too. Whoever
//! has both said and heard that ends the link.

use std::time::Instant;

use rma_core::Rank;
use rma_core::error::lost;
use rma_core::error::{Cause, Error, Violation, invalid};
use rma_core::ops::OpId;
use rma_core::wire;

use super::Kick;
use super::connections::Outside;
use super::link::{Link, Status};
use super::op::{Op, Work};
use super::{Exit, NETWORK, State};

/// A connection that nobody holds is looked at this often within the peer timeout.
const LOOKS: u32 = 4;

/// When to look whether a connection that the program has dropped still drains.
pub(super) struct Deadline {
    due: Instant,
    peer: Rank,
    /// Its [motion](Link::motion) at the last look, and for how many looks that has stayed the same.
    motion: u32,
    still: u32,
}

impl Outside {
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.front().map(|deadline| deadline.due)
    }
}

impl Link {
    /// A number that changes whenever a frame or a piece of a transfer passes.
    fn motion(&self) -> u32 {
        self.order.due().wrapping_add(self.outbox.sequence).wrapping_add(self.pieces_done)
    }

    /// What closing a connection that has ended answers.
    pub(super) fn verdict(&self) -> Result<(), Error> {
        if self.is_closing { Ok(()) } else { self.check_alive() }
    }
}

impl State {
    pub(crate) fn start_hang_up(&mut self, peer: Rank) -> OpId {
        if !self.is_outsider(peer) {
            let why = format!(
                "rank {peer} is in this job and is no connection; close the world, or disconnect it"
            );
            return self.start_failed(None, invalid(why));
        }
        let id = self.ops.insert(Op::new(Work::Close, Some(peer), None));
        if self.link(peer).is_lost() {
            let verdict = self.link(peer).verdict();
            self.complete(id, verdict);
        } else {
            self.track(peer, id);
        }
        self.hang_up(peer, Cause::HungUp { rank: peer }.into());
        self.number_flush(id)
    }

    /// Closes a connection from this side.
    pub(super) fn hang_up(&mut self, peer: Rank, error: Error) {
        if std::mem::replace(&mut self.connection(peer).is_hung_up, true) {
            return;
        }
        if matches!(self.link(peer).status, Status::Connecting) {
            return self.lose(peer, error, false, Exit::Closed);
        }
        self.shut(peer, &error);
        self.fail_waiters(Some(peer), &error, |_| true);
        self.review_messages_of(peer);
        self.forget_notices(Some(peer), None, 0..=u64::MAX);
    }

    /// Refuses new operations on a connection, and lets the others drain.
    pub(super) fn shut(&mut self, peer: Rank, error: &Error) {
        let link = self.link(peer);
        if link.shut.is_none() && !link.is_lost() {
            link.shut = Some(error.clone());
            link.neighbour.iter().for_each(|neighbour| neighbour.refuse_new());
            self.stop_waiting_on(peer, error);
            self.review_connection(peer);
        }
    }

    /// Has a connection that is draining looked at before the lock is released.
    #[inline(always)]
    pub(super) fn review_connection(&mut self, peer: Rank) {
        if self.is_outsider(peer) && self.link(peer).shut.is_some() {
            self.outside.changed.push(peer);
            self.unsettle();
        }
    }

    pub(super) fn on_quiet(&mut self, peer: Rank) -> Result<(), Violation> {
        let link = self.link(peer);
        let connection = link.connection.as_mut().filter(|_| link.is_closing);
        connection.ok_or(Violation("it ended a connection out of turn"))?.is_quiet = true;
        self.review_connection(peer);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn advance_connections(&mut self) {
        if !self.outside.changed.is_empty() || self.outside.is_sweep_due {
            self.advance_connections_now();
        }
    }

    #[cold]
    fn advance_connections_now(&mut self) {
        while let Some(peer) = self.outside.changed.pop() {
            self.drain_connection(peer);
        }
        if std::mem::take(&mut self.outside.is_sweep_due) {
            let mut spent = std::mem::take(&mut self.outside.spent);
            spent.retain(|&peer| !self.forget_connection(peer));
            self.outside.spent.append(&mut spent);
        }
    }

    fn drain_connection(&mut self, peer: Rank) {
        let link = self.link(peer);
        let is_flushed = link.flushes.is_idle() && link.has_said_all();
        let (is_idle, is_said) = (link.queued == 0, link.outbox.control.is_empty());
        let Link { connection: Some(connection), told_closing, status: Status::Open, .. } = link
        else {
            return;
        };
        if !*told_closing {
            if is_flushed {
                *told_closing = true;
                self.post(peer, wire::Closing { reserved: 0 });
            }
        } else if !connection.told_quiet {
            if is_idle {
                connection.told_quiet = true;
                self.post(peer, wire::Quiet { reserved: 0 });
            }
        } else if connection.is_quiet && is_said {
            // A thread of a mapped peer may be inside a region still, which its hazard slots tell.
            let is_silent = link.neighbour.is_none();
            let error = link.shut.clone().expect("it is closing");
            self.lose(peer, error, is_silent, Exit::Closed);
        }
    }

    /// Part of losing a peer from outside the job.
    pub(super) fn on_connection_ended(&mut self, peer: Rank, was_open: bool) {
        let is_accepted = self.connection(peer).listener.is_some();
        self.outside.live -= 1;
        self.outside.accepted -= usize::from(is_accepted);
        if self.connection(peer).is_released {
            self.outside.spent.push(peer);
        } else if is_accepted && !was_open {
            self.release_connection(peer);
        }
        self.plan_sweep();
    }

    /// The program has dropped its last handle to a connection, or was never given one.
    pub(super) fn release_connection(&mut self, peer: Rank) {
        if std::mem::replace(&mut self.connection(peer).is_released, true) {
            return;
        }
        self.hand_over_errors(peer);
        if self.link(peer).is_lost() {
            self.outside.spent.push(peer);
        } else {
            self.set_deadline(peer, 0);
            self.kick(Kick::IfAsleep);
        }
        self.hang_up(peer, Cause::HungUp { rank: peer }.into());
        self.plan_sweep();
    }

    fn set_deadline(&mut self, peer: Rank, still: u32) {
        let (due, motion) =
            (Instant::now() + self.settings.peer_timeout / LOOKS, self.link(peer).motion());
        self.outside.deadlines.push_back(Deadline { due, peer, motion, still });
    }

    /// Ends each connection that the program has dropped, if nothing has moved on it for the peer timeout.
    pub(super) fn check_deadlines(&mut self) {
        while let Some(Deadline { peer, motion, still, .. }) =
            self.outside.deadlines.pop_front_if(|deadline| deadline.due <= Instant::now())
        {
            let is_draining = |link: &Link| {
                !link.is_lost() && link.connection.as_ref().is_some_and(|it| it.is_released)
            };
            match self.links.get(peer).filter(|link| is_draining(link)).map(|link| link.motion()) {
                None => {}
                Some(now) if now != motion => self.set_deadline(peer, 0),
                Some(_) if still + 1 < LOOKS => self.set_deadline(peer, still + 1),
                Some(_) => {
                    let why =
                        "its `Peer` was dropped, and it took nothing more within RMA_PEER_TIMEOUT";
                    self.on_lost(peer, lost(peer, why), false);
                }
            }
        }
    }

    pub(super) fn plan_sweep(&mut self) {
        if !self.outside.spent.is_empty() {
            self.outside.is_sweep_due = true;
            self.unsettle();
        }
    }

    /// Removes the link of a released connection, and tells whether nothing had need of it.
    fn forget_connection(&mut self, peer: Rank) -> bool {
        let link = self.link(peer);
        let is_spent = link.ops.is_empty()
            && link.moves.is_empty()
            && link.inbox_len == 0
            && link.flushes.is_idle()
            && !link.lessor.is_asked;
        if !is_spent || !self.transports.get_mut(NETWORK).is_none_or(|network| network.forget(peer))
        {
            return false;
        }
        self.forget_holder(peer);
        self.recheck_lingering();
        self.crowded.iter_mut().for_each(|crowded| crowded.forget(peer));
        for list in
            [&mut self.stirred, &mut self.blocked, &mut self.stalled, &mut self.outside.changed]
        {
            list.retain(|&other| other != peer);
        }
        self.links.remove(peer);
        true
    }
}
