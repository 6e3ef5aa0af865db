//! How the outcome of an operation becomes the result of its future.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytemuck::Pod;
use rma_core::error::{Result, is_quarantine};
use rma_core::ops::OpId;

use crate::engine::driver::{Outcome, Output};
use crate::failed::Failed;
use crate::memory::{Raw, Source, from_raw};
use crate::progress::{Handle, wait};

/// Polls one kind of operation. Each calls [`Wait::then`], which fixes the type of the outcome.
pub(crate) type Finish<T, E> = fn(Wait<'_, '_>) -> Poll<Result<T, E>>;

/// One poll of an operation that is in the engine.
pub(crate) struct Wait<'a, 'b> {
    pub(crate) handle: &'a Arc<Handle>,
    pub(crate) id: OpId,
    pub(crate) has_slept: &'a mut bool,
    pub(crate) cx: &'a mut Context<'b>,
}

impl Wait<'_, '_> {
    #[inline(always)]
    pub(crate) fn then<R: Output, T>(
        self,
        finish: impl FnOnce(Outcome<R>, &Arc<Handle>) -> T,
    ) -> Poll<T> {
        let Self { handle, id, has_slept, cx } = self;
        wait(
            handle.lane_of(id),
            id,
            has_slept,
            cx,
            #[inline(always)]
            |outcome| finish(outcome, handle),
        )
    }

    /// As `then`, for an operation that has no buffer to give back.
    #[inline(always)]
    pub(crate) fn map<R: Output, T>(
        self,
        finish: impl FnOnce(R, &Arc<Handle>) -> T,
    ) -> Poll<Result<T>> {
        self.then(
            #[inline(always)]
            |outcome, handle| outcome.result.map(|value| finish(value, handle)),
        )
    }
}

pub(crate) fn done(wait: Wait<'_, '_>) -> Poll<Result<()>> {
    wait.map(|(), _| ())
}

fn outcome(wait: Wait<'_, '_>) -> Poll<Outcome> {
    wait.then(|outcome, _| outcome)
}

pub(crate) fn raw(wait: Wait<'_, '_>) -> Poll<Result<Raw>> {
    outcome(wait).map(|it| it.result.map(|()| it.buffer.expect(HAS_BUFFER)))
}

pub(crate) fn value<T: Pod>(wait: Wait<'_, '_>) -> Poll<Result<T>> {
    raw(wait).map_ok(|raw| bytemuck::pod_read_unaligned(raw.bytes()))
}

pub(crate) fn buffer<B: Source>(wait: Wait<'_, '_>) -> Poll<Result<B, Failed<B>>> {
    outcome(wait).map(|it| with_buffer(it).map(|((), buffer)| buffer))
}

/// As `buffer`, for memory that was a region.
pub(crate) fn revoked<B: Source>(wait: Wait<'_, '_>) -> Poll<Result<B, Failed<B>>> {
    wait.then(|outcome, handle| {
        with_buffer(copy_retired(outcome, handle)).map(|((), buffer)| buffer)
    })
}

/// Fails only if a lost peer may still reach the memory.
pub(crate) fn recalled(wait: Wait<'_, '_>) -> Poll<Result<()>> {
    outcome(wait).map(|it| it.result.err().filter(is_quarantine).map_or(Ok(()), Err))
}

const HAS_BUFFER: &str = "an operation that succeeds has its buffer";

#[inline(always)]
pub(crate) fn with_buffer<R, B: Source>(outcome: Outcome<R>) -> Result<(R, B), Failed<B>> {
    let buffer = outcome.buffer.map(from_raw);
    match outcome.result {
        Ok(value) => Ok((value, buffer.expect(HAS_BUFFER))),
        Err(error) => Err(Failed::new(error, buffer)),
    }
}

/// Memory that a lost peer may still reach comes back as a copy.
pub(crate) fn copy_retired<R>(mut outcome: Outcome<R>, handle: &Handle) -> Outcome<R> {
    match outcome.retired.take().map(|retired| retired.into_copy(&handle.heap)) {
        Some(Ok(copy)) => outcome.buffer = Some(copy),
        Some(Err(error)) => outcome.result = outcome.result.and(Err(error)),
        None => {}
    }
    outcome
}
