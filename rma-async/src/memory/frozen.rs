//! [`Frozen`].

use std::marker::PhantomData;
use std::ops::{Deref, RangeBounds};
use std::{fmt, slice};

use bytemuck::Pod;
use bytes::Bytes;
use rma_core::element::Element;
use rma_core::error::Result;

use super::{Buf, Raw, resolve};

/// A read-only buffer that is cheap to clone and slice, so that many operations can read it at once
/// while you do too. [`Buf::freeze`] makes one, and [`from_owner`](Self::from_owner) wraps memory that you
/// already have. A `Frozen<u8>` converts to a [`Bytes`] with no copy.
///
/// ```
/// # let world = rma_async::World::local(1)?.remove(0);
/// let whole = world.buf_from(&[1u8, 2, 3])?.freeze();
/// let part = whole.slice(1..)?;
/// assert_eq!(*part, [2, 3]);
/// let whole = whole.thaw().unwrap_err(); // `part` is still there
/// drop(part);
/// whole.thaw().unwrap()[0] = 9;
/// # Ok::<(), rma_async::Error>(())
/// ```
pub struct Frozen<T> {
    pub(super) raw: Raw,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Frozen<T> {
    #[inline(always)]
    pub(super) fn new(raw: Raw) -> Self {
        Self { raw, element: PhantomData }
    }

    /// Wraps memory that you already have, such as a mapped file, with no copy. A `Vec` and a
    /// [`Bytes`] also have `From`.
    ///
    /// It is exposed, sent and put from in place, on every transport. No peer can map it, so on one host a
    /// peer's read of it needs this rank's progress task. `owner` is dropped with the last clone, on any thread.
    ///
    /// Other communication waits while a page of a mapped file is read from its disk, and nothing may truncate that file. Over RDMA, an owner that
    /// unmaps memory must do so through libc, as `memmap2` does, because registration caches do not see a raw system call.
    ///
    /// ```
    /// use bytes::Bytes;
    /// use rma_async::Frozen;
    ///
    /// let frozen = Frozen::from_owner(String::from("borrowed").into_bytes());
    /// let start = frozen.as_ptr();
    /// assert_eq!(Bytes::from(frozen).as_ptr(), start);
    /// ```
    pub fn from_owner(owner: impl AsRef<[T]> + Send + Sync + 'static) -> Self {
        // Checks the element type's size and alignment at compile time.
        Element::of::<T>();
        Self::new(Raw::foreign(owner, |owner| bytemuck::cast_slice(owner.as_ref())))
    }

    /// A part of this buffer, with no copy.
    ///
    /// # Errors
    ///
    /// If `range` does not lie within it.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (start, len) = resolve(range, self.len())?;
        Ok(Self::new(self.raw.share(start * size_of::<T>(), len * size_of::<T>())))
    }

    /// Gives back the whole [`Buf`] that was frozen, even if this is a slice of it.
    ///
    /// # Errors
    ///
    /// Gives `self` back while another clone, slice or operation holds the memory, if a lost
    /// peer may still be reading it, or if it never was a `Buf`.
    pub fn thaw(self) -> std::result::Result<Buf<T>, Self> {
        self.raw.thaw().map(Buf::new).map_err(Self::new)
    }
}

impl<T: Pod + Send + Sync> From<Vec<T>> for Frozen<T> {
    fn from(elements: Vec<T>) -> Self {
        Self::from_owner(elements)
    }
}

impl From<Bytes> for Frozen<u8> {
    fn from(bytes: Bytes) -> Self {
        Self::from_owner(bytes)
    }
}

impl From<Frozen<u8>> for Bytes {
    fn from(frozen: Frozen<u8>) -> Self {
        Self::from_owner(frozen)
    }
}

impl<T: Pod> Clone for Frozen<T> {
    fn clone(&self) -> Self {
        Self::new(self.raw.share(0, self.raw.len()))
    }
}

impl<T: Pod> Deref for Frozen<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.raw.bytes())
    }
}

impl<T: Pod> AsRef<[T]> for Frozen<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod + PartialEq> PartialEq for Frozen<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: Pod + Eq> Eq for Frozen<T> {}

impl<'a, T: Pod> IntoIterator for &'a Frozen<T> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for Frozen<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
