//! Memory that a Python object lends, through the buffer protocol or DLPack.
//!
//! A1. An array's elements are initialised, aligned, and in place for as long as its keeper lives.
//! A2. The program can still read and write them, as it can in any extension that releases the GIL. The library only
//!     copies and combines elements, and every bit pattern is one, so such a race spoils values and nothing else.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::marker::PhantomData;

use pyo3::ffi;
use pyo3::prelude::*;
use rma_async::{Endpoint, ErrorKind, Frozen, Pages, Pool};

use crate::buf::Buf;
use crate::cycles::Export;
use crate::dlpack;
use crate::dtype::{Dtype, Element};
use crate::error::{Error, Result, invalid};
use crate::interpreter::{Helpers, call};
use crate::keeper::Keeper;

/// What an exporter says of its memory.
pub(crate) struct Extent {
    pub(crate) start: *mut u8,
    /// In elements.
    pub(crate) len: usize,
    pub(crate) dtype: Dtype,
    pub(crate) is_contiguous: bool,
    pub(crate) is_writable: bool,
}

pub(crate) struct Array {
    extent: Extent,
    keeper: Keeper,
}

// SAFETY: the memory belongs to no thread (A1), and a keeper may be dropped on any.
unsafe impl Send for Array {}
// SAFETY: as above.
unsafe impl Sync for Array {}

pub(crate) fn has_buffer(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the thread has the GIL.
    unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

impl Array {
    pub(crate) fn new(object: &Bound<'_, PyAny>) -> Result<Self> {
        let py = object.py();
        let this = match has_buffer(object).then(|| Keeper::of_buffer(object)) {
            Some(Ok((keeper, view))) => {
                // SAFETY: the view lasts as long as the keeper.
                let mut extent = unsafe { describe(view.as_ref()) }?;
                // The buffer protocol has no format for some dtypes.
                extent.dtype =
                    object.cast_exact::<Buf>().map_or(extent.dtype, |buf| buf.get().dtype);
                Self { extent, keeper }
            }
            // Arrays on a GPU may have the buffer protocol, and refuse to use it.
            refused => {
                let refusal = refused.and_then(Result::err).map(|error| error.into_value(py));
                let capsule = call(py, &Helpers::get(py).export, (object, refusal))?;
                let extent = dlpack::read(&capsule);
                let keeper = Keeper::of_capsule(capsule.unbind());
                Self { extent: extent?, keeper }
            }
        };
        if !this.extent.is_contiguous {
            return Err(invalid(
                "the array is not contiguous in C order; pass a contiguous copy, or divide it into the pages of a pool",
            ));
        }
        if this.len() > 0 && this.extent.start.is_null() {
            return Err(invalid("the array has elements, but no memory"));
        }
        Ok(this)
    }

    /// Call this at most once.
    pub(crate) fn export(&self, py: Python<'_>) -> PyResult<Option<Py<Export>>> {
        self.keeper.view().map_or(Ok(None), |view| Export::of(py, view))
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.extent.dtype
    }

    pub(crate) fn len(&self) -> usize {
        self.extent.len
    }

    /// `T` is the Rust type of its dtype.
    pub(crate) fn typed<T: Element>(self) -> Result<Elements<T>> {
        assert_eq!(size_of::<T>(), self.dtype().size);
        if self.len() > 0 && !self.extent.start.cast::<T>().is_aligned() {
            return Err(invalid(format!(
                "the array is not aligned for its dtype, {}",
                self.dtype()
            )));
        }
        Ok(Elements(self, PhantomData))
    }
}

/// # Safety
///
/// `PyObject_GetBuffer` has filled `view`.
unsafe fn describe(view: &ffi::Py_buffer) -> Result<Extent> {
    // SAFETY: a format is null or a C string.
    let format = if view.format.is_null() { c"B" } else { unsafe { CStr::from_ptr(view.format) } };
    let dtype = Dtype::of_format(format.to_bytes(), view.itemsize as usize)
        .ok_or_else(|| Dtype::unknown(format!("with the buffer format {format:?}")))?;
    Ok(Extent {
        start: view.buf.cast(),
        len: view.len as usize / dtype.size,
        dtype,
        // SAFETY: the caller vouches for the view.
        is_contiguous: unsafe { ffi::PyBuffer_IsContiguous(view, b'C' as _) != 0 },
        is_writable: view.readonly == 0,
    })
}

/// An array that is aligned for `T`.
pub(crate) struct Elements<T>(Array, PhantomData<T>);

impl<T: Element> AsRef<[T]> for Elements<T> {
    fn as_ref(&self) -> &[T] {
        match self.0.extent {
            Extent { len: 0, .. } => &[],
            // SAFETY: A1 and A2.
            Extent { start, len, .. } => unsafe { std::slice::from_raw_parts(start.cast(), len) },
        }
    }
}

impl<T: Element> Elements<T> {
    pub(crate) fn into_frozen(self) -> Frozen<T> {
        Frozen::from_owner(self)
    }

    pub(crate) fn into_pool(self, endpoint: &Endpoint, page_len: usize) -> Result<Pool<T>> {
        self.check_writable()?;
        let Array { extent: Extent { start, len, .. }, keeper } = self.0;
        let start = if len == 0 { std::ptr::dangling_mut() } else { start.cast() };
        // SAFETY: A1 and A2, and the exporter lets the elements be written.
        Ok(unsafe { endpoint.pool_from_raw_parts(start, len, page_len, keeper) }?)
    }

    /// The whole array as a set of one page, or of none if it is empty.
    pub(crate) fn into_pages(self, endpoint: &Endpoint) -> Result<Pages<T>> {
        self.check_writable()?;
        Ok(match self.0.len() {
            0 => endpoint.pool(vec![T::zeroed()], 1)?.take([]),
            len => self.into_pool(endpoint, len)?.take([0]),
        }?)
    }

    fn check_writable(&self) -> Result<()> {
        match self.0.extent.is_writable {
            true => Ok(()),
            false => Err(Error::new(
                ErrorKind::ReadOnly,
                "the array is read-only, but this must write to it (to expose it for reading, pass writable=False)",
            )),
        }
    }
}
