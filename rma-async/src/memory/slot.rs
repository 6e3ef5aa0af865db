//! Gives each thread a hazard slot number that no other live thread has.
//!
//! The number is the same on the control segment of every endpoint in the process.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use rma_core::control::SLOTS;
use rma_fork::PerProcess;

/// Threads that find no slot free take turns at this one.
const SHARED: usize = 0;

/// Which slots are taken. There is no lock, because a child of `fork` could find it held.
static TAKEN: [AtomicBool; SLOTS] = [const { AtomicBool::new(false) }; SLOTS];
static HIGHEST: AtomicUsize = AtomicUsize::new(SHARED);
/// Whether the shared slot is taken, and the condition variable to wait for it.
static TURNS: PerProcess<(Mutex<bool>, Condvar)> =
    PerProcess::initial((Mutex::new(false), Condvar::new()));

thread_local! {
    /// Has no destructor, so reading it is one load.
    static SLOT: Cell<usize> = const { Cell::new(SHARED) };
    static TENANCY: Tenancy = Tenancy::begin();
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Tenancy;

impl Tenancy {
    fn begin() -> Self {
        // Acquire pairs with the store in `drop`.
        if let Some(slot) = (SHARED + 1..SLOTS).find(|&slot| !TAKEN[slot].swap(true, Acquire)) {
            HIGHEST.fetch_max(slot, Relaxed);
            SLOT.set(slot);
        }
        Self
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        TAKEN[SLOT.replace(SHARED)].store(false, Release);
    }
}

/// Runs `access` with a slot that no other thread uses meanwhile. Calls must not be nested.
#[inline(always)]
pub(crate) fn with_slot<R>(access: impl FnOnce(usize) -> R) -> R {
    let turn = Turn(match SLOT.get() {
        SHARED => find_slot(),
        own => own,
    });
    access(turn.0 % SLOTS)
}

/// A thread's use of a slot. It is one word, so a thread with its own slot pays only one test for the shared case.
struct Turn(usize);

impl Drop for Turn {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0 == SHARED {
            free_shared();
        }
    }
}

/// An upper bound on the slot numbers used so far. A thread raises it before the fence of its first hazard.
pub(crate) fn slots_in_use() -> usize {
    HIGHEST.load(Relaxed) + 1
}

/// A small number that no other live thread has, unless there are very many.
pub(crate) fn thread_number() -> usize {
    with_slot(|slot| slot)
}

#[cold]
fn find_slot() -> usize {
    // This fails while the thread is exiting, and the shared slot serves then too.
    let _ = TENANCY.try_with(|_| {});
    if SLOT.get() == SHARED {
        let (is_taken, freed) = TURNS.get();
        let freed = freed.wait_while(lock(is_taken), |is_taken| *is_taken);
        *freed.unwrap_or_else(PoisonError::into_inner) = true;
    }
    SLOT.get()
}

#[cold]
fn free_shared() {
    let (is_taken, freed) = TURNS.get();
    *lock(is_taken) = false;
    freed.notify_one();
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[test]
    fn more_threads_than_slots_never_use_one_at_once() {
        let in_use: Vec<AtomicBool> = (0..SLOTS).map(|_| false.into()).collect();
        let all_alive = Barrier::new(SLOTS + 50);
        std::thread::scope(|scope| {
            for _ in 0..SLOTS + 50 {
                scope.spawn(|| {
                    with_slot(|_| ());
                    all_alive.wait();
                    with_slot(|slot| {
                        assert!(!in_use[slot].swap(true, SeqCst));
                        std::thread::yield_now();
                        in_use[slot].store(false, SeqCst);
                    });
                });
            }
        });
    }
}
