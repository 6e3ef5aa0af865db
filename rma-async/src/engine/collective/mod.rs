//! Runs the [collective contexts](rma_core::collective) of worlds and windows: queues their collectives,
//! sends their headers, and [exchanges](exchange) their data.
//!
//! A context is made when its rank enters the collective that founds it, and so before any header for it
//! can come. A context that is not known has therefore been left.

mod buffers;
mod exchange;
mod recall;
mod runner;
mod worlds;

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::collective::{Context, Intent, Kind, Step, SyncKind, derive};
use rma_core::error::{Cause, Error, Result};
use rma_core::fault::Fault;
use rma_core::group::Group;
use rma_core::ids::IdMap;
use rma_core::ops::OpId;
use slab::Slab;

pub(crate) use buffers::{Buffers, CustomFold};
pub(crate) use exchange::Merging;
pub(crate) use runner::Collective;
use runner::Runner;

use crate::engine::base::{
    Base, Errors, FlushOf, Handler, Op, OperationKind, Part, Pending, PerLink, Service, Spin,
    Upcall,
};
use crate::engine::group::GroupState;
use crate::engine::message::{MessageState, Messages};
use crate::engine::region::RegionState;
use crate::engine::rma::RmaState;
use crate::memory::Raw;

const MOST_RUINS: usize = 4096;

pub(crate) struct CollectiveState {
    requests: Requests,
    runners: IdMap<Runner>,
    /// The faults of contexts that a loss had stopped before they were left, so that the lost rank keeps the blame.
    ruins: BTreeMap<u64, Fault>,
    /// The context of the one barrier with which the job closes.
    pub(crate) last: u64,
    /// For each peer, the contexts with a header that waits to go to it.
    headers: PerLink<VecDeque<u64>>,
    /// The local steps that must not run under the lock.
    mergings: VecDeque<Box<Merging>>,
}

#[derive(Default)]
pub(crate) struct Requests(Slab<CollectiveRequest>);

impl Requests {
    #[inline(always)]
    fn start(&mut self, base: &mut Base, request: CollectiveRequest, errors: Errors) -> OpId {
        let op =
            Op::new(Service::Collective, self.0.insert(request), OperationKind::Collective, None);
        base.ops.insert(Op { errors, ..op })
    }
}

enum CollectiveRequest {
    /// A split also names the world that it founds, until the future takes that.
    Run { context: u64, founds: Option<u64> },
    /// Tells `peer` that we have left a split world, first by a flush and then by a frame.
    Leave { world: u64, peer: Rank, is_flushed: bool },
}

/// The result of a collective, beside its buffer.
pub(crate) struct Met;

/// The result of a split: the number of the new world.
pub(crate) struct NewWorld(pub(crate) u64);

pub(crate) struct Collectives<'a> {
    pub(crate) base: &'a mut Base,
    pub(crate) regions: &'a mut RegionState,
    pub(crate) rma: &'a mut RmaState,
    pub(crate) groups: &'a mut GroupState,
    pub(crate) messages: &'a mut MessageState,
    pub(crate) own: &'a mut CollectiveState,
}

impl CollectiveState {
    pub(crate) fn new(job: u64, group: &Arc<Group>) -> Self {
        let (requests, runners, ruins, headers, mergings) = Default::default();
        let mut new = Self { requests, runners, ruins, last: !job, headers, mergings };
        new.found(job, group.clone(), true);
        new.found(!job, group.clone(), false);
        new
    }

    /// A close stops the context if it `is_world`, and otherwise leaves it to its owner.
    pub(crate) fn found(&mut self, id: u64, group: Arc<Group>, is_world: bool) {
        self.runners.insert(id, Runner::new(Context::new(id, group), is_world));
    }

    #[inline(always)]
    fn runner(&mut self, id: u64) -> &mut Runner {
        self.runners.get_mut(id).expect("a context lasts while it is used")
    }

    pub(crate) fn group(&mut self, id: u64) -> Arc<Group> {
        self.runner(id).context.group().clone()
    }

    /// The context that the next collective of `parent` founds, if it founds one. The job's own number is random, so
    /// two of these are as unlikely to be equal as two generations are.
    pub(crate) fn next_child(&mut self, parent: u64) -> u64 {
        derive(parent, self.runner(parent).entered)
    }

    /// The program has dropped the future of a collective, which goes on. If it called that again, it would be
    /// one ahead of the other ranks. So its next collective fails, on every rank.
    pub(crate) fn on_cancelled(&mut self, id: u64, dropped: OpId, rank: Rank) {
        let runner = self.runner(id);
        // With `future = world.barrier()`, the retry has been entered before the drop.
        match runner.queued_retry(dropped) {
            Some(next) if next.steps.is_ok() => next.steps = Err(Cause::Cancelled { rank }.into()),
            Some(_) => {}
            None => runner.is_cancelled = true,
        }
    }

    /// The error with which the next collective must fail, if one was cancelled.
    #[inline]
    pub(crate) fn take_cancellation(&mut self, id: u64, rank: Rank) -> Option<Error> {
        take(&mut self.runner(id).is_cancelled).then(|| Cause::Cancelled { rank }.into())
    }

    /// This rank is going down, and sends no more headers.
    pub(crate) fn obstruct_all(&mut self, error: &Error) {
        self.runners
            .ids()
            .into_iter()
            .for_each(|id| self.runner(id).context.obstruct(0, error.clone()));
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.runners.values().all(Runner::is_idle)
    }

    /// What this `rank` tells those who still count on it in a context, or in its window.
    pub(crate) fn why_left(&self, id: u64, rank: Rank) -> Fault {
        let obstacle = self.runners.get(id).and_then(|runner| runner.context.obstacle());
        let known =
            obstacle.map(|error| Fault::of(error, rank)).or_else(|| self.ruins.get(&id).copied());
        known.unwrap_or_else(|| Fault::of(&Cause::Left { rank }.into(), rank))
    }

    fn remove(&mut self, id: u64, rank: Rank) {
        let fault = self.why_left(id, rank);
        if fault.is_loss() {
            if self.ruins.len() == MOST_RUINS {
                self.ruins.pop_first();
            }
            self.ruins.insert(id, fault);
        }
        self.runners.remove(id);
    }

    /// What the collective `id` waits for, or with `None` the one that is under way in `context`.
    pub(crate) fn inspect(
        &self,
        context: u64,
        id: Option<OpId>,
        pending: &mut Pending,
    ) -> &'static str {
        let runner =
            self.runners.get(context).filter(|runner| id.is_none() || runner.current == id);
        let Some(runner) = runner.filter(|runner| runner.current.is_some()) else {
            return "earlier collectives and operations to end";
        };
        let awaited = runner.context.awaited();
        pending.peer = awaited.or(runner.away.first().map(|away| away.partner));
        pending.size =
            runner.buffers.len() + runner.away.iter().map(|away| away.len_of_data()).sum::<usize>();
        if awaited.is_some() {
            "the peer, or a rank that it waits for, to enter it"
        } else {
            "its data"
        }
    }
}

impl Collectives<'_> {
    fn messages(&mut self) -> Messages<'_> {
        Messages {
            base: self.base,
            regions: self.regions,
            rma: self.rma,
            groups: self.groups,
            own: self.messages,
        }
    }

    #[inline(always)]
    fn request(&mut self, id: OpId) -> &mut CollectiveRequest {
        &mut self.own.requests.0[self.base.key(id)]
    }

    fn start(&mut self, request: CollectiveRequest, errors: Errors) -> OpId {
        self.own.requests.start(self.base, request, errors)
    }

    /// A rank that has failed at the call has an error for its `steps`, and still takes its turn.
    #[inline(always)]
    pub(crate) fn start_collective(
        &mut self,
        context: u64,
        intent: Intent,
        steps: Result<Vec<Step>>,
        buffers: Buffers,
    ) -> OpId {
        if let Err(error) = self.base.check_running() {
            let id = self.start(CollectiveRequest::Run { context, founds: None }, Errors::Deferred);
            self.end(id, buffers, Err(error));
            return id;
        }
        let founds = intent.is(Kind::Split).then(|| self.found_world(context));
        let steps = self.own.take_cancellation(context, self.base.rank).map_or(steps, Err);
        self.enter_new(
            context,
            intent,
            steps,
            buffers,
            #[inline(always)]
            |base, requests| {
                requests.start(base, CollectiveRequest::Run { context, founds }, Errors::Deferred)
            },
        )
    }

    /// A barrier first waits for the one-sided operations that have no future.
    #[inline(always)]
    pub(crate) fn start_barrier(&mut self, context: u64) -> OpId {
        let intent = Intent::sync(SyncKind::Barrier);
        let is_flushed = self.base.is_flushed(FlushOf::Dropped) && self.base.other_lanes == 0;
        if is_flushed || self.base.refusal.is_some() {
            return self.start_collective(context, intent, Ok(Vec::new()), Buffers::default());
        }
        let id = self.start(CollectiveRequest::Run { context, founds: None }, Errors::Deferred);
        let failed = self.own.take_cancellation(context, self.base.rank);
        self.enter_after_flush(context, Collective::new(id, intent, failed), FlushOf::Dropped);
        id
    }

    /// Spins for the headers that end the program's collective `id`. If they come, the operation is freed and its buffer returned.
    #[inline(always)]
    pub(crate) fn express_run(&mut self, id: OpId, spin: &mut Spin<'_>) -> Option<Option<Raw>> {
        self.base.is_express(id).then_some(())?;
        let CollectiveRequest::Run { context, .. } = *self.request(id) else { return None };
        self.express(context, id, spin).then_some(())?;
        self.own.requests.0.remove(self.base.key(id));
        self.base.ops.vacate(id);
        Some(self.own.runner(context).buffers.finish(self.base))
    }

    /// A collective has ended. Another service's operation hears of it by an upcall.
    fn end(&mut self, id: OpId, mut buffers: Buffers, result: Result<()>) {
        if self.base.ops[id].service != Service::Collective {
            return self.base.upcall(Upcall::Met(id, result));
        }
        if let (CollectiveRequest::Run { founds, .. }, Err(error)) = (self.request(id), &result)
            && let Some(world) = founds.take()
        {
            self.drop_world(world, Some(error.clone()));
        }
        self.base.ops[id].buffer = buffers.finish(self.base);
        self.base.complete(id, result);
    }

    pub(crate) fn take_world(&mut self, id: OpId) -> Option<NewWorld> {
        if let CollectiveRequest::Run { founds, .. } = self.request(id) {
            founds.take().map(NewWorld)
        } else {
            None
        }
    }
}

impl Handler for Collectives<'_> {
    fn fail(&mut self, id: OpId, error: Error) {
        self.base.complete(id, Err(error));
    }

    fn recall(&mut self, id: OpId) -> Option<OpId> {
        let CollectiveRequest::Run { context, .. } = *self.request(id) else { return None };
        self.recall_buffers(context, id)
    }

    fn on_part(&mut self, id: OpId, part: &mut Part) {
        match *self.request(id) {
            CollectiveRequest::Run { context, .. } if part.op.kind == OperationKind::Flush => {
                self.on_flushed(context, id)
            }
            CollectiveRequest::Run { context, .. } => self.on_exchange_part(context, part),
            CollectiveRequest::Leave { world, peer, is_flushed } => {
                self.advance_leave(id, world, peer, is_flushed)
            }
        }
    }

    fn release(&mut self, key: usize) {
        if let CollectiveRequest::Run { founds: Some(world), .. } = self.own.requests.0.remove(key)
        {
            self.drop_world(world, None);
        }
    }

    fn inspect(&mut self, id: OpId, pending: &mut Pending) -> Option<&'static str> {
        let CollectiveRequest::Run { context, .. } = *self.request(id) else { return None };
        Some(self.own.inspect(context, Some(id), pending))
    }
}
