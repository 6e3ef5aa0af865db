//! Starts the library's threads.

use std::io;
use std::thread::{Builder, JoinHandle};

use crate::signal::Mask;

/// Starts a thread that blocks asynchronous signals from its first instruction.
///
/// The kernel gives a process's signal to any thread that does not block it. A thread of ours would
/// otherwise take a signal that the program has blocked in all of its own, and die of it.
pub fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let _inherited = Mask::block_asynchronous();
    Builder::new().name(name.into()).spawn(body)
}
