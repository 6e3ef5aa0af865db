//! Frees an array that only a cycle keeps: one that has its own pool, pages, region or operation in an attribute.
//!
//! The collector must not take a lent array for garbage, since a finalizer may free the memory under the engine. But it only
//! lists an unreachable object whose type has `tp_del` in `gc.garbage`, and leaves all that this reaches alone.
//! An [`Export`] is such an object. Its holders let go once it is listed, and the array is freed when the engine has let go too.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use pyo3::prelude::*;
use pyo3::pyclass::boolean_struct::True;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyTuple, PyWeakrefReference};
use pyo3::{PyClass, PyTraverseError, PyVisit, ffi};
use rma_async::ErrorKind;

use crate::error::Error;
use crate::interpreter::call;
use crate::keeper::{Traverse, View, sweep};
use crate::{Object, lock};

/// A class whose objects keep an array lent.
pub(crate) trait Holder: PyClass<Frozen = True> + Sync {
    fn export(&self) -> &ExportRef;

    /// Does what being freed would do. Only a finalizer or a weak reference can find the holder afterwards.
    fn let_go(&self, py: Python<'_>);
}

/// The error of a holder that is used after it has let go.
pub(crate) fn collected(what: &str) -> Error {
    let message = format!("the collector has dropped this {what}, since only a cycle kept it");
    Error::new(ErrorKind::Closed, message)
}

/// Shows the collector the reference that a [`View`] has to its array.
#[derive(Default)]
#[pyclass(frozen, subclass, module = "rma_async._native")]
pub(crate) struct Export {
    view: OnceLock<Weak<View>>,
    holders: Mutex<Vec<WeakHolder>>,
}

/// The collector clears the reference if it frees the holder in the usual way, even if a finalizer then revives that.
struct WeakHolder {
    reference: Py<PyWeakrefReference>,
    let_go: fn(&Bound<'_, PyAny>),
}

struct Collector {
    /// The subclass of [`Export`] that has `tp_del`, a slot which pyo3 cannot fill.
    class: Object,
    garbage: Py<PyList>,
    /// A callback that does nothing. From 3.15, a weak reference with none is not cleared if its object is revived.
    ignore: Object,
}

static COLLECTOR: PyOnceLock<Collector> = PyOnceLock::new();

fn collector(py: Python<'_>) -> &'static Collector {
    COLLECTOR.get(py).expect("the module has been initialised")
}

pub(crate) fn install(py: Python<'_>) -> PyResult<()> {
    extern "C" fn del(_: *mut ffi::PyObject) {}
    let mut slots =
        [ffi::PyType_Slot { slot: ffi::Py_tp_del, pfunc: del as *mut c_void }, Default::default()];
    let name = c"rma_async._native.Export".as_ptr();
    let mut spec =
        ffi::PyType_Spec { name, basicsize: 0, itemsize: 0, flags: 0, slots: slots.as_mut_ptr() };
    let base = py.get_type::<Export>();
    // SAFETY: the thread has the GIL, the name is static, and the slots end with an empty one. All else is inherited.
    let class = unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyType_FromSpecWithBases(&mut spec, base.as_ptr()))?
    };
    let gc = py.import("gc")?;
    let collector = Collector {
        class: class.unbind(),
        garbage: gc.getattr("garbage")?.cast_into()?.unbind(),
        ignore: py.import("builtins")?.getattr("callable")?.unbind(),
    };
    if COLLECTOR.set(py, collector).is_ok() {
        gc.getattr("callbacks")?.call_method1("append", (wrap_pyfunction!(on_collection, py)?,))?;
    }
    Ok(())
}

/// The collector calls this before and after each collection. In Python code a Ctrl-C would be lost there.
#[pyfunction]
fn on_collection(py: Python<'_>, _phase: Object, _counts: Object) -> PyResult<()> {
    let (garbage, mut exports) = (collector(py).garbage.bind(py), Vec::new());
    // No Python code runs in this loop, so no thread can change the list.
    for at in (0..garbage.len()).rev() {
        if let Ok(export) = garbage.get_item(at)?.cast_into::<Export>() {
            garbage.del_item(at)?;
            exports.push(export);
        }
    }
    for export in exports {
        let holders = std::mem::take(&mut *lock(&export.get().holders));
        for WeakHolder { reference, let_go } in &holders {
            reference.bind(py).upgrade().iter().for_each(let_go);
        }
        lock(&export.get().holders).extend(holders);
    }
    sweep(py);
    Ok(())
}

impl Export {
    /// `None` if the array can be in no cycle that the collector finds.
    pub(crate) fn of(py: Python<'_>, view: &Arc<View>) -> PyResult<Option<Py<Self>>> {
        // SAFETY: the thread has the GIL, and the view keeps the object alive.
        let is_tracked =
            |array: &Object| unsafe { ffi::PyObject_GC_IsTracked(array.as_ptr()) != 0 };
        if !view.exporter().is_some_and(is_tracked) {
            return Ok(None);
        }
        let export = call(py, &collector(py).class, PyTuple::empty(py))?.cast_into::<Self>()?;
        export.get().view.get_or_init(|| Arc::downgrade(view));
        Ok(Some(export.unbind()))
    }
}

#[pymethods]
impl Export {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let view = self.view.get().and_then(Weak::upgrade);
        visit.call(view.as_ref().and_then(|view| view.exporter()))
    }
}

/// A holder's reference to the export of its array, if there is one.
#[derive(Default)]
pub(crate) struct ExportRef(Mutex<Option<Py<Export>>>);

impl ExportRef {
    pub(crate) fn get(&self, py: Python<'_>) -> Option<Py<Export>> {
        lock(&self.0).as_ref().map(|export| export.clone_ref(py))
    }

    pub(crate) fn take(&self) -> Option<Py<Export>> {
        lock(&self.0).take()
    }
}

impl From<Option<Py<Export>>> for ExportRef {
    fn from(export: Option<Py<Export>>) -> Self {
        Self(Mutex::new(export))
    }
}

impl Traverse for ExportRef {
    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        // The last collections call no callback, and Python warns of what they leave in `gc.garbage`.
        // SAFETY: this may be called at any time.
        if unsafe { ffi::Py_IsInitialized() } == 0 {
            return Ok(());
        }
        visit.call(&*lock(&self.0))
    }
}

/// Makes the object of a holder of `export`.
pub(crate) fn hold<H: Holder>(
    py: Python<'_>,
    holder: impl Into<PyClassInitializer<H>>,
    export: Option<Py<Export>>,
) -> PyResult<Py<H>> {
    let holder = Bound::new(py, holder)?;
    if let Some(export) = export {
        let reference = PyWeakrefReference::new_with(holder.as_any(), &collector(py).ignore)?;
        let let_go: fn(&Bound<'_, PyAny>) =
            |it| it.cast::<H>().expect("it was made as one").get().let_go(it.py());
        let mut holders = lock(&export.get().holders);
        if holders.len() == holders.capacity() {
            holders.retain(|holder| holder.reference.bind(py).upgrade().is_some());
            let kept = holders.len();
            holders.reserve(kept);
        }
        holders.push(WeakHolder { reference: reference.unbind(), let_go });
        drop(holders);
        *lock(&holder.get().export().0) = Some(export);
    }
    Ok(holder.unbind())
}
