//! Runs the [circles](rma_core::circle) of worlds and windows: queues their collectives, and carries their letters.
//!
//! A circle is made as its rank enters the collective that founds it, and so before any letter for it
//! can come. One that is not known has therefore been left.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rma_core::Rank;
use rma_core::circle::{Circle, Step};
use rma_core::collective::{Call, Kind, Rite};
use rma_core::error::{Cause, Error, Result, Violation};
use rma_core::fault::Fault;
use rma_core::group::Group;
use rma_core::ids::IdMap;
use rma_core::ops::OpId;
use rma_core::ranks::RankMap;
use rma_core::transport::Transport;
use rma_core::wire;

use super::State;
use super::exchange::{Buffers, Exchange};
use super::flush::FlushOf;
use super::link::Link;
use super::loss::Exit;
use super::op::{Op, Prize, Sequel, Work};
use super::outbox::{Busy, try_transmit};
use crate::diagnosis::Pending;

const MOST_RUINS: usize = 4096;

pub(super) struct Circles {
    hosts: IdMap<Host>,
    /// Why those were left that a loss had stopped, so that the blame stays with the lost rank.
    ruins: BTreeMap<u64, Fault>,
    /// The circle for the one barrier with which the job closes.
    pub(super) last: u64,
}

pub(super) struct Host {
    pub(super) circle: Circle,
    entered: u64,
    /// The operation whose collective is under way, and what that has.
    pub(super) current: Option<OpId>,
    pub(super) buffers: Buffers,
    pub(super) exchange: Option<Exchange>,
    queue: VecDeque<Collective>,
    /// The program has dropped a collective that it was awaiting, and has entered none since.
    is_cancelled: bool,
    /// It goes once its collectives have ended.
    is_left: bool,
}

pub(super) struct Collective {
    id: OpId,
    call: Call,
    failed: Option<Error>,
    /// It begins only when a flush has ended.
    awaits_flush: bool,
    buffers: Buffers,
}

impl Host {
    /// Whether nothing is to follow the collective that has ended.
    #[inline(always)]
    fn is_last(&self) -> bool {
        self.queue.is_empty() && !self.is_left && self.circle.obstacle().is_none()
    }

    /// If so, and it has succeeded, lets the caller finish its operation.
    #[inline(always)]
    pub(super) fn end_if_last(&mut self) -> bool {
        self.is_last() && !self.circle.has_failed() && self.current.take().is_some()
    }

    /// Sends the letters that can go at once, and gives the step after those.
    #[inline(always)]
    pub(super) fn next_step(
        &mut self,
        links: &mut RankMap<Box<Link>>,
        transports: &mut [Box<dyn Transport>],
    ) -> Option<Step> {
        loop {
            let step = self.circle.next_step();
            let Some(Step::Write(peer)) = step else { return step };
            if !self.send_letter(
                peer,
                #[inline(always)]
                |letter, data| try_transmit(links, transports, peer, letter.into(), data),
            ) {
                return step;
            }
        }
    }

    /// Has `transmit` send the letter that is due to `peer`. Tells whether none is due any more.
    #[inline(always)]
    fn send_letter(
        &mut self,
        peer: Rank,
        transmit: impl FnOnce(wire::Letter, &[u8]) -> bool,
    ) -> bool {
        let Some((letter, bytes)) = self.circle.letter(peer) else { return true };
        let data = self.buffers.data.as_ref().map_or(&[][..], |data| &data.bytes()[bytes]);
        let is_sent = transmit(letter, data);
        if is_sent {
            self.circle.on_sent();
        }
        is_sent
    }
}

impl Collective {
    /// A rank that has `failed` at the call still takes its turn, so that the others fail too.
    pub(super) fn new(id: OpId, call: Call, failed: Option<Error>) -> Self {
        Self { id, call, failed, awaits_flush: false, buffers: Buffers::default() }
    }

    pub(super) fn after_flush(self) -> Self {
        Self { awaits_flush: true, ..self }
    }
}

/// A number that looks random, and is the same on every rank. The job's own is random, so two of
/// these are as unlikely to meet as two generations are.
fn derive(parent: u64, number: u64) -> u64 {
    let mixed = parent.wrapping_add(number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

fn barrier_op(circle: u64) -> Op {
    Op::new(Work::Collective { circle, sequel: Sequel::Nothing }, None, None)
}

impl Circles {
    pub(super) fn new(job: u64, group: &Arc<Group>) -> Self {
        let mut new = Self { hosts: IdMap::default(), ruins: BTreeMap::new(), last: !job };
        new.found(job, group.clone());
        new.found(!job, group.clone());
        new
    }

    pub(super) fn found(&mut self, id: u64, group: Arc<Group>) {
        let (entered, current, buffers, exchange, queue, is_cancelled, is_left) =
            Default::default();
        let circle = Circle::new(id, group);
        self.hosts.insert(
            id,
            Host { circle, entered, current, buffers, exchange, queue, is_cancelled, is_left },
        );
    }

    #[inline(always)]
    pub(super) fn host(&mut self, id: u64) -> &mut Host {
        self.hosts.get_mut(id).expect("a circle lasts while it is used")
    }

    pub(super) fn circle(&mut self, id: u64) -> &mut Circle {
        &mut self.host(id).circle
    }

    /// The circle that the next collective of `parent` founds, if it founds one.
    pub(super) fn next_child(&mut self, parent: u64) -> u64 {
        derive(parent, self.host(parent).entered)
    }

    /// This rank is going down, and writes no more letters.
    pub(super) fn obstruct_all(&mut self, error: &Error) {
        self.hosts.ids().into_iter().for_each(|id| self.circle(id).obstruct(0, error.clone()));
    }

    pub(super) fn are_idle(&self) -> bool {
        self.hosts.values().all(|host| host.current.is_none() && host.queue.is_empty())
    }
}

impl State {
    pub(crate) fn start_collective(
        &mut self,
        circle: u64,
        call: Call,
        buffers: Buffers,
        failed: Option<Error>,
    ) -> OpId {
        let child = matches!(call.kind, Kind::Split).then(|| self.circles.next_child(circle));
        let mut op = Op::new(
            Work::Collective { circle, sequel: child.map_or(Sequel::Nothing, Sequel::Split) },
            None,
            None,
        );
        if let Err(error) = self.check_running() {
            op.buffer = buffers.data;
            self.free(buffers.scratch);
            return self.fail(op, error);
        }
        if let Some(child) = child {
            let unknown = Arc::new(Group::whole(self.rank, 0));
            self.circles.found(child, unknown.clone());
            self.worlds.found(child, unknown);
        }
        let (id, failed) = (self.ops.insert(op), self.take_cancellation(circle).or(failed));
        self.enter_circle(circle, Collective { buffers, ..Collective::new(id, call, failed) });
        id
    }

    /// The program has stopped awaiting a collective, which goes on. It may now call that again, and
    /// so be one ahead of the other ranks. To make that known, its next collective fails.
    pub(crate) fn on_collective_cancelled(&mut self, circle: u64) {
        self.circles.host(circle).is_cancelled = true;
    }

    #[inline(always)]
    pub(super) fn take_cancellation(&mut self, circle: u64) -> Option<Error> {
        std::mem::take(&mut self.circles.host(circle).is_cancelled)
            .then(|| Cause::Cancelled { rank: self.rank }.into())
    }

    /// It waits first for the one-sided operations that the program has no future for.
    pub(crate) fn start_barrier(&mut self, circle: u64) -> OpId {
        if let Err(error) = self.check_running() {
            return self.fail(barrier_op(circle), error);
        }
        let failed = self.take_cancellation(circle);
        if failed.is_none() && self.dropped.is_idle() && self.other_lanes == 0 {
            return self.enter_barrier(circle, Rite::Barrier);
        }
        let (id, flush) = (self.ops.insert(barrier_op(circle)), self.flush(FlushOf::Dropped));
        self.adopt(id, flush);
        self.enter_circle(
            circle,
            Collective::new(id, Call::rite(Rite::Barrier), failed).after_flush(),
        );
        id
    }

    pub(super) fn enter_barrier(&mut self, circle: u64, rite: Rite) -> OpId {
        self.enter_rite(circle, rite, |state| state.ops.insert(barrier_op(circle)))
    }

    pub(super) fn on_collective_flushed(&mut self, circle: u64, id: OpId) {
        let mut queue = self.circles.host(circle).queue.iter_mut();
        queue.find(|this| this.id == id).expect("it waits for its flush").awaits_flush = false;
        self.advance_circle(circle);
    }

    pub(super) fn enter_circle(&mut self, circle: u64, collective: Collective) {
        let host = self.circles.host(circle);
        host.queue.push_back(collective);
        host.entered += 1;
        if host.entered == 1 {
            // All are dialled at once. One that cannot be fails the meeting with it.
            for partner in host.circle.partners().collect::<Vec<_>>() {
                let _ = self.connect(partner);
            }
        }
        self.advance_circle(circle);
    }

    /// The same for a rank that has not failed and has no data, which mostly need not queue. Its
    /// operation is entered while its first letter travels.
    #[inline(always)]
    pub(super) fn enter_rite(
        &mut self,
        circle: u64,
        rite: Rite,
        enter: impl FnOnce(&mut Self) -> OpId,
    ) -> OpId {
        let host = self.circles.host(circle);
        if host.entered == 0 || host.current.is_some() || !host.queue.is_empty() {
            let id = enter(self);
            self.enter_circle(circle, Collective::new(id, Call::rite(rite), None));
            return id;
        }
        (host.entered, host.current) = (host.entered + 1, Some(self.ops.next_id()));
        host.circle.begin(Call::rite(rite), None);
        let step = host.next_step(&mut self.links, &mut self.transports);
        let id = enter(self);
        if step.is_some() {
            self.take_steps(circle, step);
        }
        id
    }

    #[inline(never)]
    pub(super) fn take_steps(&mut self, id: u64, first: Option<Step>) {
        if self.take_step(id, first) {
            self.advance_circle(id);
        }
    }

    pub(super) fn advance_circle(&mut self, id: u64) {
        while let Some(host) = self.circles.hosts.get_mut(id) {
            let step = host.next_step(&mut self.links, &mut self.transports);
            if !self.take_step(id, step) {
                return;
            }
        }
    }

    /// Tells whether there may be more to do.
    #[inline(always)]
    fn take_step(&mut self, id: u64, step: Option<Step>) -> bool {
        let host = self.circles.host(id);
        let Some(Step::End) = step else { return self.take_rare_step(id, step) };
        let (ended, result) =
            (host.current.take().expect("it has begun"), host.circle.take_result());
        let is_last = host.is_last();
        match self.ops[ended].work {
            Work::Window(_) => self.on_window_met(ended, result),
            _ => self.end_collective(id, ended, result),
        }
        self.nudge_close();
        !is_last
    }

    #[inline(never)]
    fn take_rare_step(&mut self, id: u64, step: Option<Step>) -> bool {
        let host = self.circles.host(id);
        match step {
            Some(Step::Write(partner)) => self.queue_letter(id, partner),
            Some(Step::Exchange) => self.exchange(id),
            Some(Step::Tell(peer)) => {
                let news = host.circle.news();
                self.links.contains(peer).then(|| self.post(peer, news));
            }
            _ if host.current.is_some() => return false,
            _ if host.is_left && host.queue.is_empty() => self.remove_circle(id),
            _ => {
                let Some(next) = host.queue.pop_front_if(|next| !next.awaits_flush) else {
                    return false;
                };
                (host.current, host.buffers) = (Some(next.id), next.buffers);
                host.circle.begin(next.call, next.failed);
            }
        }
        true
    }

    fn queue_letter(&mut self, circle: u64, partner: Rank) {
        match self.connect(partner).and_then(|link| link.check_alive().map(|()| link)) {
            Ok(link) => {
                link.outbox.letters.push_back(circle);
                self.stir(partner);
            }
            Err(error) => self.circles.circle(circle).on_gone(partner, &error),
        }
    }

    pub(super) fn pump_letters(&mut self, peer: Rank) -> std::result::Result<(), Busy> {
        loop {
            let link = self.links.get_mut(peer).expect("the peer has a link");
            let Some(&id) = link.outbox.letters.front() else { return Ok(()) };
            let via = &mut *self.transports[link.transport];
            let transmit = |letter: wire::Letter, data: &[u8]| {
                link.outbox.transmit(via, peer, letter.into(), data).is_ok()
            };
            // The circle may have stopped meanwhile.
            if self.circles.hosts.get_mut(id).is_some_and(|host| !host.send_letter(peer, transmit))
            {
                return Err(Busy);
            }
            link.outbox.letters.pop_front();
            self.advance_circle(id);
        }
    }

    #[inline(never)]
    fn end_collective(&mut self, circle: u64, id: OpId, result: Result<()>) {
        let Buffers { data, scratch } = std::mem::take(&mut self.circles.host(circle).buffers);
        self.free(scratch);
        match self.ops[id].work {
            _ if circle == self.circles.last => {
                self.complete(id, Ok(()));
                self.on_last_barrier(result);
            }
            Work::Collective { sequel, .. } => {
                self.ops[id].buffer = data;
                match (sequel, result) {
                    (Sequel::Split(world), Ok(())) => self.award(id, Prize::World(world)),
                    (Sequel::Split(world), Err(error)) => {
                        self.drop_world(world, Some(error.clone()));
                        self.complete(id, Err(error));
                    }
                    (_, result) => self.complete(id, result),
                }
            }
            _ => unreachable!("it is a collective"),
        }
    }

    #[inline(always)]
    pub(super) fn on_letter(
        &mut self,
        peer: Rank,
        letter: wire::Letter,
        data: &[u8],
    ) -> std::result::Result<(), Violation> {
        let circle = letter.circle;
        match self.circles.hosts.get_mut(circle) {
            Some(host) => host.circle.on_letter(peer, letter, data)?,
            None => {
                self.post(peer, wire::Broken { circle, first: 0, fault: self.why_left(circle) })
            }
        }
        self.advance_circle(circle);
        Ok(())
    }

    pub(super) fn on_broken(&mut self, peer: Rank, broken: wire::Broken) {
        // Closing must blame the rank that was lost, and not those that have failed to close since.
        if broken.fault.is_loss() {
            self.circles.circle(self.circles.last).obstruct(0, broken.fault.error(peer));
            self.advance_circle(self.circles.last);
        }
        if let Some(host) = self.circles.hosts.get_mut(broken.circle) {
            host.circle.on_broken(peer, broken);
            self.advance_circle(broken.circle);
        }
    }

    /// What the collective `id` [waits for](super::inspect), or else the one that is under way.
    pub(super) fn inspect_collective(
        &self,
        circle: u64,
        id: Option<OpId>,
        pending: &mut Pending,
    ) -> &'static str {
        let host = self.circles.hosts.get(circle).filter(|host| id.is_none() || host.current == id);
        let Some((host, (partner, is_awaited))) =
            host.and_then(|host| Some((host, host.circle.meeting()?)))
        else {
            return "earlier collectives and operations to end";
        };
        pending.peer = Some(partner);
        host.buffers.data.as_ref().inspect(|data| pending.size = data.len());
        if is_awaited { "the peer, or a rank that it waits for, to enter it" } else { "its data" }
    }

    /// What to tell those who still count on us in a circle, or in its window.
    pub(super) fn why_left(&self, id: u64) -> Fault {
        let obstacle = self.circles.hosts.get(id).and_then(|host| host.circle.obstacle());
        let known = obstacle.map(|error| Fault::of(error, self.rank));
        let left = || Fault::of(&Cause::Left { rank: self.rank }.into(), self.rank);
        known.or_else(|| self.circles.ruins.get(&id).copied()).unwrap_or_else(left)
    }

    /// The collectives that this rank has entered go on, and later ones fail with `error`.
    pub(super) fn stop_circle(&mut self, id: u64, error: Error) {
        let host = self.circles.host(id);
        host.circle.obstruct(host.entered, error);
        self.advance_circle(id);
    }

    pub(super) fn leave_circle(&mut self, id: u64) {
        self.circles.host(id).is_left = true;
        self.stop_circle(id, Cause::Left { rank: self.rank }.into());
    }

    fn remove_circle(&mut self, id: u64) {
        let fault = self.why_left(id);
        if fault.is_loss() {
            if self.circles.ruins.len() == MOST_RUINS {
                self.circles.ruins.pop_first();
            }
            self.circles.ruins.insert(id, fault);
        }
        self.circles.hosts.remove(id);
    }

    /// This rank is closing, and enters no more collectives in any world.
    pub(super) fn stop_collectives(&mut self) {
        for id in self.circles.hosts.ids() {
            if id != self.circles.last && !self.windows.has(id) && self.circles.hosts.contains(id) {
                self.stop_circle(id, Cause::Closed.into());
            }
        }
    }

    /// A death stops every circle of `peer` at once. One that has left in order may have done its
    /// part of what is under way, and stops only what turns out to need it.
    pub(super) fn lose_partner(&mut self, peer: Rank, error: &Error, exit: Exit) {
        for id in self.circles.hosts.ids() {
            let Some(Host { circle, .. }) = self.circles.hosts.get_mut(id) else {
                continue;
            };
            let is_fatal = exit == Exit::Died || (exit == Exit::Left && id == self.circles.last);
            if is_fatal && circle.group().contains(peer) {
                circle.obstruct(0, error.clone());
            }
            circle.on_gone(peer, error);
            self.advance_circle(id);
        }
    }
}
