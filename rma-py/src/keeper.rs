//! Keeps Python's memory alive for the engine, which lets go of it on any thread and under its own lock.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, ffi};
use rma_fork::PerProcess;

use crate::{Object, interpreter, lock};

/// A leaked box that `PyObject_GetBuffer` has filled. It may point into itself.
pub(crate) struct View {
    buffer: NonNull<ffi::Py_buffer>,
    /// The buffer's own reference.
    exporter: Option<ManuallyDrop<Object>>,
}

// SAFETY: a view is only moved about, until `sweep` releases it with the GIL.
unsafe impl Send for View {}
// SAFETY: a shared reference to it gives access only to an `Object`.
unsafe impl Sync for View {}

impl View {
    pub(crate) fn exporter(&self) -> Option<&Object> {
        self.exporter.as_deref()
    }
}

enum Hold {
    /// It is shared only while the collector looks at it.
    Buffer(Arc<View>),
    Object(Object),
}

/// What keepers have left for the next [`sweep`], with rising numbers.
static DROPPED: PerProcess<Mutex<Vec<(u64, Hold)>>> = PerProcess::initial(Mutex::new(Vec::new()));
static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);

thread_local! {
    /// The number of what this thread is releasing. A sweep within that leaves all that is older, or the stack would grow with the queue.
    static RELEASING: Cell<u64> = const { Cell::new(0) };
}

/// The collector sees this reference only through an [`Export`](crate::cycles::Export), which keeps it from freeing the object.
pub(crate) struct Keeper(Option<Hold>);

impl Keeper {
    /// Asks `object` for its buffer. The view is valid for as long as the keeper lives.
    pub(crate) fn of_buffer(
        object: &Bound<'_, PyAny>,
    ) -> PyResult<(Self, NonNull<ffi::Py_buffer>)> {
        let buffer = NonNull::from(Box::leak(Box::new(ffi::Py_buffer::new())));
        // SAFETY: the thread has the GIL, and nothing else refers to the new box. The buffer's reference is never dropped here.
        let exporter = unsafe {
            if ffi::PyObject_GetBuffer(object.as_ptr(), buffer.as_ptr(), ffi::PyBUF_RECORDS_RO) != 0
            {
                drop(Box::from_raw(buffer.as_ptr()));
                return Err(PyErr::fetch(object.py()));
            }
            Bound::from_owned_ptr_or_opt(object.py(), buffer.as_ref().obj)
                .map(|exporter| ManuallyDrop::new(exporter.unbind()))
        };
        Ok((Self(Some(Hold::Buffer(Arc::new(View { buffer, exporter })))), buffer))
    }

    pub(crate) fn view(&self) -> Option<&Arc<View>> {
        if let Some(Hold::Buffer(view)) = &self.0 { Some(view) } else { None }
    }

    pub(crate) fn of_capsule(capsule: Object) -> Self {
        Self(Some(Hold::Object(capsule)))
    }
}

/// A reference to an object of the program's, which keeps no memory for the engine. Only [`sweep`] drops it, since its finalizer may release the GIL.
pub(crate) struct Kept(Keeper);

impl Kept {
    pub(crate) fn new(object: Object) -> Self {
        Self(Keeper(Some(Hold::Object(object))))
    }

    pub(crate) fn get(&self, py: Python<'_>) -> Object {
        self.object().clone_ref(py)
    }

    fn object(&self) -> &Object {
        let Some(Hold::Object(object)) = &self.0.0 else {
            unreachable!("it was made of an object")
        };
        object
    }
}

/// Shows the collector each [`Kept`] in a value, so that a cycle through one is freed.
pub(crate) trait Traverse {
    fn traverse(&self, _visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        Ok(())
    }
}

impl Traverse for () {}

impl Traverse for Kept {
    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(self.object())
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let mut dropped = lock(DROPPED.get());
        dropped.extend(self.0.take().map(|hold| (NEXT_NUMBER.fetch_add(1, Relaxed), hold)));
    }
}

/// Releases the objects whose keepers have been dropped. Their finalizers may run.
pub(crate) fn sweep(py: Python<'_>) {
    let outer = RELEASING.get();
    let next = || lock(DROPPED.get()).pop_if(|(number, _)| *number > outer);
    while let Some((number, hold)) = next() {
        RELEASING.set(number);
        match hold {
            Hold::Buffer(view) => {
                let View { buffer, .. } = Arc::into_inner(view).expect("this thread has the GIL");
                // SAFETY: its keeper has gone, so nothing uses the buffer or its box.
                unsafe {
                    interpreter::release_buffer(py, buffer.as_ptr());
                    drop(Box::from_raw(buffer.as_ptr()));
                }
            }
            Hold::Object(object) => interpreter::release(py, object),
        }
    }
    RELEASING.set(outer);
}

/// Runs `work`, and releases the arrays that it has let go of, also if it fails.
pub(crate) fn swept<T>(py: Python<'_>, work: impl FnOnce() -> T) -> T {
    let result = work();
    sweep(py);
    result
}

/// The last field of a class whose other fields may hold keepers. Only a thread with the GIL drops one.
pub(crate) struct Sweep;

impl Drop for Sweep {
    fn drop(&mut self) {
        Python::try_attach(sweep);
    }
}
