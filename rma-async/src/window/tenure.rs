//! What the public types of a window hold, and how the engine's prizes become those.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::ops::OpId;

use super::Handover;
use crate::batch::send_held_in_job;
use crate::engine::{Begun, Ending, Found, Handle, OWN_EPOCH, Outcome, Prize, State};
use crate::memory::Chunk;
use crate::operation::Entry;
use crate::{Buf, Failed, Operation, Remote};

/// The window itself. There is one at a time, held by the program or by an operation.
pub(super) struct Tenure<T> {
    claim: Claim,
    pub(super) home: Chunk,
    element: PhantomData<fn() -> T>,
}

/// Drops the window, unless its handle has been taken.
struct Claim(Option<Arc<Handle>>, u64);

/// A type that holds the tenure, and so says what state the window is in.
pub(super) trait Keeper<T> {
    fn keep(tenure: Tenure<T>) -> Self;
}

impl<T: Pod> Tenure<T> {
    #[inline(always)]
    pub(super) fn handle(&self) -> &Arc<Handle> {
        self.claim.0.as_ref().expect("it is taken only with the window")
    }

    #[inline(always)]
    pub(super) fn id(&self) -> u64 {
        self.claim.1
    }

    pub(super) fn len(&self) -> usize {
        self.home.len() / size_of::<T>()
    }

    #[inline]
    pub(super) fn target(&self, rank: usize) -> Operation<Remote<T>> {
        target(self.handle(), self.id(), OWN_EPOCH, rank)
    }

    /// The caller gives the window to the engine.
    #[inline(always)]
    pub(super) fn into_parts(self) -> (Arc<Handle>, u64, Chunk) {
        let Self { mut claim, home, .. } = self;
        (claim.0.take().expect("it is taken only with the window"), claim.1, home)
    }

    /// Gives the window to an operation that gives it back, in the state `K`.
    #[inline(always)]
    pub(super) fn lend<K: Keeper<T>>(
        self,
        start: impl FnOnce(&mut State, u64, Chunk) -> OpId,
    ) -> Handover<K, T> {
        let (handle, window, home) = self.into_parts();
        let id = locked(&handle, |state| start(state, window, home));
        Operation::waiting(Entry::with(handle, id), regain)
    }
}

impl Drop for Claim {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(handle) = &self.0 {
            send_held_in_job(handle);
            handle.lock().drop_window(self.1, Ending::of_drop());
        }
    }
}

#[inline(always)]
pub(super) fn locked<R>(handle: &Handle, call: impl FnOnce(&mut State) -> R) -> R {
    let mut state = handle.lock();
    let result = call(&mut state);
    state.unlock();
    result
}

#[inline(always)]
pub(super) fn regain<T: Pod, K: Keeper<T>>(
    outcome: Outcome,
    handle: &Arc<Handle>,
) -> Result<K, Failed<Buf<T>>> {
    let Found::Prize(Prize::Window(id, home)) = outcome.found else {
        return Err(outcome.into_revoked(handle).err().expect("one that succeeds has the window"));
    };
    Ok(K::keep(Tenure { claim: Claim(Some(handle.clone()), id), home, element: PhantomData }))
}

/// What a call gives that may need no entry in the operation table.
pub(super) trait Won: Sized {
    /// `None` is a try that has found the lock taken.
    fn from_prize(prize: Option<Prize>, handle: &Arc<Handle>) -> Self;
}

#[inline(always)]
pub(super) fn begin<R: Won>(
    handle: &Arc<Handle>,
    start: impl FnOnce(&mut State) -> Begun<Prize>,
) -> Operation<R> {
    match locked(handle, start) {
        Begun::Done(Ok(prize)) => Operation::ready(R::from_prize(Some(prize), handle)),
        Begun::Done(Err(error)) => Operation::refused(error),
        Begun::Waiting(id) => Operation::waiting(Entry::new(handle, id), |outcome, handle| {
            outcome.result.map(|()| R::from_prize(outcome.found.into_prize(), handle))
        }),
    }
}

/// The future of a release.
#[inline(always)]
pub(super) fn ending(
    handle: &Arc<Handle>,
    how: Ending,
    start: impl FnOnce(&mut State) -> Begun<()>,
) -> Operation<()> {
    match locked(handle, start) {
        Begun::Done(Ok(())) => Operation::ready(()),
        Begun::Done(Err(error)) if how == Ending::Explicit => {
            Operation::failed(Entry::failed(handle, None, &error), error)
        }
        // The guard has outlived its world, and the program has asked for nothing.
        Begun::Done(Err(error)) => Operation::refused(error),
        Begun::Waiting(id) => Operation::waiting(Entry::new(handle, id), Outcome::into_result),
    }
}

impl<T: Pod> Won for Remote<T> {
    #[inline(always)]
    fn from_prize(prize: Option<Prize>, handle: &Arc<Handle>) -> Self {
        let Some(Prize::Pass(pass)) = prize else { unreachable!("a target gives a pass") };
        Self::whole(handle.clone(), pass)
    }
}

#[inline(always)]
fn target<T: Pod>(
    handle: &Arc<Handle>,
    window: u64,
    epoch: u32,
    rank: usize,
) -> Operation<Remote<T>> {
    match handle.member(rank) {
        Ok(peer) => begin(handle, |state| state.start_target(window, epoch, peer)),
        Err(error) => Operation::refused(error),
    }
}

/// An access epoch or a lock-all, which ends when this is dropped.
pub(super) struct Guard {
    handle: Arc<Handle>,
    window: u64,
    /// `None` once it has been ended.
    epoch: Option<u32>,
}

impl Won for Guard {
    #[inline(always)]
    fn from_prize(prize: Option<Prize>, handle: &Arc<Handle>) -> Self {
        let Some(Prize::Epoch(window, epoch)) = prize else { unreachable!("it opens an epoch") };
        Self { handle: handle.clone(), window, epoch: Some(epoch) }
    }
}

impl Guard {
    pub(super) fn target<T: Pod>(&self, rank: usize) -> Operation<Remote<T>> {
        target(&self.handle, self.window, self.epoch.expect("only its end takes it"), rank)
    }

    /// Undoes the start of an epoch that the program has never seen.
    pub(super) fn give_back(mut self) {
        if let Some(epoch) = self.epoch.take() {
            self.handle.lock().give_back_epoch(self.window, epoch);
        }
    }

    #[inline]
    pub(super) fn end(&mut self, how: Ending) -> Operation<()> {
        let Some(epoch) = self.epoch.take() else { return Operation::ready(()) };
        send_held_in_job(&self.handle);
        ending(&self.handle, how, |state| state.end_epoch(self.window, epoch, how))
    }
}

impl Drop for Guard {
    #[inline(always)]
    fn drop(&mut self) {
        if self.epoch.is_some() {
            drop(self.end(Ending::of_drop()));
        }
    }
}
