//! The mutex on real threads, and in a loom model of the same source file.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;

/// A sleep has a timer, so in the model it only lets the others run.
mod futex {
    pub(crate) use loom::hint::spin_loop;
    pub(crate) use loom::sync::atomic::AtomicU32;

    pub(crate) const SPINS: usize = 1;

    pub(crate) fn wait(_: &AtomicU32, _: u32) {
        loom::thread::yield_now();
    }

    pub(crate) fn wake_one(_: &AtomicU32) {}
}

#[path = "../src/mutex.rs"]
#[allow(dead_code, unreachable_pub)]
mod modelled;

/// Loom fails the test if two accesses to the cell are not ordered.
#[test]
fn each_holder_comes_after_the_one_before() {
    loom::model(|| {
        let mutex = Arc::new(modelled::Mutex::new((UnsafeCell::new(()), 0)));
        let other = mutex.clone();
        let thread = loom::thread::spawn(move || {
            let mut held = other.lock();
            held.0.with_mut(|_| ());
            held.1 += 1;
            held.release_to_slow_path();
        });
        {
            let mut held = mutex.lock();
            held.0.with_mut(|_| ());
            held.1 += 1;
        }
        thread.join().unwrap();
        assert_eq!(mutex.lock().1, 2);
    });
}

#[test]
fn threads_that_spin_and_threads_that_sleep_lose_no_update() {
    let counter = rma_os::mutex::Mutex::new(0u64);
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
