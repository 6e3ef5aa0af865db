//! `Address`.

use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::error::Result;

/// Where a listener is, and the secret that lets a client in. It can be pickled.
///
/// `str` gives `rma://HOST:PORT/SECRET`, so treat that as a password. `repr` leaves the secret out.
#[pyclass(frozen, eq, hash, module = "rma_async")]
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Address(pub(crate) rma_async::Address);

#[pymethods]
impl Address {
    #[new]
    pub(crate) fn new(text: &str) -> Result<Self> {
        Ok(Self(text.parse()?))
    }

    /// The host's name or IP address.
    #[getter]
    fn host(&self) -> &str {
        self.0.host()
    }

    /// The TCP port.
    #[getter]
    fn port(&self) -> u16 {
        self.0.port()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (String,)) {
        (py.get_type::<Self>(), (self.__str__(),))
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
