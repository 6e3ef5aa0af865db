//! Untyped ownership of bytes, which `Buf` and `Frozen` give a type to.
//!
//! B1. `start..start + len` is initialised and lies in the memory that `owner` keeps alive.
//! B2. With an `Owner::Unique`, no other `Raw` covers these bytes, and no peer or transfer is using
//!     them. Handing them to one takes the `Raw` and makes it a `Lent`.
//! B3. With an `Owner::Shared`, any number of `Raw`s and readers may cover them, and nothing writes.
//! B4. An `Owner::Foreign` is like a shared one, but outside the heap. No peer or transport is given its bytes.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use rma_core::contain::Contained;
use rma_core::memory::Extent;

use super::allocation::{Account, Allocation};
use super::heap::{ALIGN, Heap};

#[derive(Clone)]
enum Owner {
    Unique(Arc<Allocation>),
    /// Holds the `Raw` that was frozen, to give it back on thawing.
    Shared(Arc<Raw>),
    /// The program's own owner of the bytes, which is never touched again except to drop it.
    Foreign(#[expect(dead_code, reason = "it only keeps the bytes alive")] Arc<dyn Send + Sync>),
}

struct Span {
    start: NonNull<u8>,
    len: usize,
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
        Self(Arc::new(Span { start, len, owner: Owner::Unique(Arc::new(allocation)) }))
    }

    /// Wraps the bytes that `view` finds in `owner`. `view` is called once, when `owner` is at its final address.
    pub(super) fn foreign<O: Send + Sync + 'static>(
        owner: O,
        view: impl FnOnce(&O) -> &[u8],
    ) -> Self {
        let owner = Arc::new(Contained::new(owner));
        let bytes = view(owner.get());
        let (start, len) = (NonNull::from(bytes).cast(), bytes.len());
        Self(Arc::new(Span { start, len, owner: Owner::Foreign(owner) }))
    }

    /// Wraps bytes that only this process will read.
    pub(crate) fn private(bytes: Vec<u8>) -> Self {
        Self::foreign(bytes, |bytes| bytes)
    }

    #[inline(always)]
    pub(crate) fn is_foreign(&self) -> bool {
        matches!(self.0.owner, Owner::Foreign(_))
    }

    /// Counts the allocation against `account` until it is freed.
    pub(crate) fn charge(&self, account: &Account) {
        self.allocation().charge(account);
    }

    /// Stops counting a delivered box against the quota of its sender.
    pub(crate) fn waive_charge(&self) {
        if !self.is_foreign() {
            self.allocation().waive();
        }
    }

    /// Whether dropped parts of a lease have left a contiguous range of at least `least` bytes.
    pub(super) fn has_dropped(&self, least: usize) -> bool {
        self.allocation().has_dropped(least)
    }

    /// Takes such a range, so that new parts can be made from it.
    pub(super) fn take_dropped(&self, least: usize) -> Option<std::ops::Range<u64>> {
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
        matches!(self.0.owner, Owner::Unique(_))
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: live by B1, and nothing else writes by B2 to B4.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len()) }
    }

    #[inline(always)]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.is_unique());
        // SAFETY: live by B1, and ours alone by B2.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len()) }
    }

    fn allocation(&self) -> &Arc<Allocation> {
        match &self.0.owner {
            Owner::Unique(allocation) => allocation,
            Owner::Shared(whole) => whole.allocation(),
            Owner::Foreign(_) => unreachable!("it is copied before it is shown (B4)"),
        }
    }

    pub(super) fn extent(&self, offset: usize, len: usize) -> Extent<'_> {
        assert!(offset <= self.len() && len <= self.len() - offset);
        let arena = &self.allocation().arena;
        let offset = self.as_ptr().addr() - arena.memory.base().addr().get() + offset;
        Extent { memory: &arena.memory, segment: arena.id, offset, len }
    }

    /// Keeps the allocation's addresses from ever being handed out again.
    pub(super) fn retire(&self) {
        if !self.is_foreign() {
            self.allocation().retired.store(true, Release); // pairs with the load in `thaw`
        }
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
        }
        // SAFETY: in bounds, as just checked.
        let start = unsafe { self.0.start.add(offset) };
        Self(Arc::new(Span { start, len, owner: self.0.owner.clone() }))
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

    pub(crate) fn join(&mut self, tail: Self) -> Result<(), Self> {
        assert!(self.is_unique() && tail.is_unique());
        if !Arc::ptr_eq(self.allocation(), tail.allocation())
            || self.as_ptr().wrapping_add(self.len()) != tail.as_ptr()
        {
            return Err(tail);
        }
        *self = Self(Arc::new(Span {
            start: self.0.start,
            len: self.len() + tail.len(),
            owner: self.0.owner.clone(),
        }));
        Ok(())
    }

    pub(crate) fn freeze(self) -> Self {
        Self(Arc::new(Span {
            start: self.0.start,
            len: self.len(),
            owner: Owner::Shared(Arc::new(self)),
        }))
    }

    /// Replaces foreign bytes by a frozen copy in the heap, where peers and transports can reach them.
    /// This runs the owner's destructor, so no lock may be held.
    #[inline(always)]
    pub(crate) fn move_into(&mut self, heap: &Arc<Heap>) -> rma_core::error::Result<()> {
        if self.is_foreign() {
            *self = heap.copy_of(self.bytes())?.freeze();
        }
        Ok(())
    }

    pub(crate) fn share(&self, offset: usize, len: usize) -> Self {
        assert!(!self.is_unique());
        // SAFETY: the owner is shared.
        unsafe { self.alias(offset, len) }
    }

    /// The `Raw` that was frozen, if nothing else can read it.
    pub(super) fn thaw(self) -> Result<Self, Self> {
        let Span { start, len, owner } = Arc::try_unwrap(self.0).map_err(Self)?;
        let owner = match owner {
            Owner::Shared(whole) => match Arc::try_unwrap(whole) {
                Ok(whole) if !whole.allocation().retired.load(Acquire) => return Ok(whole),
                Ok(whole) => Owner::Shared(Arc::new(whole)),
                Err(whole) => Owner::Shared(whole),
            },
            other => other,
        };
        Err(Self(Arc::new(Span { start, len, owner })))
    }
}
