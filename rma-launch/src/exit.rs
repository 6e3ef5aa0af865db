//! How a process ends.

use std::io::{self, Write};

use crate::sys;

/// How a rank has ended, or how its launcher is to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// By exiting with this status.
    Status(u8),
    /// By this signal.
    Killed(i32),
}

impl Exit {
    /// As a shell would report it.
    pub fn status(self) -> u8 {
        match self {
            Self::Status(status) => status,
            Self::Killed(signal) => 128 | signal as u8,
        }
    }

    /// Ends this process in that way. A shell goes on with its loop or script after Ctrl-C unless
    /// the program has died of the signal, so an exit with status 130 would not do.
    pub fn end_process(self) -> ! {
        if let Self::Killed(signal) = self {
            let _ = io::stdout().flush();
            sys::die_of(signal);
        }
        std::process::exit(self.status().into())
    }
}
