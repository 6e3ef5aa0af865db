//! Memory that belongs to the program: that of a pool, or of a `Frozen` made from an owner.
//!
//! O1. The owner is asked for its bytes once, at its final address, and is never touched again except to be dropped.
//!     So the borrow that it has granted lasts for as long as the `Foreign` does.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use rma_core::contain::contain;
use rma_core::memory::Memory;
use rma_core::spans::{Register, Registrations, widen};
use rma_fork::PerProcess;

/// A box whose moves make no claim on its contents, as those of a `Box` do.
pub(super) struct Pinned<O>(NonNull<O>);

// SAFETY: it owns an `O`, as a box does.
unsafe impl<O: Send> Send for Pinned<O> {}
// SAFETY: a shared reference to it gives access to nothing.
unsafe impl<O> Sync for Pinned<O> {}

impl<O> Pinned<O> {
    /// Boxes `owner`, and returns the bytes that `view` finds in it.
    pub(super) fn new(
        owner: O,
        view: impl FnOnce(&mut O) -> NonNull<[u8]>,
    ) -> (Self, NonNull<[u8]>) {
        let mut this = Self(Box::leak(Box::new(owner)).into());
        // SAFETY: nothing else refers to the new box.
        let bytes = view(unsafe { this.0.as_mut() });
        (this, bytes)
    }

    /// The caller has made no use of the bytes.
    pub(super) fn into_inner(self) -> O {
        // SAFETY: it came from a box, and `self` is not dropped.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<O> Drop for Pinned<O> {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        let owner = unsafe { Box::from_raw(self.0.as_ptr()) };
        contain(|| drop(owner));
    }
}

/// Memory that is no pool may be a file that is larger than the host's memory, so it is registered in multiples of this.
const SPAN: usize = 2 << 20;

/// The fields are in the order in which they must be dropped.
pub(super) struct Foreign<O> {
    bytes: NonNull<[u8]>,
    is_pool: bool,
    registrations: PerProcess<Mutex<Registrations>>,
    _owner: Pinned<O>,
}

// SAFETY: the pointer grants no access by itself (M2), and the owner may be dropped on any thread.
unsafe impl<O: Send> Send for Foreign<O> {}
// SAFETY: as above, and the owner is not touched (O1).
unsafe impl<O> Sync for Foreign<O> {}

impl<O> Foreign<O> {
    /// # Safety
    ///
    /// While `owner` lives, `bytes` are initialised and nothing else writes them. If this `is_pool`,
    /// they are writable, and nothing else reads them either.
    pub(super) unsafe fn new(owner: Pinned<O>, bytes: NonNull<[u8]>, is_pool: bool) -> Self {
        Self { bytes, is_pool, registrations: PerProcess::default(), _owner: owner }
    }
}

// SAFETY: the bytes meet M1 by the terms of `new`.
unsafe impl<O: Send> Memory for Foreign<O> {
    fn base(&self) -> NonNull<u8> {
        self.bytes.cast()
    }

    fn size(&self) -> usize {
        self.bytes.len()
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn is_pool(&self) -> bool {
        self.is_pool
    }

    fn register_span(&self, range: Range<usize>, register: &mut Register<'_>) {
        let span = if self.is_pool { 0..usize::MAX } else { widen(&range, SPAN) };
        let mut registrations =
            self.registrations.get().lock().unwrap_or_else(PoisonError::into_inner);
        registrations.add(span.start..span.end.min(self.size()), register);
    }
}
