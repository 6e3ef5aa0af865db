//! Bytes that are out on loan to peers or to a transfer.
//!
//! L1. A `Lent` gives out no reference to its bytes: all access goes through `racy`, unless the caller
//!     vouches that peers keep out meanwhile, as a window's protocols ensure.
//! L2. It becomes a `Raw` again only when the caller vouches that the loan has ended.
//! L3. If it is dropped before then, its bytes are retired, so a peer that can still reach them does no harm.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use rma_core::error::{Result, within};
use rma_core::memory::Extent;
use rma_core::racy;

use super::{Fill, Heap, Near, Raw, Stripes, View};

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

    pub(crate) fn is_in_heap(&self) -> bool {
        self.raw().is_in_heap()
    }

    /// Whether this is a `Frozen` of the program's own. A NIC may refuse such memory, because it is read-only or too large to pin.
    pub(crate) fn is_foreign(&self) -> bool {
        !self.is_in_heap() && self.page_count().is_none()
    }

    pub(crate) fn page_count(&self) -> Option<usize> {
        self.raw().page_count()
    }

    /// Counts a set's pages as quarantined until the loan ends, which may be never. Dropping the result, with
    /// no lock held, tells those who wait for pages.
    pub(crate) fn quarantine(&self) -> Option<Raw> {
        self.raw().page_set().inspect(|set| set.quarantine()).map(|set| Raw::of_pages(set.empty()))
    }

    /// Undoes [`Self::quarantine`].
    pub(crate) fn lift_quarantine(&self) {
        self.raw().page_set().inspect(|set| set.lift_quarantine());
    }

    /// Keeps the bytes allocated, and their pages backed, for as long as the process lives.
    pub(crate) fn leak(&self) {
        std::mem::forget(self.chunk());
    }

    /// Retires these bytes, and returns them if they are frozen.
    pub(crate) fn into_frozen(self) -> Option<Raw> {
        (!self.is_writable()).then(|| self.raw().share(0, self.len()))
    }

    pub(crate) fn extent(&self, offset: usize, len: usize) -> Extent<'_> {
        self.raw().extent(offset, len)
    }

    /// # Safety
    ///
    /// No peer, transport or `Chunk` will touch these bytes any more.
    pub(crate) unsafe fn reclaim(mut self) -> Raw {
        self.0.take().expect("it is taken only as the loan ends")
    }

    /// As [`Self::reclaim`], and leaves an empty loan in its place.
    ///
    /// # Safety
    ///
    /// As for `reclaim`.
    pub(crate) unsafe fn take(&mut self) -> Raw {
        // SAFETY: the caller vouches for the bytes.
        unsafe { std::mem::replace(self, Self::new(Raw::private(Vec::new()))).reclaim() }
    }

    /// Ends the loan of a part, and leaves the rest as it is.
    ///
    /// # Safety
    ///
    /// Nothing uses the returned `Raw`'s bytes while others may. No part is carved twice or touched
    /// through `self` until [`Self::take_dropped`] has given it, and once reclaimed, the whole is only dropped.
    pub(crate) unsafe fn carve(&self, offset: usize, len: usize) -> Raw {
        // SAFETY: the caller keeps the parts apart.
        unsafe { self.raw().part(offset, len) }
    }

    /// Whether dropped parts have left a contiguous range of at least `least` bytes.
    pub(crate) fn has_dropped(&self, least: usize) -> bool {
        self.raw().has_dropped(least)
    }

    /// Returns such a range to the loan, and gives its offsets.
    pub(crate) fn take_dropped(&self, least: usize) -> Option<Range<u64>> {
        self.raw().take_dropped(least)
    }

    /// Retires these bytes of the heap, and returns a copy of them in a buffer of the same kind.
    pub(crate) fn into_copy(self, heap: &Arc<Heap>) -> Result<Raw> {
        assert!(self.is_in_heap());
        let copy = heap.allocate(self.len(), Fill::Replacement)?;
        // SAFETY: two separate allocations of this length; no reference covers either (L1).
        unsafe { racy::copy(self.raw().as_ptr(), copy.as_ptr(), self.len()) };
        Ok(if self.is_writable() { copy } else { copy.freeze() })
    }

    fn writable_at(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (self.is_writable()
            && self.raw().is_contiguous()
            && within(self.len(), offset, len).is_ok())
        .then(|| self.raw().as_ptr().wrapping_add(offset))
    }

    /// A view of the bytes. If they are a region, `stripes` has its stripe locks.
    pub(crate) fn view<'a>(&'a self, stripes: Option<Stripes<'a>>) -> View<'a> {
        view_of(self.raw(), stripes)
    }

    /// Zeroes a part for a peer. `None` if it is out of bounds or not allowed.
    pub(crate) fn zero(&self, offset: usize, len: usize) -> Option<()> {
        // SAFETY: in bounds and writable, and no reference covers it (L1).
        self.writable_at(offset, len).map(|at| unsafe { racy::zero(at, len) })
    }

    /// Returns a handle to the bytes, through which another thread can copy with no lock held.
    pub(crate) fn chunk(&self) -> Chunk {
        // SAFETY: a `Chunk` keeps to L1, and `reclaim` requires that none is used afterwards.
        Chunk(unsafe { self.raw().alias(0, self.len()) })
    }
}

fn view_of<'a>(lent: &'a Raw, stripes: Option<Stripes<'a>>) -> View<'a> {
    // SAFETY: the bytes are live. Frozen ones may be behind a reference or shared with another loan, and
    // are not writable. Nothing is aimed at a part that has been carved. No reference covers the rest (L1).
    unsafe { View::new(lent.as_ptr(), lent.len(), lent.pages(), lent.is_unique(), stripes) }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(raw) = &self.0 {
            raw.retire();
        }
    }
}

pub(crate) struct Chunk(Raw);

impl Chunk {
    pub(crate) fn view(&self) -> View<'_> {
        view_of(&self.0, None)
    }

    /// # Safety
    ///
    /// Nobody writes the bytes in `range` while the reference lives.
    #[inline(always)]
    pub(crate) unsafe fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: live while the `Raw` is, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts(self.start_of(&range), range.len()) }
    }

    /// # Safety
    ///
    /// The bytes are not frozen, and nobody else reads or writes those in `range` while the reference lives.
    #[inline(always)]
    pub(crate) unsafe fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: as in `bytes`.
        unsafe { std::slice::from_raw_parts_mut(self.start_of(&range), range.len()) }
    }

    /// The address of `range`, which must be in bounds.
    #[inline(always)]
    fn start_of(&self, range: &Range<usize>) -> *mut u8 {
        assert!(self.0.is_contiguous() && range.start <= range.end && range.end <= self.len());
        self.0.as_ptr().wrapping_add(range.start)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// The bytes in `range`, to read.
    pub(crate) fn source(&self, range: Range<usize>) -> Near<'_> {
        // SAFETY: as in `view_of`.
        unsafe { Near::new(self.start_of(&range), range.len(), None, false) }
    }

    pub(crate) fn near(&self) -> Near<'_> {
        // SAFETY: as in `view_of`.
        unsafe { Near::new(self.0.as_ptr(), self.0.len(), self.0.pages(), self.0.is_unique()) }
    }
}
