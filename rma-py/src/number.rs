//! Numbers as arguments, with errors that name them.

use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use rma_async::ErrorKind;

use crate::dtype::Dtype;
use crate::error::{Error, Result, invalid};

/// An offset or a rank.
pub(crate) fn index(number: &Bound<'_, PyAny>) -> PyResult<usize> {
    let message = || format!("{number} is out of bounds; offsets and ranks count from 0");
    Ok(convert(number, || Error::new(ErrorKind::OutOfBounds, message()))?)
}

pub(crate) fn optional_index(number: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
    (!number.is_none()).then(|| index(number)).transpose()
}

/// `T` is the Rust type of `dtype`.
pub(crate) fn element<'py, T: FromPyObjectOwned<'py>>(
    number: &Bound<'py, PyAny>,
    dtype: Dtype,
) -> Result<T> {
    convert(number, || invalid(format!("{number} does not fit the dtype {dtype}")))
}

fn convert<'py, T: FromPyObjectOwned<'py>>(
    number: &Bound<'py, PyAny>,
    overflow: impl FnOnce() -> Error,
) -> Result<T> {
    number.extract::<T>().map_err(Into::into).map_err(|error: PyErr| {
        if error.is_instance_of::<PyOverflowError>(number.py()) { overflow() } else { error.into() }
    })
}
