//! Transfers over an ordered stream of bytes, which is a TCP connection or a ring in shared memory.
//!
//! Each side's transport applies every byte itself, so a peer reaches only what is registered for it,
//! and only until that is deregistered.

mod channel;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod head;
mod outbox;
mod span;

pub use channel::{Arrival, Channel, FRAME_BACKLOG};
#[cfg(fuzzing)]
pub use fuzz::fuzz;
pub use head::{CHUNK, HEAD, Head, MOST_TRANSFERS};
pub use span::{MOST_BUFFERS, Sink, Source, Span};
