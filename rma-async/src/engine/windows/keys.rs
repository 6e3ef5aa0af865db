//! [Keys](rma_core::window::Key), by which the program takes a lock again without the engine.
//!
//! Each counts as a guard of its window for as long as it lives, whether it is taken or not.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rma_core::Rank;
use rma_core::memory::Words;
use rma_core::window::{self, Hold, Nudge, Scope};

use super::Ending;
use super::{Begun, Grant, Protocol, Window, Windows};
use crate::engine::{Attachment, State};

pub(crate) type Key = window::Key<AtomicU64, Words>;

impl Windows {
    /// Whether this rank holds a lock of any window.
    pub(super) fn holds_a_lock(&self) -> bool {
        let by_key = |window: &Window| matches!(&window.protocol, Protocol::Locks { locks, .. } if locks.is_held_by_key());
        self.locks_held > 0 || self.table.values().any(by_key)
    }

    pub(in crate::engine) fn recall_keys(&self) {
        for window in self.table.values() {
            if let Protocol::Locks { locks, .. } = &window.protocol {
                locks.recall_keys();
            }
        }
    }
}

impl State {
    /// A key for `scope`, with a pass of its own to `target`, if this rank has the seats for that.
    #[cold]
    pub(crate) fn cut_key(
        &mut self,
        window: u64,
        scope: Scope,
        target: Rank,
    ) -> Option<(Key, Arc<Attachment>)> {
        self.check_running().ok()?;
        let key = self.windows.get(window).locks().0.cut_key(scope)?;
        let pass = self.new_pass(window, target, true).ok()??;
        self.windows.get(window).guards += 1;
        Some((key, pass))
    }

    /// A key has been dropped.
    pub(crate) fn forget_key(&mut self, window: u64) {
        self.windows.get(window).guards -= 1;
        self.review_window(window);
    }

    #[cold]
    pub(crate) fn nudge_for_key(&mut self, window: u64, nudge: Nudge) {
        if !self.has_flushed() {
            let (locks, events) = self.windows.get(window).locks();
            locks.nudge(nudge, events);
            self.review_window(window);
        }
    }

    /// Releases what a key holds, when there is more to that. A `pass` has to be drained, and is shut for good.
    #[cold]
    pub(crate) fn unlock_for_key(
        &mut self,
        window: u64,
        hold: Hold,
        pass: Option<Arc<Attachment>>,
        ending: Ending,
    ) -> Begun<()> {
        self.windows.get(window).guards += 1;
        self.windows.locks_held += 1;
        self.unlock(Grant { window, hold, pass }, ending)
    }
}
