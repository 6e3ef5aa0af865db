//! Keeps the program's signal handlers through the loading of libfabric.
//!
//! Debian's build pulls in `libinfinipath`, whose initialiser replaces the handlers of these signals
//! with one that writes a backtrace file and exits.
#![allow(unsafe_code)]

use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM, c_int, sigaction};

use crate::library::file_of;

const AT_RISK: [c_int; 6] = [SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT];

/// Puts the handlers back when it is dropped.
pub(crate) struct Handlers([sigaction; AT_RISK.len()]);

impl Handlers {
    pub(crate) fn guard() -> Self {
        Self(AT_RISK.map(handler_of))
    }
}

fn handler_of(signal: c_int) -> sigaction {
    // SAFETY: zeros are a `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action = std::mem::zeroed();
        sigaction(signal, std::ptr::null(), &mut action);
        action
    }
}

impl Drop for Handlers {
    fn drop(&mut self) {
        let program = file_of(handler_of as *const _);
        for (signal, before) in AT_RISK.into_iter().zip(&self.0) {
            let now = handler_of(signal).sa_sigaction;
            // Another thread of the program may have set one meanwhile, and that one stays.
            let is_foreign = file_of(now as *const _).is_some_and(|file| Some(file) != program);
            if now != before.sa_sigaction && is_foreign {
                // SAFETY: this action was installed a moment ago.
                unsafe { sigaction(signal, before, std::ptr::null_mut()) };
            }
        }
    }
}
