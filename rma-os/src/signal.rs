//! Changes the signal mask of a thread.
//!
//! M1. `sigset_t` is plain C data, for which all zeroes are valid.
//! M2. The calls touch only the sets that they are given, and are async-signal-safe.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::marker::PhantomData;
use std::mem::zeroed;
use std::ptr;

/// The signals by which a thread learns of its own fault. If one of them is blocked, the kernel
/// ends the process and skips its handlers, such as the one that reports a stack overflow.
const FAULTS: [c_int; 6] =
    [libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSEGV, libc::SIGSYS, libc::SIGTRAP];

/// A change to this thread's signal mask, undone on drop.
#[must_use = "the change is undone when this is dropped"]
pub struct Mask {
    before: libc::sigset_t,
    this_thread: PhantomData<*const ()>,
}

impl Mask {
    /// Blocks every signal but the faults. A thread inherits the mask of the one that starts it,
    /// so hold this around any call into foreign code that may start threads.
    pub fn block_asynchronous() -> Self {
        // SAFETY: by M1 and M2.
        let set = unsafe {
            let mut set = zeroed();
            libc::sigfillset(&mut set);
            for signal in FAULTS {
                libc::sigdelset(&mut set, signal);
            }
            set
        };
        Self::change(libc::SIG_BLOCK, &set)
    }

    /// Lets `signals` reach this thread.
    pub fn unblock(signals: impl IntoIterator<Item = c_int>) -> Self {
        Self::change(libc::SIG_UNBLOCK, &set_of(signals))
    }

    /// Unblocks every signal for good. It is safe to call between `fork` and `exec`.
    pub fn clear() {
        std::mem::forget(Self::change(libc::SIG_SETMASK, &set_of([])));
    }

    fn change(how: c_int, set: &libc::sigset_t) -> Self {
        let mut before = set_of([]);
        // SAFETY: by M2.
        unsafe { libc::pthread_sigmask(how, set, &mut before) };
        Self { before, this_thread: PhantomData }
    }
}

impl Drop for Mask {
    fn drop(&mut self) {
        // SAFETY: by M2; the old mask may be null.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.before, ptr::null_mut()) };
    }
}

fn set_of(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    // SAFETY: by M1 and M2; `sigaddset` refuses a number that is no signal.
    unsafe {
        let mut set = zeroed();
        libc::sigemptyset(&mut set);
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}
