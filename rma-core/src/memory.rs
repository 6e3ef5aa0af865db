//! Mapped memory, as transports and the engine pass it around.
//!
//! M1. A [`Memory`] is readable, and stays so while the value lives. A segment is also writable and page-aligned.
//!     The program's own memory has the alignment of its elements, and is writable unless it is frozen.
//! M2. Holding one grants no access by itself: other processes may be writing any part of it.
#![allow(unsafe_code)]

use std::ops::{Deref, Range};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::layout::{Shape, locate};
use crate::spans::Register;

/// One mapping of one segment, or memory of the program's own.
///
/// # Safety
///
/// `base` and `size` never change, and describe memory that meets M1.
pub unsafe trait Memory: Send + Sync {
    fn base(&self) -> NonNull<u8>;
    fn size(&self) -> usize;
    /// The file behind the mapping, if this process made it.
    fn file(&self) -> Option<BorrowedFd<'_>>;

    /// Whether this is a pool, which a transport registers once and as a whole.
    fn is_pool(&self) -> bool {
        false
    }

    /// Calls `register` with the [span](crate::spans) around `range`, and closes what that returns before any page of the span goes.
    /// Only a segment that keeps all its pages may leave this as it is.
    fn register_span(&self, _range: Range<usize>, register: &mut Register<'_>) {
        register(0..self.size());
    }
}

/// Bytes of one of this endpoint's heap segments, or of the program's own memory.
#[derive(Clone, Copy)]
pub struct Extent<'a> {
    pub memory: &'a Arc<dyn Memory>,
    /// Names a segment for as long as the endpoint lives. The program's own memory has no number.
    pub segment: Option<u32>,
    /// If the bytes are scattered, `offset` is a position in this shape. Only a streamed transport is given such bytes.
    pub pages: Option<&'a Arc<Shape>>,
    pub offset: usize,
    pub len: usize,
}

impl<'a> Extent<'a> {
    pub fn of_segment(
        memory: &'a Arc<dyn Memory>,
        segment: u32,
        offset: usize,
        len: usize,
    ) -> Self {
        Self { memory, segment: Some(segment), pages: None, offset, len }
    }

    fn shape(&self) -> Option<&'a Shape> {
        self.pages.map(Arc::as_ref)
    }

    /// Whether every byte lies within the memory.
    pub fn is_in_bounds(&self) -> bool {
        let size = self.memory.size();
        let (limit, extent) = self.shape().map_or((size, size), |it| (it.size(), it.extent()));
        extent <= size && self.offset.checked_add(self.len).is_some_and(|end| end <= limit)
    }

    /// As many of the first bytes as are contiguous.
    pub fn first_run(self) -> Self {
        let (offset, run) = locate(self.shape(), self.offset);
        Self { pages: None, offset, len: self.len.min(run), ..self }
    }

    /// Contiguous bytes that include these. If these are scattered, that is all of their pool.
    pub fn hull(self) -> Self {
        let whole = Self { pages: None, offset: 0, len: self.memory.size(), ..self };
        if self.pages.is_some() { whole } else { self }
    }
}

/// A segment that every process uses only as atomic words.
#[derive(Clone)]
pub struct Words {
    base: NonNull<AtomicU64>,
    len: usize,
    memory: Arc<dyn Memory>,
}

// SAFETY: it gives out only `&[AtomicU64]`, and its `Memory` is `Send` and `Sync`.
unsafe impl Send for Words {}
// SAFETY: as above.
unsafe impl Sync for Words {}

impl Words {
    /// # Safety
    ///
    /// `memory` is a segment, and nothing in this process may access it other than as `AtomicU64`s.
    pub unsafe fn new(memory: Arc<dyn Memory>) -> Self {
        Self { base: memory.base().cast(), len: memory.size() / 8, memory }
    }

    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.memory.file()
    }

    pub fn flag(&self, index: usize) -> Flag {
        Flag { word: (&self[index]).into(), _owner: Arc::new(self.clone()) }
    }
}

impl Deref for Words {
    type Target = [AtomicU64];

    #[inline(always)]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: live and aligned by M1, and only ever accessed atomically by the terms of `new`.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr(), self.len) }
    }
}

/// A flag that one side of a link sets once and for all, and the other side reads. It may lie in a shared segment.
#[derive(Clone)]
pub struct Flag {
    word: NonNull<AtomicU64>,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: it gives access only to an `AtomicU64`, which its owner keeps alive on any thread.
unsafe impl Send for Flag {}
// SAFETY: as above.
unsafe impl Sync for Flag {}

impl Default for Flag {
    /// A flag in this process's own memory.
    fn default() -> Self {
        let owner = Arc::new(AtomicU64::new(0));
        Self { word: (&*owner).into(), _owner: owner }
    }
}

impl Flag {
    #[inline(always)]
    fn word(&self) -> &AtomicU64 {
        // SAFETY: the word lies in what `_owner` keeps alive, and is only ever accessed atomically.
        unsafe { self.word.as_ref() }
    }

    /// Like [`Self::is_raised`], this orders nothing by itself.
    pub fn raise(&self) {
        self.word().store(1, Relaxed);
    }

    #[inline(always)]
    pub fn is_raised(&self) -> bool {
        self.word().load(Relaxed) != 0
    }
}
