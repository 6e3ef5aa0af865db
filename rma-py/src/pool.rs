//! `Pool` and `Pages`.

use std::sync::Mutex;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use rma_async::{ErrorKind, FrozenPages};

use crate::array::{Array, has_buffer};
use crate::dtype::{Dtype, Element, Erased, typed};
use crate::error::{Error, Result, invalid};
use crate::interpreter::{Helpers, call};
use crate::keeper::{Sweep, swept};
use crate::operation::Operation;
use crate::{Object, lock};

/// An array of the program's own, divided into pages.
#[pyclass(frozen, module = "rma_async")]
pub(crate) struct Pool {
    dtype: Dtype,
    pool: Erased,
    _sweep: Sweep,
}

impl Pool {
    pub(crate) fn new(
        endpoint: &rma_async::Endpoint,
        array: Array,
        page_len: usize,
    ) -> Result<Self> {
        let dtype = array.dtype();
        let pool = typed!(any dtype, T => {
            Ok(Box::new(array.typed::<T>()?.into_pool(endpoint, page_len)?) as Erased)
        })?;
        Ok(Self { dtype, pool, _sweep: Sweep })
    }

    fn typed<T: Element>(&self) -> &rma_async::Pool<T> {
        self.pool.downcast_ref().expect("it is of its dtype")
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
    fn take(&self, numbers: &Bound<'_, PyAny>) -> Result<Pages> {
        // One more than there are is sure to include a bad one.
        let limit = self.__len__()? + 1;
        let numbers = swept(numbers.py(), || page_numbers(numbers, limit))?;
        typed!(any self.dtype, T => Ok(Pages::new(self.typed::<T>().take(numbers)?, self.dtype)))
    }

    /// Takes any `count` pages, once so many are free. It takes its place in line when it is first awaited or polled.
    fn alloc(&self, count: usize) -> Result<Operation> {
        let dtype = self.dtype;
        typed!(any dtype, T => {
            let pool = self.typed::<T>().clone();
            let pages = Box::pin(async move { pool.alloc(count).await });
            Ok(Operation::map(pages, move |pages| Pages::new(pages, dtype)))
        })
    }

    /// As `alloc`, but raises `Limit` if fewer pages are free.
    fn try_alloc(&self, count: usize) -> Result<Pages> {
        typed!(any self.dtype, T => Ok(Pages::new(self.typed::<T>().try_alloc(count)?, self.dtype)))
    }

    /// The name of the elements' type.
    #[getter]
    fn dtype(&self) -> &str {
        self.dtype.name
    }

    /// The number of elements in a page.
    #[getter]
    fn page_len(&self) -> Result<usize> {
        typed!(any self.dtype, T => Ok(self.typed::<T>().page_len()))
    }

    /// The number of pages that can be taken now.
    #[getter]
    fn free(&self) -> Result<usize> {
        typed!(any self.dtype, T => Ok(self.typed::<T>().free()))
    }

    /// The number of pages that are kept from the pool because a lost peer may still reach them by RDMA.
    #[getter]
    fn quarantined(&self) -> Result<usize> {
        typed!(any self.dtype, T => Ok(self.typed::<T>().quarantined()))
    }

    fn __len__(&self) -> Result<usize> {
        typed!(any self.dtype, T => Ok(self.typed::<T>().len()))
    }

    fn __repr__(&self) -> Result<String> {
        let (len, page_len, free) = (self.__len__()?, self.page_len()?, self.free()?);
        Ok(format!("Pool(len={len}, page_len={page_len}, dtype={}, free={free})", self.dtype))
    }
}

/// A set of pages that has been taken from a pool. They return when it is released or collected.
#[pyclass(frozen, module = "rma_async")]
pub(crate) struct Pages {
    pub(crate) dtype: Dtype,
    numbers: Vec<usize>,
    page_len: usize,
    state: Mutex<State>,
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

impl Pages {
    fn new<T: Element>(pages: rma_async::Pages<T>, dtype: Dtype) -> Self {
        let (numbers, page_len) = (pages.numbers().to_vec(), pages.page_len());
        let state = Mutex::new(State::Here(Box::new(pages.freeze())));
        Self { dtype, numbers, page_len, state, _sweep: Sweep }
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

    fn __repr__(&self) -> String {
        format!(
            "Pages(len={}, page_len={}, dtype={})",
            self.numbers.len(),
            self.page_len,
            self.dtype
        )
    }
}
