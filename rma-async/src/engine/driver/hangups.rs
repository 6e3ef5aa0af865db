//! How a connection from outside the job ends, and is forgotten.
//!
//! Either side closes it, and from then on neither starts anything there. Each side says `Closing` after
//! its last message and one-sided operation, and `Quiet` once its messages have been taken too. A side
//! that has both said and heard `Quiet` ends the link.

use std::mem::{replace, take};
use std::time::Instant;

use rma_core::error::{Cause, Checked, Error, Violation, invalid, lost};
use rma_core::ops::OpId;
use rma_core::{Rank, wire};

use super::connections::{ConnectionRequest, ConnectionState, Connections};
use crate::engine::base::Handler;
use crate::engine::base::{Errors, Exit, Kick, Link, Op, OperationKind, Reports, Status};

/// A dropped connection is checked this often within the peer timeout.
const CHECKS: u32 = 4;

/// When to check whether a dropped connection is still draining.
pub(super) struct Deadline {
    due: Instant,
    peer: Rank,
    /// The link's motion at the last check, and for how many checks it has stayed the same.
    motion: u64,
    still: u32,
}

impl ConnectionState {
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.front().map(|deadline| deadline.due)
    }
}

impl Connections<'_> {
    pub(crate) fn start_close(&mut self, peer: Rank) -> OpId {
        if !self.services.base.is_outsider(peer) {
            let why = "is in this job and is no connection; close the world, or disconnect it";
            return self
                .services
                .base
                .fail(Op::failed(None), invalid(format!("rank {peer} {why}")));
        }
        let id = self.start(ConnectionRequest::Close, OperationKind::Close, Some(peer));
        self.services.base.ops[id].errors = Errors::Covered;
        match self.services.base.link(peer).check_alive() {
            Ok(()) => self.services.base.track(id),
            Err(error) => self.fail(id, error),
        }
        self.hang_up(peer, Cause::HungUp { rank: peer }.into());
        self.services.base.make_report(id, Reports::Close)
    }

    /// Closes a connection from this side.
    pub(super) fn hang_up(&mut self, peer: Rank, error: Error) {
        if replace(&mut self.connection(peer).is_hung_up, true) {
            return;
        }
        if matches!(self.services.base.link(peer).status, Status::Connecting) {
            return self.services.base.lose(peer, error, false, Exit::Closed);
        }
        self.shut(peer, &error);
        self.services.messages().stop_receiving_from(peer, &error);
    }

    /// Refuses new operations on a connection, and lets the others drain.
    pub(super) fn shut(&mut self, peer: Rank, error: &Error) {
        let link = self.services.base.link(peer);
        if link.shut.is_none() && !link.is_lost() {
            link.shut = Some(error.clone());
            self.services.stop_waiting_on(peer, error);
            self.services.base.mark_dirty(peer);
        }
    }

    pub(super) fn on_quiet(&mut self, peer: Rank) -> Checked {
        let link = self.services.base.link(peer);
        if link.connection.is_none() || !link.is_closing {
            return Err(Violation("it ended a connection out of turn"));
        }
        self.peer(peer).is_quiet = true;
        self.services.base.mark_dirty(peer);
        Ok(())
    }

    /// Takes the next step for a connection that is shut.
    #[cold]
    pub(super) fn advance(&mut self, peer: Rank) {
        let link = self.services.base.link(peer);
        if !link.is_open()
            || !(link.told_closing || link.flushes.is_idle() && self.services.say_closing(peer))
        {
            return;
        }
        let (id, base) = (self.services.base.id(peer), &mut self.services.base);
        let (link, this) = (&base.links[id], &mut self.own.peers[id]);
        if !this.told_quiet && link.queued == 0 {
            this.told_quiet = true;
            base.post(peer, wire::Quiet { reserved: 0 });
        } else if this.told_quiet && this.is_quiet && link.outbox.queued_control() == 0 {
            let error = link.shut.clone().expect("the connection is shut");
            base.lose(peer, error, true, Exit::Closed);
        }
    }

    pub(super) fn on_lost(&mut self, peer: Rank, was_open: bool) {
        let is_accepted = self.peer(peer).listener.is_some();
        self.own.live -= 1;
        self.own.accepted -= usize::from(is_accepted);
        self.peer(peer).has_ended = true;
        if self.connection(peer).is_released {
            self.own.spent.push(peer);
        } else if is_accepted && !was_open {
            self.release_connection(peer);
        }
        self.plan_forgetting();
    }

    /// The program has dropped its last handle to a connection, or was never given one.
    pub(crate) fn release_connection(&mut self, peer: Rank) {
        if replace(&mut self.connection(peer).is_released, true) {
            return;
        }
        self.services.base.hand_over_errors(peer);
        if self.peer(peer).has_ended {
            self.own.spent.push(peer);
        } else {
            self.set_deadline(peer, 0);
            self.services.base.kick(Kick::IfAsleep);
        }
        self.hang_up(peer, Cause::HungUp { rank: peer }.into());
        self.plan_forgetting();
    }

    fn set_deadline(&mut self, peer: Rank, still: u32) {
        let base = &self.services.base;
        let due = Instant::now() + base.settings.peer_timeout / CHECKS;
        let motion = base.links.motion(&base.links[base.id(peer)]);
        self.own.deadlines.push_back(Deadline { due, peer, motion, still });
    }

    /// Ends each dropped connection on which nothing has moved for the peer timeout.
    pub(super) fn check_deadlines(&mut self) {
        let is_draining = |link: &&Link| {
            !link.is_lost() && link.connection.as_ref().is_some_and(|it| it.is_released)
        };
        // The deadline of a connection that has ended goes at once, so that it does not wake the progress task.
        while let Some(Deadline { peer, motion, still, .. }) =
            self.own.deadlines.pop_front_if(|it| {
                self.services.base.links.get(it.peer).filter(is_draining).is_none()
                    || it.due <= Instant::now()
            })
        {
            let links = &self.services.base.links;
            match links.get(peer).filter(is_draining).map(|link| links.motion(link)) {
                None => {}
                Some(now) if now != motion => self.set_deadline(peer, 0),
                Some(_) if still + 1 < CHECKS => self.set_deadline(peer, still + 1),
                Some(_) => {
                    let why =
                        "its `Peer` was dropped, and it took nothing more within RMA_PEER_TIMEOUT";
                    self.services.base.on_lost(peer, lost(peer, why), false);
                }
            }
        }
    }

    pub(super) fn plan_forgetting(&mut self) {
        if !self.own.spent.is_empty() {
            (self.own.is_forgetting_due, self.services.base.needs_drain) = (true, true);
        }
    }

    #[inline]
    pub(super) fn forget_spent(&mut self) {
        if take(&mut self.own.is_forgetting_due) {
            self.own.spent.retain(|&peer| !self.services.forget(peer));
        }
    }
}
