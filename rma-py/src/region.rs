//! `Region`.

use std::sync::{Arc, Mutex, Weak};

use futures::future;
use pyo3::prelude::*;
use rma_async::{Endpoint, ErrorKind, Source};

use crate::buf::Buf;
use crate::dtype::{Dtype, Element, typed};
use crate::error::{Error, Result};
use crate::keeper::{Kept, Sweep};
use crate::loan::{Loan, with_source};
use crate::operation::Operation;
use crate::peer::Peer;
use crate::remote::Remote;
use crate::token::Token;
use crate::{Object, lock};

/// Memory that peers can reach. Its owner can use it as they do, since it is a `Remote`. It is revoked when it is collected.
#[pyclass(frozen, extends = Remote, module = "rma_async")]
pub(crate) struct Region {
    words: [u64; 3],
    state: Arc<Mutex<State>>,
    _sweep: Sweep,
}

enum State {
    Exposed(Box<dyn Exposed>),
    /// It is kept here so that it can be awaited again after its task has been cancelled.
    Revoking(Py<Operation>),
    Revoked,
}

trait Exposed: Send {
    fn grant(&self, peer: &rma_async::Peer) -> Result<Token>;
    fn revoke(self: Box<Self>, state: Weak<Mutex<State>>) -> Operation;
}

/// A region, and the way from its buffer back to the object that was exposed.
impl<B, G> Exposed for (rma_async::Region<B>, G)
where
    B: Source,
    G: FnOnce(Python<'_>, B) -> Object + Send + 'static,
{
    fn grant(&self, peer: &rma_async::Peer) -> Result<Token> {
        Ok(Token::of(self.0.grant(peer)?))
    }

    fn revoke(self: Box<Self>, state: Weak<Mutex<State>>) -> Operation {
        let (region, give_back) = *self;
        Operation::uncancellable(region.revoke(), move |py, buffer| {
            // After an error the memory may still be reached, so each later revoke raises that too.
            let buffer = buffer?;
            drop(
                state.upgrade().map(|state| std::mem::replace(&mut *lock(&state), State::Revoked)),
            );
            Ok(give_back(py, buffer))
        })
    }
}

impl Region {
    pub(crate) fn expose(
        endpoint: &Endpoint,
        memory: &Bound<'_, PyAny>,
        writable: bool,
    ) -> Result<Py<Self>> {
        let py = memory.py();
        if let (Ok(buf), true) = (memory.cast_exact::<Buf>(), writable)
            && !buf.get().is_viewed()
        {
            let (dtype, object) = (buf.get().dtype, buf.clone().unbind());
            return typed!(any dtype, T => Self::new(py, endpoint, dtype, buf.get().take::<T>()?, |_, buf| {
                object.get().give_back(buf);
                object.into_any()
            }));
        }
        Loan::with(memory, |loan| {
            let dtype = loan.dtype();
            typed!(any dtype, T => if writable {
                let (pages, lender) = loan.destination::<T>(endpoint)?;
                Self::new(py, endpoint, dtype, pages, |py, pages| lender.give_back(py, pages))
            } else {
                let object = Kept::new(memory.clone().unbind());
                with_source!(loan, T, source => Self::new(py, endpoint, dtype, source, move |py, _| object.get(py)))
            })
        })
    }

    fn new<B: Source<Element: Element>>(
        py: Python<'_>,
        endpoint: &Endpoint,
        dtype: Dtype,
        buffer: B,
        give_back: impl FnOnce(Python<'_>, B) -> Object + Send + 'static,
    ) -> Result<Py<Self>> {
        let region = match endpoint.expose(buffer) {
            Ok(region) => region,
            Err(failed) => {
                let error = failed.error().clone();
                drop(failed.into_buffer().map(|buffer| give_back(py, buffer)));
                return Err(error.into());
            }
        };
        let remote = Remote::new((*region).clone(), dtype, endpoint.clone());
        let words = Token::of(region.token()).words;
        let this = Self {
            words,
            state: Arc::new(Mutex::new(State::Exposed(Box::new((region, give_back))))),
            _sweep: Sweep,
        };
        Ok(Py::new(py, PyClassInitializer::from(remote).add_subclass(this))?)
    }
}

#[pymethods]
impl Region {
    /// The name by which any peer that is told it can attach this region.
    #[getter]
    fn token(&self) -> Token {
        Token { words: self.words }
    }

    /// The token, and word to `peer` ahead of it, so that its attach needs no round trip.
    fn grant(&self, peer: &Peer) -> Result<Token> {
        match &*lock(&self.state) {
            State::Exposed(exposed) => exposed.grant(&peer.0),
            _ => Err(Error::new(ErrorKind::Revoked, "the region has been revoked")),
        }
    }

    /// Ends all access by peers. The result is the object that was exposed, and nothing lands in it afterwards.
    ///
    /// It cannot be cancelled. A further call waits for the first, or gives `None` if that has returned.
    fn revoke(&self, py: Python<'_>) -> PyResult<Py<Operation>> {
        let mut state = lock(&self.state);
        // The collector does not track an operation, so making one runs no Python code (G2).
        let operation = match std::mem::replace(&mut *state, State::Revoked) {
            State::Exposed(exposed) => Py::new(py, exposed.revoke(Arc::downgrade(&self.state)))?,
            State::Revoking(operation) => operation,
            State::Revoked => {
                return Py::new(py, Operation::map(future::ok(()), |()| None::<bool>));
            }
        };
        *state = State::Revoking(operation.clone_ref(py));
        Ok(operation)
    }
}
