//! Closing with the rest of the job, and going down without it.
//!
//! A rank that closes stops receiving, lets its own operations end, and tells its peers. It goes on
//! serving its regions until every rank has done the same, so that nobody's last put finds it gone.
//!
//! A barrier tells when that is. After a loss the barrier fails, and two *sweeps* take its place: word
//! that all ranks so far have drained passes from each live rank to the next, upwards and downwards.

use std::mem::replace;
use std::sync::Arc;

use rma_core::collective::SyncKind;
use rma_core::error::{Cause, Error, Result};
use rma_core::ops::OpId;
use rma_core::{Rank, lane, wire};
use rma_launch::{Leave, Member};

use super::connections::{ConnectionState, Connections};
use super::services::Services;
use crate::engine::base::{
    Base, Closing, Exit, FlushOf, Handler, Kick, Link, LinkId, Op, OperationKind, Order, Pending,
    PerLink, Report, Reports, Service,
};
use crate::engine::base::{EARLIER_OPERATIONS, TRANSPORT};
use crate::memory::Neighbour;

pub(super) struct ShutdownState {
    peers: PerLink<ShutdownPeer>,
    /// The operations that wait for the endpoint to go down.
    closes: Vec<OpId>,
    /// The result of the last barrier, and then what `close` answers.
    outcome: Result<()>,
    /// Taken when the launcher is told that we have left.
    launcher: Option<Arc<Member>>,
}

#[derive(Default)]
struct ShutdownPeer {
    told_goodbye: bool,
    /// What each side has told the other after a failed last barrier.
    told_sweep: wire::Sweep,
    heard_sweep: wire::Sweep,
}

pub(crate) struct Shutdown<'a> {
    pub(super) services: &'a mut Services,
    pub(super) connections: &'a mut ConnectionState,
    pub(super) own: &'a mut ShutdownState,
}

impl ShutdownState {
    pub(super) fn new(launcher: Option<Arc<Member>>) -> Self {
        Self { peers: PerLink::default(), closes: Vec::new(), outcome: Ok(()), launcher }
    }
}

impl Shutdown<'_> {
    fn peer(&mut self, peer: Rank) -> &mut ShutdownPeer {
        &mut self.own.peers[self.services.base.id(peer)]
    }

    fn enter(&mut self, phase: Closing) {
        (self.services.base.closing, self.services.base.needs_drain) = (Some(phase), true);
    }

    pub(crate) fn start_close(&mut self) -> OpId {
        let base = &mut self.services.base;
        let id = base.ops.insert(Op::new(Service::Shutdown, 0, OperationKind::Close, None));
        if base.is_down() {
            base.complete(id, self.own.outcome.clone());
        } else {
            self.own.closes.push(id);
        }
        self.begin();
        self.services.base.make_report(id, Reports::Close)
    }

    pub(super) fn begin(&mut self) {
        if !self.services.base.is_down() && self.services.base.closing.is_none() {
            self.enter(Closing::Flushing);
            self.stop_receiving(&Cause::Closed.into());
            self.services.base.ask_all_for_answers();
            self.services.base.order(Order::Close);
            self.services.collectives().stop_worlds();
        }
    }

    fn stop_receiving(&mut self, error: &Error) {
        let services = &mut *self.services;
        services.base.refusal.get_or_insert(error.clone());
        services.base.refuse_inline(Neighbour::refuse_new);
        services.messages().stop_receiving(None, error);
        services.windows().stop(error);
        services
            .base
            .links
            .peers(|_, _| true)
            .into_iter()
            .for_each(|peer| services.stop_waiting_on(peer, error));
        Connections { services, own: self.connections }.stop(error);
    }

    /// After the last barrier no peer has a transfer in flight, nor will it start one.
    pub(super) fn have_all_closed(&self) -> bool {
        self.services.base.closing == Some(Closing::Parting) && self.own.outcome.is_ok()
    }

    /// The live peers whose links pass `test`, without remote lanes.
    fn live_peers(&self, test: impl Fn(LinkId, &Link) -> bool) -> Vec<Rank> {
        self.services
            .base
            .links
            .peers(|id, link| !lane::is_remote_lane(link.peer) && !link.is_lost() && test(id, link))
    }

    /// The ranks of the job that we have a live link to. This stays cheap beside many connections.
    fn linked_ranks(&self) -> Vec<Rank> {
        let Base { size, links, .. } = &self.services.base;
        match *size as usize <= self.connections.live {
            true => (0..*size)
                .filter(|&peer| links.get(peer).is_some_and(|link| !link.is_lost()))
                .collect(),
            false => self.live_peers(|_, link| link.peer < *size),
        }
    }

    /// The peers that the drain waits for. An unfinished dial could find its peer gone after the last
    /// barrier, and take that for a death.
    fn undrained(&self) -> Vec<Rank> {
        self.live_peers(|id, link| {
            link.queued > 0
                || !link.is_open()
                || link.connection.is_some()
                || !self.services.has_said_all(id)
        })
    }

    /// Takes the next step of a close.
    #[cold]
    pub(super) fn advance(&mut self) {
        let Some(phase) = self.services.base.closing else { return };
        if phase > Closing::Flushing && self.services.base.lane == 0 {
            self.linked_ranks().into_iter().for_each(|peer| _ = self.services.say_closing(peer));
        }
        let Services { base, windows, messages, collectives, .. } = &mut *self.services;
        match phase {
            Closing::Flushing
                if !base.is_flushed(FlushOf::All) || !windows.is_quiet() || base.live_lanes > 0 => {
            }
            Closing::Flushing if base.lane > 0 => self.enter(Closing::Parting),
            Closing::Flushing => {
                self.enter(Closing::Draining);
                self.stop_receiving(&Cause::Closed.into());
                // Notifications that are held back may go now.
                self.linked_ranks()
                    .into_iter()
                    .for_each(|peer| self.services.base.mark_dirty(peer));
            }
            Closing::Draining => {
                let is_idle = self.connections.live == 0
                    && messages.is_inbox_empty()
                    && collectives.is_idle();
                if is_idle && self.undrained().is_empty() {
                    self.enter_last_barrier();
                }
            }
            Closing::Meeting => {}
            Closing::Lingering => {
                if self.sweep() && self.live_peers(|_, link| !link.is_closing).is_empty() {
                    self.enter(Closing::Parting);
                }
            }
            Closing::Parting => self.part(),
            Closing::Stopping => self.finish(),
        }
    }

    fn enter_last_barrier(&mut self) {
        self.enter(Closing::Meeting);
        let start = |base: &mut Base| {
            base.ops.insert(Op::new(Service::Shutdown, 0, OperationKind::Collective, None))
        };
        let last = self.services.collectives.last;
        let id = self.services.collectives().enter_sync(last, SyncKind::Close, start);
        self.services.base.abandon(id);
    }

    pub(super) fn on_last_barrier(&mut self, id: OpId, result: Result<()>) {
        self.services.base.complete(id, Ok(()));
        if self.services.base.closing == Some(Closing::Meeting) {
            self.enter(if result.is_ok() { Closing::Parting } else { Closing::Lingering });
            self.own.outcome = result;
        }
    }

    pub(super) fn on_sweep(&mut self, peer: Rank, sweep: wire::Sweep) {
        self.peer(peer).heard_sweep = sweep;
    }

    /// Passes the sweeps on. Returns true if both have come.
    fn sweep(&mut self) -> bool {
        let Base { rank, size, .. } = self.services.base;
        let below = self
            .nearest_live((0..rank).rev())
            .is_none_or(|peer| self.peer(peer).heard_sweep.below != 0);
        let above = self
            .nearest_live(rank + 1..size)
            .is_none_or(|peer| self.peer(peer).heard_sweep.above != 0);
        let sweep = wire::Sweep { below: below.into(), above: above.into() };
        // All are told, since ranks may disagree on who is lost, and so on who is next.
        for peer in self.linked_ranks() {
            if replace(&mut self.peer(peer).told_sweep, sweep) != sweep {
                self.services.base.post(peer, sweep);
            }
        }
        below && above
    }

    /// The first of `side` that is not lost.
    fn nearest_live(&mut self, side: impl Iterator<Item = Rank>) -> Option<Rank> {
        let base = &mut self.services.base;
        let mut is_live = |peer| {
            let is_live = base.connect(peer).map(|link| !link.is_lost());
            is_live.map_err(|error| base.lose(peer, error, false, Exit::Closed)).unwrap_or(false)
        };
        let mut side = side.enumerate();
        let (skipped, nearest) = side.find(|&(_, peer)| is_live(peer))?;
        // A whole host may have gone. Dialling several of its ranks at once saves a timeout for each.
        side.take(skipped).for_each(|(_, peer)| _ = is_live(peer));
        Some(nearest)
    }

    fn part(&mut self) {
        let outcome = self.own.outcome.clone();
        self.say_goodbye(outcome.is_ok());
        if self.live_peers(|_, link| link.outbox.queued_control() > 0).is_empty()
            && self.services.base.links.routes.is_flushed()
        {
            let exit = if outcome.is_ok() { Exit::Closed } else { Exit::Left };
            self.stop(Cause::Closed.into(), outcome, exit);
        }
    }

    fn say_goodbye(&mut self, has_closed: bool) {
        for peer in self.live_peers(|id, link| {
            link.peer != self.services.base.rank && !self.own.peers[id].told_goodbye
        }) {
            self.peer(peer).told_goodbye = true;
            let Services { base, rma, .. } = self.services;
            let is_quiet = !rma.has_remote_transfers(base.id(peer)) && base.live_lanes == 0;
            base.post(peer, wire::Goodbye { closed: has_closed.into(), quiet: is_quiet.into() });
        }
    }

    /// The program has dropped its last handle. Each peer gets a goodbye if there is room for one.
    pub(crate) fn leave(&mut self) {
        if self.services.base.is_down() {
            return;
        }
        self.tell_launcher(Leave::Early { is_orderly: true });
        self.say_goodbye(false);
        for peer in self.live_peers(|_, link| link.is_open()) {
            _ = self.services.base.transmit_control(self.services.base.id(peer));
        }
        self.stop(Cause::Closed.into(), Err(Cause::Closed.into()), Exit::Left);
    }

    /// Goes down with no word to anyone, as a process does that dies.
    pub(crate) fn go_down(&mut self, error: Error) {
        self.stop(error.clone(), Err(error), Exit::Died);
    }

    /// Goes down in a child of `fork`, without touching the parent's transports.
    pub(crate) fn disown(&mut self) {
        self.services.base.links.routes.disown();
        self.go_down(Cause::Inherited.into());
        self.own.outcome = Err(Cause::Inherited.into());
    }

    fn tell_launcher(&mut self, how: Leave) {
        if let Some(launcher) = self.own.launcher.take() {
            launcher.leave(how);
        }
    }

    /// Fails all that is unfinished with `error`, and `close` with `outcome`, before the lock is released.
    fn stop(&mut self, error: Error, outcome: Result<()>, exit: Exit) {
        if self.services.base.is_down() || self.services.base.closing == Some(Closing::Stopping) {
            return;
        }
        self.tell_launcher(if exit == Exit::Closed {
            Leave::Closed
        } else {
            Leave::Early { is_orderly: exit == Exit::Left }
        });
        self.enter(Closing::Stopping);
        self.own.outcome = outcome;
        let base = &mut self.services.base;
        (base.after.is_due, base.after.left) = (true, (exit != Exit::Closed).then_some(exit));
        base.control.mark_down();
        base.order(Order::GoDown(error.clone()));
        base.refusal = Some(error.clone());
        self.services.collectives.obstruct_all(&error);
        self.stop_receiving(&error);
        self.lose_all();
    }

    /// Returns true if any link was live.
    fn lose_all(&mut self) -> bool {
        let base = &mut self.services.base;
        let (live, error) = (
            base.links.peers(|_, link| !link.is_lost()),
            base.refusal.clone().expect("the endpoint is stopping"),
        );
        for &peer in &live {
            let is_silent = self.own.outcome.is_ok() && base.link(peer).neighbour.is_none();
            base.lose(peer, error.clone(), is_silent, Exit::Closed);
        }
        !live.is_empty()
    }

    /// Drops the transports once every loss has been handled.
    fn finish(&mut self) {
        // What has ended with one link may have dialled another.
        if self.lose_all() {
            return;
        }
        let services = &mut *self.services;
        services.regions().withdraw_all();
        services.base.links.routes.close();
        services.base.closing = None;
        services.rma().retire_posted();
        services.regions().recheck_lingering();
        services.windows().recheck_drains();
        self.own
            .closes
            .drain(..)
            .for_each(|id| services.base.complete(id, self.own.outcome.clone()));
        if services.base.lane > 0 {
            services.base.report(Report::Down);
        }
        services.base.kick(Kick::Now);
    }
}

impl Handler for Shutdown<'_> {
    fn fail(&mut self, id: OpId, error: Error) {
        self.services.base.complete(id, Err(error));
    }

    fn release(&mut self, _key: usize) {}

    fn inspect(&mut self, _id: OpId, pending: &mut Pending) -> Option<&'static str> {
        (pending.kind == OperationKind::Close).then_some(())?;
        let wait;
        (pending.peer, wait) = match self.services.base.closing {
            Some(Closing::Meeting) => {
                self.services.collectives.inspect(self.services.collectives.last, None, pending);
                (pending.peer, "the peer to close")
            }
            Some(Closing::Draining) => (
                self.undrained().first().copied(),
                "messages, notifications, collectives and connections to end",
            ),
            Some(Closing::Lingering) => (
                self.live_peers(|_, link| !link.is_closing).first().copied(),
                "the other ranks to close",
            ),
            Some(Closing::Parting) => (None, TRANSPORT),
            _ => (self.services.base.busy_peer(), EARLIER_OPERATIONS),
        };
        Some(wait)
    }
}
