//! What the mutex is built from. Its loom model puts a file of its own in this one's place.

pub(crate) use std::hint::spin_loop;
pub(crate) use std::sync::atomic::AtomicU32;

use rustix::thread::futex::{self, Flags, Timespec};

/// How often a thread tries the lock before it sleeps.
pub(crate) const SPINS: usize = 100;
/// The most that a sleeper loses if its announcement and a release pass each other unseen.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000 };

/// Sleeps while `word` holds `value`, for a short time at most. The caller tries again, whatever ends the sleep.
pub(crate) fn wait(word: &AtomicU32, value: u32) {
    let _ = futex::wait(word, Flags::PRIVATE, value, Some(&NAP));
}

pub(crate) fn wake_one(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::PRIVATE, 1);
}
