//! How a connection from outside the job ends, and is forgotten.
//!
//! Either side closes it, and from then on neither starts anything there. Each says `Closing` after
//! its last message and one-sided operation, and `Quiet` once its messages have been taken too. Whoever
//! has both said and heard that ends the link.

use rma_core::Rank;
use rma_core::error::{Cause, Error, Violation, invalid};
use rma_core::ops::OpId;
use rma_core::wire;

use super::link::{Link, Status};
use super::op::{Op, Work};
use super::{Exit, NETWORK, State};

impl Link {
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
            return self.fail(Op::new(Work::Connect, None, None), invalid(why));
        }
        let id = self.ops.insert(Op::new(Work::Close, Some(peer), None));
        if self.link(peer).is_lost() {
            let verdict = self.link(peer).verdict();
            self.complete(id, verdict);
        }
        self.hang_up(peer, Cause::HungUp { rank: peer }.into());
        id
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
        self.fail_waiters(&error, |pattern| pattern.source() == Some(peer));
        self.review_messages_of(peer);
        self.forget_notices(|_, source| source == peer);
    }

    /// Refuses new operations on a connection, and lets the others drain.
    pub(super) fn shut(&mut self, peer: Rank, error: &Error) {
        let link = self.link(peer);
        if link.shut.is_none() && !link.is_lost() {
            link.shut = Some(error.clone());
            link.neighbour.iter().for_each(|neighbour| neighbour.refuse_new());
            self.outside.closing.push(peer);
            self.stop_waiting_on(peer, error);
            self.unsettle();
        }
    }

    pub(super) fn on_quiet(&mut self, peer: Rank) -> Result<(), Violation> {
        let link = self.link(peer);
        let connection = link.connection.as_mut().filter(|_| link.is_closing);
        connection.ok_or(Violation("it ended a connection out of turn"))?.is_quiet = true;
        Ok(())
    }

    #[inline(always)]
    pub(super) fn advance_connections(&mut self) {
        if !self.outside.closing.is_empty() || self.outside.is_sweep_due {
            self.advance_connections_now();
        }
    }

    #[cold]
    fn advance_connections_now(&mut self) {
        for peer in self.outside.closing.clone() {
            self.drain_connection(peer);
        }
        if std::mem::take(&mut self.outside.is_sweep_due) {
            let mut released = std::mem::take(&mut self.outside.released);
            released.retain(|&peer| !self.forget_connection(peer));
            self.outside.released.append(&mut released);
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
        self.outside.closing.retain(|&other| other != peer);
        if is_accepted && !was_open {
            self.release_connection(peer);
        }
        self.plan_sweep();
    }

    /// The program has dropped its last handle to a connection, or was never given one.
    pub(super) fn release_connection(&mut self, peer: Rank) {
        if !std::mem::replace(&mut self.connection(peer).is_released, true) {
            self.link(peer).unheard_error = None;
            self.outside.released.push(peer);
            self.hang_up(peer, Cause::HungUp { rank: peer }.into());
            self.plan_sweep();
        }
    }

    pub(super) fn plan_sweep(&mut self) {
        if !self.outside.released.is_empty() {
            self.outside.is_sweep_due = true;
            self.unsettle();
        }
    }

    /// Removes the link of a released connection, and tells whether nothing had need of it.
    fn forget_connection(&mut self, peer: Rank) -> bool {
        let link = self.link(peer);
        let is_spent =
            link.is_lost() && link.queued == 0 && link.flushes.is_idle() && !link.lessor.is_asked;
        if !is_spent
            || self.has_moves_of(peer)
            || self.has_messages_of(peer)
            || !self.transports.get_mut(NETWORK).is_none_or(|network| network.forget(peer))
        {
            return false;
        }
        self.forget_holder(peer);
        self.recheck_lingering();
        self.crowded.forget(peer);
        for list in [&mut self.stirred, &mut self.blocked, &mut self.stalled] {
            list.retain(|&other| other != peer);
        }
        self.links.remove(peer);
        true
    }
}
