//! Untyped ownership of bytes, which the buffer types give a type to.
//!
//! B1. The bytes are initialised and lie in the memory that `owner` keeps alive. They are `start..start + len`, or
//!     if they are scattered, those that `pages` selects from `start` on. `pages` selects no byte twice.
//! B2. With an `Owner::Heap` or an `Owner::Pool`, the bytes are *unique*: no other `Raw` covers them, and no peer
//!     or transfer is using them. Handing them to one takes the `Raw` and makes it a `Lent`.
//! B3. With an `Owner::Shared`, any number of `Raw`s and readers may cover them, and nothing writes.
//! B4. An `Owner::Foreign` is like a shared one, but outside the heap.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use rma_core::layout::{Shape, runs};
use rma_core::memory::{Extent, Memory};

use super::allocation::{Account, Allocation};
use super::foreign::{Foreign, Pinned};
use super::heap::ALIGN;
use super::page_table::PageSet;

#[derive(Clone)]
enum Owner {
    Heap(Arc<Allocation>),
    Pool(Arc<PageSet>),
    /// Holds the `Raw` that was frozen, to give it back on thawing.
    Shared(Arc<Raw>),
    Foreign(Arc<dyn Memory>),
}

struct Span {
    start: NonNull<u8>,
    len: usize,
    /// Present if the bytes are scattered. Then they are of a pool, and `start` is where that starts.
    pages: Option<Arc<Shape>>,
    owner: Owner,
}

// SAFETY: by B2 to B4 it acts as a `Box<[u8]>` or an `Arc<[u8]>` does.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

/// One word, so that a buffer goes into an operation and comes out of its future in a register.
pub(crate) struct Raw(Arc<Span>);

impl Raw {
    /// The first `len` bytes of what has just been set aside for `allocation`.
    pub(super) fn new(allocation: Allocation, len: usize) -> Self {
        let offset = allocation.offset();
        assert!(offset + len <= allocation.arena.memory.size());
        // SAFETY: in bounds, as just checked.
        let start = unsafe { allocation.arena.memory.base().add(offset) };
        Self::contiguous(start, len, Owner::Heap(Arc::new(allocation)))
    }

    fn contiguous(start: NonNull<u8>, len: usize, owner: Owner) -> Self {
        Self(Arc::new(Span { start, len, pages: None, owner }))
    }

    /// The bytes at `offsets` from `base`, which is the start of a pool.
    fn scattered(
        base: NonNull<u8>,
        offsets: impl Iterator<Item = Range<usize>>,
        owner: Owner,
    ) -> Self {
        let shape = Shape::indexed(offsets.map(|run| (run.start, run.len())));
        let shape = shape.expect("the bytes are real memory");
        let len = shape.size();
        if shape.blocks() > 1 {
            return Self(Arc::new(Span { start: base, len, pages: Some(Arc::new(shape)), owner }));
        }
        // SAFETY: the only run lies within the pool.
        Self::contiguous(unsafe { base.add(shape.extent() - len) }, len, owner)
    }

    /// All the bytes of a new set, which are unique by P1.
    pub(super) fn of_pages(set: PageSet) -> Self {
        let (page, set) = (set.table.page_bytes, Arc::new(set));
        let offsets = set.numbers.iter().map(|number| number * page..(number + 1) * page);
        Self::scattered(set.table.memory.base(), offsets, Owner::Pool(set.clone()))
    }

    /// Wraps the bytes that `view` finds in `owner`. `view` is called once, when `owner` is at its final address.
    pub(super) fn foreign<O: Send + Sync + 'static>(
        owner: O,
        view: impl FnOnce(&O) -> &[u8],
    ) -> Self {
        let (owner, bytes) = Pinned::new(owner, |owner| view(owner).into());
        // SAFETY: the owner has lent the bytes for reading (O1).
        let memory = Arc::new(unsafe { Foreign::new(owner, bytes, false) });
        Self::contiguous(bytes.cast(), bytes.len(), Owner::Foreign(memory))
    }

    /// Wraps bytes that only this process will read.
    pub(crate) fn private(bytes: Vec<u8>) -> Self {
        Self::foreign(bytes, |bytes| bytes)
    }

    /// No bytes, and an `owner` of the program's that is dropped where buffers are.
    pub(crate) fn owning(owner: impl Send + Sync + 'static) -> Self {
        Self::foreign(owner, |_| &[])
    }

    /// The owner that is not `Shared`.
    fn root(&self) -> &Owner {
        if let Owner::Shared(whole) = &self.0.owner { whole.root() } else { &self.0.owner }
    }

    pub(crate) fn is_in_heap(&self) -> bool {
        matches!(self.root(), Owner::Heap(_))
    }

    pub(super) fn page_set(&self) -> Option<&PageSet> {
        if let Owner::Pool(set) = self.root() { Some(set) } else { None }
    }

    /// The number of pages in its set, if the bytes are of a pool.
    pub(crate) fn page_count(&self) -> Option<usize> {
        self.page_set().map(|set| set.numbers.len())
    }

    #[inline(always)]
    pub(super) fn pages(&self) -> Option<&Shape> {
        self.0.pages.as_deref()
    }

    #[inline(always)]
    pub(crate) fn is_contiguous(&self) -> bool {
        self.0.pages.is_none()
    }

    /// Counts the allocation against `account` until it is freed.
    pub(crate) fn charge(&self, account: &Account) {
        self.allocation().charge(account);
    }

    /// Stops counting a delivered box against the quota of its sender.
    pub(crate) fn waive_charge(&self) {
        if self.is_in_heap() {
            self.allocation().waive();
        }
    }

    /// Whether dropped parts of a lease have left a contiguous range of at least `least` bytes.
    pub(super) fn has_dropped(&self, least: usize) -> bool {
        self.allocation().has_dropped(least)
    }

    /// Takes such a range, so that new parts can be made from it.
    pub(super) fn take_dropped(&self, least: usize) -> Option<Range<u64>> {
        self.allocation().take_dropped(least)
    }

    /// Makes a part of a lease. The part can outlive the lease without keeping the rest allocated.
    ///
    /// # Safety
    ///
    /// The caller restores B2, and makes no other part of the same bytes until
    /// [`Self::take_dropped`] has given them.
    pub(super) unsafe fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len() && len <= self.len() - offset);
        Self::new(self.allocation().part(offset, len), len)
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.0.len
    }

    #[inline(always)]
    pub(super) fn as_ptr(&self) -> *mut u8 {
        self.0.start.as_ptr()
    }

    pub(crate) fn is_aligned(&self) -> bool {
        self.as_ptr().addr().is_multiple_of(ALIGN)
    }

    #[inline(always)]
    pub(crate) fn is_unique(&self) -> bool {
        matches!(self.0.owner, Owner::Heap(_) | Owner::Pool(_))
    }

    /// The bytes, which are [contiguous](Self::is_contiguous). Only a set of pages may not be.
    #[inline(always)]
    pub(crate) fn bytes(&self) -> &[u8] {
        assert!(self.is_contiguous());
        // SAFETY: live by B1, and nothing else writes by B2 to B4.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len()) }
    }

    #[inline(always)]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.is_unique() && self.is_contiguous());
        // SAFETY: live by B1, and ours alone by B2.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len()) }
    }

    /// The offsets from `start` of each contiguous run of the bytes in `range`.
    #[inline]
    fn offsets(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        assert!(range.start <= range.end && range.end <= self.len());
        runs(self.pages(), range)
    }

    pub(crate) fn runs(&self, range: Range<usize>) -> impl Iterator<Item = &[u8]> {
        // SAFETY: as in `bytes`.
        let slice = |run: Range<usize>| unsafe {
            std::slice::from_raw_parts(self.as_ptr().add(run.start), run.len())
        };
        self.offsets(range).map(slice)
    }

    #[inline]
    pub(crate) fn runs_mut(&mut self, range: Range<usize>) -> impl Iterator<Item = &mut [u8]> {
        assert!(self.is_unique());
        let this = &*self;
        // SAFETY: as in `bytes_mut`, and no two runs share a byte (B1).
        let slice = |run: Range<usize>| unsafe {
            std::slice::from_raw_parts_mut(this.as_ptr().add(run.start), run.len())
        };
        this.offsets(range).map(slice)
    }

    /// The bytes in `range`, which are copied only if they are scattered.
    #[inline(always)]
    pub(crate) fn gather(&self, range: Range<usize>) -> Cow<'_, [u8]> {
        match self.is_contiguous() {
            true => self.bytes()[range].into(),
            false => self.runs(range).collect::<Vec<_>>().concat().into(),
        }
    }

    /// Calls `visit` with each run of the bytes in `range`, and with as many of the next bytes of `others`.
    #[inline(always)]
    pub(crate) fn zip(
        &mut self,
        range: Range<usize>,
        mut others: &[u8],
        visit: impl Fn(&mut [u8], &[u8]),
    ) {
        if self.is_contiguous() {
            return visit(&mut self.bytes_mut()[range], others);
        }
        for run in self.runs_mut(range) {
            visit(run, others.split_off(..run.len()).expect("the two sides are as long"));
        }
    }

    /// Overwrites the bytes from `offset` on.
    #[inline]
    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.zip(offset..offset + bytes.len(), bytes, <[u8]>::copy_from_slice);
    }

    fn allocation(&self) -> &Arc<Allocation> {
        let Owner::Heap(allocation) = self.root() else { unreachable!("it is in the heap") };
        allocation
    }

    pub(super) fn extent(&self, offset: usize, len: usize) -> Extent<'_> {
        assert!(offset <= self.len() && len <= self.len() - offset);
        let (memory, segment) = match self.root() {
            Owner::Heap(allocation) => (&allocation.arena.memory, Some(allocation.arena.id)),
            Owner::Pool(set) => (&set.table.memory, None),
            Owner::Foreign(memory) => (memory, None),
            Owner::Shared(_) => unreachable!("a root is not shared"),
        };
        let offset = self.as_ptr().addr() - memory.base().addr().get() + offset;
        Extent { memory, segment, pages: self.0.pages.as_ref(), offset, len }
    }

    /// Keeps the bytes from ever being used for anything else.
    pub(super) fn retire(&self) {
        match self.root() {
            // This pairs with the load in `is_retired`.
            Owner::Heap(allocation) => allocation.retired.store(true, Release),
            Owner::Pool(set) => set.quarantine(),
            foreign => std::mem::forget(foreign.clone()),
        }
    }

    fn is_retired(&self) -> bool {
        self.page_set()
            .map_or_else(|| self.allocation().retired.load(Acquire), PageSet::is_quarantined)
    }

    /// A second `Raw` over part of this one. It allocates unless the part is the whole.
    ///
    /// # Safety
    ///
    /// The caller restores B2, unless the owner is shared.
    pub(super) unsafe fn alias(&self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len() && len <= self.len() - offset);
        if len == self.len() {
            return Self(self.0.clone());
        } else if !self.is_contiguous() {
            let offsets = self.offsets(offset..offset + len);
            return Self::scattered(self.0.start, offsets, self.0.owner.clone());
        }
        // SAFETY: in bounds, as just checked.
        let start = unsafe { self.0.start.add(offset) };
        Self::contiguous(start, len, self.0.owner.clone())
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        // SAFETY: the alias replaces what it aliases.
        *self = unsafe { self.alias(0, len) };
    }

    pub(crate) fn split_off(&mut self, at: usize) -> Self {
        // SAFETY: `self` gives up those bytes on the next line.
        let tail = unsafe { self.alias(at, self.len() - at) };
        self.truncate(at);
        tail
    }

    /// Undoes [`Self::split_off`].
    pub(crate) fn join(&mut self, tail: Self) -> Result<(), Self> {
        let owner = self.0.owner.clone();
        *self = match (&self.0.owner, &tail.0.owner) {
            (Owner::Heap(ours), Owner::Heap(theirs))
                if Arc::ptr_eq(ours, theirs)
                    && self.as_ptr().wrapping_add(self.len()) == tail.as_ptr() =>
            {
                Self::contiguous(self.0.start, self.len() + tail.len(), owner)
            }
            (Owner::Pool(ours), Owner::Pool(theirs)) if Arc::ptr_eq(ours, theirs) => {
                let extents = [&*self, &tail].map(|part| part.extent(0, part.len()));
                let offsets = extents
                    .iter()
                    .flat_map(|it| runs(it.pages.map(Arc::as_ref), it.offset..it.offset + it.len));
                Self::scattered(ours.table.memory.base(), offsets, owner)
            }
            _ => return Err(tail),
        };
        Ok(())
    }

    pub(crate) fn freeze(self) -> Self {
        let (start, len, pages) = (self.0.start, self.len(), self.0.pages.clone());
        Self(Arc::new(Span { start, len, pages, owner: Owner::Shared(Arc::new(self)) }))
    }

    pub(crate) fn share(&self, offset: usize, len: usize) -> Self {
        assert!(!self.is_unique());
        // SAFETY: the owner is shared.
        unsafe { self.alias(offset, len) }
    }

    /// The `Raw` that was frozen, if nothing else can read it.
    pub(super) fn thaw(self) -> Result<Self, Self> {
        let Span { start, len, pages, owner } = Arc::try_unwrap(self.0).map_err(Self)?;
        let owner = match owner {
            Owner::Shared(whole) => match Arc::try_unwrap(whole) {
                Ok(whole) if !whole.is_retired() => return Ok(whole),
                Ok(whole) => Owner::Shared(Arc::new(whole)),
                Err(whole) => Owner::Shared(whole),
            },
            other => other,
        };
        Err(Self(Arc::new(Span { start, len, pages, owner })))
    }
}
