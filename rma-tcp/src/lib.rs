//! Internal to `rma-async`, with no stable interface: use that crate instead.
//!
//! The transport over TCP. Two peers share one connection, which carries frames and the chunks of
//! transfers. A chunk goes straight between the socket and the memory of its transfer, and frames overtake the
//! chunks that have not started. Peers that both have several interfaces add a connection on each, for chunks alone.
#![allow(missing_docs)]

#[cfg(any(test, fuzzing))]
mod fuzz;
mod hello;
mod inbox;
mod leaving;
mod link;
mod liveness;
mod stream;
mod sys;
mod tls;
mod transport;

#[cfg(fuzzing)]
pub use fuzz::fuzz;
#[doc(hidden)]
pub use transport::TcpTransport;
