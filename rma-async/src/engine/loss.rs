//! What ends when a peer does: by closing, by leaving, by dying, or by being cut off.

use std::collections::VecDeque;

use rma_core::error::{Cause, Error, ErrorKind, Result, lost};
use rma_core::matching::Pattern;
use rma_core::ops::OpId;
use rma_core::wire::{self, Frame};
use rma_core::{Rank, lane};

use super::State;
use super::barrier::LAST;
use super::link::{Link, Status};
use super::mail::{Order, Report};
use super::op::{Step, Work};

#[derive(Default)]
pub(super) struct Departures {
    /// Other ranks that will send no more, and what the latest of them gave as its reason.
    count: Rank,
    latest: Option<Error>,
    /// Deaths that no wait for any source has been told of.
    unreported: VecDeque<Error>,
}

impl State {
    /// Whether no other rank will ever send again.
    fn is_deserted(&self) -> bool {
        self.is_down()
            || (self.departures.latest.is_some() && self.departures.count == self.size - 1)
    }

    /// Whether a wait for any source has nothing left to learn.
    pub(crate) fn has_reported_all(&self) -> bool {
        self.is_down() || (self.is_deserted() && self.departures.unreported.is_empty())
    }

    /// Fails if it is futile to wait for `pattern`, or if there is a death to report first.
    #[inline(always)]
    pub(super) fn check_can_wait(&mut self, pattern: Pattern) -> Result<()> {
        if let Some(peer) = pattern.source() {
            if !self.receives(pattern.tag) {
                self.check_running()?;
            }
            return self.connect(peer)?.check_listening(peer);
        }
        self.check_running()?;
        self.keep_watch()?;
        let last_word = self.departures.latest.clone().filter(|_| self.is_deserted());
        self.departures.unreported.pop_front().or(last_word).map_or_else(|| self.seek_sender(), Err)
    }

    /// A wait for any source was dropped with `error` in it. If that is a death, the next must hear of it.
    pub(super) fn give_back_death(&mut self, error: &Error) {
        let unreported = &mut self.departures.unreported;
        if error.kind() == ErrorKind::PeerLost
            && unreported.iter().all(|other| other.rank() != error.rank())
        {
            unreported.push_front(error.clone());
        }
    }

    /// A rank that closes tells only those that it has a link to. So once all that we know have
    /// gone, a wait for any source dials another, to learn whether that one has too.
    fn seek_sender(&mut self) -> Result<()> {
        let gone = self.departures.count as usize;
        if gone == 0 || gone + 1 < self.links.count() - self.guests {
            return Ok(());
        }
        let stranger = (0..self.size).find(|rank| !self.links.contains(*rank));
        stranger.map_or(Ok(()), |rank| self.connect(rank).map(drop))
    }

    /// Fails the receives and notification waits whose pattern `is_hit`. Tells whether there were any.
    pub(super) fn fail_waiters(&mut self, error: &Error, is_hit: impl Fn(Pattern) -> bool) -> bool {
        let hit = |(pattern, id): (Pattern, OpId)| is_hit(pattern).then_some(id);
        let receives: Vec<OpId> = self.inbox.posted.iter().filter_map(hit).collect();
        let waits: Vec<OpId> = self.notices.posted.iter().filter_map(hit).collect();
        for &id in &receives {
            self.fail_receive(id, error.clone());
        }
        for &id in &waits {
            // What one gives back may complete the next.
            if self.ops.is_unfinished(id) {
                self.end_notified(id, Err(error.clone()));
            }
        }
        !receives.is_empty() || !waits.is_empty()
    }

    /// `peer` will send no more messages or notifications.
    fn on_silence(&mut self, peer: Rank, error: &Error, is_death: bool) {
        self.fail_waiters(error, |pattern| pattern.source() == Some(peer));
        if peer == self.rank {
            return;
        }
        self.departures.count += 1;
        self.departures.latest = Some(error.clone());
        let is_reported = (is_death || self.is_deserted())
            && self.fail_waiters(error, |pattern| pattern.source().is_none());
        if is_death && !is_reported {
            self.departures.unreported.push_back(error.clone());
        }
        let is_waiting = (self.inbox.posted.iter().chain(self.notices.posted.iter()))
            .any(|(pattern, _)| pattern.source().is_none());
        if is_waiting && let Err(error) = self.seek_sender() {
            self.fail_waiters(&error, |pattern| pattern.source().is_none());
        }
    }

    fn ops_on(&self, peer: Rank) -> Vec<OpId> {
        self.ops
            .iter_unfinished()
            .filter(|(_, op)| op.peer == Some(peer))
            .map(|(id, _)| id)
            .collect()
    }

    pub(super) fn on_closing(&mut self, peer: Rank, barriers: u64) {
        if std::mem::replace(&mut self.link(peer).is_closing, true) {
            return;
        }
        let error: Error = Cause::PeerClosed { rank: peer }.into();
        self.on_silence(peer, &error, false);
        for id in self.ops_on(peer) {
            if matches!(self.ops[id].work, Work::Closed) {
                self.complete(id, Ok(()));
            }
        }
        self.break_barriers(wire::Broken { first: barriers, culprit: peer, closed: 1 }, error);
        self.stir(peer);
    }

    pub(super) fn on_goodbye(&mut self, peer: Rank, goodbye: wire::Goodbye) {
        let link = self.link(peer);
        // Other threads of a mapped peer may be inside a region whatever its engine believes.
        let is_silent = goodbye.quiet != 0 && link.neighbour.is_none();
        let error =
            if link.is_closing { Cause::PeerClosed { rank: peer }.into() } else { left(peer) };
        self.lose(peer, error, is_silent, goodbye.barriers);
    }

    pub(super) fn on_lost(&mut self, peer: Rank, error: Error, is_silent: bool) {
        if lane::is_guest(peer) {
            return self.on_guest_lost(peer);
        }
        // A peer that has our goodbye cuts the link, which is no reason to retire memory.
        let is_finished = self.have_all_closed() && self.link_or_new(peer).neighbour.is_none();
        self.lose(peer, error, is_silent || is_finished, 0);
    }

    /// Word from the launcher. Where there is a link, its end says the same after the last frame.
    pub(crate) fn on_gone(&mut self, peer: Rank, barriers: u64) {
        if peer < self.size && !self.is_down() && !self.links.contains(peer) {
            self.lose(peer, lost(peer, "it died, or left without closing"), true, barriers);
        }
    }

    pub(crate) fn disconnect(&mut self, peer: Rank) {
        if !self.is_down() && peer != self.rank {
            self.on_lost(peer, lost(peer, "this rank disconnected it"), false);
        }
    }

    /// Ends the link to `peer`, which passed `barriers` barriers, and all that waits on it.
    pub(super) fn lose(&mut self, peer: Rank, error: Error, is_silent: bool, barriers: u64) {
        if lane::is_guest(peer) {
            return self.dismiss_guest(peer, error);
        }
        let link = self.link_or_new(peer);
        if link.is_lost() {
            return;
        }
        let was_busy = link.queued > 0;
        link.status = Status::Lost(error.clone());
        let Link { outbox, neighbour, transport, is_closing, .. } = link;
        let (outbox, transport, was_closing) = (std::mem::take(outbox), *transport, *is_closing);
        let was_mapped = neighbour.take().inspect(|neighbour| neighbour.cut()).is_some();
        (link.order, link.unpacking, link.attachments, link.grants, link.lessee) =
            Default::default();
        if was_closing || self.refusal.is_some() || self.lane > 0 {
            tracing::debug!(rank = self.rank, peer, %error, "link ended");
        } else {
            tracing::warn!(rank = self.rank, peer, %error, "peer lost");
        }
        self.transports[transport].disconnect(peer);
        for guest in self.link(peer).guests.clone() {
            self.dismiss_guest(guest, error.clone());
        }
        // One that may still run keeps its gates until somebody waits for them.
        if was_mapped && is_silent {
            self.regions.board().gates(self.rank).bury(peer);
        }
        if peer != self.rank {
            self.order(Order::Lose(peer, error.clone()));
        }
        if was_busy && self.lane > 0 {
            self.report(Report::Lost(peer, error.clone()));
        }
        self.on_signals_dropped(
            outbox.control.iter().filter(|frame| matches!(frame, Frame::Signal(_))).count(),
        );

        self.drop_packing(outbox.packing);
        self.fail_moves(peer, &error);
        self.fail_unsealed(peer, &error);
        self.lose_holder(peer, is_silent);
        if !was_closing {
            self.on_silence(peer, &error, true);
        }
        for id in self.ops_on(peer) {
            self.fail_on_loss(id, &error);
        }
        self.suspect(peer, barriers);
        // One that passed the last barrier stops no other: we are in that one too.
        if barriers != LAST && peer != self.rank {
            self.break_barriers(wire::Broken { first: barriers, culprit: peer, closed: 0 }, error);
        }
        self.nudge_close();
    }

    fn fail_on_loss(&mut self, id: OpId, error: &Error) {
        if !self.ops.is_unfinished(id) {
            return;
        }
        match self.ops[id].work {
            // These end with their move, their message, or the operations that they wait for.
            Work::OneSided { step: Step::Moving(_), .. }
            | Work::Receive(_)
            | Work::Flush
            | Work::Ready => {}
            _ => self.fail_message(id, error.clone()),
        }
    }
}

fn left(peer: Rank) -> Error {
    lost(peer, "it left without closing")
}
