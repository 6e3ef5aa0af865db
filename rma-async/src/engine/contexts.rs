//! Runs the [collective contexts](rma_core::context) of worlds and windows: queues their collectives, and carries their headers.
//!
//! A collective context is made as its rank enters the collective that founds it, and so before any header for it
//! can come. One that is not known has therefore been left.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rma_core::Rank;
use rma_core::collective::{Call, Kind, SyncKind};
use rma_core::context::{Context, Next};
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

pub(super) struct Contexts {
    hosts: IdMap<Host>,
    /// Why those were left that a loss had stopped, so that the blame stays with the lost rank.
    ruins: BTreeMap<u64, Fault>,
    /// The collective context for the one barrier with which the job closes.
    pub(super) last: u64,
}

pub(super) struct Host {
    pub(super) context: Context,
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
        self.queue.is_empty() && !self.is_left && self.context.obstacle().is_none()
    }

    /// If so, and it has succeeded, lets the caller finish its operation.
    #[inline(always)]
    pub(super) fn end_if_last(&mut self) -> bool {
        self.is_last() && !self.context.has_failed() && self.current.take().is_some()
    }

    /// Sends the headers that can go at once, and gives the step after those.
    #[inline(always)]
    pub(super) fn next_action(
        &mut self,
        links: &mut RankMap<Box<Link>>,
        transports: &mut [Box<dyn Transport>],
    ) -> Option<Next> {
        loop {
            let step = self.context.next_action();
            let Some(Next::Write(peer)) = step else { return step };
            if !self.send_header(
                peer,
                #[inline(always)]
                |header, data| try_transmit(links, transports, peer, header.into(), data),
            ) {
                return step;
            }
        }
    }

    /// Has `transmit` send the header that is due to `peer`. Tells whether none is due any more.
    #[inline(always)]
    fn send_header(
        &mut self,
        peer: Rank,
        transmit: impl FnOnce(wire::CollectiveHeader, &[u8]) -> bool,
    ) -> bool {
        let Some((header, bytes)) = self.context.header(peer) else { return true };
        let data = self.buffers.data.as_ref().map_or(&[][..], |data| &data.bytes()[bytes]);
        let is_sent = transmit(header, data);
        if is_sent {
            self.context.on_sent();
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

fn barrier_op(context: u64) -> Op {
    Op::new(Work::Collective { context, sequel: Sequel::Nothing }, None, None)
}

impl Contexts {
    pub(super) fn new(job: u64, group: &Arc<Group>) -> Self {
        let mut new = Self { hosts: IdMap::default(), ruins: BTreeMap::new(), last: !job };
        new.found(job, group.clone());
        new.found(!job, group.clone());
        new
    }

    pub(super) fn found(&mut self, id: u64, group: Arc<Group>) {
        let (entered, current, buffers, exchange, queue, is_cancelled, is_left) =
            Default::default();
        let context = Context::new(id, group);
        self.hosts.insert(
            id,
            Host { context, entered, current, buffers, exchange, queue, is_cancelled, is_left },
        );
    }

    #[inline(always)]
    pub(super) fn host(&mut self, id: u64) -> &mut Host {
        self.hosts.get_mut(id).expect("a collective context lasts while it is used")
    }

    pub(super) fn context(&mut self, id: u64) -> &mut Context {
        &mut self.host(id).context
    }

    /// The collective context that the next collective of `parent` founds, if it founds one.
    pub(super) fn next_child(&mut self, parent: u64) -> u64 {
        derive(parent, self.host(parent).entered)
    }

    /// This rank is going down, and writes no more headers.
    pub(super) fn obstruct_all(&mut self, error: &Error) {
        self.hosts.ids().into_iter().for_each(|id| self.context(id).obstruct(0, error.clone()));
    }

    pub(super) fn are_idle(&self) -> bool {
        self.hosts.values().all(|host| host.current.is_none() && host.queue.is_empty())
    }
}

impl State {
    pub(crate) fn start_collective(
        &mut self,
        context: u64,
        call: Call,
        buffers: Buffers,
        failed: Option<Error>,
    ) -> OpId {
        let child = matches!(call.kind, Kind::Split).then(|| self.contexts.next_child(context));
        let mut op = Op::new(
            Work::Collective { context, sequel: child.map_or(Sequel::Nothing, Sequel::Split) },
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
            self.contexts.found(child, unknown.clone());
            self.worlds.found(child, unknown);
        }
        let (id, failed) = (self.ops.insert(op), self.take_cancellation(context).or(failed));
        self.enter_context(context, Collective { buffers, ..Collective::new(id, call, failed) });
        id
    }

    /// The program has stopped awaiting a collective, which goes on. It may now call that again, and
    /// so be one ahead of the other ranks. To make that known, its next collective fails.
    pub(crate) fn on_collective_cancelled(&mut self, context: u64) {
        self.contexts.host(context).is_cancelled = true;
    }

    #[inline(always)]
    pub(super) fn take_cancellation(&mut self, context: u64) -> Option<Error> {
        std::mem::take(&mut self.contexts.host(context).is_cancelled)
            .then(|| Cause::Cancelled { rank: self.rank }.into())
    }

    /// It waits first for the one-sided operations that the program has no future for.
    pub(crate) fn start_barrier(&mut self, context: u64) -> OpId {
        if let Err(error) = self.check_running() {
            return self.fail(barrier_op(context), error);
        }
        let failed = self.take_cancellation(context);
        if failed.is_none() && self.dropped.is_idle() && self.other_lanes == 0 {
            return self.enter_barrier(context, SyncKind::Barrier);
        }
        let (id, flush) = (self.ops.insert(barrier_op(context)), self.flush(FlushOf::Dropped));
        self.adopt(id, flush);
        self.enter_context(
            context,
            Collective::new(id, Call::sync(SyncKind::Barrier), failed).after_flush(),
        );
        id
    }

    pub(super) fn enter_barrier(&mut self, context: u64, kind: SyncKind) -> OpId {
        self.enter_kind(context, kind, |state| state.ops.insert(barrier_op(context)))
    }

    pub(super) fn on_collective_flushed(&mut self, context: u64, id: OpId) {
        let mut queue = self.contexts.host(context).queue.iter_mut();
        queue.find(|this| this.id == id).expect("it waits for its flush").awaits_flush = false;
        self.advance_context(context);
    }

    pub(super) fn enter_context(&mut self, context: u64, collective: Collective) {
        let host = self.contexts.host(context);
        host.queue.push_back(collective);
        host.entered += 1;
        if host.entered == 1 {
            // All are dialled at once. One that cannot be fails the meeting with it.
            for partner in host.context.partners().collect::<Vec<_>>() {
                let _ = self.connect(partner);
            }
        }
        self.advance_context(context);
    }

    /// The same for a rank that has not failed and has no data, which mostly need not queue. Its
    /// operation is entered while its first header travels.
    #[inline(always)]
    pub(super) fn enter_kind(
        &mut self,
        context: u64,
        kind: SyncKind,
        enter: impl FnOnce(&mut Self) -> OpId,
    ) -> OpId {
        let host = self.contexts.host(context);
        if host.entered == 0 || host.current.is_some() || !host.queue.is_empty() {
            let id = enter(self);
            self.enter_context(context, Collective::new(id, Call::sync(kind), None));
            return id;
        }
        (host.entered, host.current) = (host.entered + 1, Some(self.ops.next_id()));
        host.context.begin(Call::sync(kind), None);
        let step = host.next_action(&mut self.links, &mut self.transports);
        let id = enter(self);
        if step.is_some() {
            self.take_steps(context, step);
        }
        id
    }

    #[inline(never)]
    pub(super) fn take_steps(&mut self, id: u64, first: Option<Next>) {
        if self.take_step(id, first) {
            self.advance_context(id);
        }
    }

    pub(super) fn advance_context(&mut self, id: u64) {
        while let Some(host) = self.contexts.hosts.get_mut(id) {
            let step = host.next_action(&mut self.links, &mut self.transports);
            if !self.take_step(id, step) {
                return;
            }
        }
    }

    /// Tells whether there may be more to do.
    #[inline(always)]
    fn take_step(&mut self, id: u64, step: Option<Next>) -> bool {
        let host = self.contexts.host(id);
        let Some(Next::End) = step else { return self.take_rare_step(id, step) };
        let (ended, result) =
            (host.current.take().expect("it has begun"), host.context.take_result());
        let is_last = host.is_last();
        match self.ops[ended].work {
            Work::Window(_) => self.on_window_met(ended, result),
            _ => self.end_collective(id, ended, result),
        }
        self.nudge_close();
        !is_last
    }

    #[inline(never)]
    fn take_rare_step(&mut self, id: u64, step: Option<Next>) -> bool {
        let host = self.contexts.host(id);
        match step {
            Some(Next::Write(partner)) => self.queue_header(id, partner),
            Some(Next::Exchange) => self.exchange(id),
            Some(Next::Tell(peer)) => {
                let news = host.context.news();
                self.links.contains(peer).then(|| self.post(peer, news));
            }
            _ if host.current.is_some() => return false,
            _ if host.is_left && host.queue.is_empty() => self.remove_context(id),
            _ => {
                let Some(next) = host.queue.pop_front_if(|next| !next.awaits_flush) else {
                    return false;
                };
                (host.current, host.buffers) = (Some(next.id), next.buffers);
                host.context.begin(next.call, next.failed);
            }
        }
        true
    }

    fn queue_header(&mut self, context: u64, partner: Rank) {
        match self.connect(partner).and_then(|link| link.check_alive().map(|()| link)) {
            Ok(link) => {
                link.outbox.headers.push_back(context);
                self.stir(partner);
            }
            Err(error) => self.contexts.context(context).on_gone(partner, &error),
        }
    }

    pub(super) fn pump_headers(&mut self, peer: Rank) -> std::result::Result<(), Busy> {
        loop {
            let link = self.links.get_mut(peer).expect("the peer has a link");
            let Some(&id) = link.outbox.headers.front() else { return Ok(()) };
            let via = &mut *self.transports[link.transport];
            let transmit = |header: wire::CollectiveHeader, data: &[u8]| {
                link.outbox.transmit(via, peer, header.into(), data).is_ok()
            };
            // The collective context may have stopped meanwhile.
            if self.contexts.hosts.get_mut(id).is_some_and(|host| !host.send_header(peer, transmit))
            {
                return Err(Busy);
            }
            link.outbox.headers.pop_front();
            self.advance_context(id);
        }
    }

    #[inline(never)]
    fn end_collective(&mut self, context: u64, id: OpId, result: Result<()>) {
        let Buffers { data, scratch } = std::mem::take(&mut self.contexts.host(context).buffers);
        self.free(scratch);
        match self.ops[id].work {
            _ if context == self.contexts.last => {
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
    pub(super) fn on_header(
        &mut self,
        peer: Rank,
        header: wire::CollectiveHeader,
        data: &[u8],
    ) -> std::result::Result<(), Violation> {
        let context = header.context;
        match self.contexts.hosts.get_mut(context) {
            Some(host) => host.context.on_header(peer, header, data)?,
            None => {
                self.post(peer, wire::Broken { context, first: 0, fault: self.why_left(context) })
            }
        }
        self.advance_context(context);
        Ok(())
    }

    pub(super) fn on_broken(&mut self, peer: Rank, broken: wire::Broken) {
        // Closing must blame the rank that was lost, and not those that have failed to close since.
        if broken.fault.is_loss() {
            self.contexts.context(self.contexts.last).obstruct(0, broken.fault.error(peer));
            self.advance_context(self.contexts.last);
        }
        if let Some(host) = self.contexts.hosts.get_mut(broken.context) {
            host.context.on_broken(peer, broken);
            self.advance_context(broken.context);
        }
    }

    /// What the collective `id` [waits for](super::inspect), or else the one that is under way.
    pub(super) fn inspect_collective(
        &self,
        context: u64,
        id: Option<OpId>,
        pending: &mut Pending,
    ) -> &'static str {
        let host =
            self.contexts.hosts.get(context).filter(|host| id.is_none() || host.current == id);
        let Some((host, (partner, is_awaited))) =
            host.and_then(|host| Some((host, host.context.meeting()?)))
        else {
            return "earlier collectives and operations to end";
        };
        pending.peer = Some(partner);
        host.buffers.data.as_ref().inspect(|data| pending.size = data.len());
        if is_awaited { "the peer, or a rank that it waits for, to enter it" } else { "its data" }
    }

    /// What to tell those who still count on us in a collective context, or in its window.
    pub(super) fn why_left(&self, id: u64) -> Fault {
        let obstacle = self.contexts.hosts.get(id).and_then(|host| host.context.obstacle());
        let known = obstacle.map(|error| Fault::of(error, self.rank));
        let left = || Fault::of(&Cause::Left { rank: self.rank }.into(), self.rank);
        known.or_else(|| self.contexts.ruins.get(&id).copied()).unwrap_or_else(left)
    }

    /// The collectives that this rank has entered go on, and later ones fail with `error`.
    pub(super) fn stop_context(&mut self, id: u64, error: Error) {
        let host = self.contexts.host(id);
        host.context.obstruct(host.entered, error);
        self.advance_context(id);
    }

    pub(super) fn leave_context(&mut self, id: u64) {
        self.contexts.host(id).is_left = true;
        self.stop_context(id, Cause::Left { rank: self.rank }.into());
    }

    fn remove_context(&mut self, id: u64) {
        let fault = self.why_left(id);
        if fault.is_loss() {
            if self.contexts.ruins.len() == MOST_RUINS {
                self.contexts.ruins.pop_first();
            }
            self.contexts.ruins.insert(id, fault);
        }
        self.contexts.hosts.remove(id);
    }

    /// This rank is closing, and enters no more collectives in any world.
    pub(super) fn stop_collectives(&mut self) {
        for id in self.contexts.hosts.ids() {
            if id != self.contexts.last && !self.windows.has(id) && self.contexts.hosts.contains(id)
            {
                self.stop_context(id, Cause::Closed.into());
            }
        }
    }

    /// A death stops every collective context of `peer` at once. One that has left in order may have done its
    /// part of what is under way, and stops only what turns out to need it.
    pub(super) fn lose_partner(&mut self, peer: Rank, error: &Error, exit: Exit) {
        for id in self.contexts.hosts.ids() {
            let Some(Host { context, .. }) = self.contexts.hosts.get_mut(id) else {
                continue;
            };
            let is_fatal = exit == Exit::Died || (exit == Exit::Left && id == self.contexts.last);
            if is_fatal && context.group().contains(peer) {
                context.obstruct(0, error.clone());
            }
            context.on_gone(peer, error);
            self.advance_context(id);
        }
    }
}
