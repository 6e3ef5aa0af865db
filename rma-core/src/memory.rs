//! Mapped memory, as transports and the engine pass it around.
//!
//! M1. A [`Memory`] is readable, writable and page-aligned, and stays so while the value lives.
//! M2. Holding one grants no access by itself: other processes may be writing any part of it.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// One mapping of one segment.
///
/// # Safety
///
/// `base` and `size` never change, and describe memory that meets M1.
pub unsafe trait Memory: Send + Sync {
    fn base(&self) -> NonNull<u8>;
    fn size(&self) -> usize;
    /// The file behind the mapping, if this process made it.
    fn file(&self) -> Option<BorrowedFd<'_>>;
}

/// A range of one of this endpoint's heap segments.
#[derive(Clone, Copy)]
pub struct Extent<'a> {
    pub memory: &'a Arc<dyn Memory>,
    /// Names `memory` for as long as the endpoint lives.
    pub segment: u32,
    pub offset: usize,
    pub len: usize,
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
    /// Nothing in this process may access `memory` other than as `AtomicU64`s.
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
