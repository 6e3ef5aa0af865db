//! A clock that is cheap enough to read for every operation.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds on the kernel's coarse clock, which ticks every 1 to 10 ms.
#[derive(Clone, Copy, Default)]
pub(crate) struct Moment(u64);

impl Moment {
    #[inline(always)]
    pub(crate) fn now() -> Self {
        let time = clock_gettime(ClockId::MonotonicCoarse);
        Self(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}
