//! Connections between endpoints that share no job.
//!
//! A [handshake] runs on a thread of its own, since it resolves names and may load libfabric. It ends
//! by handing its socket to a transport, and from then on the peer is like any other.

mod address;
mod carriers;
mod dial;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod handshake;
mod listening;
mod offer;
mod reception;

pub use address::Address;
pub(crate) use dial::connect;
#[cfg(any(test, fuzzing))]
pub use fuzz::handshake as fuzz_handshake;
pub(crate) use listening::Listening;
