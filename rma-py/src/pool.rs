//! `Pool` and `Pages`.

use std::sync::Mutex;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use rma_async::{ErrorKind, FrozenPages};

use crate::array::{Array, has_buffer};
use crate::cycles::{Export, ExportRef, Holder, collected, hold};
use crate::dtype::{Dtype, Element, Erased, typed};
use crate::error::{Error, Result, invalid};
use crate::interpreter::{Helpers, call};
use crate::keeper::{Sweep, Traverse, swept};
use crate::operation::Operation;
use crate::work::{Job, OnCancel};
use crate::{Object, lock};

/// An array of the program's own, divided into pages.
#[pyclass(frozen, module = "rma_async")]
pub(crate) struct Pool {
    dtype: Dtype,
    pool: Mutex<Option<Erased>>,
    export: ExportRef,
    _sweep: Sweep,
}

impl Pool {
    pub(crate) fn new(
        endpoint: &rma_async::Endpoint,
        memory: &Bound<'_, PyAny>,
        page_len: usize,
    ) -> Result<Py<Self>> {
        let (py, array) = (memory.py(), Array::new(memory)?);
        let (dtype, export) = (array.dtype(), array.export(py)?);
        let pool = typed!(any dtype, T => {
            Ok(Box::new(array.typed::<T>()?.into_pool(endpoint, page_len)?) as Erased)
        })?;
        let pool = Mutex::new(Some(pool));
        Ok(hold(py, Self { dtype, pool, export: ExportRef::default(), _sweep: Sweep }, export)?)
    }

    fn typed<T: Element>(&self) -> Result<rma_async::Pool<T>> {
        let pool = lock(&self.pool);
        let pool = pool.as_ref().ok_or_else(|| collected("pool"))?.downcast_ref();
        Ok(pool.cloned().expect("it is of its dtype"))
    }
}

impl Holder for Pool {
    fn export(&self) -> &ExportRef {
        &self.export
    }

    fn let_go(&self, _: Python<'_>) {
        lock(&self.pool).take();
        self.export.clear();
    }
}

/// At most `limit` of `numbers`, which is an array of integers or any iterable.
fn page_numbers(numbers: &Bound<'_, PyAny>, limit: usize) -> Result<Vec<usize>> {
    let page = |number: i128| {
        let message = || format!("there is no page {number}");
        usize::try_from(number).map_err(|_| Error::new(ErrorKind::OutOfBounds, message()))
    };
    let array = has_buffer(numbers).then(|| Array::new(numbers).ok()).flatten();
    if let Some(array) = array.filter(|array| array.dtype().is_integer()) {
        return typed!(number array.dtype(), T => {
            array.typed::<T>()?.as_ref().iter().take(limit).map(|&number| page(number as i128)).collect()
        });
    }
    let numbers = call(numbers.py(), &Helpers::get(numbers.py()).page_numbers, (numbers, limit))?;
    numbers.extract::<Vec<i64>>()?.into_iter().map(|number| page(number.into())).collect()
}

#[pymethods]
impl Pool {
    /// Takes the pages with these numbers, in this order. They hold what they held.
    fn take(&self, numbers: &Bound<'_, PyAny>) -> Result<Py<Pages>> {
        // One more than there are is sure to include a bad one.
        let (py, limit) = (numbers.py(), self.__len__()? + 1);
        let numbers = swept(py, || page_numbers(numbers, limit))?;
        typed!(any self.dtype, T => Pages::new(py, self.typed::<T>()?.take(numbers)?, self.dtype, self.export.get(py)))
    }

    /// Takes any `count` pages, once so many are free. It takes its place in line when it is first awaited or polled.
    fn alloc(&self, py: Python<'_>, count: usize) -> Result<Py<Operation>> {
        let (dtype, export) = (self.dtype, self.export.get(py));
        let work = typed!(any dtype, T => {
            let pool = self.typed::<T>()?;
            let pages = Box::pin(async move { pool.alloc(count).await });
            Ok(Job::boxed(pages, OnCancel::Drop, export, move |py, export, pages| {
                Ok(Pages::new(py, pages?, dtype, export)?.into_any())
            }))
        })?;
        Ok(hold(py, Operation::of(work), self.export.get(py))?)
    }

    /// As `alloc`, but raises `Limit` if fewer pages are free.
    fn try_alloc(&self, py: Python<'_>, count: usize) -> Result<Py<Pages>> {
        typed!(any self.dtype, T => Pages::new(py, self.typed::<T>()?.try_alloc(count)?, self.dtype, self.export.get(py)))
    }

    /// The name of the elements' type.
    #[getter]
    fn dtype(&self) -> &str {
        self.dtype.name
    }

    /// The number of elements in a page.
    #[getter]
    fn page_len(&self) -> Result<usize> {
        typed!(any self.dtype, T => Ok(self.typed::<T>()?.page_len()))
    }

    /// The number of pages that can be taken now.
    #[getter]
    fn free(&self) -> Result<usize> {
        typed!(any self.dtype, T => Ok(self.typed::<T>()?.free()))
    }

    /// The number of pages that are kept from the pool because a lost peer may still reach them by RDMA.
    #[getter]
    fn quarantined(&self) -> Result<usize> {
        typed!(any self.dtype, T => Ok(self.typed::<T>()?.quarantined()))
    }

    fn __len__(&self) -> Result<usize> {
        typed!(any self.dtype, T => Ok(self.typed::<T>()?.len()))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.export.traverse(&visit)
    }

    fn __repr__(&self) -> String {
        match (self.__len__(), self.page_len(), self.free()) {
            (Ok(len), Ok(page_len), Ok(free)) => {
                format!("Pool(len={len}, page_len={page_len}, dtype={}, free={free})", self.dtype)
            }
            _ => "Pool(collected)".to_owned(),
        }
    }
}

/// A set of pages that has been taken from a pool. They return when it is released or collected.
#[pyclass(frozen, module = "rma_async")]
pub(crate) struct Pages {
    pub(crate) dtype: Dtype,
    numbers: Vec<usize>,
    page_len: usize,
    state: Mutex<State>,
    export: ExportRef,
    _sweep: Sweep,
}

enum State {
    /// `FrozenPages`, which puts and sends share.
    Here(Erased),
    /// Something that writes the pages has them.
    Lent,
    Released,
}

impl State {
    fn frozen<T: Element>(&self) -> Result<&FrozenPages<T>> {
        match self {
            Self::Here(pages) => Ok(pages.downcast_ref().expect("it is of its dtype")),
            Self::Lent => Err(invalid(
                "a region or an operation has these pages; if that was dropped or its task cancelled, they go back to their pool",
            )),
            Self::Released => Err(invalid("these pages have been released")),
        }
    }
}

impl Holder for Pages {
    fn export(&self) -> &ExportRef {
        &self.export
    }

    fn let_go(&self, py: Python<'_>) {
        self.release(py);
    }
}

impl Pages {
    /// `export` is that of their pool.
    fn new<T: Element>(
        py: Python<'_>,
        pages: rma_async::Pages<T>,
        dtype: Dtype,
        export: Option<Py<Export>>,
    ) -> Result<Py<Self>> {
        let (numbers, page_len) = (pages.numbers().to_vec(), pages.page_len());
        let state = Mutex::new(State::Here(Box::new(pages.freeze())));
        let this =
            Self { dtype, numbers, page_len, state, export: ExportRef::default(), _sweep: Sweep };
        Ok(hold(py, this, export)?)
    }

    pub(crate) fn share<T: Element>(&self) -> Result<FrozenPages<T>> {
        lock(&self.state).frozen().cloned()
    }

    pub(crate) fn lend<T: Element>(&self) -> Result<rma_async::Pages<T>> {
        let mut state = lock(&self.state);
        let pages = state.frozen::<T>()?.clone();
        *state = State::Lent;
        pages.thaw().map_err(|pages| {
            *state = State::Here(Box::new(pages));
            invalid(
                "a put, a send or a region is still reading these pages; await or revoke it first",
            )
        })
    }

    pub(crate) fn give_back<T: Element>(&self, pages: rma_async::Pages<T>) {
        let mut state = lock(&self.state);
        if matches!(*state, State::Lent) {
            *state = State::Here(Box::new(pages.freeze()));
        }
    }
}

#[pymethods]
impl Pages {
    /// Gives the pages back to their pool, as soon as no transfer or peer can touch them.
    fn release(&self, py: Python<'_>) {
        self.export.clear();
        swept(py, || *lock(&self.state) = State::Released);
    }

    /// The number of each page in its pool, in the order of the set.
    #[getter]
    fn numbers(&self) -> &[usize] {
        &self.numbers
    }

    /// The name of the elements' type.
    #[getter]
    fn dtype(&self) -> &str {
        self.dtype.name
    }

    /// The number of elements in a page.
    #[getter]
    fn page_len(&self) -> usize {
        self.page_len
    }

    fn __len__(&self) -> usize {
        self.numbers.len()
    }

    /// numpy would otherwise make an array of one object.
    #[pyo3(signature = (*_arguments, **_options))]
    fn __array__(&self, _arguments: Object, _options: Option<Object>) -> PyResult<()> {
        Err(PyTypeError::new_err(
            "Pages are no array; index the array of their pool with `pages.numbers`",
        ))
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_error))]
    fn __exit__(&self, py: Python<'_>, _error: Object) {
        self.release(py);
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.export.traverse(&visit)
    }

    fn __repr__(&self) -> String {
        format!(
            "Pages(len={}, page_len={}, dtype={})",
            self.numbers.len(),
            self.page_len,
            self.dtype
        )
    }
}
