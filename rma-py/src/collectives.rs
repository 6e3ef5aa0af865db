//! The collectives of a `World`, on memory of any dtype.

use pyo3::prelude::*;

use crate::array::Array;
use crate::buf::Buf;
use crate::dtype::{Dtype, typed};
use crate::error::Result;
use crate::keeper::swept;
use crate::loan::Loan;
use crate::message::dtype_of;
use crate::number::element;
use crate::operation::Operation;
use crate::reduction::Reducible;

pub(crate) struct Collectives<'a>(pub(crate) &'a rma_async::World);

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

/// Lends `source` to `start`, which copies what it needs.
fn copied(
    source: Any,
    start: impl FnOnce(Dtype, Array) -> Result<Operation>,
) -> Result<Py<Operation>> {
    let started = || Array::new(source).and_then(|array| start(array.dtype(), array));
    Ok(Py::new(source.py(), swept(source.py(), started)?)?)
}

impl Collectives<'_> {
    pub(crate) fn broadcast(self, root: usize, buffer: Any) -> Result<Py<Operation>> {
        Loan::with(
            buffer,
            |loan| typed!(any loan.dtype(), T => loan.fill::<T>(self.0.endpoint(), |pages| self.0.broadcast(root, pages))),
        )
    }

    pub(crate) fn allreduce(self, buffer: Any, how: &str) -> Result<Py<Operation>> {
        Loan::with(buffer, |loan| {
            typed!(word loan.dtype(), T => {
                let how = T::reduction(how)?;
                loan.fill(self.0.endpoint(), |pages| self.0.allreduce(pages, how))
            })
        })
    }

    pub(crate) fn allreduce_value(
        self,
        value: Any,
        how: &str,
        dtype: Option<Dtype>,
    ) -> Result<Py<Operation>> {
        let dtype = dtype_of(value, dtype)?;
        typed!(word dtype, T => {
            let reduce = self.0.allreduce_value(element::<T>(value, dtype)?, T::reduction(how)?);
            Ok(Py::new(value.py(), Operation::value(reduce))?)
        })
    }

    pub(crate) fn reduce(self, root: usize, source: Any, how: &str) -> Result<Py<Operation>> {
        copied(source, |dtype, array| {
            typed!(word dtype, T => {
                let reduce = self.0.reduce(root, array.typed::<T>()?.as_ref(), T::reduction(how)?);
                Ok(Operation::map(reduce, move |buf| buf.map(|buf| Buf::new(buf, dtype))))
            })
        })
    }

    pub(crate) fn allgather(self, source: Any) -> Result<Py<Operation>> {
        copied(source, |dtype, array| {
            typed!(any dtype, T => {
                let gather = self.0.allgather(array.typed::<T>()?.as_ref());
                Ok(Operation::map(gather, move |buf| Buf::new(buf, dtype)))
            })
        })
    }

    pub(crate) fn gather(self, root: usize, source: Any) -> Result<Py<Operation>> {
        copied(source, |dtype, array| {
            typed!(any dtype, T => {
                let gather = self.0.gather(root, array.typed::<T>()?.as_ref());
                Ok(Operation::map(gather, move |buf| buf.map(|buf| Buf::new(buf, dtype))))
            })
        })
    }

    pub(crate) fn scatter(
        self,
        root: usize,
        source: Option<Any>,
        into: Any,
    ) -> Result<Py<Operation>> {
        Loan::with(into, |loan| {
            let source = source.map(Array::new).transpose()?;
            source.iter().try_for_each(|source| source.dtype().require(loan.dtype()))?;
            typed!(any loan.dtype(), T => {
                let source = source.map(Array::typed::<T>).transpose()?;
                let blocks = source.as_ref().map_or(&[][..], AsRef::as_ref);
                loan.fill(self.0.endpoint(), |pages| self.0.scatter(root, blocks, pages))
            })
        })
    }

    pub(crate) fn alltoall(self, buffer: Any) -> Result<Py<Operation>> {
        Loan::with(
            buffer,
            |loan| typed!(any loan.dtype(), T => loan.fill::<T>(self.0.endpoint(), |pages| self.0.alltoall(pages))),
        )
    }
}
