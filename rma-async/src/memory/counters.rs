//! Counts operations at their call, since many never reach the engine.

use rma_core::control::{ControlSegment, Slot};

use super::{slots_in_use, with_slot};

/// Each thread counts in its own cache line of the control segment, so counting needs no locked instruction.
/// A [plain access](crate::memory::Mapped::write) that succeeds counts itself there.
pub(crate) struct Counters(pub(crate) ControlSegment);

impl Counters {
    #[inline(always)]
    pub(crate) fn add(&self, operations: usize, bytes: usize) {
        with_slot(
            #[inline(always)]
            move |slot| Slot(&self.0.slots()[slot]).count(operations, bytes),
        );
    }

    /// How many operations this thread has counted.
    #[inline(always)]
    pub(crate) fn of_thread(&self) -> u64 {
        with_slot(
            #[inline(always)]
            move |slot| Slot(&self.0.slots()[slot]).operations(),
        )
    }

    /// The total counts of operations and of bytes.
    pub(crate) fn totals(&self) -> (u64, u64) {
        self.0.totals(slots_in_use())
    }
}
