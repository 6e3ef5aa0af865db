//! `Endpoint` and `Listener`.

use pyo3::prelude::*;

use crate::address::Address;
use crate::buf::Buf;
use crate::dtype::{Dtype, typed};
use crate::error::Result;
use crate::keeper::{Sweep, swept};
use crate::operation::Operation;
use crate::peer::Peer;
use crate::pool::Pool;
use crate::region::Region;
use crate::settings::{Settings, builder};

/// Transports, a heap and a progress thread. The keywords are the settings of the Rust builder.
#[pyclass(frozen, module = "rma_async")]
pub(crate) struct Endpoint {
    endpoint: rma_async::Endpoint,
    _sweep: Sweep,
}

impl Endpoint {
    pub(crate) fn of(endpoint: rma_async::Endpoint) -> Self {
        Self { endpoint, _sweep: Sweep }
    }
}

#[pymethods]
impl Endpoint {
    #[new]
    #[pyo3(signature = (**settings))]
    fn new(py: Python<'_>, settings: Option<&Settings>) -> Result<Self> {
        let builder = builder(settings)?;
        Ok(Self::of(py.detach(|| builder.endpoint())?))
    }

    /// Starts to take connections at `HOST:PORT`, where port 0 picks a free one.
    fn listen(&self, py: Python<'_>, at: &str) -> Result<Listener> {
        Ok(Listener(py.detach(|| self.endpoint.listen(at))?))
    }

    /// Connects to the listener at `address`, which is an `Address` or its text.
    fn connect(&self, address: &Bound<'_, PyAny>) -> Result<Operation> {
        let address = match address.cast_exact::<Address>() {
            Ok(address) => address.get(),
            Err(_) => &Address::new(address.extract()?)?,
        };
        Ok(Operation::map(self.endpoint.connect(&address.0), Peer))
    }

    /// Allocates `len` zeroed elements of the heap.
    #[pyo3(signature = (len, dtype = Dtype::UINT8), text_signature = "($self, len, dtype='uint8')")]
    pub(crate) fn buf(&self, py: Python<'_>, len: usize, dtype: Dtype) -> Result<Buf> {
        typed!(any dtype, T => Ok(Buf::new(py.detach(|| self.endpoint.buf::<T>(len))?, dtype)))
    }

    /// Divides the array `memory` into pages of `page_len` elements, with no copy.
    fn pool(&self, memory: &Bound<'_, PyAny>, page_len: usize) -> Result<Py<Pool>> {
        swept(memory.py(), || Pool::new(&self.endpoint, memory, page_len))
    }

    /// Lets peers reach an array, `Pages` or a `Buf`, for as long as the region is kept.
    #[pyo3(signature = (memory, *, writable = true))]
    pub(crate) fn expose(&self, memory: &Bound<'_, PyAny>, writable: bool) -> Result<Py<Region>> {
        Region::expose(&self.endpoint, memory, writable)
    }

    /// A line for each operation that has not ended, which says what it waits for.
    fn pending(&self) -> Vec<String> {
        self.endpoint.pending().iter().map(ToString::to_string).collect()
    }

    /// Does some communication, and tells whether there was any. Only `progress_place="manual"` needs it.
    fn progress(&self, py: Python<'_>) -> bool {
        swept(py, || self.endpoint.progress())
    }

    /// Closes every connection in good order, and shuts down.
    fn close(&self) -> Operation {
        Operation::unit(self.endpoint.clone().close())
    }

    /// The transports to the other ranks of its job, for people to read.
    #[getter]
    fn transport_name(&self) -> &str {
        self.endpoint.transport_name()
    }
}

/// Takes connections until it is collected.
#[pyclass(frozen, module = "rma_async")]
pub(crate) struct Listener(rma_async::Listener);

#[pymethods]
impl Listener {
    /// What clients pass to `Endpoint.connect`.
    #[getter]
    fn address(&self) -> Address {
        Address(self.0.address().clone())
    }

    /// Waits for the next client.
    fn accept(&self) -> Operation {
        Operation::map(self.0.accept(), Peer)
    }

    fn __repr__(&self) -> String {
        format!("Listener({:?})", self.0.address())
    }
}
