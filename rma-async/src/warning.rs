//! Warnings that the user must see.

use std::io::Write;

use rma_core::contain::contain;

/// Goes to standard error in a program that keeps no log.
pub(crate) fn warn(text: &str) {
    if contain(|| tracing::enabled!(tracing::Level::WARN)) == Some(true) {
        rma_core::log!(warn, "{text}");
    } else {
        let _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
    }
}
