//! The types that have a rank's part of a window as a slice, and why each may.
//!
//! W1. A part has no token, and so is reached only through epoch handles, and the engine gives those only
//!     within an epoch. An epoch ends once its handles are shut and drained. If an operation may yet
//!     land, the end is never announced, or is announced as a failure.
//! W2. A window has one `Tenure`, and a call that lets peers in takes it. It comes back only from a
//!     collective that every rank has entered with no epoch open, or from a wait that has every
//!     origin's complete. A failure revokes the region instead.
//! W3. In a read-only fence epoch, on which all ranks have agreed, and for a read-only post, every
//!     handle to the part refuses to write.
//! W4. An exclusive lock keeps out every other lock on the part, and lock-all. A holder that is lost
//!     keeps its lock. The region is not revoked while this rank holds one.
//! W5. After a post of halos, an origin gets handles only to the elements outside the interior.
//! W6. A `Neighbour` borrows a read-only epoch of this rank, so its owner cannot end that epoch with success. If
//!     the owner's epoch fails, the pin keeps the bytes as they are.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use super::{Exposure, Fence, FenceEpoch, Halos, LocalLock, Pscw, ReadOnly, Window};
use crate::Remote;
use crate::memory::Pinning;

macro_rules! readable {
    ($($type:ty: |$this:ident| $($home:ident).+, $bytes:expr;)*) => {$(
        impl<T: Pod> Deref for $type {
            type Target = [T];

            #[inline(always)]
            fn deref(&self) -> &[T] {
                let $this = self;
                // SAFETY: by W1 and W2, W3, W4 or W5 no peer writes these bytes while this value lives, and
                // this rank does so only through `deref_mut`.
                bytemuck::cast_slice(unsafe { self.$($home).+.bytes($bytes) })
            }
        }
    )*};
}

macro_rules! writable {
    ($($type:ty: |$this:ident| $($home:ident).+, $bytes:expr;)*) => {$(
        readable! { $type: |$this| $($home).+, $bytes; }

        impl<T: Pod> DerefMut for $type {
            #[inline(always)]
            fn deref_mut(&mut self) -> &mut [T] {
                let $this = &*self;
                let bytes = $bytes;
                // SAFETY: the part was a `Buf`. By W1 and W2, W4 or W5 nothing else reaches these bytes while this value lives.
                bytemuck::cast_slice_mut(unsafe { self.$($home).+.bytes_mut(bytes) })
            }
        }
    )*};
}

readable! {
    FenceEpoch<T, ReadOnly>: |it| tenure.home, 0..it.tenure.home.len();
    Exposure<T, ReadOnly>: |it| tenure.home, 0..it.tenure.home.len();
}

writable! {
    Window<T, Fence>: |it| tenure.home, 0..it.tenure.home.len();
    Window<T, Pscw>: |it| tenure.home, 0..it.tenure.home.len();
    Exposure<T, Halos>: |it| tenure.home, it.interior.clone();
    LocalLock<T>: |it| home, 0..it.home.len();
}

/// The part of a rank on this host, as a slice, from [`FenceEpoch::neighbour`] or [`Access::neighbour`](super::Access::neighbour).
///
/// It stays as it is whatever happens to its owner. If the owner's epoch fails meanwhile, the owner gets a copy as its buffer,
/// and never frees the memory of the part. The same holds if this rank dies while it has the slice.
pub struct Neighbour<'a, T> {
    pinning: Pinning,
    epoch: PhantomData<&'a [T]>,
}

impl<T: Pod> Neighbour<'_, T> {
    /// The caller ties the result to the epoch that `part` is from.
    pub(super) fn of(part: &Remote<T>) -> Option<Self> {
        Some(Self { pinning: part.attachment().mapped()?.pin()?, epoch: PhantomData })
    }
}

impl<T: Pod> Deref for Neighbour<'_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: only a read-only handle is pinned, so W3 and W6 hold.
        bytemuck::cast_slice(unsafe { self.pinning.bytes() })
    }
}

impl<T> Drop for Neighbour<'_, T> {
    /// Makes the epoch's borrow last until the pin is gone.
    fn drop(&mut self) {}
}

impl<T: Pod> fmt::Debug for Neighbour<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Neighbour").field("len", &self.len()).finish_non_exhaustive()
    }
}
