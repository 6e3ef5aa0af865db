//! Memory that the engine has lent to the transport, and the buffers of vectored I/O.
//!
//! S1. A [`Span`] lies within the `Memory` that it keeps mapped.
//! S2. Other threads may be using its bytes, so no reference covers them. Only the kernel and `racy` touch them.
//! S3. A span is written only if the engine has lent it for that: as the destination of a read, or as a
//!     writable registration. The transport drops it before the loan ends.
//! S4. A [`Source`] is readable and a [`Sink`] is writable for its lifetime, and each is laid out as an `iovec`.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;

use rma_core::memory::{Extent, Memory};
use rma_core::racy;

#[derive(Clone)]
pub(crate) struct Span {
    memory: Arc<dyn Memory>,
    offset: usize,
    len: usize,
    is_writable: bool,
}

impl Span {
    pub(crate) fn new(Extent { memory, offset, len, .. }: Extent<'_>, is_writable: bool) -> Self {
        assert!(offset.checked_add(len).is_some_and(|end| end <= memory.size()));
        Self { memory: memory.clone(), offset, len, is_writable }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    fn has(&self, offset: usize, len: usize) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.len)
    }

    pub(crate) fn part(&self, offset: usize, len: usize) -> Option<Self> {
        self.has(offset, len).then(|| Self { offset: self.offset + offset, len, ..self.clone() })
    }

    /// Drops the first `len` bytes.
    pub(crate) fn advance(&mut self, len: usize) {
        self.len = self.len.checked_sub(len).expect("the span has these bytes");
        self.offset += len;
    }

    fn iovec(&self, offset: usize, len: usize) -> libc::iovec {
        let start = self.memory.base().as_ptr().wrapping_add(self.offset + offset);
        libc::iovec { iov_base: start.cast(), iov_len: len }
    }

    pub(crate) fn source(&self, offset: usize, len: usize) -> Source<'_> {
        assert!(self.has(offset, len));
        Source(self.iovec(offset, len), PhantomData)
    }

    /// `None` if the bytes are out of bounds or read-only.
    pub(crate) fn sink(&self, offset: usize, len: usize) -> Option<Sink<'_>> {
        (self.is_writable && self.has(offset, len))
            .then(|| Sink(self.iovec(offset, len), PhantomData))
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Source<'a>(libc::iovec, PhantomData<&'a [u8]>);

impl<'a> From<&'a [u8]> for Source<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        let start = bytes.as_ptr().cast_mut().cast();
        Self(libc::iovec { iov_base: start, iov_len: bytes.len() }, PhantomData)
    }
}

impl Source<'_> {
    pub(crate) fn len(&self) -> usize {
        self.0.iov_len
    }

    /// Moves as many of the first bytes as fit into `room`, and returns their number.
    pub(crate) fn drain_into(&mut self, room: &mut [u8]) -> usize {
        let len = room.len().min(self.len());
        // SAFETY: the source is readable (S4), and `room` is exclusive, so the two do not overlap.
        unsafe { racy::copy(self.0.iov_base.cast(), room.as_mut_ptr(), len) };
        self.0.iov_base = self.0.iov_base.wrapping_byte_add(len);
        self.0.iov_len -= len;
        len
    }
}

#[repr(transparent)]
pub(crate) struct Sink<'a>(libc::iovec, PhantomData<&'a mut [u8]>);

impl<'a> From<&'a mut [u8]> for Sink<'a> {
    fn from(room: &'a mut [u8]) -> Self {
        Self(libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() }, PhantomData)
    }
}

impl Sink<'_> {
    pub(crate) fn len(&self) -> usize {
        self.0.iov_len
    }

    /// Copies as many of `bytes` as fit to the start.
    pub(crate) fn fill(self, bytes: &[u8]) {
        // SAFETY: the sink is writable (S4) and no reference covers it (S2), so `bytes` does not overlap it.
        unsafe { racy::copy(bytes.as_ptr(), self.0.iov_base.cast(), bytes.len().min(self.len())) };
    }
}
