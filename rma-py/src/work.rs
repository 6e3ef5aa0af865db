//! A future with its type erased, which is polled with or without the GIL, and gives a Python object with it.

use std::task::{Context, Poll};

use futures::FutureExt;
use pyo3::prelude::*;

use crate::Object;
use crate::error::Result;

pub(crate) trait Work: Send {
    /// Returns true once the future has ended.
    fn poll(&mut self, cx: &mut Context<'_>) -> bool;

    /// Cuts a transfer short. Returns false for a future that can only be dropped.
    fn cancel(&mut self) -> bool;

    /// `poll` has returned true.
    fn finish(self: Box<Self>, py: Python<'_>) -> Result<Object>;
}

pub(crate) struct Job<F: Future, G> {
    future: Option<F>,
    output: Option<F::Output>,
    cancel: Option<fn(F) -> F>,
    finish: G,
}

impl<F: Future, G> Job<F, G> {
    pub(crate) fn new(future: F, cancel: Option<fn(F) -> F>, finish: G) -> Self {
        Self { future: Some(future), output: None, cancel, finish }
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

    fn cancel(&mut self) -> bool {
        if let Some(cancel) = self.cancel {
            self.future = self.future.take().map(cancel);
        }
        self.cancel.is_some()
    }

    fn finish(self: Box<Self>, py: Python<'_>) -> Result<Object> {
        (self.finish)(py, self.output.expect("the future has ended"))
    }
}
