//! What the other crates share: threads, signal masks, eventfds and typed input.
//!
//! This crate is internal to `rma-async` and has no stable API.

#[doc(hidden)]
pub mod eventfd;
#[doc(hidden)]
pub mod signal;
#[doc(hidden)]
pub mod thread;
#[doc(hidden)]
pub mod typed;
