//! Prepares one call of a collective: its intent, its schedule and its memory.

use std::task::Poll;

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::collective::{Area, Intent, Kind, Planner, Schedule};
use rma_core::element::Element;
use rma_core::error::{Error, Result};

use super::reducer::{Reducer, folds_of};
use crate::engine::collective::{Buffers, Met};
use crate::engine::driver::Outcome;
use crate::finish::{self, Finish, Wait};
use crate::memory::{Fill, Raw};
use crate::operation::Entry;
use crate::{Buf, Failed, Operation, Source, Transfer, World};

/// A call that has failed still takes its turn, so that the other ranks fail too, and it gives its buffer back.
pub(super) struct Call<'a> {
    world: &'a World,
    pub(super) intent: Intent,
    buffers: Buffers,
    /// The first error, or the schedule once there is one.
    schedule: Result<Schedule>,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub(super) fn new<T: Pod>(world: &'a World, kind: Kind, len: usize) -> Self {
        let intent = Intent::new(kind, Element::of::<T>(), len);
        Self { world, intent, buffers: Buffers::default(), schedule: Ok(Schedule::default()) }
    }

    /// Fails the call with the error of `result`, unless it has failed already.
    #[inline(always)]
    pub(super) fn check<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.fail(error)).ok()
    }

    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        if self.schedule.is_ok() {
            self.schedule = Err(error);
        }
    }

    /// Gives the place of `root`. A root that does not exist fails the call, which then names the first rank.
    #[inline(always)]
    pub(super) fn root(&mut self, root: usize) -> Rank {
        let place = self.check(self.world.handle().member(root)).map_or(0, |_| root as Rank);
        self.intent = self.intent.rooted(place);
        place
    }

    #[inline(always)]
    pub(super) fn set(&mut self, area: Area, memory: Raw) {
        self.buffers.set(area, memory);
    }

    /// Makes `Data` a copy of `elements`.
    #[inline(always)]
    pub(super) fn copy<T: Pod>(&mut self, elements: &[T]) {
        if let Some(data) =
            self.check(self.world.handle().heap.copy_of(bytemuck::cast_slice(elements)))
        {
            self.set(Area::Data, data);
        }
    }

    /// The memory of `area`, unless the call has failed.
    #[inline(always)]
    pub(super) fn area(&mut self, area: Area) -> Option<&mut Raw> {
        self.buffers.get(area).filter(|_| self.schedule.is_ok())
    }

    #[inline(always)]
    pub(super) fn reduce_by<T>(&mut self, how: &impl Reducer<T>) {
        (self.buffers.builtin, self.buffers.custom) = folds_of(how);
        self.intent = self.intent.by(self.buffers.builtin.map(|(code, _)| code));
    }

    /// Makes the schedule, and allocates what memory it lacks. `Data` gets its inputs from `ours`.
    #[inline(always)]
    pub(super) fn plan(&mut self, ours: &[u8], plan: impl FnOnce(Planner) -> Schedule) {
        if self.schedule.is_ok() {
            let folds_apart = self.buffers.custom.is_some();
            let schedule = plan(Planner::new(&self.world.handle().group, folds_apart));
            self.schedule = self.provide(&schedule, ours).map(|()| schedule);
        }
    }

    /// As `plan`, where the inputs come from `out`, which then gets the result.
    pub(super) fn plan_from(&mut self, out: Raw, plan: impl FnOnce(Planner) -> Schedule) {
        self.plan(&out.gather(0..out.len()), plan);
        self.set(Area::Out, out);
    }

    #[inline(always)]
    fn provide(&mut self, schedule: &Schedule, ours: &[u8]) -> Result<()> {
        for area in [Area::Data, Area::Scratch] {
            let len = schedule.len_of(area);
            if self.buffers.get(area).is_none() && (len > 0 || area == Area::Data) {
                self.set(area, self.world.handle().heap.allocate(len, Fill::Anything)?);
            }
        }
        let data = self.buffers.get(Area::Data).expect("it has just been allocated");
        // With no `ours`, the contribution is in its place already.
        for (bytes, at) in schedule.inputs.iter().filter(|_| !ours.is_empty()) {
            data.write(*at, &ours[bytes.clone()]);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn start<T, E>(self, finish: Finish<T, E>) -> Operation<T, E> {
        let Self { world, intent, buffers, schedule } = self;
        let (context, steps) = (world.handle().context, schedule.map(|schedule| schedule.steps));
        let id = (world.handle()).locked(|driver| {
            driver.collectives().start_collective(context, intent, steps, buffers)
        });
        let entry = Entry::new(world.handle(), id);
        Operation::waiting(entry, finish).into_collective()
    }

    #[inline(always)]
    pub(super) fn start_for_buffer<B: Source>(self) -> Transfer<B> {
        self.start(buffer)
    }

    pub(super) fn start_for_new<T: Pod>(self) -> Operation<Buf<T>> {
        self.start(|wait| buffer(wait).map_err(Into::into))
    }

    #[inline(always)]
    pub(super) fn start_for_value<T: Pod>(self) -> Operation<T> {
        self.start(|wait| buffer::<Buf<T>>(wait).map(|buffer| Ok(buffer?[0])))
    }

    /// The root gets a new buffer, and the other ranks `None`.
    pub(super) fn start_for_root<T: Pod>(self, root: usize) -> Operation<Option<Buf<T>>> {
        match root == self.world.rank() {
            true => self.start(|wait| buffer(wait).map(|buffer| Ok(Some(buffer?)))),
            false => self.start(|wait| wait.map(|Met, _| None)),
        }
    }
}

#[inline(always)]
fn buffer<B: Source>(wait: Wait<'_, '_>) -> Poll<Result<B, Failed<B>>> {
    wait.then(|outcome: Outcome<Met>, _| finish::with_buffer(outcome).map(|(Met, buffer)| buffer))
}
