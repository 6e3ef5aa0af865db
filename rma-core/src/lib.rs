//! Internal to `rma-async`, with no stable interface: use that crate instead.
//!
//! Holds what every transport shares: errors, wire formats, the transport contract, allocators,
//! and the protocols as state machines. Nothing here does I/O or reads a clock.
#![allow(missing_docs)]

#[doc(hidden)]
pub mod amo;
#[doc(hidden)]
pub mod catalogue;
#[doc(hidden)]
pub mod collective;
#[doc(hidden)]
pub mod contain;
#[doc(hidden)]
pub mod control;
#[doc(hidden)]
pub mod credit;
#[doc(hidden)]
pub mod deferred;
#[doc(hidden)]
pub mod element;
#[doc(hidden)]
pub mod error;
#[doc(hidden)]
pub mod fault;
#[doc(hidden)]
pub mod flush;
#[doc(hidden)]
pub mod group;
#[doc(hidden)]
pub mod handshake;
#[doc(hidden)]
pub mod holes;
#[doc(hidden)]
pub mod ids;
#[doc(hidden)]
pub mod lane;
#[doc(hidden)]
pub mod layout;
#[doc(hidden)]
pub mod matching;
#[doc(hidden)]
pub mod memory;
#[doc(hidden)]
pub mod ops;
#[doc(hidden)]
pub mod packet;
#[doc(hidden)]
pub mod pipe;
#[doc(hidden)]
pub mod queue;
#[doc(hidden)]
pub mod racy;
#[doc(hidden)]
pub mod ranks;
#[doc(hidden)]
pub mod reduce;
#[doc(hidden)]
pub mod sequence;
#[doc(hidden)]
pub mod spans;
#[doc(hidden)]
pub mod stream;
#[doc(hidden)]
pub mod stripe;
#[doc(hidden)]
pub mod tally;
#[doc(hidden)]
pub mod transport;
#[doc(hidden)]
pub mod wants;
#[doc(hidden)]
pub mod window;
#[doc(hidden)]
pub mod wire;
#[doc(hidden)]
pub mod word;

/// A process's number in its job.
#[doc(hidden)]
pub type Rank = u32;

/// Covers the frames and every layout in shared memory. Peers must agree on it exactly.
#[doc(hidden)]
pub const PROTOCOL_VERSION: u32 = 9;
