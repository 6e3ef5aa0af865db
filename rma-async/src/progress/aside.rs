//! Keeps the progress thread off the core of a future that it is helping with a copy.
//!
//! When no core is idle, the kernel leaves a woken thread beside its waker. The two then take turns
//! at one core, while on the next a peer does nothing but wait for them, and would gladly yield.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

const NONE: usize = usize::MAX;

/// The core on which a future last did a chore. It is a hint, and orders nothing.
pub(crate) struct BusyCore(AtomicUsize);

impl BusyCore {
    pub(crate) fn new() -> Self {
        Self(NONE.into())
    }

    pub(crate) fn claim(&self) {
        self.0.store(sched_getcpu(), Relaxed);
    }
}

/// The progress thread's affinity before it stepped aside, and since.
#[derive(Default)]
pub(super) struct Aside(Option<(CpuSet, CpuSet)>);

impl Aside {
    pub(super) fn avoid(&mut self, busy: &BusyCore) {
        let core = busy.0.load(Relaxed);
        if core >= CpuSet::MAX_CPU || core != sched_getcpu() {
            return;
        }
        busy.0.store(NONE, Relaxed);
        self.restore();
        let Ok(before) = sched_getaffinity(None) else { return };
        let mut others = before;
        others.unset(core);
        // This fails if there is no other core, and then there is nothing to gain.
        self.0 = sched_setaffinity(None, &others).ok().map(|()| (before, others));
    }

    /// Undoes `avoid`, unless somebody has set the affinity since.
    pub(super) fn restore(&mut self) {
        if let Some((before, since)) = self.0.take()
            && sched_getaffinity(None) == Ok(since)
        {
            let _ = sched_setaffinity(None, &before);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stepping_aside_leaves_the_busy_core_if_there_is_another_and_can_be_undone() {
        let (before, busy, mut aside) =
            (sched_getaffinity(None).unwrap(), BusyCore::new(), Aside::default());
        // The thread may be moved between claiming and avoiding.
        while busy.0.load(Relaxed) != NONE || aside.0.is_none() && before.count() > 1 {
            busy.claim();
            aside.avoid(&busy);
        }
        assert_eq!(sched_getaffinity(None).unwrap().count(), (before.count() - 1).max(1));
        aside.restore();
        assert_eq!(sched_getaffinity(None), Ok(before));
    }
}
