//! [`PipeMessage`].

use std::marker::PhantomData;
use std::ops::Deref;
use std::{fmt, slice};

use bytemuck::Pod;

use crate::memory::{Raw, Slice};

/// A message of a pipe, where it has arrived. It derefs to the elements, which are aligned to 64 bytes.
///
/// It takes room in the pipe until it is dropped, in any order and on any thread. It may outlive its reader.
pub struct PipeMessage<T> {
    /// Its bytes, if it did not come through the ring.
    spilled: Option<Raw>,
    slice: Slice,
    /// Bytes that have been read as a stream.
    pub(super) skipped: usize,
    element: PhantomData<fn() -> T>,
}

impl<T> PipeMessage<T> {
    #[inline(always)]
    pub(super) fn new(slice: Slice, spilled: Option<Raw>) -> Self {
        Self { spilled, slice, skipped: 0, element: PhantomData }
    }

    #[inline(always)]
    pub(super) fn bytes(&self) -> &[u8] {
        &self.spilled.as_ref().map_or(self.slice.bytes(), Raw::bytes)[self.skipped..]
    }
}

impl<T: Pod> Deref for PipeMessage<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.bytes())
    }
}

impl<T: Pod> AsRef<[T]> for PipeMessage<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<'a, T: Pod> IntoIterator for &'a PipeMessage<T> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for PipeMessage<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
