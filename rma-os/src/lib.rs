//! What the other crates share: threads, signal masks, eventfds, a mutex and typed input.
//!
//! This crate is internal to `rma-async` and has no stable API.

#[doc(hidden)]
pub mod eventfd;
mod futex;
#[doc(hidden)]
pub mod mutex;
#[doc(hidden)]
pub mod parse;
#[doc(hidden)]
pub mod signal;
#[doc(hidden)]
pub mod thread;
#[doc(hidden)]
pub mod typed;
