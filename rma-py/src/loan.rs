//! The memory that a program passes to an operation: an array or `Pages`.

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use rma_async::{Endpoint, Failed, Frozen, FrozenPages, Transfer};

use crate::Object;
use crate::array::Array;
use crate::cycles::{Holder, hold};
use crate::dtype::{Dtype, Element};
use crate::error::{Error, Result};
use crate::keeper::{Kept, Traverse, swept};
use crate::operation::Operation;
use crate::pool::Pages;

pub(crate) struct Loan<'a, 'py> {
    object: &'a Bound<'py, PyAny>,
    memory: Memory<'a>,
}

enum Memory<'a> {
    Array(Array),
    Pages(&'a Pages),
}

pub(crate) enum Source<T> {
    Array(Frozen<T>),
    Pages(FrozenPages<T>),
}

/// Evaluates `$body` with `$buffer` as whichever kind of source the loan gives.
macro_rules! with_source {
    ($loan:expr, $t:ty, $buffer:ident => $body:expr) => {
        match $loan.source::<$t>()? {
            $crate::loan::Source::Array($buffer) => $body,
            $crate::loan::Source::Pages($buffer) => $body,
        }
    };
}

pub(crate) use with_source;

impl<'a, 'py> Loan<'a, 'py> {
    /// Lends `object` to the holder that `start` makes. An array that is refused is released at once.
    pub(crate) fn with<H: Holder, I: Into<PyClassInitializer<H>>>(
        object: &'a Bound<'py, PyAny>,
        start: impl FnOnce(Self) -> Result<I>,
    ) -> Result<Py<H>> {
        let py = object.py();
        swept(py, || {
            let (export, memory) = match object.cast_exact::<Pages>() {
                Ok(pages) => (pages.get().export().get(py), Memory::Pages(pages.get())),
                Err(_) => {
                    let array = Array::new(object)?;
                    (array.export(py)?, Memory::Array(array))
                }
            };
            Ok(hold(py, start(Self { object, memory })?, export)?)
        })
    }

    pub(crate) fn dtype(&self) -> Dtype {
        match &self.memory {
            Memory::Array(array) => array.dtype(),
            Memory::Pages(pages) => pages.dtype,
        }
    }

    pub(crate) fn array(&self) -> Option<&Array> {
        match &self.memory {
            Memory::Array(array) => Some(array),
            Memory::Pages(_) => None,
        }
    }

    pub(crate) fn source<T: Element>(self) -> Result<Source<T>> {
        Ok(match self.memory {
            Memory::Array(array) => Source::Array(array.typed()?.into_frozen()),
            Memory::Pages(pages) => Source::Pages(pages.share()?),
        })
    }

    pub(crate) fn destination<T: Element>(
        self,
        endpoint: &Endpoint,
    ) -> Result<(rma_async::Pages<T>, Lender)> {
        let pages = match self.memory {
            Memory::Array(array) => array.typed()?.into_pages(endpoint)?,
            Memory::Pages(pages) => pages.lend()?,
        };
        Ok((pages, Lender::new(self.object)))
    }

    /// The transfer that `start` makes of this memory. Its result is the object that was lent.
    pub(crate) fn fill<T: Element>(
        self,
        endpoint: &Endpoint,
        start: impl FnOnce(rma_async::Pages<T>) -> Transfer<rma_async::Pages<T>>,
    ) -> Result<Operation> {
        let (pages, lender) = self.destination(endpoint)?;
        Ok(lender.after(start(pages)))
    }
}

/// The transfer of a source, which has no result.
pub(crate) fn drain<B: rma_async::Source>(transfer: Transfer<B>) -> Operation {
    Operation::transfer(transfer, (), |py, (), result| Ok(result.map(|_| py.None())?))
}

/// The object whose memory is lent.
pub(crate) struct Lender(Kept);

impl Traverse for Lender {
    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.traverse(visit)
    }
}

impl Lender {
    pub(crate) fn new(object: &Bound<'_, PyAny>) -> Self {
        Self(Kept::new(object.clone().unbind()))
    }

    pub(crate) fn into_object(self, py: Python<'_>) -> Object {
        self.0.get(py)
    }

    pub(crate) fn give_back<T: Element>(
        self,
        py: Python<'_>,
        pages: rma_async::Pages<T>,
    ) -> Object {
        let object = self.into_object(py);
        if let Ok(set) = object.bind(py).cast_exact::<Pages>() {
            set.get().give_back(pages);
        }
        object
    }

    pub(crate) fn fail<T: Element>(
        self,
        py: Python<'_>,
        failed: Failed<rma_async::Pages<T>>,
    ) -> Error {
        let error = failed.error().clone().into();
        if let Some(pages) = failed.into_buffer() {
            self.give_back(py, pages);
        }
        error
    }

    fn after<T: Element>(self, transfer: Transfer<rma_async::Pages<T>>) -> Operation {
        Operation::transfer(transfer, self, |py, lender, result| match result {
            Ok(pages) => Ok(lender.give_back(py, pages)),
            Err(failed) => Err(lender.fail(py, failed)),
        })
    }
}
