//! The control connections: plain TCP, for the handshake and for liveness.
//!
//! The kernel answers keep-alive probes for a process that is stopped or busy, so only a death, a
//! crash of the host or a partition ends one.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod record;

pub(crate) use record::{Counts, Greeting, Record};
pub(crate) use rma_core::handshake::{Refusal, Unreadable};
pub(crate) use rma_net::Membership;
pub(crate) use rma_net::socket::Received;

pub(crate) type Door = rma_net::Door<Record>;
pub(crate) type Socket = rma_net::socket::Socket<Record>;
