//! Closing with the rest of the world, and going down without it.
//!
//! A rank that closes stops receiving, lets its own operations end, and tells its peers. It goes on
//! serving its regions until every rank has done the same, so nobody's last put finds it gone.
//!
//! A barrier tells when that is. After a loss the barrier fails, and two *sweeps* take its place: word
//! that all so far have drained passes from each live rank to the next, upwards and downwards.

use rma_core::collective::SyncKind;
use rma_core::error::{Cause, Error, Result, lost};
use rma_core::ops::OpId;
use rma_core::wire;
use rma_core::{Rank, lane};
use rma_launch::Leave;

use super::link::{Link, Status};
use super::lock::Kick;
use super::mail::{Order, Report};
use super::op::{Op, Work};
use super::{Exit, State};

pub(super) enum Closing {
    /// Our lanes, one-sided operations and releases of locks are ending, and with them our notifications.
    Flushing,
    /// Peers are told, our messages are being received or refused, and our collectives are ending.
    Draining,
    /// In the last barrier.
    Meeting,
    /// That barrier has failed, so we wait for the sweeps instead.
    Lingering(Error),
    /// Our last frames are going out.
    Parting(Result<()>),
}

impl Link {
    /// A dial that is still under way could find its peer gone by the last barrier, and take that for a death.
    fn is_drained(&self) -> bool {
        self.queued == 0 && self.has_said_all() && matches!(self.status, Status::Open)
    }
}

impl State {
    pub(crate) fn start_close(&mut self) -> OpId {
        let id = self.ops.insert(Op::new(Work::Close, None, None));
        if self.is_down() {
            let outcome = self.outcome.clone();
            self.complete(id, outcome);
        }
        self.begin_closing();
        self.number_flush(id)
    }

    pub(super) fn begin_closing(&mut self) {
        if !self.is_down() && self.closing.is_none() {
            self.closing = Some(Closing::Flushing);
            self.stop_receiving(Cause::Closed.into());
            self.order(Order::Close);
            self.stop_collectives();
            self.unsettle();
        }
    }

    /// Whether this rank has told its peers, or is about to, that it will release no lock any more.
    #[inline(always)]
    pub(super) fn has_flushed(&self) -> bool {
        self.refusal.is_some() && !matches!(self.closing, Some(Closing::Flushing))
    }

    fn stop_receiving(&mut self, error: Error) {
        self.refusal.get_or_insert(error.clone());
        let neighbours = self.links.iter().filter_map(|(_, link)| link.neighbour.as_ref());
        neighbours.for_each(|neighbour| neighbour.refuse_new());
        self.fail_all_waiters(&error, |_| true);
        self.stop_windows(&error);
        self.review_messages();
        self.forget_notices(None, None, 0..=u64::MAX);
        for peer in self.links.iter().map(|(peer, _)| peer).collect::<Vec<_>>() {
            self.stop_waiting_on(peer, &error);
        }
        self.stop_connections(&error);
    }

    #[inline(always)]
    pub(super) fn nudge_close(&mut self) {
        if self.closing.is_some() {
            self.unsettle();
        }
    }

    /// From here on a peer may be gone before it has answered a dial.
    pub(super) fn has_entered_last_barrier(&self) -> bool {
        !matches!(self.closing, None | Some(Closing::Flushing | Closing::Draining))
    }

    /// After the last barrier no peer has a transfer in flight, nor will it start one.
    pub(super) fn have_all_closed(&self) -> bool {
        matches!(self.closing, Some(Closing::Parting(Ok(()))))
    }

    fn all_links(&self, test: impl Fn(&Link) -> bool) -> bool {
        self.links
            .iter()
            .all(|(peer, link)| lane::is_remote_lane(peer) || link.is_lost() || test(link))
    }

    /// The ranks of the job that we have a live link to, however many connections there are beside them.
    fn linked_ranks(&self) -> Vec<Rank> {
        let is_live = |&peer: &Rank| self.links.get(peer).is_some_and(|link| !link.is_lost());
        if self.size as usize <= self.outside.live {
            return (0..self.size).filter(is_live).collect();
        }
        self.links
            .iter()
            .map(|(peer, _)| peer)
            .filter(|&peer| peer < self.size)
            .filter(is_live)
            .collect()
    }

    /// Whether every live rank on one side of us has drained. `side` lists them, the nearest first.
    fn is_swept(
        &mut self,
        side: impl Iterator<Item = Rank>,
        has_told: fn(wire::Sweep) -> bool,
    ) -> bool {
        let mut side = side.enumerate();
        let Some((skipped, nearest)) = side.find(|&(_, peer)| self.dial_unless_lost(peer)) else {
            return true;
        };
        // A whole host may have gone, and each of its ranks would take a timeout of its own to find out.
        side.take(skipped).for_each(|(_, peer)| _ = self.dial_unless_lost(peer));
        has_told(self.link(nearest).heard_sweep)
    }

    /// Returns false if `peer` is lost.
    fn dial_unless_lost(&mut self, peer: Rank) -> bool {
        let is_live = self.connect(peer).map(|link| !link.is_lost());
        is_live.map_err(|error| self.lose(peer, error, false, Exit::Closed)).unwrap_or(false)
    }

    /// Passes the sweeps on, and tells whether both have come.
    fn sweep(&mut self) -> bool {
        let below = self.is_swept((0..self.rank).rev(), |sweep| sweep.below != 0);
        let above = self.is_swept(self.rank + 1..self.size, |sweep| sweep.above != 0);
        let sweep = wire::Sweep { below: below.into(), above: above.into() };
        // All are told, since ranks may disagree on who is lost, and so on who is next.
        for peer in self.linked_ranks() {
            if std::mem::replace(&mut self.link(peer).told_sweep, sweep) != sweep {
                self.post(peer, sweep);
            }
        }
        below && above
    }

    pub(super) fn advance_close(&mut self) {
        let Some(phase) = &self.closing else { return };
        if !matches!(phase, Closing::Flushing) && self.lane == 0 {
            // It follows our last message, so that it fails no receive that would have matched.
            for peer in self.linked_ranks() {
                let link = self.link(peer);
                if link.has_said_all() && !std::mem::replace(&mut link.told_closing, true) {
                    self.post(peer, wire::Closing { reserved: 0 });
                }
            }
        }
        let Some(phase) = &self.closing else { return };
        let next = match phase {
            Closing::Flushing if !self.is_flushed() => None,
            Closing::Flushing if self.lane > 0 => Some(Closing::Parting(Ok(()))),
            Closing::Flushing => {
                self.closing = Some(Closing::Draining);
                self.stop_receiving(Cause::Closed.into());
                // Notifications that are held back may go now.
                self.linked_ranks().into_iter().for_each(|peer| self.stir(peer));
                return self.unsettle();
            }
            Closing::Draining if self.is_drained() => return self.enter_last_barrier(),
            Closing::Draining | Closing::Meeting => None,
            Closing::Lingering(error) => {
                let parting = Closing::Parting(Err(error.clone()));
                (self.sweep() && self.all_links(|link| link.is_closing)).then_some(parting)
            }
            Closing::Parting(outcome) => return self.part(outcome.clone()),
        };
        if next.is_some() {
            self.closing = next;
            self.unsettle();
        }
    }

    fn is_flushed(&self) -> bool {
        self.flushes.is_idle()
            && self.windows.are_quiet()
            && self.ended_parts.is_empty()
            && self.live_lanes == 0
    }

    fn is_drained(&self) -> bool {
        self.outside.live == 0
            && self.all_links(Link::is_drained)
            && !self.is_receiving()
            && self.contexts.are_idle()
    }

    fn enter_last_barrier(&mut self) {
        self.closing = Some(Closing::Meeting);
        let id = self.enter_barrier(self.contexts.last, SyncKind::Close);
        self.abandon(id);
        self.unsettle();
    }

    pub(super) fn on_last_barrier(&mut self, result: Result<()>) {
        if self.closing.is_some() {
            self.closing =
                Some(result.map_or_else(Closing::Lingering, |()| Closing::Parting(Ok(()))));
        }
    }

    fn part(&mut self, outcome: Result<()>) {
        self.say_goodbye(outcome.is_ok());
        let is_said = self.all_links(|link| link.outbox.control.is_empty());
        if is_said && self.transports.iter().all(|transport| transport.is_flushed()) {
            let exit = if outcome.is_ok() { Exit::Closed } else { Exit::Left };
            self.shut_down(Cause::Closed.into(), outcome, exit);
        }
    }

    fn say_goodbye(&mut self, has_closed: bool) {
        let rank = self.rank;
        self.link(rank).told_goodbye = true;
        let due = self.links.iter_mut().filter_map(|(peer, link)| {
            let is_live = !lane::is_remote_lane(peer) && !link.is_lost();
            (is_live && !std::mem::replace(&mut link.told_goodbye, true)).then_some(peer)
        });
        for peer in due.collect::<Vec<_>>() {
            let is_quiet = !self.has_moves_posted_to(peer) && self.live_lanes == 0;
            self.post(peer, wire::Goodbye { closed: has_closed.into(), quiet: is_quiet.into() });
        }
    }

    /// The program has dropped its last handle. Peers get a goodbye if there is room for one.
    pub(super) fn leave(&mut self) {
        if self.is_down() {
            return;
        }
        self.closing = None;
        self.tell_launcher(Leave::Early { is_orderly: true });
        self.say_goodbye(false);
        self.settle();
        self.shut_down(Cause::Closed.into(), Err(Cause::Closed.into()), Exit::Left);
    }

    /// Goes down with no word to anyone, as a process does that dies.
    pub(crate) fn abort(&mut self) {
        self.go_down(lost(self.rank, "it aborted"));
    }

    pub(super) fn go_down(&mut self, error: Error) {
        self.shut_down(error.clone(), Err(error), Exit::Died);
    }

    fn tell_launcher(&mut self, how: Leave) {
        if let Some(launcher) = self.launcher.take() {
            launcher.leave(how);
        }
    }

    /// Fails all that is unfinished with `error`, and `close` with `outcome`.
    fn shut_down(&mut self, error: Error, outcome: Result<()>, exit: Exit) {
        if self.is_down() {
            return;
        }
        if exit == Exit::Closed {
            self.tell_launcher(Leave::Closed);
        } else {
            self.tell_launcher(Leave::Early { is_orderly: exit == Exit::Left });
            self.tell_siblings(exit);
        }
        self.regions.control().mark_down();
        self.order(Order::GoDown(error.clone()));
        self.closing = None;
        self.refusal = Some(error.clone());
        self.contexts.obstruct_all(&error);
        self.stop_receiving(error.clone());
        // What ends with one link may dial another.
        let live = |state: &Self| -> Vec<Rank> {
            state.links.iter().filter(|(_, link)| !link.is_lost()).map(|(peer, _)| peer).collect()
        };
        while let peers @ [_, ..] = &live(self)[..] {
            for &peer in peers {
                // After the last barrier no peer has a transfer in flight, nor will it start one.
                let is_silent = outcome.is_ok() && self.link(peer).neighbour.is_none();
                self.lose(peer, error.clone(), is_silent, Exit::Closed);
            }
        }
        self.regions.withdraw_all();
        self.transports.clear();
        self.forget_posted_moves();
        self.recheck_lingering();
        self.recheck_drains();
        let closes = self.ops.iter_unfinished().filter(|(_, op)| matches!(op.work, Work::Close));
        for id in closes.map(|(id, _)| id).collect::<Vec<_>>() {
            self.complete(id, outcome.clone());
        }
        if self.lane > 0 {
            self.report(Report::Down);
        }
        self.outcome = outcome;
        self.kick(Kick::Now);
    }
}
