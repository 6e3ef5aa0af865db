//! `Buf`: memory of the heap, which Python sees through the buffer protocol.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Mutex;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView, PyTuple};

use crate::dtype::{Dtype, Element, Erased};
use crate::error::{Result, invalid};
use crate::lock;

const EXPOSED: &str = "the Buf belongs to a region; revoke that to get it back";

/// Memory of the library's heap. Read and write it through `numpy.asarray(buf)` or `memoryview(buf)`.
#[pyclass(frozen, module = "rma_async")]
pub(crate) struct Buf {
    pub(crate) dtype: Dtype,
    /// The one dimension and its stride, to which views point.
    shape: [isize; 2],
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// A `rma_async::Buf`, and the address of its elements.
    memory: Option<(Erased, usize)>,
    /// Once this is set, the memory stays here. Some consumers, such as torch, release their view and keep its address.
    is_viewed: bool,
}

impl Buf {
    pub(crate) fn new<T: Element>(buf: rma_async::Buf<T>, dtype: Dtype) -> Self {
        let shape = [buf.len() as isize, size_of::<T>() as isize];
        let this = Self { dtype, shape, state: Mutex::default() };
        this.give_back(buf);
        this
    }

    pub(crate) fn is_viewed(&self) -> bool {
        lock(&self.state).is_viewed
    }

    /// It has never been viewed.
    pub(crate) fn take<T: Element>(&self) -> Result<rma_async::Buf<T>> {
        let mut state = lock(&self.state);
        assert!(!state.is_viewed);
        let (buf, _) = state.memory.take().ok_or_else(|| invalid(EXPOSED))?;
        Ok(*buf.downcast().expect("it is of its dtype"))
    }

    /// `buf` is what was taken, or a copy of that.
    pub(crate) fn give_back<T: Element>(&self, mut buf: rma_async::Buf<T>) {
        assert_eq!([buf.len(), size_of::<T>()], self.shape.map(|count| count as usize));
        let start = buf.as_mut_ptr().expose_provenance();
        lock(&self.state).memory = Some((Box::new(buf), start));
    }
}

#[pymethods]
impl Buf {
    /// The name of the elements' type.
    #[getter]
    fn dtype(&self) -> &str {
        self.dtype.name
    }

    fn __len__(&self) -> usize {
        self.shape[0] as usize
    }

    fn __repr__(&self) -> String {
        format!("Buf(len={}, dtype={})", self.shape[0], self.dtype)
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { dtype, shape: [len, size], state } = this.get();
        let mut state = lock(state);
        let Some((_, start)) = state.memory else { return Err(PyBufferError::new_err(EXPOSED)) };
        state.is_viewed = true;
        let asks = |flag| flags & flag == flag;
        let pointer =
            |flag, to: &isize| if asks(flag) { (&raw const *to).cast_mut() } else { null_mut() };
        let mut filled = ffi::Py_buffer::new();
        filled.buf = std::ptr::with_exposed_provenance_mut(start);
        filled.obj = this.clone().into_ptr();
        (filled.len, filled.itemsize, filled.ndim, filled.readonly) = (len * size, *size, 1, 0);
        (filled.shape, filled.strides) =
            (pointer(ffi::PyBUF_ND, len), pointer(ffi::PyBUF_STRIDES, size));
        if asks(ffi::PyBUF_FORMAT) {
            filled.format = dtype.format.as_ptr().cast_mut();
        }
        // SAFETY: Python passes a view to fill. What it points to lives as long as `obj`, which it holds.
        unsafe { view.write(filled) };
        Ok(())
    }

    /// numpy asks this only if the buffer was refused, and would otherwise make an array of one object.
    #[pyo3(signature = (*arguments, **options))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        arguments: &Bound<'py, PyTuple>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let view = PyMemoryView::from(this)?;
        let array = this.py().import("numpy")?.call_method1("asarray", (view,))?;
        array.call_method("__array__", arguments, options)
    }
}
