//! The atomic word that shared layouts are made of.

use std::sync::atomic::{AtomicU64, Ordering, fence};

/// Lets the lock-free code run unchanged on shared memory and on loom's model of it.
pub trait Word: Sized {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    /// Stores `new` if the word holds `old`, sequentially consistently. Returns true if it did.
    fn replace(&self, old: u64, new: u64) -> bool;
    /// A sequentially consistent fence.
    fn fence();
    /// Goes between a `replace` and a sequentially consistent load. Real hardware keeps their order with no
    /// fence, but loom models them as only acquiring and releasing.
    fn fence_for_loom() {
        Self::fence();
    }

    /// Stores `chunks` in as many `words`, in no order.
    fn store_all(words: &[Self], chunks: &[[u8; 8]]) {
        for (word, chunk) in words.iter().zip(chunks) {
            word.store(u64::from_le_bytes(*chunk), Ordering::Relaxed);
        }
    }

    /// The reverse of `store_all`.
    fn load_all(words: &[Self], chunks: &mut [[u8; 8]]) {
        for (word, chunk) in words.iter().zip(chunks) {
            *chunk = word.load(Ordering::Relaxed).to_le_bytes();
        }
    }
}

/// Implements [`Word`] for a type with the interface of `AtomicU64`, or for a wrapper around one.
/// The braces hold the methods that the type overrides.
#[macro_export]
#[doc(hidden)]
macro_rules! impl_word {
    ($word:ty, $atomic:ty, $fence:path, { $($own:item)* } $(, $field:tt)?) => {
        impl $crate::word::Word for $word {
            $($own)*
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
                use ::std::sync::atomic::Ordering::{Relaxed, SeqCst};
                <$atomic>::compare_exchange(&(*self)$(.$field)?, old, new, SeqCst, Relaxed).is_ok()
            }
            #[inline(always)]
            fn fence() {
                $fence(::std::sync::atomic::Ordering::SeqCst)
            }
        }
    };
}

impl_word!(AtomicU64, AtomicU64, fence, {
    #[inline(always)]
    fn fence_for_loom() {}

    #[inline(always)]
    fn store_all(words: &[Self], chunks: &[[u8; 8]]) {
        crate::racy::store_words(words, chunks);
    }

    #[inline(always)]
    fn load_all(words: &[Self], chunks: &mut [[u8; 8]]) {
        crate::racy::load_words(words, chunks);
    }
});

/// Words in a cache line.
pub const LINE: usize = 8;
