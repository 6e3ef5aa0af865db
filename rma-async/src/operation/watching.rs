//! The ways in which calls wait for an operation, apart from a plain poll.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use rma_core::error::Error;
use rma_core::ops::OpId;

use super::{Entry, Operation, Stage};
use crate::progress::Guard;

impl<T> Operation<T> {
    /// Calls `call` under the engine's lock, if the operation is in the engine.
    fn locked<R>(&self, call: impl FnOnce(&mut Guard<'_>, OpId) -> R) -> Option<R> {
        let Stage::Waiting(Entry { handle: Some(handle), id }, _) = &*self.stage else {
            return None;
        };
        Some(call(&mut handle.lane_of(*id).lock(), *id))
    }

    /// Polls without yielding for tokio's budget.
    pub(crate) fn poll_unconstrained(&mut self, waker: &Waker) -> Poll<Result<T, Error>> {
        let has_yielded = std::mem::replace(&mut self.has_yielded, true);
        let result = Pin::new(&mut *self).poll(&mut Context::from_waker(waker));
        self.has_yielded = has_yielded;
        result
    }

    /// Gives the result if there is one, and otherwise only leaves `waker`. It neither spins nor yields.
    pub(crate) fn watch(&mut self, waker: &Waker) -> Poll<Result<T, Error>> {
        match self.locked(|guard, id| guard.park(id, waker)) {
            Some(true) => Poll::Pending,
            _ => self.poll_unconstrained(waker),
        }
    }

    /// As [`Self::watch`], after handling the events that have come.
    pub(crate) fn check_and_watch(&mut self, waker: &Waker) -> Poll<Result<T, Error>> {
        let is_parked = self.locked(|guard, id| {
            guard.catch_up(Some(id));
            guard.park(id, waker)
        });
        if is_parked == Some(true) { Poll::Pending } else { self.poll_unconstrained(waker) }
    }

    /// Takes back the waker that [`Self::watch`] has left. Later polls spin only if the operation `may_spin`.
    pub(crate) fn unwatch(&mut self, may_spin: bool) {
        self.has_slept = !may_spin;
        self.locked(|guard, id| guard.resume(id));
    }

    /// Polls one of many operations that are in flight together, so that they are sent and answered in batches.
    pub(crate) fn poll_among_many(
        &mut self,
        cx: &mut Context<'_>,
        is_first: bool,
    ) -> Poll<Result<T, Error>> {
        let is_parked = self.locked(|guard, id| {
            if !is_first && !guard.base.ops.is_done(id) {
                guard.catch_up(None);
            }
            is_first && guard.park_pipelined(id, cx.waker())
        });
        if is_parked == Some(true) { Poll::Pending } else { Pin::new(self).poll(cx) }
    }
}
