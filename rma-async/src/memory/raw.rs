//! Untyped ownership of heap bytes, which `Buf` and `Frozen` give a type to.
//!
//! B1. `start..start + len` is initialised and lies in the allocation that `block` keeps alive.
//! B2. Over a `Block::Unique`, no other `Raw` covers these bytes, and no peer or transfer is using
//!     them. Handing them to one takes the `Raw` and makes it a `Lent`.
//! B3. Over a `Block::Shared`, any number of `Raw`s and readers may cover them, and nothing writes.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use rma_core::memory::Extent;

use super::heap::{ALIGN, Allocation};

enum Block {
    Unique(Allocation),
    /// Holds the `Raw` that was frozen, to give it back on thawing.
    Shared(Raw),
}

// Public only because the sealed buffer traits name it; no path to it leaves the crate.
#[allow(missing_docs, missing_debug_implementations)]
pub struct Raw {
    start: NonNull<u8>,
    len: usize,
    block: Arc<Block>,
}

// SAFETY: by B2 and B3 it acts as a `Box<[u8]>` or an `Arc<[u8]>` does.
unsafe impl Send for Raw {}
// SAFETY: as above.
unsafe impl Sync for Raw {}

impl Raw {
    /// `offset..offset + len` is what the heap has just set aside for `allocation`.
    pub(super) fn new(allocation: Allocation, offset: usize, len: usize) -> Self {
        assert!(offset + len <= allocation.arena.memory.size());
        // SAFETY: in bounds, as just checked.
        let start = unsafe { allocation.arena.memory.base().add(offset) };
        Self { start, len, block: Arc::new(Block::Unique(allocation)) }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub(crate) fn is_aligned(&self) -> bool {
        self.start.addr().get().is_multiple_of(ALIGN)
    }

    #[inline(always)]
    pub(crate) fn is_unique(&self) -> bool {
        matches!(*self.block, Block::Unique(_))
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: live by B1, and nothing else writes by B2 or B3.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }
    }

    #[inline(always)]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.is_unique());
        // SAFETY: live by B1, and ours alone by B2.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) }
    }

    fn allocation(&self) -> &Allocation {
        match &*self.block {
            Block::Unique(allocation) => allocation,
            Block::Shared(whole) => whole.allocation(),
        }
    }

    pub(super) fn extent(&self, offset: usize, len: usize) -> Extent<'_> {
        assert!(offset <= self.len && len <= self.len - offset);
        let arena = &self.allocation().arena;
        let offset = self.start.addr().get() - arena.memory.base().addr().get() + offset;
        Extent { memory: &arena.memory, segment: arena.id, offset, len }
    }

    /// Keeps the allocation's addresses from ever being handed out again.
    pub(super) fn retire(&self) {
        self.allocation().retired.store(true, Release); // pairs with the load in `thaw`
    }

    /// A second `Raw` over part of this one.
    ///
    /// # Safety
    ///
    /// The caller restores B2, unless the block is shared.
    pub(super) unsafe fn alias(&self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: in bounds, as just checked.
        Self { start: unsafe { self.start.add(offset) }, len, block: self.block.clone() }
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    pub(super) fn split_off(&mut self, at: usize) -> Self {
        // SAFETY: `self` gives up those bytes on the next line.
        let tail = unsafe { self.alias(at, self.len - at) };
        self.len = at;
        tail
    }

    pub(super) fn join(&mut self, tail: Self) -> Result<(), Self> {
        if !Arc::ptr_eq(&self.block, &tail.block)
            || self.as_ptr().wrapping_add(self.len) != tail.as_ptr()
        {
            return Err(tail);
        }
        self.len += tail.len;
        Ok(())
    }

    pub(super) fn freeze(self) -> Self {
        Self { start: self.start, len: self.len, block: Arc::new(Block::Shared(self)) }
    }

    pub(super) fn share(&self, offset: usize, len: usize) -> Self {
        assert!(!self.is_unique());
        // SAFETY: the block is shared.
        unsafe { self.alias(offset, len) }
    }

    /// The `Raw` that was frozen, if nothing else can read it.
    pub(super) fn thaw(self) -> Result<Self, Self> {
        let Self { start, len, block } = self;
        match Arc::try_unwrap(block) {
            Ok(Block::Shared(whole)) if !whole.allocation().retired.load(Acquire) => Ok(whole),
            Ok(block) => Err(Self { start, len, block: Arc::new(block) }),
            Err(block) => Err(Self { start, len, block }),
        }
    }
}
