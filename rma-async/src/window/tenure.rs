//! What the public types of a window hold, and how the engine's prizes become those.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::ops::OpId;

use super::Handover;
use crate::engine::{Begun, Found, Handle, OWN_EPOCH, Outcome, Prize, State};
use crate::memory::Chunk;
use crate::operation::Entry;
use crate::{Buf, Failed, Operation, Remote};

/// The window itself. There is one at a time, held by the program or by an operation.
pub(super) struct Tenure<T> {
    pub(super) handle: Arc<Handle>,
    pub(super) id: u64,
    pub(super) home: Chunk,
    is_handed_over: bool,
    element: PhantomData<fn() -> T>,
}

/// A type that holds the tenure, and so says what state the window is in.
pub(super) trait Keeper<T> {
    fn keep(tenure: Tenure<T>) -> Self;
}

impl<T: Pod> Tenure<T> {
    pub(super) fn len(&self) -> usize {
        self.home.len() / size_of::<T>()
    }

    pub(super) fn target(&self, rank: usize) -> Operation<Remote<T>> {
        target(&self.handle, self.id, OWN_EPOCH, rank)
    }

    /// Gives the window to the engine, whether or not that starts an operation.
    pub(super) fn hand_over<E>(
        mut self,
        start: impl FnOnce(&mut State, u64) -> Result<OpId, E>,
    ) -> Result<Entry, E> {
        self.is_handed_over = true;
        let id = start(&mut self.handle.lock(), self.id)?;
        Ok(Entry::new(&self.handle, id))
    }

    /// The same for an operation that gives it back, in the state `K`.
    pub(super) fn lend<K: Keeper<T>>(
        self,
        start: impl FnOnce(&mut State, u64) -> OpId,
    ) -> Handover<K, T> {
        let Ok(entry) =
            self.hand_over(|state, id| Ok::<_, std::convert::Infallible>(start(state, id)));
        Operation::waiting(entry, regain)
    }
}

impl<T> Drop for Tenure<T> {
    fn drop(&mut self) {
        if !self.is_handed_over {
            self.handle.lock().drop_window(self.id);
        }
    }
}

pub(super) fn regain<T: Pod, K: Keeper<T>>(
    outcome: Outcome,
    handle: &Arc<Handle>,
) -> Result<K, Failed<Buf<T>>> {
    let Found::Prize(prize) = &outcome.found else {
        return Err(outcome.into_revoked(handle).expect_err("one that succeeds has a prize"));
    };
    let Prize::Window(id) = **prize else { unreachable!("it had the window") };
    let (handle, home) = (handle.clone(), handle.lock().home_of(id));
    Ok(K::keep(Tenure { handle, id, home, is_handed_over: false, element: PhantomData }))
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
    let mut state = handle.lock();
    let begun = start(&mut state);
    state.unlock();
    match begun {
        Begun::Done(prize) => {
            Operation::ready(prize.map(|prize| R::from_prize(Some(prize), handle)))
        }
        Begun::Waiting(id) => Operation::waiting(Entry::new(handle, id), |outcome, handle| {
            outcome.result.map(|()| R::from_prize(outcome.found.into_prize(), handle))
        }),
    }
}

/// The future of a release.
#[inline(always)]
pub(super) fn ending(
    handle: &Arc<Handle>,
    start: impl FnOnce(&mut State) -> Begun<()>,
) -> Operation<()> {
    let mut state = handle.lock();
    let begun = start(&mut state);
    state.unlock();
    match begun {
        Begun::Done(result) => Operation::ready(result),
        Begun::Waiting(id) => Operation::waiting(Entry::new(handle, id), Outcome::into_result),
    }
}

impl<T: Pod> Won for Remote<T> {
    fn from_prize(prize: Option<Prize>, handle: &Arc<Handle>) -> Self {
        let Some(Prize::Pass(pass)) = prize else { unreachable!("a target gives a pass") };
        Self::whole(handle.clone(), pass)
    }
}

fn target<T: Pod>(
    handle: &Arc<Handle>,
    window: u64,
    epoch: u64,
    rank: usize,
) -> Operation<Remote<T>> {
    match handle.member(rank) {
        Ok(peer) => begin(handle, |state| state.start_target(window, epoch, peer)),
        Err(error) => Operation::ready(Err(error)),
    }
}

/// An access epoch or a lock-all, which ends when this is dropped.
pub(super) struct Guard {
    handle: Arc<Handle>,
    window: u64,
    /// `None` once it has been ended.
    epoch: Option<u64>,
}

impl Won for Guard {
    fn from_prize(prize: Option<Prize>, handle: &Arc<Handle>) -> Self {
        let Some(Prize::Epoch { window, epoch }) = prize else { unreachable!("it opens an epoch") };
        Self { handle: handle.clone(), window, epoch: Some(epoch) }
    }
}

impl Guard {
    pub(super) fn target<T: Pod>(&self, rank: usize) -> Operation<Remote<T>> {
        target(&self.handle, self.window, self.epoch.expect("only its end takes it"), rank)
    }

    pub(super) fn end(&mut self) -> Operation<()> {
        match self.epoch.take() {
            Some(epoch) => ending(&self.handle, |state| state.end_epoch(self.window, epoch)),
            None => Operation::ready(Ok(())),
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        drop(self.end());
    }
}
