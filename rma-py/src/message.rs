//! `Message` and `Notification`, and the receives that peers and worlds share.

use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};

use crate::Object;
use crate::array::Array;
use crate::buf::Buf;
use crate::dtype::{Dtype, typed};
use crate::error::Result;
use crate::keeper::{Kept, Sweep, Traverse, swept};
use crate::loan::Loan;
use crate::operation::Operation;

/// A message that has been received. `len` gives the number of elements that were sent.
#[pyclass(frozen, module = "rma_async")]
pub(crate) struct Message {
    buffer: Kept,
    /// The rank that sent it.
    #[pyo3(get)]
    source: usize,
    /// The tag that it was sent with.
    #[pyo3(get)]
    tag: u64,
    len: usize,
    _sweep: Sweep,
}

impl Message {
    fn of<B>(
        py: Python<'_>,
        message: rma_async::Message<B>,
        wrap: impl FnOnce(B) -> PyResult<Object>,
    ) -> Result<Object> {
        let (source, tag, len) = (message.source(), message.tag(), message.len());
        Ok(Self {
            buffer: Kept::new(wrap(message.into_buffer())?),
            source,
            tag,
            len,
            _sweep: Sweep,
        }
        .into_py_any(py)?)
    }
}

#[pymethods]
impl Message {
    /// A new `Buf`, or what was passed to `recv_into`, with the message at its start.
    #[getter]
    fn buffer(&self, py: Python<'_>) -> Object {
        self.buffer.get(py)
    }

    fn __len__(&self) -> usize {
        self.len
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.buffer.traverse(&visit)
    }

    fn __repr__(&self) -> String {
        format!("Message(source={}, tag={}, len={})", self.source, self.tag, self.len)
    }
}

/// Word from a peer, which came after the data of its put or get.
#[pyclass(frozen, get_all, module = "rma_async")]
pub(crate) struct Notification {
    /// The rank that sent it.
    source: usize,
    /// The tag that it was sent with.
    tag: u64,
}

impl Notification {
    pub(crate) fn after(wait: rma_async::Operation<rma_async::Notification>) -> Operation {
        Operation::map(wait, |word| Self { source: word.source(), tag: word.tag() })
    }
}

#[pymethods]
impl Notification {
    fn __repr__(&self) -> String {
        format!("Notification(source={}, tag={})", self.source, self.tag)
    }
}

/// Whom a message may come from.
#[derive(Clone, Copy)]
pub(crate) enum Sender<'a> {
    Peer(&'a rma_async::Peer),
    Any(&'a rma_async::World),
}

impl Sender<'_> {
    pub(crate) fn recv(self, tag: u64, dtype: Dtype) -> Result<Operation> {
        typed!(any dtype, T => {
            let receive = match self {
                Self::Peer(peer) => peer.recv::<T>(tag),
                Self::Any(world) => world.recv(tag),
            };
            Ok(Operation::new(receive, move |py, message| {
                Message::of(py, message?, |buf| Buf::new(buf, dtype).into_py_any(py))
            }))
        })
    }

    pub(crate) fn recv_into(self, tag: u64, into: &Bound<'_, PyAny>) -> Result<Py<Operation>> {
        let endpoint = match self {
            Self::Peer(peer) => &peer.endpoint(),
            Self::Any(world) => world.endpoint(),
        };
        Loan::with(into, |loan| {
            typed!(any loan.dtype(), T => {
                let (pages, lender) = loan.destination::<T>(endpoint)?;
                let receive = match self {
                    Self::Peer(peer) => peer.recv_into(tag, pages),
                    Self::Any(world) => world.recv_into(tag, pages),
                };
                Ok(Operation::transfer(receive, lender, |py, lender, result| match result {
                    Ok(message) => Message::of(py, message, |pages| Ok(lender.give_back(py, pages))),
                    Err(failed) => Err(lender.fail(py, failed)),
                }).into_receive())
            })
        })
    }
}

/// The dtype in which `value` travels, unless one is `chosen`: int64, float64, or that of a numpy scalar.
pub(crate) fn dtype_of(value: &Bound<'_, PyAny>, chosen: Option<Dtype>) -> Result<Dtype> {
    match chosen {
        Some(dtype) => Ok(dtype),
        None if value.is_instance_of::<PyInt>() => Ok(Dtype::INT64),
        None if value.is_instance_of::<PyFloat>() => Ok(Dtype::FLOAT64),
        // Whatever is no number fails as it is converted.
        None => Ok(swept(value.py(), || {
            Array::new(value).map_or(Dtype::FLOAT64, |array| array.dtype())
        })),
    }
}
