//! What ends when a peer does: by closing, by leaving, by dying, or by being cut off.

use rma_core::error::{Cause, Error, lost};
use rma_core::ops::OpId;
use rma_core::wire;
use rma_core::{Rank, lane};

use super::State;
use super::link::{Link, Status};
use super::mail::{Order, Report};
use super::op::{Step, Work};

/// How a rank has gone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    /// With no word, or by being disconnected.
    Died,
    /// Without the others, but having done its part of all that it has finished.
    Left,
    /// Past the last barrier.
    Closed,
}

impl Exit {
    pub(crate) fn early(is_orderly: bool) -> Self {
        if is_orderly { Self::Left } else { Self::Died }
    }
}

/// Word from the launcher that waits its turn. Ranks leave because of a death, and must not take its blame.
#[derive(Default)]
pub(super) struct Rumours {
    /// Their links are yet to end.
    dead: Vec<Rank>,
    /// Those that have left since.
    left: Vec<Rank>,
}

impl State {
    pub(super) fn on_closing(&mut self, peer: Rank) {
        if std::mem::replace(&mut self.link(peer).is_closing, true) {
            return;
        }
        let error: Error = Cause::PeerClosed { rank: peer }.into();
        self.on_silence(peer, &error, false);
        self.stop_waiting_on(peer, &error);
        if self.is_outsider(peer) {
            self.shut(peer, &error);
        }
        for id in self.ops_on(peer) {
            if matches!(self.ops[id].work, Work::Closed) {
                self.complete(id, Ok(()));
            }
        }
        self.lose_window_peer(peer, None);
        self.stir(peer);
    }

    /// Ends the waits for what only the program at `peer` could bring about, other than messages.
    pub(super) fn stop_waiting_on(&mut self, peer: Rank, error: &Error) {
        self.fail_parked_allocs(peer, error);
        self.stop_pipes(peer, error);
    }

    pub(super) fn on_goodbye(&mut self, peer: Rank, goodbye: wire::Goodbye) {
        let link = self.link(peer);
        // Other threads of a mapped peer may be inside a region whatever its engine believes.
        let is_silent = goodbye.quiet != 0 && link.neighbour.is_none();
        let error =
            if link.is_closing { Cause::PeerClosed { rank: peer }.into() } else { left(peer) };
        self.lose(
            peer,
            error,
            is_silent,
            if goodbye.closed != 0 { Exit::Closed } else { Exit::Left },
        );
    }

    pub(super) fn on_lost(&mut self, peer: Rank, error: Error, is_silent: bool) {
        if lane::is_remote_lane(peer) {
            return self.on_guest_lost(peer);
        }
        if self.is_outsider(peer) && !self.links.contains(peer) {
            return;
        }
        // A peer that has our goodbye cuts the link, which is no reason to retire memory.
        let is_finished = self.have_all_closed() && self.link_or_new(peer).neighbour.is_none();
        self.lose(peer, error, is_silent || is_finished, Exit::Died);
    }

    /// Word from the launcher. Where there is a link, its end says the same after the last frame.
    pub(crate) fn on_gone(&mut self, peer: Rank, exit: Exit) {
        if peer >= self.size || self.is_down() {
            return;
        }
        let Rumours { dead, left } = &mut self.rumours;
        match self.links.get(peer) {
            Some(link) => dead.extend((exit == Exit::Died && !link.is_lost()).then_some(peer)),
            None if exit == Exit::Left && !dead.is_empty() => left.push(peer),
            None => self.lose(peer, lost(peer, "it died, or left without closing"), true, exit),
        }
    }

    fn confirm_rumours(&mut self, lost: Rank) {
        self.rumours.dead.retain(|&dead| dead != lost);
        if self.rumours.dead.is_empty() {
            for peer in std::mem::take(&mut self.rumours.left) {
                self.on_gone(peer, Exit::Left);
            }
        }
    }

    pub(crate) fn disconnect(&mut self, peer: Rank) {
        if !self.is_down() && peer != self.rank {
            self.on_lost(peer, lost(peer, "this rank disconnected it"), false);
        }
    }

    /// As `disconnect`, at the program's own wish.
    pub(crate) fn give_up(&mut self, peer: Rank) {
        if let Some(connection) = self.links.get_mut(peer).and_then(|link| link.connection.as_mut())
        {
            connection.is_given_up = true;
        }
        self.disconnect(peer);
    }

    /// Ends the link to `peer`, and all that waits on it.
    pub(super) fn lose(&mut self, peer: Rank, error: Error, is_silent: bool, exit: Exit) {
        if lane::is_remote_lane(peer) {
            return self.dismiss_guest(peer, error);
        }
        let link = self.link_or_new(peer);
        if link.is_lost() {
            return;
        }
        let (was_busy, was_open) = (link.queued > 0, matches!(link.status, Status::Open));
        let is_outsider = link.connection.is_some();
        if !link.flushes.is_idle() {
            link.doubt.get_or_insert_with(|| error.clone());
        }
        (link.status, link.is_dead) = (Status::Lost(error.clone()), is_silent);
        let Link { outbox, neighbour, transport, is_closing, .. } = link;
        let (outbox, transport, was_closing) = (std::mem::take(outbox), *transport, *is_closing);
        let was_mapped = neighbour.take().inspect(|neighbour| neighbour.cut()).is_some();
        (link.order, link.unpacking, link.attachments, link.grants, link.lessee) =
            Default::default();
        if was_closing || is_outsider && !was_open || self.refusal.is_some() || self.lane > 0 {
            rma_core::log!(debug, rank = self.rank, peer, %error, "link ended");
        } else {
            rma_core::log!(warn, rank = self.rank, peer, %error, "peer lost");
        }
        self.transports[transport].disconnect(peer);
        for guest in self.link(peer).guests.clone() {
            self.dismiss_guest(guest, error.clone());
        }
        // One that may still run keeps its stripe locks until somebody waits for them.
        if was_mapped && is_silent {
            self.regions.control().locks(self.rank).bury(peer);
        }
        if peer != self.rank && !is_outsider {
            self.order(Order::Lose(peer, error.clone()));
        }
        if was_busy && self.lane > 0 {
            self.report(Report::Lost(peer, error.clone()));
        }

        self.drop_packing(outbox.packing);
        self.fail_moves(peer, &error);
        self.fail_unsealed(peer, &error);
        self.lose_pipes(peer, &error);
        self.lose_holder(peer, is_silent);
        if !was_closing {
            self.on_silence(peer, &error, true);
        }
        self.fail_posted(peer, &error);
        for id in self.ops_on(peer) {
            self.fail_on_loss(peer, id, &error);
        }
        if is_outsider {
            self.on_connection_ended(peer, was_open);
        } else {
            self.suspect(peer, exit);
            self.lose_partner(peer, &error, exit);
            self.lose_window_peer(peer, Some(&error));
            self.confirm_rumours(peer);
        }
        self.nudge_close();
    }

    fn fail_on_loss(&mut self, peer: Rank, id: OpId, error: &Error) {
        if !self.ops.is_unfinished(id) {
            return;
        }
        match &self.ops[id].work {
            Work::Close => {
                let verdict = self.link(peer).verdict();
                self.complete(id, verdict);
            }
            // It ends with its move.
            Work::OneSided { step: Step::Moving(_), .. } => {}
            _ => self.fail_message(id, error.clone()),
        }
    }
}

fn left(peer: Rank) -> Error {
    lost(peer, "it left without closing")
}
