//! Errors as exceptions. `_errors.py` has the classes.

use pyo3::prelude::*;
use pyo3::types::PyType;
use rma_async::{ErrorKind, Failed};

use crate::interpreter::Helpers;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) enum Error {
    /// An error of the library, or one of this crate's in the same terms.
    Library {
        kind: ErrorKind,
        message: String,
        rank: Option<usize>,
    },
    Python(PyErr),
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::Library { kind, message: message.into(), rank: None }
    }

    /// A copy with no traceback. An operation that kept one would keep the frames that hold the operation.
    pub(crate) fn afresh(&self, py: Python<'_>) -> Self {
        match self {
            Self::Library { kind, message, rank } => {
                Self::Library { kind: *kind, message: message.clone(), rank: *rank }
            }
            Self::Python(error) => {
                Self::Python(PyErr::from_type(error.get_type(py), error.value(py).to_string()))
            }
        }
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

impl From<rma_async::Error> for Error {
    fn from(error: rma_async::Error) -> Self {
        Self::Library { kind: error.kind(), message: error.to_string(), rank: error.rank() }
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        rma_async::Error::from(failed).into()
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::Python(error) => error,
            Error::Library { kind, message, rank } => Python::attach(|py| {
                let kind = format!("{kind:?}");
                class(py, &kind).map_or_else(
                    |error| error,
                    |class| PyErr::from_type(class, (message, kind, rank)),
                )
            }),
        }
    }
}

fn class<'py>(py: Python<'py>, kind: &str) -> PyResult<Bound<'py, PyType>> {
    Ok(Helpers::get(py).errors.bind(py).as_any().get_item(kind)?.cast_into()?)
}
