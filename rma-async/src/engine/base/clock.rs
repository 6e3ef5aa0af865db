//! A clock that is cheap enough to read for every operation, and the clock of calls, which a peer can read.

use std::sync::LazyLock;
use std::time::Duration;

use rma_core::ops::OpId;
use rma_core::{Rank, wire};
use rustix::time::{ClockId, clock_gettime};

use super::Base;
use super::op::{Op, Service};
use super::pending::OperationKind;

#[inline(always)]
fn nanos_on(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Nanoseconds on the kernel's coarse clock, which ticks every 1 to 10 ms.
#[derive(Clone, Copy, Default)]
pub(crate) struct Moment(u64);

impl Moment {
    #[inline(always)]
    pub(crate) fn now() -> Self {
        Self(nanos_on(ClockId::MonotonicCoarse))
    }

    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// The nanoseconds since a fixed moment of this process. Unlike an `Instant`, it counts a suspension of the host.
pub(crate) fn call_clock() -> u64 {
    static START: LazyLock<u64> = LazyLock::new(|| nanos_on(ClockId::Boottime));
    let start = *START;
    nanos_on(ClockId::Boottime).saturating_sub(start)
}

impl Base {
    /// Asks `peer` for its [`call_clock`]. The operation ends once the answer is in the link.
    pub(crate) fn start_read_clock(&mut self, peer: Rank) -> OpId {
        let op = Op::new(Service::Base, 0, OperationKind::Call, Some(peer));
        if let Err(error) = self.reach(peer).and_then(|link| link.check_listening()) {
            return self.fail(op, error);
        }
        let id = self.ops.insert(op);
        self.track(id);
        self.post(peer, wire::ReadClock { op: id.to_wire() });
        id
    }

    pub(crate) fn on_read_clock(&mut self, peer: Rank, read: wire::ReadClock) {
        self.post(peer, wire::Clock { op: read.op, nanos: call_clock() });
    }

    /// The operation may have been cancelled.
    pub(crate) fn on_clock(&mut self, peer: Rank, clock: wire::Clock) {
        let asked = self.answered_by(peer, Service::Base, clock.op);
        if let Some(id) = asked.filter(|&id| self.ops[id].kind == OperationKind::Call) {
            self.link(peer).clock = clock.nanos;
            self.complete(id, Ok(()));
        }
    }
}
