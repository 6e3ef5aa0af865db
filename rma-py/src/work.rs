//! A future with its type erased, which is polled with or without the GIL, and gives a Python object with it.

use std::task::{Context, Poll};

use futures::FutureExt;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::Object;
use crate::error::Result;
use crate::keeper::Traverse;

pub(crate) trait Work: Traverse + Send {
    /// Returns true once the future has ended.
    fn poll(&mut self, cx: &mut Context<'_>) -> bool;

    /// Cuts the future short. A transfer that `is_given_up` is recalled.
    fn cancel(&mut self, is_given_up: bool) -> Cancelled;

    fn on_collect(&self) -> OnCollect;

    /// `poll` has returned true.
    fn finish(self: Box<Self>, py: Python<'_>) -> Result<Object>;
}

/// What is left to do after a cancel.
pub(crate) enum Cancelled {
    /// Wait for the work as before.
    Await,
    Drop,
    /// Its memory is in use until the work ends, or until this does, which then takes its place.
    AwaitMemory(Option<rma_async::Operation<()>>),
}

/// What becomes of work that only a cycle keeps.
pub(crate) enum OnCollect {
    /// It touches no memory of the program's, and a flush reports its error.
    Drop,
    /// It is left for a later collection, so that whoever finds it again can wait for its memory.
    Keep,
    /// It is a revoke or a recall, and may be asked for its result.
    Poll,
}

/// What a cancel does to a future that has not ended.
pub(crate) enum OnCancel<F> {
    Drop,
    CutShort {
        cancel: fn(F) -> F,
        recall: fn(F) -> rma_async::Operation<()>,
        is_finished: fn(&F) -> bool,
    },
    GoOn,
    /// It goes on, and peers can reach its memory until it ends.
    Finish,
}

pub(crate) struct Job<F: Future, L, G> {
    future: Option<F>,
    output: Option<F::Output>,
    on_cancel: OnCancel<F>,
    /// What `finish` needs of the program's objects, where the collector can see it.
    lender: L,
    finish: G,
}

impl<F, L, G> Job<F, L, G>
where
    F: Future<Output: Send> + Unpin + Send + 'static,
    L: Traverse + Send + 'static,
    G: FnOnce(Python<'_>, L, F::Output) -> Result<Object> + Send + 'static,
{
    pub(crate) fn boxed(future: F, on_cancel: OnCancel<F>, lender: L, finish: G) -> Box<dyn Work> {
        Box::new(Self { future: Some(future), output: None, on_cancel, lender, finish })
    }
}

impl<F: Future, L: Traverse, G> Traverse for Job<F, L, G> {
    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.lender.traverse(visit)
    }
}

impl<F, L, G> Work for Job<F, L, G>
where
    F: Future<Output: Send> + Unpin + Send,
    L: Traverse + Send,
    G: FnOnce(Python<'_>, L, F::Output) -> Result<Object> + Send,
{
    fn poll(&mut self, cx: &mut Context<'_>) -> bool {
        if let Some(Poll::Ready(output)) = self.future.as_mut().map(|future| future.poll_unpin(cx))
        {
            (self.future, self.output) = (None, Some(output));
        }
        self.output.is_some()
    }

    fn cancel(&mut self, is_given_up: bool) -> Cancelled {
        let Some(future) = self.future.take() else { return Cancelled::Await };
        let (future, cancelled) = match self.on_cancel {
            OnCancel::CutShort { recall, .. } if is_given_up => {
                return Cancelled::AwaitMemory(Some(recall(future)));
            }
            OnCancel::CutShort { cancel, .. } => (cancel(future), Cancelled::Await),
            OnCancel::Drop => (future, Cancelled::Drop),
            OnCancel::GoOn => (future, Cancelled::Await),
            OnCancel::Finish => (future, Cancelled::AwaitMemory(None)),
        };
        self.future = Some(future);
        cancelled
    }

    fn on_collect(&self) -> OnCollect {
        match (&self.on_cancel, &self.future) {
            (OnCancel::CutShort { is_finished, .. }, Some(future)) if !is_finished(future) => {
                OnCollect::Keep
            }
            (OnCancel::CutShort { .. } | OnCancel::Drop, _) => OnCollect::Drop,
            (OnCancel::GoOn | OnCancel::Finish, _) => OnCollect::Poll,
        }
    }

    fn finish(self: Box<Self>, py: Python<'_>) -> Result<Object> {
        (self.finish)(py, self.lender, self.output.expect("the future has ended"))
    }
}
