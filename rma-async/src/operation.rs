//! The future that every operation returns.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use futures::future::FusedFuture;
use pin_project::pin_project;
use rma_core::error::{Error, Result};
use rma_core::ops::OpId;

use crate::Failed;
use crate::engine::{Handle, Op, State};
use crate::memory::{Source, from_raw};
use crate::progress::Wait;

/// An operation that is under way, and the future of its result.
///
/// The operation started at the call that made this, as a spawned task does, and goes on whether
/// or not this is polled. It runs on any executor. Polling it helps the work along for a short,
/// bounded time, and never blocks.
///
/// # Cancel safety
///
/// Dropping it abandons the answer, not the work. Memory that the operation uses stays alive until
/// it ends, and [`flush`](crate::World::flush) reports the error of one that fails unheard. An
/// operation that only waits, such as a receive, is cancelled and loses nothing.
#[pin_project]
#[must_use = "the operation has started; await this for its result, or drop it to let it run on"]
pub struct Operation<T, E = Error> {
    stage: Stage<std::result::Result<T, E>>,
    /// It has already given way once, for tokio's cooperative budget.
    has_yielded: bool,
}

/// An operation that owns a buffer, and gives it back when it ends.
pub type Transfer<B> = Operation<B, Failed<B>>;

/// What the engine leaves of an operation.
pub(crate) struct Finished {
    pub(crate) op: Op,
    pub(crate) result: Result<()>,
    pub(crate) handle: Arc<Handle>,
}

enum Stage<R> {
    /// It was done inline, and the engine never heard of it.
    Ready(R),
    Waiting(Entry, fn(Finished) -> R),
    Taken,
}

/// An entry in the operation table.
struct Entry {
    /// `None` once the entry is claimed.
    handle: Option<Arc<Handle>>,
    wait: Wait,
}

impl Entry {
    #[inline]
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Finished> {
        let (op, result) =
            ready!(self.wait.poll(self.handle.as_ref().expect("it is unclaimed"), cx));
        Poll::Ready(Finished { op, result, handle: self.handle.take().expect("it was unclaimed") })
    }
}

impl Drop for Entry {
    #[inline]
    fn drop(&mut self) {
        if let Some(handle) = &self.handle {
            abandon(handle, self.wait.id);
        }
    }
}

#[inline(never)]
fn abandon(handle: &Handle, id: OpId) {
    handle.lock().abandon(id);
}

impl<T, E> Operation<T, E> {
    #[inline(always)]
    pub(crate) fn ready(result: std::result::Result<T, E>) -> Self {
        Self { stage: Stage::Ready(result), has_yielded: false }
    }

    /// Enters an operation with `start`. When it is done, `finish` makes its result.
    #[inline(always)]
    pub(crate) fn start(
        handle: &Arc<Handle>,
        start: impl FnOnce(&mut State) -> OpId,
        finish: fn(Finished) -> std::result::Result<T, E>,
    ) -> Self {
        let id = start(&mut handle.lock());
        Self::entered(handle, id, finish)
    }

    #[inline(always)]
    pub(crate) fn entered(
        handle: &Arc<Handle>,
        id: OpId,
        finish: fn(Finished) -> std::result::Result<T, E>,
    ) -> Self {
        let entry = Entry { handle: Some(handle.clone()), wait: Wait::new(id) };
        Self { stage: Stage::Waiting(entry, finish), has_yielded: false }
    }
}

impl Finished {
    pub(crate) fn into_result(self) -> Result<()> {
        self.result
    }

    pub(crate) fn into_buffer<B: Source>(self) -> std::result::Result<B, Failed<B>> {
        let buffer = self.op.buffer.map(from_raw);
        match self.result {
            Ok(()) => Ok(buffer.expect("an operation that succeeds has its buffer")),
            Err(error) => Err(Failed::new(error, buffer)),
        }
    }
}

/// Spends a unit of the tokio task's budget. Outside tokio there is always one.
#[inline(always)]
fn has_budget() -> bool {
    // We wake the task ourselves: tokio defers its wake-up, which never comes to another executor
    // that is blocking inside one of its tasks.
    match tokio::task::coop::poll_proceed(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(unit) => {
            unit.made_progress();
            true
        }
        Poll::Pending => false,
    }
}

impl<T, E> Future for Operation<T, E> {
    type Output = std::result::Result<T, E>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        if !has_budget() && !std::mem::replace(this.has_yielded, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        if let Stage::Waiting(entry, finish) = this.stage {
            let result = finish(ready!(entry.poll(cx)));
            *this.stage = Stage::Taken;
            return Poll::Ready(result);
        }
        match std::mem::replace(this.stage, Stage::Taken) {
            Stage::Ready(result) => Poll::Ready(result),
            _ => Poll::Pending,
        }
    }
}

impl<T, E> FusedFuture for Operation<T, E> {
    fn is_terminated(&self) -> bool {
        matches!(self.stage, Stage::Taken)
    }
}

impl<T, E> fmt::Debug for Operation<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation")
            .field("is_terminated", &self.is_terminated())
            .finish_non_exhaustive()
    }
}
