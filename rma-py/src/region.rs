//! `Region`.

use std::sync::Mutex;

use pyo3::prelude::*;
use rma_async::{Endpoint, ErrorKind, Source};

use crate::buf::Buf;
use crate::dtype::{Dtype, Element, typed};
use crate::error::{Error, Result};
use crate::keeper::Sweep;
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
    exposed: Mutex<Option<Box<dyn Exposed>>>,
    _sweep: Sweep,
}

trait Exposed: Send {
    fn grant(&self, peer: &rma_async::Peer) -> Result<Token>;
    fn revoke(self: Box<Self>) -> Operation;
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

    fn revoke(self: Box<Self>) -> Operation {
        let (region, give_back) = *self;
        Operation::new(region.revoke(), |py, buffer| Ok(give_back(py, buffer?)))
    }
}

impl Region {
    pub(crate) fn expose(
        endpoint: &Endpoint,
        memory: &Bound<'_, PyAny>,
        writable: bool,
    ) -> Result<Py<Self>> {
        let py = memory.py();
        if let (Ok(buf), true) = (memory.cast_exact::<Buf>(), writable) {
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
                let object = memory.clone().unbind();
                with_source!(loan, T, source => Self::new(py, endpoint, dtype, source, |_, _| object))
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
        let this =
            Self { words, exposed: Mutex::new(Some(Box::new((region, give_back)))), _sweep: Sweep };
        Ok(Py::new(py, PyClassInitializer::from(remote).add_subclass(this))?)
    }
}

fn revoked() -> Error {
    Error::new(ErrorKind::Revoked, "the region has been revoked")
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
        lock(&self.exposed).as_ref().ok_or_else(revoked)?.grant(&peer.0)
    }

    /// Ends all access by peers. The result is the object that was exposed, and nothing lands in it afterwards.
    fn revoke(&self) -> Result<Operation> {
        let exposed = lock(&self.exposed).take();
        Ok(exposed.ok_or_else(revoked)?.revoke())
    }
}
