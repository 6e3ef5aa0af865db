//! The doorbell: one word by which a sleeper asks to be woken, so that nobody else costs a system call.
//!
//! The sleeper arms, polls once more, and only then sleeps. Whoever makes work publishes
//! it first, and then asks whether to ring.

use std::sync::atomic::Ordering::Relaxed;

use rma_core::word::Word;

pub(crate) fn arm<'a, W: Word + 'a>(bells: impl Iterator<Item = &'a W>) {
    for bell in bells.filter(|bell| bell.load(Relaxed) == 0) {
        bell.swap(1, Relaxed);
    }
    W::fence(); // pairs with the fence in `must_ring`: we see the work, or its maker sees the bell armed
}

/// Disarms the bell, and tells whether it was armed.
#[inline(always)]
pub(crate) fn must_ring<W: Word>(bell: &W) -> bool {
    W::fence(); // pairs with the fence in `arm`
    bell.load(Relaxed) != 0 && bell.swap(0, Relaxed) != 0
}
