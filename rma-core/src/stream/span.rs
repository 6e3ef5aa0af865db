//! Memory that the engine has lent to the transport, and the buffers of vectored I/O.
//!
//! S1. A [`Span`] lies within the `Memory` that it keeps mapped.
//! S2. Other threads may be using its bytes, so no reference covers them. Only the kernel and `racy` touch them.
//! S3. A span is written only if the engine has lent it for that: as the destination of a read, or as a
//!     writable registration. The transport drops it before the loan ends.
//! S4. A [`Source`] is readable and a [`Sink`] is writable for its lifetime, and each is laid out as an `iovec`.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::layout::{Shape, runs};
use crate::memory::{Extent, Memory};
use crate::racy;

/// The most buffers that Linux takes in one call.
pub const MOST_BUFFERS: usize = 1024;

#[derive(Clone)]
pub struct Span {
    memory: Arc<dyn Memory>,
    /// If the bytes are scattered, `offset` is a position in this shape.
    pages: Option<Arc<Shape>>,
    offset: usize,
    len: usize,
    is_writable: bool,
}

impl Span {
    pub fn new(extent: Extent<'_>, is_writable: bool) -> Self {
        assert!(extent.is_in_bounds());
        let Extent { memory, pages, offset, len, .. } = extent;
        Self { memory: memory.clone(), pages: pages.cloned(), offset, len, is_writable }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    fn has(&self, offset: usize, len: usize) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.len)
    }

    pub fn part(&self, offset: usize, len: usize) -> Option<Self> {
        self.has(offset, len).then(|| Self { offset: self.offset + offset, len, ..self.clone() })
    }

    /// Drops the first `len` bytes.
    pub fn advance(&mut self, len: usize) {
        self.len = self.len.checked_sub(len).expect("the span has these bytes");
        self.offset += len;
    }

    fn iovecs(&self, offset: usize, len: usize) -> impl Iterator<Item = IoVec> {
        let (base, start) = (self.memory.base().as_ptr(), self.offset + offset);
        runs(self.pages.as_deref(), start..start + len)
            .map(move |run| IoVec { start: base.wrapping_add(run.start), len: run.len() })
    }

    pub fn sources(&self, offset: usize, len: usize) -> impl Iterator<Item = Source<'_>> {
        assert!(self.has(offset, len));
        self.iovecs(offset, len).map(|iovec| Source(iovec, PhantomData))
    }

    /// `None` if the bytes are out of bounds or read-only.
    pub fn sinks(&self, offset: usize, len: usize) -> Option<impl Iterator<Item = Sink<'_>>> {
        (self.is_writable && self.has(offset, len))
            .then(|| self.iovecs(offset, len).map(|iovec| Sink(iovec, PhantomData)))
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct IoVec {
    start: *mut u8,
    len: usize,
}

impl IoVec {
    fn of_words(words: &[AtomicU64], bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= size_of_val(words));
        let start = words.as_ptr().cast::<u8>().cast_mut().wrapping_add(bytes.start);
        Self { start, len: bytes.len() }
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Source<'a>(IoVec, PhantomData<&'a [u8]>);

impl<'a> From<&'a [u8]> for Source<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self(IoVec { start: bytes.as_ptr().cast_mut(), len: bytes.len() }, PhantomData)
    }
}

#[allow(clippy::len_without_is_empty)]
impl<'a> Source<'a> {
    /// These `bytes` of shared words.
    pub fn of_words(words: &'a [AtomicU64], bytes: Range<usize>) -> Self {
        Self(IoVec::of_words(words, bytes), PhantomData)
    }

    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Copies as many of the first bytes as fit into `sinks`.
    pub fn scatter<'b>(mut self, sinks: impl IntoIterator<Item = Sink<'b>>) {
        let mut sinks = sinks.into_iter();
        while self.len() > 0
            && let Some(sink) = sinks.next()
        {
            self.drain_into(sink);
        }
    }

    /// Moves as many of the first bytes as fit into `sink`, and returns their number.
    pub fn drain_into<'b>(&mut self, sink: impl Into<Sink<'b>>) -> usize {
        self.drain_with(sink.into(), racy::copy)
    }

    /// As `drain_into`, but leaves the sink out of the caches.
    pub fn drain_non_temporal(&mut self, sink: Sink<'_>) -> usize {
        self.drain_with(sink, racy::copy_non_temporal)
    }

    #[inline(always)]
    fn drain_with(
        &mut self,
        Sink(room, _): Sink<'_>,
        copy: unsafe fn(*const u8, *mut u8, usize),
    ) -> usize {
        let len = room.len.min(self.len());
        assert!(room.start.addr().abs_diff(self.0.start.addr()) >= len);
        // SAFETY: the source is readable and the sink is writable (S4), and they are apart, as just checked.
        // No reference covers the sink but the one that it was made from (S2).
        unsafe { copy(self.0.start, room.start, len) };
        self.0 = IoVec { start: self.0.start.wrapping_add(len), len: self.0.len - len };
        len
    }
}

#[repr(transparent)]
pub struct Sink<'a>(IoVec, PhantomData<&'a mut [u8]>);

impl<'a> From<&'a mut [u8]> for Sink<'a> {
    fn from(room: &'a mut [u8]) -> Self {
        Self(IoVec { start: room.as_mut_ptr(), len: room.len() }, PhantomData)
    }
}

#[allow(clippy::len_without_is_empty)]
impl<'a> Sink<'a> {
    /// These `bytes` of shared words.
    pub fn of_words(words: &'a [AtomicU64], bytes: Range<usize>) -> Self {
        Self(IoVec::of_words(words, bytes), PhantomData)
    }

    pub fn len(&self) -> usize {
        self.0.len
    }
}
