//! The atomic word that shared layouts are made of.

use std::sync::atomic::{AtomicU64, Ordering, fence};

/// Lets the lock-free code run unchanged on shared memory and on loom's model of it.
pub trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    /// Stores `new` if it holds `old`, acquiring and releasing, and tells whether it did.
    fn replace(&self, old: u64, new: u64) -> bool;
    /// A sequentially consistent fence.
    fn fence();
}

/// Implements [`Word`] for a type with the interface of `AtomicU64`, or for a wrapper around one.
#[macro_export]
#[doc(hidden)]
macro_rules! impl_word {
    ($word:ty, $atomic:ty, $fence:path $(, $field:tt)?) => {
        impl $crate::word::Word for $word {
            #[inline(always)]
            fn load(&self, order: ::std::sync::atomic::Ordering) -> u64 {
                <$atomic>::load(&(*self)$(.$field)?, order)
            }
            #[inline(always)]
            fn store(&self, value: u64, order: ::std::sync::atomic::Ordering) {
                <$atomic>::store(&(*self)$(.$field)?, value, order)
            }
            #[inline(always)]
            fn swap(&self, value: u64, order: ::std::sync::atomic::Ordering) -> u64 {
                <$atomic>::swap(&(*self)$(.$field)?, value, order)
            }
            #[inline(always)]
            fn replace(&self, old: u64, new: u64) -> bool {
                use ::std::sync::atomic::Ordering::{AcqRel, Relaxed};
                <$atomic>::compare_exchange(&(*self)$(.$field)?, old, new, AcqRel, Relaxed).is_ok()
            }
            #[inline(always)]
            fn fence() {
                $fence(::std::sync::atomic::Ordering::SeqCst)
            }
        }
    };
}

impl_word!(AtomicU64, AtomicU64, fence);

/// Words in a cache line.
pub const LINE: usize = 8;
