//! What becomes of an engine in a child of `fork`.
//!
//! The fork holds the engine's lock, so the child's copy is consistent. By then the child has no
//! descriptor of the engine's, and shares no memory with anybody. The first thread there that wants
//! the lock takes the engine down, so every handle fails and drops as after an abort.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, TryLockError};
use std::time::{Duration, Instant};

use rma_core::error::{Cause, Result};
use rma_fork::{Origin, Pause};
use rma_os::mutex::Held;

use super::engine::{Engine, Locked};
use crate::memory::Neighbour;

/// How long a fork waits for a lock. Its own thread may hold the lock, if a subscriber or a signal handler forks.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Ancestry {
    origin: Origin,
    /// The fork did not get the lock, so the state may be half changed.
    is_torn: AtomicBool,
}

impl Ancestry {
    pub(super) fn new() -> Self {
        Self { origin: Origin::here(), is_torn: false.into() }
    }
}

impl Pause for Engine {
    fn pause(&self) -> Box<dyn FnMut(rma_fork::Side) + '_> {
        let start = Instant::now();
        let mut no_flushes = loop {
            match self.batches.flushing.try_write() {
                Err(TryLockError::WouldBlock) if start.elapsed() < PATIENCE => {
                    std::thread::yield_now()
                }
                guard => break guard.ok(),
            }
        };
        let is_torn = &self.ancestry.is_torn;
        let mut held = if is_torn.load(Relaxed) { None } else { self.state.lock_within(PATIENCE) };
        Box::new(move |side| {
            drop(no_flushes.take());
            match held.take() {
                None => _ = is_torn.fetch_or(side == rma_fork::Side::Child, Relaxed),
                Some(state) if self.is_inherited() => {
                    self.has_background.store(false, Relaxed);
                    state.driver.base.refuse_inline(Neighbour::cut);
                    state.release_to_slow_path();
                }
                Some(state) => drop(state),
            }
        })
    }
}

impl Engine {
    pub(super) fn pause_at_fork(self: Arc<Self>) -> Arc<Self> {
        rma_fork::pause_at_fork(Arc::<Self>::downgrade(&self));
        self
    }

    /// Whether this process is a child of the one that made the engine.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.ancestry.origin.is_inherited()
    }

    /// Call this before taking any other lock of the engine's, which a thread may have held at the fork.
    pub(super) fn check_own(&self) -> Result<()> {
        if self.is_inherited() { Err(Cause::Inherited.into()) } else { Ok(()) }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn lock_slowly(&self) -> Held<'_, Locked> {
        if self.is_inherited() {
            assert!(!self.ancestry.is_torn.load(Relaxed), "{}", Cause::Inherited);
            let mut state = self.state.lock();
            state.driver.shutdown().disown();
            self.release(state);
        }
        self.state.lock()
    }
}
