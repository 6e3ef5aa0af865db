//! A future with its type erased, which is polled with or without the GIL, and gives a Python object with it.

use std::task::{Context, Poll};

use futures::FutureExt;
use pyo3::prelude::*;

use crate::Object;
use crate::error::Result;

pub(crate) trait Work: Send {
    /// Returns true once the future has ended.
    fn poll(&mut self, cx: &mut Context<'_>) -> bool;

    /// Cuts a transfer short, and returns whether to drop the future. One that `is_awaited` is kept until its memory is safe.
    fn cancel(&mut self, is_awaited: bool) -> bool;

    /// `poll` has returned true.
    fn finish(self: Box<Self>, py: Python<'_>) -> Result<Object>;
}

/// What a cancel does to a future that has not ended.
pub(crate) enum OnCancel<F> {
    Drop,
    CutShort(fn(F) -> F),
    GoOn,
}

pub(crate) struct Job<F: Future, G> {
    future: Option<F>,
    output: Option<F::Output>,
    on_cancel: OnCancel<F>,
    finish: G,
}

impl<F: Future, G> Job<F, G> {
    pub(crate) fn new(future: F, on_cancel: OnCancel<F>, finish: G) -> Self {
        Self { future: Some(future), output: None, on_cancel, finish }
    }
}

impl<F, G> Work for Job<F, G>
where
    F: Future<Output: Send> + Unpin + Send,
    G: FnOnce(Python<'_>, F::Output) -> Result<Object> + Send,
{
    fn poll(&mut self, cx: &mut Context<'_>) -> bool {
        if let Some(Poll::Ready(output)) = self.future.as_mut().map(|future| future.poll_unpin(cx))
        {
            (self.future, self.output) = (None, Some(output));
        }
        self.output.is_some()
    }

    fn cancel(&mut self, is_awaited: bool) -> bool {
        match self.on_cancel {
            _ if self.output.is_some() => false,
            OnCancel::Drop => true,
            OnCancel::CutShort(cut) => {
                self.future = self.future.take().map(cut);
                !is_awaited
            }
            OnCancel::GoOn => false,
        }
    }

    fn finish(self: Box<Self>, py: Python<'_>) -> Result<Object> {
        (self.finish)(py, self.output.expect("the future has ended"))
    }
}
