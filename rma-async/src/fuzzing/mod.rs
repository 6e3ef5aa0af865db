//! What the targets in `fuzz/` run. Each takes any bytes, and panics if a promise is broken.

mod frames;
mod lies;
mod packets;
mod scenes;
#[cfg(test)]
mod tests;
mod texts;

pub use frames::frames;
pub use packets::packets;
pub use texts::{addresses, settings, tokens};

pub use crate::connection::fuzz_handshake as handshake;

/// What memory holds that nobody may write, nor a peer read.
const GUARD: u8 = 0xa5;
