//! Bytes that are out on loan to peers or to a transfer.
//!
//! L1. A `Lent` gives out no reference to its bytes: all access goes through `racy`.
//! L2. It becomes a `Raw` again only when the caller vouches that the loan has ended.
//! L3. Dropped without that, it is retired, so whoever may still reach it harms nobody.
#![allow(unsafe_code)]

use std::sync::Arc;

use rma_core::amo::Amo;
use rma_core::error::{Result, within};
use rma_core::memory::Extent;
use rma_core::racy;
use rma_core::transport::Direction;

use super::mapped::Entry;
use super::{Fill, Heap, Mapped, Raw};

pub(crate) struct Lent(Option<Raw>);

impl Lent {
    pub(crate) fn new(raw: Raw) -> Self {
        Self(Some(raw))
    }

    fn raw(&self) -> &Raw {
        self.0.as_ref().expect("it is taken only as the loan ends")
    }

    pub(crate) fn len(&self) -> usize {
        self.raw().len()
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.raw().is_unique()
    }

    pub(crate) fn extent(&self, offset: usize, len: usize) -> Extent<'_> {
        self.raw().extent(offset, len)
    }

    /// # Safety
    ///
    /// No peer, transport or `Chunk` can touch these bytes any more.
    pub(crate) unsafe fn reclaim(mut self) -> Raw {
        self.0.take().expect("it is taken only as the loan ends")
    }

    /// Ends the loan of a part, and leaves the rest as it is.
    ///
    /// # Safety
    ///
    /// Nothing uses the returned `Raw`'s bytes while others may. No part is carved twice or touched
    /// through `self` afterwards, and once reclaimed, the whole is only dropped.
    pub(crate) unsafe fn carve(&self, offset: usize, len: usize) -> Raw {
        // SAFETY: the caller keeps the parts apart.
        unsafe { self.raw().alias(offset, len) }
    }

    /// Retires these bytes, and gives a buffer of the same kind with what they held.
    pub(crate) fn into_copy(self, heap: &Arc<Heap>) -> Result<Raw> {
        let copy = heap.allocate(self.len(), Fill::Replacement)?;
        // SAFETY: two separate allocations of this length; no reference covers either (L1).
        unsafe { racy::copy(self.raw().as_ptr(), copy.as_ptr(), self.len()) };
        Ok(if self.is_writable() { copy } else { copy.freeze() })
    }

    fn writable_at(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (self.is_writable() && within(self.len(), offset, len).is_ok())
            .then(|| self.raw().as_ptr().wrapping_add(offset))
    }

    /// Applies an atomic for a peer. `None` if it is out of bounds, misaligned or not allowed.
    pub(crate) fn apply(&self, offset: usize, amo: Amo) -> Option<u64> {
        let size = amo.number.size();
        let at = self.raw().as_ptr().wrapping_add(offset);
        let allowed =
            within(self.len(), offset, size).is_ok() && (self.is_writable() || !amo.writes());
        // SAFETY: in bounds and aligned. No reference covers writable bytes (L1), and frozen ones are only loaded.
        (allowed && at.addr().is_multiple_of(size)).then(|| unsafe { racy::apply(at, amo) })
    }

    /// Writes a part for a peer. `None` if it is out of bounds or not allowed.
    pub(crate) fn write(&self, offset: usize, data: &[u8]) -> Option<()> {
        // SAFETY: in bounds and writable, and no reference covers it (L1), so `data` lies elsewhere.
        self.writable_at(offset, data.len())
            .map(|at| unsafe { racy::copy(data.as_ptr(), at, data.len()) })
    }

    /// Zeroes a part for a peer. `None` if it is out of bounds or not allowed.
    pub(crate) fn zero(&self, offset: usize, len: usize) -> Option<()> {
        // SAFETY: in bounds and writable, and no reference covers it (L1).
        self.writable_at(offset, len).map(|at| unsafe { racy::zero(at, len) })
    }

    /// A part that another thread can copy to or from with no lock held.
    pub(crate) fn chunk(&self, offset: usize, len: usize) -> Chunk {
        assert!(within(self.len(), offset, len).is_ok());
        // SAFETY: a `Chunk` keeps to L1, and `reclaim` requires that none is left.
        Chunk { whole: unsafe { self.raw().alias(0, self.len()) }, offset, len }
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(raw) = &self.0 {
            raw.retire();
        }
    }
}

pub(crate) struct Chunk {
    whole: Raw,
    offset: usize,
    len: usize,
}

impl Chunk {
    fn as_ptr(&self) -> *mut u8 {
        self.whole.as_ptr().wrapping_add(self.offset)
    }

    /// Copies between this and `far` at `offset`. False if the region may not be touched.
    pub(crate) fn exchange(self, direction: Direction, far: &Mapped, offset: usize) -> bool {
        assert!(direction == Direction::Write || self.whole.is_unique());
        // SAFETY: the bytes are live, and writable if they are written. Only frozen ones can be
        // behind a reference (L1), and those are only read.
        unsafe { far.copy(Entry::Admitted, direction, self.as_ptr(), offset, self.len) }
    }

    pub(crate) fn fill_from(self, source: Self) {
        assert!(self.whole.is_unique() && self.len == source.len);
        // SAFETY: chunks of two separate loans, of one length; no reference covers the written one (L1).
        unsafe { racy::copy(source.as_ptr(), self.as_ptr(), self.len) }
    }
}
