//! [`Buf`].

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

use bytemuck::Pod;
use rma_core::error::{Result, within};

use super::{Frozen, Raw};

/// Private memory that operations can use with no copy. It is a plain `[T]` while you hold it.
///
/// [`World::buf`](crate::World::buf) makes one, zeroed and aligned to 64 bytes. An operation takes
/// it by value and gives it back when it ends. It may outlive the world that it came from.
///
/// ```
/// # let world = rma_async::World::local(1)?.remove(0);
/// let mut front = world.buf::<u32>(4)?;
/// front.copy_from_slice(&[1, 2, 3, 4]);
/// let back = front.split_off(1)?;
/// assert_eq!((&front[..], &back[..]), (&[1][..], &[2, 3, 4][..]));
/// front.join(back).unwrap();
/// assert_eq!(front.len(), 4);
/// # Ok::<(), rma_async::Error>(())
/// ```
pub struct Buf<T> {
    pub(super) raw: Raw,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Buf<T> {
    #[inline(always)]
    pub(crate) fn new(raw: Raw) -> Self {
        Self { raw, element: PhantomData }
    }

    /// Splits off the elements from `at` on, with no copy. The memory is freed when all parts are.
    ///
    /// # Errors
    ///
    /// If `at` is past the end.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        within(self.len(), at, 0)?;
        Ok(Self::new(self.raw.split_off(at * size_of::<T>())))
    }

    /// Undoes [`split_off`](Self::split_off).
    ///
    /// # Errors
    ///
    /// Gives `tail` back if it is not the part that follows this one.
    pub fn join(&mut self, tail: Self) -> std::result::Result<(), Self> {
        self.raw.join(tail.raw).map_err(Self::new)
    }

    /// Makes this read-only and cheap to clone, with no copy.
    pub fn freeze(self) -> Frozen<T> {
        Frozen::new(self.raw.freeze())
    }
}

impl<T: Pod> Deref for Buf<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.raw.bytes())
    }
}

impl<T: Pod> DerefMut for Buf<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.raw.bytes_mut())
    }
}

impl<T: Pod> AsRef<[T]> for Buf<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for Buf<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Pod + PartialEq> PartialEq for Buf<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: Pod + Eq> Eq for Buf<T> {}

impl<'a, T: Pod> IntoIterator for &'a Buf<T> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, T: Pod> IntoIterator for &'a mut Buf<T> {
    type Item = &'a mut T;
    type IntoIter = slice::IterMut<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for Buf<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
