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
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use super::{Exposure, Fence, FenceEpoch, LocalLock, Pscw, ReadOnly, Window};

macro_rules! readable {
    ($($type:ty: $($home:ident).+;)*) => {$(
        impl<T: Pod> Deref for $type {
            type Target = [T];

            #[inline(always)]
            fn deref(&self) -> &[T] {
                // SAFETY: by W1 and W2, W3 or W4 no peer writes the part while this value lives, and
                // this rank does so only through `deref_mut`.
                bytemuck::cast_slice(unsafe { self.$($home).+.bytes() })
            }
        }
    )*};
}

macro_rules! writable {
    ($($type:ty: $($home:ident).+;)*) => {$(
        readable! { $type: $($home).+; }

        impl<T: Pod> DerefMut for $type {
            #[inline(always)]
            fn deref_mut(&mut self) -> &mut [T] {
                // SAFETY: the part was a `Buf`. By W1 and W2 or W4 nothing else reaches it while this value lives.
                bytemuck::cast_slice_mut(unsafe { self.$($home).+.bytes_mut() })
            }
        }
    )*};
}

readable! {
    FenceEpoch<T, ReadOnly>: tenure.home;
    Exposure<T, ReadOnly>: tenure.home;
}

writable! {
    Window<T, Fence>: tenure.home;
    Window<T, Pscw>: tenure.home;
    LocalLock<T>: home;
}
