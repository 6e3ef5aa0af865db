//! What a future holds of its operation in the engine.

use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::Error;
use rma_core::ops::OpId;

use crate::engine::base::Op;
use crate::engine::driver::{self, Driver};
use crate::progress::Handle;

/// An entry in the operation table. It is two words, so that the out-of-line code that makes one
/// does not force the inline path's result through memory.
pub(crate) struct Entry {
    /// `None` once the entry is claimed.
    pub(super) handle: Option<Arc<Handle>>,
    pub(super) id: OpId,
}

impl Entry {
    #[inline(always)]
    pub(crate) fn new(handle: &Arc<Handle>, id: OpId) -> Self {
        Self { handle: Some(handle.clone()), id }
    }

    /// As `new`, but takes the caller's `handle` instead of cloning it.
    #[inline(always)]
    pub(crate) fn with(handle: Arc<Handle>, id: OpId) -> Self {
        Self { handle: Some(handle), id }
    }

    #[inline(always)]
    pub(crate) fn start(handle: &Arc<Handle>, start: impl FnOnce(&mut Driver) -> OpId) -> Self {
        let id = start(&mut handle.lock());
        Self::new(handle, id)
    }

    /// Makes the entry of a call that failed before it became an operation. `peer` is its target, if it has one.
    #[cold]
    pub(crate) fn failed(handle: &Arc<Handle>, peer: Option<Rank>, error: &Error) -> Self {
        Self::start(handle, |driver| driver.base.fail(Op::failed(peer), error.clone()))
    }

    /// Tells the engine that the program has received this entry's error.
    #[cold]
    pub(super) fn claim_failure(mut self) {
        if let Some(handle) = self.handle.take() {
            let outcome = handle.lane_of(self.id).lock().claim::<()>(self.id);
            drop(outcome);
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.handle.iter().all(|handle| handle.lane_of(self.id).lock().base.ops.is_done(self.id))
    }

    #[cold]
    pub(super) fn abort(&self) {
        self.handle
            .iter()
            .for_each(|handle| driver::abort(&mut handle.lane_of(self.id).lock(), self.id));
    }

    /// Gives up the operation, and returns the entry that ends once the program's memory is out of use, unless it is so now.
    #[cold]
    pub(super) fn recall(mut self) -> Option<Self> {
        let handle = self.handle.take()?;
        let mut driver = handle.lane_of(self.id).lock();
        let awaited = driver::recall(&mut driver, self.id);
        if awaited != Some(self.id) {
            driver.abandon(self.id);
        }
        drop(driver);
        Some(Self::with(handle, awaited?))
    }

    /// As `recall`, for a transfer, a send or a receive that is about to be dropped.
    #[cold]
    pub(super) fn recall_unawaited(&self) {
        if let Some(handle) = &self.handle {
            driver::recall(&mut handle.lane_of(self.id).lock(), self.id);
        }
    }

    #[cold]
    pub(super) fn cancel_collective(&self) {
        self.handle.iter().for_each(|handle| {
            handle.lock().collectives.on_cancelled(handle.context, self.id, handle.rank)
        });
    }
}

impl Drop for Entry {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(handle) = self.handle.take() {
            abandon(handle, self.id);
        }
    }
}

#[inline(never)]
fn abandon(handle: Arc<Handle>, id: OpId) {
    handle.lane_of(id).lock().abandon(id);
}
