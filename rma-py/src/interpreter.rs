//! Calls into Python code.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use pyo3::{IntoPyObjectExt, ffi};

use crate::Object;

/// The parts of the package that are written in Python.
pub(crate) struct Helpers {
    pub(crate) dtype_name: Object,
    pub(crate) errors: Py<PyDict>,
    pub(crate) export: Object,
    pub(crate) page_numbers: Object,
    pub(crate) park: Object,
}

static HELPERS: PyOnceLock<Helpers> = PyOnceLock::new();

impl Helpers {
    pub(crate) fn load(py: Python<'_>) -> PyResult<()> {
        let find = |module, name| py.import(format!("rma_async.{module}"))?.getattr(name);
        let helpers = Self {
            dtype_name: find("_arrays", "dtype_name")?.unbind(),
            errors: find("_errors", "BY_KIND")?.cast_into()?.unbind(),
            export: find("_arrays", "export")?.unbind(),
            page_numbers: find("_arrays", "page_numbers")?.unbind(),
            park: find("_loops", "park")?.unbind(),
        };
        HELPERS.get_or_init(py, || helpers);
        Ok(())
    }

    pub(crate) fn get(py: Python<'_>) -> &'static Self {
        HELPERS.get(py).expect("the module has been initialised")
    }
}

unsafe extern "C-unwind" {
    fn PyObject_CallObject(
        function: *mut ffi::PyObject,
        arguments: *mut ffi::PyObject,
    ) -> *mut ffi::PyObject;
    fn Py_DecRef(object: *mut ffi::PyObject);
    fn PyBuffer_Release(view: *mut ffi::Py_buffer);
}

/// Before 3.14, an interpreter that is exiting ends a daemon thread by unwinding its stack, which aborts
/// the process at the first frame of pyo3. This stops such a thread for good instead, as 3.14 does.
fn unless_exiting<T>(run: impl FnOnce() -> T) -> T {
    struct Stop;
    impl Drop for Stop {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }
    let stop = Stop;
    let result = run();
    std::mem::forget(stop);
    result
}

pub(crate) fn call<'py>(
    py: Python<'py>,
    function: &Object,
    arguments: impl IntoPyObject<'py, Target = pyo3::types::PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    let arguments = arguments.into_bound_py_any(py)?;
    // SAFETY: the thread has the GIL, `arguments` is a tuple, and the result is a new reference or null.
    unsafe {
        let result = unless_exiting(|| PyObject_CallObject(function.as_ptr(), arguments.as_ptr()));
        Bound::from_owned_ptr_or_err(py, result)
    }
}

/// Drops a reference to an object whose finalizer may be Python code.
pub(crate) fn release(_: Python<'_>, object: Object) {
    // SAFETY: the thread has the GIL, and the reference is ours.
    unless_exiting(|| unsafe { Py_DecRef(object.into_ptr()) });
}

/// # Safety
///
/// `PyObject_GetBuffer` has filled `view`, and this is its last use.
pub(crate) unsafe fn release_buffer(_: Python<'_>, view: *mut ffi::Py_buffer) {
    // SAFETY: the thread has the GIL, and the caller vouches for `view`.
    unless_exiting(|| unsafe { PyBuffer_Release(view) });
}
