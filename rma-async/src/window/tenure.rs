//! What the public types of a window hold, and how the engine's results become those types.

use std::marker::PhantomData;
use std::sync::Arc;
use std::task::Poll;

use bytemuck::Pod;
use rma_core::error::Cause;
use rma_core::ops::OpId;

use super::Handover;
use crate::engine::driver::Driver;
use crate::engine::window::{Begun, Ending, Granted, Home, OWN_EPOCH};
use crate::finish::{self, Wait};
use crate::memory::Chunk;
use crate::operation::Entry;
use crate::progress::Handle;
use crate::{Buf, Failed, Operation, Part, Remote, Result};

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

    pub(super) fn part(&self) -> Part<'_, T> {
        Part::whole(&self.home, self.handle().incarnation)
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
        start: impl FnOnce(&mut Driver, u64, Chunk) -> OpId,
    ) -> Handover<K, T> {
        let (handle, window, home) = self.into_parts();
        let id = handle.locked(|driver| start(driver, window, home));
        Operation::waiting(Entry::with(handle, id), regain)
    }
}

impl Drop for Claim {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(handle) = &self.0 {
            handle.send_held_in_job();
            handle.lock().windows().drop_window(self.1, Ending::of_drop());
        }
    }
}

pub(super) fn regain<T: Pod, K: Keeper<T>>(wait: Wait<'_, '_>) -> Poll<Result<K, Failed<Buf<T>>>> {
    wait.then(
        #[inline(always)]
        |outcome, handle| match outcome.result {
            Ok(Home(id, home)) => Ok(K::keep(Tenure {
                claim: Claim(Some(handle.clone()), id),
                home,
                element: PhantomData,
            })),
            Err(_) => Err(finish::with_buffer(finish::copy_retired(outcome, handle))
                .err()
                .expect("the operation has failed")),
        },
    )
}

/// What a call gives that may need no entry in the operation table.
pub(super) trait FromGranted: Sized {
    fn from_granted(granted: Granted, handle: &Arc<Handle>) -> Self;
}

/// The future of a wait for a target, a start or a lock.
#[inline(always)]
pub(super) fn granted<R: FromGranted>(entry: Entry) -> Operation<R> {
    Operation::waiting(entry, |wait| wait.map(R::from_granted))
}

/// Ends an epoch or a lock.
#[inline(always)]
pub(super) fn end(
    handle: &Arc<Handle>,
    how: Ending,
    start: impl FnOnce(&mut Driver) -> Begun<()>,
) -> Operation<()> {
    ended(enter_end(handle, how, start))
}

/// The half of [`end`] that may run out of line. There is an entry only if the end has to wait, or has failed.
#[inline(always)]
pub(super) fn enter_end(
    handle: &Arc<Handle>,
    how: Ending,
    start: impl FnOnce(&mut Driver) -> Begun<()>,
) -> Option<Entry> {
    match handle.locked(|driver| start(driver)) {
        Begun::Done(Err(error)) if how == Ending::Explicit => {
            Some(Entry::failed(handle, None, &error))
        }
        // If a dropped guard has outlived its world, the program has asked for nothing.
        Begun::Done(_) => None,
        Begun::Waiting(id) => Some(Entry::new(handle, id)),
    }
}

#[inline(always)]
pub(super) fn ended(entry: Option<Entry>) -> Operation<()> {
    entry.map_or_else(|| Operation::ready(()), |entry| Operation::waiting(entry, finish::done))
}

/// What a call makes of the handle to all of a rank's part.
pub(super) trait FromTarget<T>: Sized {
    fn from_target(whole: Remote<T>) -> Result<Self>;
}

impl<T: Pod> FromTarget<T> for Remote<T> {
    #[inline(always)]
    fn from_target(whole: Remote<T>) -> Result<Self> {
        match whole.attachment().interior() {
            None => Ok(whole),
            Some(_) => Err(Cause::OtherPost {
                rank: whole.attachment().peer,
                has_posted: "only its halos",
                call: "halos",
            }
            .into()),
        }
    }
}

#[inline(always)]
fn target<T: Pod, R: FromTarget<T>>(
    handle: &Arc<Handle>,
    window: u64,
    epoch: u32,
    rank: usize,
) -> Operation<R> {
    #[inline(always)]
    fn convert<T: Pod, R: FromTarget<T>>(granted: Granted, handle: &Arc<Handle>) -> Result<R> {
        let Granted::Target(part) = granted else { unreachable!("a target gives an epoch handle") };
        R::from_target(Remote::whole(handle.clone(), part))
    }

    let peer = match handle.member(rank) {
        Ok(peer) => peer,
        Err(error) => return Operation::refused(error),
    };
    match handle.locked(|driver| driver.windows().start_target(window, epoch, peer)) {
        Begun::Done(part) => part
            .and_then(|part| convert(part, handle))
            .map_or_else(Operation::refused, Operation::ready),
        Begun::Waiting(id) => Operation::waiting(Entry::new(handle, id), |wait| {
            wait.map(convert).map(Result::flatten)
        }),
    }
}

/// An access epoch or a lock-all, which ends when this is dropped.
pub(super) struct Guard {
    handle: Arc<Handle>,
    window: u64,
    /// `None` once it has been ended.
    epoch: Option<u32>,
}

impl FromGranted for Guard {
    #[inline(always)]
    fn from_granted(granted: Granted, handle: &Arc<Handle>) -> Self {
        let Granted::Epoch(window, epoch) = granted else { unreachable!("it opens an epoch") };
        Self { handle: handle.clone(), window, epoch: Some(epoch) }
    }
}

impl Guard {
    pub(super) fn target<T: Pod, R: FromTarget<T>>(&self, rank: usize) -> Operation<R> {
        target(&self.handle, self.window, self.epoch.expect("only its end takes it"), rank)
    }

    /// Undoes the start of an epoch that the program has never seen.
    pub(super) fn give_back(mut self) {
        if let Some(epoch) = self.epoch.take() {
            self.handle.lock().windows().give_back_epoch(self.window, epoch);
        }
    }

    #[inline]
    pub(super) fn end(&mut self, how: Ending) -> Operation<()> {
        let Some(epoch) = self.epoch.take() else { return Operation::ready(()) };
        self.handle.send_held_in_job();
        end(&self.handle, how, |driver| driver.windows().end_epoch(self.window, epoch, how))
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
