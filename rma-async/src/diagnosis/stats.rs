//! [`Stats`].

use std::sync::atomic::Ordering::Relaxed;

use crate::engine::base::{ByteCounts, CallCounts, Counts};
use crate::progress::Engine;

/// What an endpoint has done since it was made, and the state of its heap, from [`Endpoint::stats`](crate::Endpoint::stats).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stats {
    operations: u64,
    bytes: u64,
    calls: CallCounts,
    connection_bytes: ByteCounts,
    wake_ups: u64,
    credit_waits: u64,
    heap_used: usize,
    heap_limit: usize,
    heap_retired: u64,
}

impl Stats {
    pub(crate) fn of(first: &Engine) -> Self {
        let (operations, bytes) = first.counters.totals();
        let Counts { calls, bytes: connection_bytes } = first.lock().base.total_counts();
        Self {
            operations,
            bytes: bytes
                .wrapping_add(connection_bytes.sent())
                .wrapping_add(connection_bytes.received()),
            calls,
            connection_bytes,
            wake_ups: first.all_lanes().map(|lane| lane.wake_ups.load(Relaxed)).sum(),
            credit_waits: first.all_lanes().map(|lane| lane.lock().base.credit_waits).sum(),
            heap_used: first.heap.used(),
            heap_limit: first.heap.limit(),
            heap_retired: first.heap.retired(),
        }
    }

    /// The puts, gets, accumulates and atomics that it has started, and the messages that it has started to
    /// send, deliver or write to a pipe. Those that fail count too, and those of a batch once that sends them.
    pub fn operations(&self) -> u64 {
        self.operations
    }

    /// The bytes of those that go to ranks of the job, and all the [bytes of connections](Self::connection_bytes).
    /// A transfer between ranks counts once, at the rank that starts it.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The bytes that have passed its connections, including those that have ended.
    pub fn connection_bytes(&self) -> ByteCounts {
        self.connection_bytes
    }

    /// The calls to and from all its peers, including connections that have ended.
    pub fn calls(&self) -> CallCounts {
        self.calls
    }

    /// How often the progress task has woken, for news or for a timer.
    pub fn wake_ups(&self) -> u64 {
        self.wake_ups
    }

    /// How often traffic has had to wait at this rank, because a peer had yet to receive or answer what came before it.
    pub fn credit_waits(&self) -> u64 {
        self.credit_waits
    }

    /// The bytes of the heap that are in use: buffers, regions, pipes, and what peers have leased.
    pub fn heap_used(&self) -> usize {
        self.heap_used
    }

    /// The most that the heap may hold.
    pub fn heap_limit(&self) -> usize {
        self.heap_limit
    }

    /// The bytes whose addresses are never used again, because a lost peer might still reach them. Their
    /// whole pages have gone back to the system, and do not count against the limit.
    pub fn heap_retired(&self) -> u64 {
        self.heap_retired
    }
}
