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
use pyo3::types::{PyList, PySet, PyTuple, PyWeakrefReference};
use pyo3::{PyClass, PyTraverseError, PyVisit, ffi};
use rma_async::ErrorKind;

use crate::error::Error;
use crate::interpreter::call;
use crate::keeper::{Traverse, View, sweep};
use crate::{Object, lock};

/// A class whose objects keep an array lent.
pub(crate) trait Holder: PyClass<Frozen = True> + Sync {
    fn export(&self) -> &ExportRef;

    /// Ends its use of the array, or waits for a later call if a transfer is under way. Only a finalizer or a weak reference can find the holder afterwards.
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
    holders: Mutex<Vec<Weak<RawHolder>>>,
}

/// A holder's address, which only its own [`Claim`] keeps.
///
/// Holders take no weak references, since pyo3 runs their callbacks where the end of a daemon thread would abort the process.
struct RawHolder {
    object: *mut ffi::PyObject,
    on_listed: OnListed,
}

type OnListed = fn(&Bound<'_, PyAny>) -> PyResult<()>;

// SAFETY: the pointer is followed only with the GIL.
unsafe impl Send for RawHolder {}
// SAFETY: as above.
unsafe impl Sync for RawHolder {}

/// `None` if the holder has given up its claim, or is being freed.
fn upgrade<'py>(
    py: Python<'py>,
    holder: &Weak<RawHolder>,
) -> Option<(Bound<'py, PyAny>, OnListed)> {
    let RawHolder { object, on_listed } = *holder.upgrade()?;
    // SAFETY: the thread has the GIL, and the object's memory lasts until its claim has been dropped.
    unsafe {
        (ffi::Py_REFCNT(object) > 0).then(|| (Bound::from_borrowed_ptr(py, object), on_listed))
    }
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
        let holders = lock(&export.get().holders).clone();
        for (holder, on_listed) in holders.iter().filter_map(|holder| upgrade(py, holder)) {
            on_listed(&holder)?;
        }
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

impl Traverse for Option<Py<Export>> {
    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.iter().try_for_each(|export| show(visit, export))
    }
}

fn show(visit: &PyVisit<'_>, export: &Py<Export>) -> Result<(), PyTraverseError> {
    // The last collections call no callback, and Python warns of what they leave in `gc.garbage`.
    // SAFETY: this may be called at any time.
    if unsafe { ffi::Py_IsInitialized() } == 0 { Ok(()) } else { visit.call(export) }
}

/// A holder's reference to the export of its array, if there is one.
#[derive(Default)]
pub(crate) struct ExportRef(Mutex<Option<Claim>>);

struct Claim {
    export: Py<Export>,
    /// The collector clears this reference to `canary` if it takes the holder for garbage that the array does not keep.
    watch: Py<PyWeakrefReference>,
    canary: Py<PySet>,
    _holder: Arc<RawHolder>,
}

impl ExportRef {
    pub(crate) fn get(&self, py: Python<'_>) -> Option<Py<Export>> {
        lock(&self.0).as_ref().map(|claim| claim.export.clone_ref(py))
    }

    pub(crate) fn clear(&self) {
        lock(&self.0).take();
    }
}

impl Traverse for ExportRef {
    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        let Some(claim) = &*lock(&self.0) else { return Ok(()) };
        visit.call(&claim.canary)?;
        show(visit, &claim.export)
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
        let (watch, canary) = new_watch(py)?;
        let raw = Arc::new(RawHolder { object: holder.as_ptr(), on_listed: on_listed::<H> });
        let mut holders = lock(&export.get().holders);
        if holders.len() == holders.capacity() {
            holders.retain(|holder| holder.strong_count() > 0);
            let kept = holders.len();
            holders.reserve(kept);
        }
        holders.push(Arc::downgrade(&raw));
        drop(holders);
        *lock(&holder.get().export().0) = Some(Claim { export, watch, canary, _holder: raw });
    }
    Ok(holder.unbind())
}

fn new_watch(py: Python<'_>) -> PyResult<(Py<PyWeakrefReference>, Py<PySet>)> {
    let canary = PySet::empty(py)?;
    Ok((PyWeakrefReference::new_with(&canary, &collector(py).ignore)?.unbind(), canary.unbind()))
}

/// Has the holder let go, unless a finalizer has revived it. That one is watched afresh.
fn on_listed<H: Holder>(holder: &Bound<'_, PyAny>) -> PyResult<()> {
    let (py, holder) = (holder.py(), holder.cast::<H>()?.get());
    // Making an object may run other threads, so it comes before the lock (G2).
    let fresh = new_watch(py)?;
    match &mut *lock(&holder.export().0) {
        Some(claim) if claim.watch.bind(py).upgrade().is_none() => {
            (claim.watch, claim.canary) = fresh;
            return Ok(());
        }
        _ => {}
    }
    holder.let_go(py);
    Ok(())
}
