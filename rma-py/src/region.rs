//! `Region`.

use std::sync::{Arc, Mutex, Weak};

use futures::future;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use rma_async::{Endpoint, ErrorKind, Source};

use crate::buf::Buf;
use crate::cycles::{ExportRef, Holder, hold};
use crate::dtype::{Dtype, Element, typed};
use crate::error::{Error, Result};
use crate::keeper::{Sweep, Traverse};
use crate::loan::{Lender, Loan, with_source};
use crate::operation::Operation;
use crate::peer::Peer;
use crate::remote::Remote;
use crate::token::Token;
use crate::work::{Job, OnCancel, Work};
use crate::{Object, lock};

/// Memory that peers can reach. Its owner can use it as they do, since it is a `Remote`. It is revoked when it is collected.
#[pyclass(frozen, extends = Remote, module = "rma_async")]
pub(crate) struct Region {
    words: [u64; 3],
    state: Arc<Mutex<State>>,
    export: ExportRef,
    _sweep: Sweep,
}

enum State {
    Exposed(Box<dyn Exposed>),
    /// It is kept here so that it can be awaited again after its task has been cancelled.
    Revoking(Py<Operation>),
    Revoked,
}

trait Exposed: Send {
    fn lender(&self) -> &Lender;
    fn grant(&self, peer: &rma_async::Peer) -> Result<Token>;
    fn revoke(self: Box<Self>, state: Weak<Mutex<State>>) -> Box<dyn Work>;
}

/// The way from a region's buffer back to the object that was exposed.
type GiveBack<B> = fn(Lender, Python<'_>, B) -> Object;

impl<B: Source> Exposed for (rma_async::Region<B>, Lender, GiveBack<B>) {
    fn lender(&self) -> &Lender {
        &self.1
    }

    fn grant(&self, peer: &rma_async::Peer) -> Result<Token> {
        Ok(Token::of(self.0.grant(peer)?))
    }

    fn revoke(self: Box<Self>, state: Weak<Mutex<State>>) -> Box<dyn Work> {
        let (region, lender, give_back) = *self;
        Job::boxed(region.revoke(), OnCancel::Finish, lender, move |py, lender, buffer| {
            // After an error the memory may still be reached, so each later revoke raises that too.
            let buffer = buffer?;
            drop(
                state.upgrade().map(|state| std::mem::replace(&mut *lock(&state), State::Revoked)),
            );
            Ok(give_back(lender, py, buffer))
        })
    }
}

fn give_back_buf<T: Element>(lender: Lender, py: Python<'_>, buf: rma_async::Buf<T>) -> Object {
    let object = lender.into_object(py);
    object.bind(py).cast_exact::<Buf>().expect("a Buf was exposed").get().give_back(buf);
    object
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
            let dtype = buf.get().dtype;
            return typed!(any dtype, T => {
                let buf = buf.get().take::<T>()?;
                Ok(Py::new(py, Self::new(py, endpoint, dtype, buf, Lender::new(memory), give_back_buf)?)?)
            });
        }
        Loan::with(memory, |loan| {
            let dtype = loan.dtype();
            typed!(any dtype, T => if writable {
                let (pages, lender) = loan.destination::<T>(endpoint)?;
                Self::new(py, endpoint, dtype, pages, lender, Lender::give_back)
            } else {
                with_source!(loan, T, source => {
                    Self::new(py, endpoint, dtype, source, Lender::new(memory), |lender, py, _| lender.into_object(py))
                })
            })
        })
    }

    fn new<B: Source<Element: Element>>(
        py: Python<'_>,
        endpoint: &Endpoint,
        dtype: Dtype,
        buffer: B,
        lender: Lender,
        give_back: GiveBack<B>,
    ) -> Result<PyClassInitializer<Self>> {
        let region = match endpoint.expose(buffer) {
            Ok(region) => region,
            Err(failed) => {
                let error = failed.error().clone();
                drop(failed.into_buffer().map(|buffer| give_back(lender, py, buffer)));
                return Err(error.into());
            }
        };
        let remote = Remote::new((*region).clone(), dtype, endpoint.clone());
        let words = Token::of(region.token()).words;
        let this = Self {
            words,
            state: Arc::new(Mutex::new(State::Exposed(Box::new((region, lender, give_back))))),
            export: ExportRef::default(),
            _sweep: Sweep,
        };
        Ok(PyClassInitializer::from(remote).add_subclass(this))
    }
}

impl Holder for Region {
    fn export(&self) -> &ExportRef {
        &self.export
    }

    fn let_go(&self, py: Python<'_>) {
        self.revoke(py).iter().for_each(|operation| operation.get().let_go(py));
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
        // Making an object may run the collector, so it comes before the lock (G2).
        let new = hold(py, Operation::map(future::ok(()), |()| None::<bool>), self.export.get(py))?;
        let mut state = lock(&self.state);
        self.export.clear();
        let operation = match std::mem::replace(&mut *state, State::Revoked) {
            State::Exposed(exposed) => {
                new.get().set(exposed.revoke(Arc::downgrade(&self.state)));
                new
            }
            State::Revoking(operation) => operation,
            State::Revoked => return Ok(new),
        };
        *state = State::Revoking(operation.clone_ref(py));
        Ok(operation)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.export.traverse(&visit)?;
        match &*lock(&self.state) {
            State::Exposed(exposed) => exposed.lender().traverse(&visit),
            State::Revoking(operation) => visit.call(operation),
            State::Revoked => Ok(()),
        }
    }
}
