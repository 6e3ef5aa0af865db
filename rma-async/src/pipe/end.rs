//! What the two ends of a pipe have in common: a name, and a way to wait for the other.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rma_core::error::{Error, Result, Violation};
use sha2::{Digest, Sha256};

use crate::Operation;
use crate::engine::driver::Driver;
use crate::engine::pipe::{PipeId, Side};
use crate::finish::{self};
use crate::operation::Entry;
use crate::progress::Handle;

/// Each world has names of its own.
pub(super) fn digest(handle: &Handle, name: &str) -> [u64; 2] {
    let digest =
        Sha256::new().chain_update(handle.context.to_le_bytes()).chain_update(name).finalize();
    bytemuck::pod_read_unaligned(&digest[..16])
}

pub(super) struct End {
    /// First, since it needs the end to be open.
    waiting: Option<Operation<()>>,
    pub(super) handle: Arc<Handle>,
    pub(super) id: PipeId,

    /// How many messages a reader has taken in all. It is set as that is dropped.
    pub(super) taken: u64,
}

impl End {
    pub(super) fn new(handle: Arc<Handle>, id: PipeId) -> Self {
        Self { waiting: None, handle, id, taken: 0 }
    }

    /// Returns true if `is_ready` came true within a brief spin.
    pub(super) fn spin(&self, is_ready: impl FnMut() -> bool) -> bool {
        self.waiting.is_none() && self.handle.spin_on_ring(is_ready)
    }

    /// Waits until `is_done`, which is asked under the engine's lock and otherwise makes sure of news.
    pub(super) fn poll_until(
        &mut self,
        cx: &mut Context<'_>,
        mut is_done: impl FnMut(&mut Driver) -> Result<bool>,
    ) -> Poll<Result<()>> {
        loop {
            let mut driver = self.handle.lock();
            if let Some(result) =
                is_done(&mut driver).map(|is_done| is_done.then_some(())).transpose()
            {
                drop(driver);
                self.waiting = None;
                return Poll::Ready(result);
            }
            let waiting = self.waiting.get_or_insert_with(|| {
                Operation::waiting(
                    Entry::new(&self.handle, driver.pipes().start_wait(self.id)),
                    finish::done,
                )
            });
            drop(driver);
            // Whatever has ended it, `is_done` knows.
            _ = ready!(Pin::new(waiting).poll(cx));
            self.waiting = None;
        }
    }

    /// The wait that was under way is of no more use.
    #[inline(always)]
    pub(super) fn stop_waiting(&mut self) {
        if self.waiting.is_some() {
            self.waiting = None;
        }
    }

    #[inline(never)]
    pub(super) fn wake_other(&self) {
        self.handle.lock().pipes().wake_other_end(self.id);
    }

    #[cold]
    pub(super) fn expel(&self, violation: Violation) -> Error {
        self.handle.lock().base.expel(self.id.peer, violation);
        violation.by(self.id.peer)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.waiting = None;
        match self.id.side {
            Side::Reader => self.handle.lock().pipes().drop_inlet(self.id, self.taken),
            Side::Writer => self.handle.lock().pipes().drop_outlet(self.id),
        }
    }
}
