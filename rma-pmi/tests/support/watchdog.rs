//! Turns a test that hangs into one that fails.

use std::io::{Write, stderr};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{process, thread};

/// Aborts the process unless the result is dropped in time.
pub fn watchdog() -> Sender<()> {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    let (guard, dropped) = mpsc::channel();
    thread::spawn(move || {
        if dropped.recv_timeout(Duration::from_secs(100)) == Err(RecvTimeoutError::Timeout) {
            // Not `eprintln!`, whose captured output would be lost with the process.
            let _ = writeln!(stderr(), "{test} hangs");
            process::abort();
        }
    });
    guard
}
