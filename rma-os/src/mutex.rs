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

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use crate::futex::{self, AtomicU32};

/// The lock is free, but `try_lock` cannot take it.
const SLOW_PATH_ONLY: u32 = 2;

pub struct Mutex<T> {
    held: AtomicU32,
    /// Threads that want the lock, and those of them that have stopped spinning.
    contenders: AtomicU32,
    sleepers: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: by X1 and X2 one thread at a time reaches the value, each after the one before.
unsafe impl<T: Send> Sync for Mutex<T> {}

pub struct Held<'a, T>(&'a Mutex<T>, PhantomData<&'a mut T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self { held: 0.into(), contenders: 0.into(), sleepers: 0.into(), value: value.into() }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Held<'_, T>> {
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
    pub fn lock(&self) -> Held<'_, T> {
        self.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    #[cold]
    fn lock_contended(&self) -> Held<'_, T> {
        self.lock_unless(|| false).expect("it never gives up")
    }

    pub fn lock_within(&self, time: Duration) -> Option<Held<'_, T>> {
        let start = Instant::now();
        self.lock_unless(|| start.elapsed() > time)
    }

    fn lock_unless(&self, gives_up: impl Fn() -> bool) -> Option<Held<'_, T>> {
        self.contenders.fetch_add(1, Relaxed);
        let held = loop {
            let try_if_free = |_| {
                futex::spin_loop();
                Some(self.held.load(Relaxed))
                    .filter(|&held| held != 1)
                    .and_then(|free| self.take_from(free))
            };
            let held = (0..futex::SPINS).find_map(try_if_free);
            if held.is_some() || gives_up() {
                break held;
            }
            self.sleepers.fetch_add(1, SeqCst);
            futex::wait(&self.held, 1);
            self.sleepers.fetch_sub(1, Relaxed);
        };
        self.contenders.fetch_sub(1, Relaxed);
        held
    }

    #[inline(always)]
    pub fn contenders(&self) -> &AtomicU32 {
        &self.contenders
    }

    #[cold]
    fn wake_one(&self) {
        futex::wake_one(&self.held);
    }
}

impl<T> Held<'_, T> {
    /// Releases the lock so that `try_lock` fails until somebody has taken it by the slow path.
    pub fn release_to_slow_path(self) {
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
