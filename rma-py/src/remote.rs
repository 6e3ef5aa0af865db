//! `Remote` and `RemoteBox`.

use std::sync::Mutex;

use pyo3::prelude::*;
use rma_async::Endpoint;

use crate::dtype::{Dtype, Element, Erased, typed};
use crate::error::{Error, Result, invalid};
use crate::loan::{Loan, drain, with_source};
use crate::lock;
use crate::number::{element, index, optional_index};
use crate::operation::Operation;
use crate::reduction::Reducible;
use crate::work::{Job, OnCancel};

/// Memory at a peer, as one array. Offsets and lengths count elements.
#[pyclass(frozen, subclass, module = "rma_async")]
pub(crate) struct Remote {
    dtype: Dtype,
    len: usize,
    /// The rank that has the memory.
    #[pyo3(get)]
    rank: usize,
    /// Whether the owner lets it be written.
    #[pyo3(get)]
    is_writable: bool,
    /// A `Handle`, unless that was a box and has been delivered.
    handle: Mutex<Option<Erased>>,
    endpoint: Endpoint,
}

enum Handle<T> {
    Plain(rma_async::Remote<T>),
    Boxed(rma_async::RemoteBox<T>),
}

impl<T> Handle<T> {
    fn remote(&self) -> &rma_async::Remote<T> {
        match self {
            Self::Plain(remote) => remote,
            Self::Boxed(boxed) => boxed,
        }
    }
}

fn delivered() -> Error {
    invalid("the box has been delivered")
}

impl Remote {
    pub(crate) fn new<T: Element>(
        remote: rma_async::Remote<T>,
        dtype: Dtype,
        endpoint: Endpoint,
    ) -> Self {
        Self::of(Handle::Plain(remote), dtype, endpoint)
    }

    fn of<T: Element>(handle: Handle<T>, dtype: Dtype, endpoint: Endpoint) -> Self {
        let remote = handle.remote();
        let (len, rank, is_writable) = (remote.len(), remote.rank(), remote.is_writable());
        Self { dtype, len, rank, is_writable, handle: Mutex::new(Some(Box::new(handle))), endpoint }
    }

    /// `start` runs no Python code (G2).
    fn with<T: Element, R>(&self, start: impl FnOnce(&rma_async::Remote<T>) -> R) -> Result<R> {
        let handle = lock(&self.handle);
        let handle = handle.as_ref().ok_or_else(delivered)?.downcast_ref::<Handle<T>>();
        Ok(start(handle.expect("it is of its dtype").remote()))
    }

    fn write(
        &self,
        offset: usize,
        source: &Bound<'_, PyAny>,
        tag: Option<u64>,
    ) -> Result<Py<Operation>> {
        Loan::with(source, |loan| {
            loan.dtype().require(self.dtype)?;
            typed!(any self.dtype, T => with_source!(loan, T, source => self.with(|remote| {
                drain(match tag {
                    Some(tag) => remote.put_notify(offset, source, tag),
                    None => remote.put(offset, source),
                })
            })))
        })
    }

    fn read(
        &self,
        offset: usize,
        into: &Bound<'_, PyAny>,
        tag: Option<u64>,
    ) -> Result<Py<Operation>> {
        Loan::with(into, |loan| {
            loan.dtype().require(self.dtype)?;
            // An array travels as a set of one page, but need not be as long as a remote set.
            let (range, offset) = match loan.array() {
                Some(array) => (offset..offset.saturating_add(array.len()), 0),
                None => (0..self.len, offset),
            };
            typed!(any self.dtype, T => {
                let remote = self.with::<T, _>(|remote| remote.slice(range))??;
                loan.fill(&self.endpoint, |pages| match tag {
                    Some(tag) => remote.get_notify(offset, pages, tag),
                    None => remote.get(offset, pages),
                })
            })
        })
    }
}

/// Starts `$method` with `$value` as an element, and makes an operation of it with `$wrap`.
macro_rules! with_value {
    ($which:ident, $wrap:ident, $this:ident.$method:ident($offset:ident, $value:ident)) => {
        typed!($which $this.dtype, T => {
            let value: T = element($value, $this.dtype)?;
            $this.with(|remote| Operation::$wrap(remote.$method($offset, value)))
        })
    };
}

type Value<'a, 'py> = &'a Bound<'py, PyAny>;

#[pymethods]
impl Remote {
    /// Writes all of `source` at `offset`. It ends when the target can see the data.
    fn put(
        &self,
        #[pyo3(from_py_with = index)] offset: usize,
        source: Value,
    ) -> Result<Py<Operation>> {
        self.write(offset, source, None)
    }

    /// A put, and after its data a notification with `tag`.
    fn put_notify(
        &self,
        #[pyo3(from_py_with = index)] offset: usize,
        source: Value,
        tag: u64,
    ) -> Result<Py<Operation>> {
        self.write(offset, source, Some(tag))
    }

    /// Fills all of `into` from `offset`. The result is `into`.
    fn get(
        &self,
        #[pyo3(from_py_with = index)] offset: usize,
        into: Value,
    ) -> Result<Py<Operation>> {
        self.read(offset, into, None)
    }

    /// A get, and then a notification with `tag`, which tells the target that the elements may change.
    fn get_notify(
        &self,
        #[pyo3(from_py_with = index)] offset: usize,
        into: Value,
        tag: u64,
    ) -> Result<Py<Operation>> {
        self.read(offset, into, Some(tag))
    }

    /// Combines `source` with the elements from `offset` on, each of them atomically.
    #[pyo3(signature = (offset, source, how = "sum"))]
    fn accumulate(
        &self,
        #[pyo3(from_py_with = index)] offset: usize,
        source: Value,
        how: &str,
    ) -> Result<Py<Operation>> {
        Loan::with(source, |loan| {
            loan.dtype().require(self.dtype)?;
            typed!(word self.dtype, T => {
                let how = T::reduction(how)?;
                with_source!(loan, T, source => self.with(|remote| drain(remote.accumulate(offset, source, how))))
            })
        })
    }

    /// Writes one element. It is not atomic.
    fn put_value(
        &self,
        #[pyo3(from_py_with = index)] offset: usize,
        value: Value,
    ) -> Result<Operation> {
        with_value!(number, unit, self.put_value(offset, value))
    }

    /// Reads one element. It is not atomic.
    fn get_value(&self, #[pyo3(from_py_with = index)] offset: usize) -> Result<Operation> {
        typed!(number self.dtype, T => self.with::<T, _>(|remote| Operation::value(remote.get_value(offset))))
    }

    /// Reads one element atomically.
    fn load(&self, #[pyo3(from_py_with = index)] offset: usize) -> Result<Operation> {
        typed!(word self.dtype, T => self.with::<T, _>(|remote| Operation::value(remote.load(offset))))
    }

    /// Writes one element atomically.
    fn store(
        &self,
        #[pyo3(from_py_with = index)] offset: usize,
        value: Value,
    ) -> Result<Operation> {
        with_value!(word, unit, self.store(offset, value))
    }

    /// Replaces one element atomically. The result is what it was, here and in each `fetch_` method.
    fn swap(&self, #[pyo3(from_py_with = index)] offset: usize, value: Value) -> Result<Operation> {
        with_value!(word, value, self.swap(offset, value))
    }

    fn fetch_add(
        &self,
        #[pyo3(from_py_with = index)] offset: usize,
        value: Value,
    ) -> Result<Operation> {
        with_value!(word, value, self.fetch_add(offset, value))
    }

    fn fetch_min(
        &self,
        #[pyo3(from_py_with = index)] offset: usize,
        value: Value,
    ) -> Result<Operation> {
        with_value!(word, value, self.fetch_min(offset, value))
    }

    fn fetch_max(
        &self,
        #[pyo3(from_py_with = index)] offset: usize,
        value: Value,
    ) -> Result<Operation> {
        with_value!(word, value, self.fetch_max(offset, value))
    }

    fn fetch_and(
        &self,
        #[pyo3(from_py_with = index)] offset: usize,
        value: Value,
    ) -> Result<Operation> {
        with_value!(integer, value, self.fetch_and(offset, value))
    }

    fn fetch_or(
        &self,
        #[pyo3(from_py_with = index)] offset: usize,
        value: Value,
    ) -> Result<Operation> {
        with_value!(integer, value, self.fetch_or(offset, value))
    }

    fn fetch_xor(
        &self,
        #[pyo3(from_py_with = index)] offset: usize,
        value: Value,
    ) -> Result<Operation> {
        with_value!(integer, value, self.fetch_xor(offset, value))
    }

    /// Writes `new` if the element is `current`. The result is what it was, so it equals `current` if it was written.
    fn compare_exchange(
        &self,
        #[pyo3(from_py_with = index)] offset: usize,
        current: Value,
        new: Value,
    ) -> Result<Operation> {
        typed!(word self.dtype, T => {
            let (current, new): (T, T) = (element(current, self.dtype)?, element(new, self.dtype)?);
            self.with(|remote| {
                Operation::map(remote.compare_exchange(offset, current, new), |(Ok(was) | Err(was))| was)
            })
        })
    }

    /// The elements from `start` up to `stop`, or to the end.
    #[pyo3(signature = (start, stop = None))]
    fn slice(
        &self,
        #[pyo3(from_py_with = index)] start: usize,
        #[pyo3(from_py_with = optional_index)] stop: Option<usize>,
    ) -> Result<Self> {
        typed!(any self.dtype, T => {
            let part = self.with::<T, _>(|remote| remote.slice(start..stop.unwrap_or(self.len)))??;
            Ok(Self::new(part, self.dtype, self.endpoint.clone()))
        })
    }

    /// Waits for the earlier operations on its peer, and raises the error of one that nobody has awaited.
    fn flush(&self) -> Result<Operation> {
        typed!(any self.dtype, T => self.with::<T, _>(|remote| Operation::unit(remote.flush())))
    }

    /// The name of the elements' type.
    #[getter]
    fn dtype(&self) -> &str {
        self.dtype.name
    }

    fn __len__(&self) -> usize {
        self.len
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        let Self { rank, len, dtype, .. } = this.get();
        Ok(format!("{}(rank={rank}, len={len}, dtype={dtype})", this.get_type().name()?))
    }
}

/// Zeroed memory that this process has allocated at a peer. It is freed when this and its slices are collected.
#[pyclass(frozen, extends = Remote, module = "rma_async")]
pub(crate) struct RemoteBox;

impl RemoteBox {
    pub(crate) fn after<T: Element>(
        alloc: rma_async::Operation<rma_async::RemoteBox<T>>,
        dtype: Dtype,
        endpoint: Endpoint,
    ) -> Operation {
        Operation::new(alloc, move |py, boxed| {
            let remote = Remote::of(Handle::Boxed(boxed?), dtype, endpoint);
            Ok(Py::new(py, PyClassInitializer::from(remote).add_subclass(Self))?.into_any())
        })
    }
}

#[pymethods]
impl RemoteBox {
    /// Hands the memory to the peer that it is at, as a message with `tag`. A `recv` there gets it with no copy.
    fn deliver(this: &Bound<'_, Self>, tag: u64) -> Result<Operation> {
        let remote = this.as_super().clone().unbind();
        let handle = lock(&remote.get().handle).take().ok_or_else(delivered)?;
        typed!(any remote.get().dtype, T => {
            let Ok(Handle::<T>::Boxed(boxed)) = handle.downcast().map(|handle| *handle) else {
                unreachable!("a box has the handle of one")
            };
            Ok(Operation::of(Job::boxed(boxed.deliver(tag), OnCancel::GoOn, (), move |py, (), result| {
                let Err(failed) = result else { return Ok(py.None()) };
                let error = failed.error().clone();
                *lock(&remote.get().handle) = failed.into_buffer().map(|boxed| Box::new(Handle::Boxed(boxed)) as _);
                Err(error.into())
            })))
        })
    }
}
