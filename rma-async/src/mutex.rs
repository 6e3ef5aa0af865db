//! A mutex that is released by a plain store.
//!
//! A message takes the engine's lock three times, and the standard mutex pays a read-modify-write to
//! release it. That buys the certainty that no sleeper is missed; here a sleeper has a timer instead.
//!
//! X1. `held` becomes 1 only by an acquiring exchange, whose winner gets the one `Held`.
//! X2. It ceases to be 1 only by a releasing store, when that `Held` is given up.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags, Timespec};

/// The lock is free, but `try_lock` cannot take it.
const SLOW_PATH_ONLY: u32 = 2;
const SPINS: usize = 100;
/// The most that a sleeper loses if its announcement and a release pass each other unseen.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000 };

pub(crate) struct Mutex<T> {
    held: AtomicU32,
    /// Threads that want the lock, and those of them that have stopped spinning.
    contenders: AtomicU32,
    sleepers: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: by X1 and X2 one thread at a time reaches the value, each after the one before.
unsafe impl<T: Send> Sync for Mutex<T> {}

pub(crate) struct Held<'a, T>(&'a Mutex<T>, PhantomData<&'a mut T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { held: 0.into(), contenders: 0.into(), sleepers: 0.into(), value: value.into() }
    }

    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<Held<'_, T>> {
        self.take_from(0)
    }

    #[inline(always)]
    fn take_from(&self, free: u32) -> Option<Held<'_, T>> {
        // Acquire pairs with the stores that give up a `Held`.
        self.held
            .compare_exchange(free, 1, Acquire, Relaxed)
            .is_ok()
            .then(|| Held(self, PhantomData))
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Held<'_, T> {
        self.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    #[cold]
    fn lock_contended(&self) -> Held<'_, T> {
        self.lock_unless(|| false).expect("it never gives up")
    }

    pub(crate) fn lock_within(&self, time: Duration) -> Option<Held<'_, T>> {
        let start = Instant::now();
        self.lock_unless(|| start.elapsed() > time)
    }

    fn lock_unless(&self, gives_up: impl Fn() -> bool) -> Option<Held<'_, T>> {
        self.contenders.fetch_add(1, Relaxed);
        let held = loop {
            let try_if_free = |_| {
                std::hint::spin_loop();
                Some(self.held.load(Relaxed))
                    .filter(|&held| held != 1)
                    .and_then(|free| self.take_from(free))
            };
            let held = (0..SPINS).find_map(try_if_free);
            if held.is_some() || gives_up() {
                break held;
            }
            self.sleepers.fetch_add(1, SeqCst);
            // Whatever ends the wait, the answer is to try again.
            let _ = futex::wait(&self.held, Flags::PRIVATE, 1, Some(&NAP));
            self.sleepers.fetch_sub(1, Relaxed);
        };
        self.contenders.fetch_sub(1, Relaxed);
        held
    }

    #[inline(always)]
    pub(crate) fn contenders(&self) -> &AtomicU32 {
        &self.contenders
    }

    #[cold]
    fn wake_one(&self) {
        let _ = futex::wake(&self.held, Flags::PRIVATE, 1);
    }
}

impl<T> Held<'_, T> {
    /// Releases the lock so that `try_lock` fails until somebody has taken it by the slow path.
    pub(crate) fn release_to_slow_path(self) {
        self.0.held.store(SLOW_PATH_ONLY, Release);
        std::mem::forget(self);
    }
}

impl<T> Drop for Held<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.held.store(0, Release);
        if self.0.sleepers.load(Relaxed) != 0 {
            self.0.wake_one();
        }
    }
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the one `Held` (X1).
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Held<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the one `Held` (X1), and it is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_spin_and_threads_that_sleep_lose_no_update() {
        let counter = Mutex::new(0u64);
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    for turn in 0..20_000 {
                        let mut held = counter.lock();
                        let seen = *held;
                        if turn % 1000 == 0 {
                            std::thread::sleep(std::time::Duration::from_micros(100));
                        }
                        *held = std::hint::black_box(seen) + 1;
                    }
                });
            }
        });
        assert_eq!(*counter.try_lock().unwrap(), 160_000);
        assert_eq!(counter.contenders().load(Relaxed), 0);
    }
}
