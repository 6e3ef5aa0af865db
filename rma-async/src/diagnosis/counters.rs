//! Counts operations at their call, since many never reach the engine.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rma_core::board::SLOTS;

use crate::memory::{slots_in_use, with_slot};

/// Each thread has a cache line that it alone writes, so counting takes no locked instruction.
pub(crate) struct Counters(Box<[Count; SLOTS]>);

#[derive(Default)]
#[repr(align(64))]
struct Count {
    operations: AtomicU64,
    bytes: AtomicU64,
}

impl Counters {
    pub(crate) fn new() -> Self {
        Self(Box::new(std::array::from_fn(|_| Count::default())))
    }

    #[inline(always)]
    pub(crate) fn add(&self, operations: usize, bytes: usize) {
        let add = |sum: &AtomicU64, more| sum.store(sum.load(Relaxed).wrapping_add(more), Relaxed);
        with_slot(
            #[inline(always)]
            |slot| {
                let count = &self.0[slot % SLOTS];
                add(&count.operations, operations as u64);
                add(&count.bytes, bytes as u64);
            },
        );
    }

    /// Operations and bytes.
    pub(super) fn totals(&self) -> (u64, u64) {
        let counts = self.0[..slots_in_use()].iter();
        counts.fold((0, 0), |(operations, bytes), count| {
            (
                operations.wrapping_add(count.operations.load(Relaxed)),
                bytes.wrapping_add(count.bytes.load(Relaxed)),
            )
        })
    }
}
