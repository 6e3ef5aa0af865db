//! The control connections: plain TCP, for the handshake and for liveness.
//!
//! The kernel answers keep-alive probes for a process that is stopped or busy, so only a death, a
//! crash of the host or a partition ends one.

mod door;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod record;
mod socket;

use std::time::Duration;

use rma_core::Rank;

pub(crate) use door::Door;
pub(crate) use record::{Counts, Greeting, Record};
pub(crate) use rma_core::handshake::{Refusal, Unreadable};
pub(crate) use socket::{Received, Socket};

/// Who an endpoint is, in which job.
#[derive(Clone)]
pub struct Membership {
    pub secret: [u8; 32],
    pub rank: Rank,
    pub size: Rank,
    /// How long a peer's host may be silent before the peer is lost.
    pub timeout: Duration,
}
