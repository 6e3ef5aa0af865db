//! Marks a link as lost. The driver then tells each service.

use rma_core::error::{Error, ErrorKind, Violation, lost};
use rma_core::sequence::Resequencer;
use rma_core::{Rank, lane};

use super::Base;
use super::link::{Link, Status};
use super::mail::{Order, Report};
use super::upcall::Upcall;

/// How a rank has gone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    /// It gave no word, or was disconnected.
    Died,
    /// It left without the others, but did its part of every operation that it finished.
    Left,
    /// It passed the last barrier.
    Closed,
}

impl Exit {
    pub(crate) fn early(is_orderly: bool) -> Self {
        if is_orderly { Self::Left } else { Self::Died }
    }
}

pub(crate) struct Loss {
    pub(crate) peer: Rank,
    pub(crate) error: Error,
    /// The peer can never touch our memory again.
    pub(crate) is_silent: bool,
    pub(crate) exit: Exit,
    pub(crate) was_open: bool,
}

impl Base {
    /// Ends the link to `peer` at once, and queues the [`Upcall`] that ends whatever waits on it.
    pub(crate) fn lose(&mut self, peer: Rank, error: Error, is_silent: bool, exit: Exit) {
        let is_outsider = self.is_outsider(peer);
        let link = self.links.get_or_new(peer);
        if link.is_lost() {
            return;
        }
        let (was_busy, was_open, was_closing) = (link.queued > 0, link.is_open(), link.is_closing);
        if !link.flushes.is_idle() {
            link.in_doubt.get_or_insert_with(|| error.clone());
        }
        (link.status, link.is_dead, link.order) =
            (Status::Lost(error.clone()), is_silent, Resequencer::default());
        link.outbox.clear();
        let was_mapped = link.neighbour.take().inspect(|neighbour| neighbour.cut()).is_some();
        let (route, remote_lanes) = (link.route, link.remote_lanes.clone());
        if route.is_some() || !is_outsider {
            self.read_counts(self.id(peer));
            self.links.routes.disconnect(peer, route);
        }
        self.upcall(Upcall::Lost(Loss { peer, error: error.clone(), is_silent, exit, was_open }));
        if lane::is_remote_lane(peer) {
            return;
        }
        if was_closing || is_outsider && !was_open || self.refusal.is_some() || self.lane > 0 {
            rma_core::log!(debug, rank = self.rank, peer, %error, "link ended");
        } else {
            rma_core::log!(warn, rank = self.rank, peer, %error, "peer lost");
        }
        remote_lanes
            .into_iter()
            .for_each(|remote| self.lose(remote, error.clone(), is_silent, exit));
        // A peer that may still run keeps its stripe locks until somebody waits for them.
        if was_mapped && is_silent {
            self.control.locks(self.rank).bury(peer);
        }
        if peer != self.rank && !is_outsider {
            self.order(Order::Lose(peer, error.clone()));
        }
        if was_busy && self.lane > 0 {
            self.report(Report::Lost(peer, error));
        }
    }

    /// `peer` has died or must be cut off. The loss of a remote lane is the loss of its whole rank.
    pub(crate) fn on_lost(&mut self, peer: Rank, error: Error, is_silent: bool) {
        if lane::is_remote_lane(peer) {
            if self.links.get(peer).is_some_and(|link| !link.is_lost()) {
                let rank = lane::rank_of(peer);
                self.on_lost(
                    rank,
                    lost(rank, "it has gone, or one of its lanes has failed"),
                    false,
                );
            }
        } else if !self.is_outsider(peer) || self.links.find(peer).is_some() {
            self.lose(peer, error, is_silent, Exit::Died);
        }
    }

    /// Cuts off a peer that has done what no correct peer does.
    #[cold]
    pub(crate) fn expel(&mut self, peer: Rank, violation: Violation) {
        self.on_lost(peer, violation.by(peer), false);
    }

    pub(crate) fn disconnect(&mut self, peer: Rank) {
        if !self.is_down() && peer != self.rank {
            self.on_lost(peer, lost(peer, "this rank disconnected it"), false);
        }
    }

    /// As `disconnect`, when the program asks for it and so expects the peer's operations to fail.
    pub(crate) fn give_up(&mut self, peer: Rank) {
        if let Some(Link { connection: Some(connection), .. }) = self.links.get_mut(peer) {
            connection.is_given_up = true;
        }
        self.disconnect(peer);
    }

    /// Records that a write to `peer` has failed and may still land.
    pub(crate) fn mark_in_doubt(&mut self, peer: Rank, error: &Error) {
        if let Some(link) = self.links.get_mut(peer) {
            link.in_doubt.get_or_insert_with(|| error.clone());
        }
    }

    /// A transfer may fail with a loss before its link is known to be lost.
    pub(crate) fn report_if_lost(&mut self, error: &Error) {
        if let (ErrorKind::PeerLost, Some(peer)) = (error.kind(), error.rank())
            && peer != self.rank as usize
        {
            self.mark_in_doubt(peer as Rank, error);
            if self.lane > 0 {
                self.report(Report::Lost(peer as Rank, error.clone()));
            }
        }
    }
}
