//! What the two ends of a pipe have in common: a name, and a way to wait for the other.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rma_core::error::{Error, Result, Violation};
use sha2::{Digest, Sha256};

use crate::engine::{Handle, Outcome, PipeId, Side, State};
use crate::operation::Entry;
use crate::{Operation, ProgressMode};

/// Looks at the ring before the engine is asked to wait, which takes some microseconds in all.
const LOOKS: usize = 24;
/// Pauses before each. A look takes a cache line from the other end, which is busy filling it.
const PAUSES: usize = 8;
/// An end [lingers](End::linger) for so many entries, and if they do not come, not again for so many.
const GATHERED: u64 = 24;
const RESPITE: u64 = 256;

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
    /// A position in the queue that it reads.
    lingers_from: u64,
    /// How many messages a reader has taken in all. It is set as that is dropped.
    pub(super) taken: u64,
}

impl End {
    pub(super) fn new(handle: Arc<Handle>, id: PipeId) -> Self {
        Self { waiting: None, handle, id, lingers_from: RESPITE, taken: 0 }
    }

    /// Lets some entries gather after `position`. An end that follows the other closely takes the
    /// cache line that is being filled, and each entry then costs both a miss.
    #[inline]
    pub(super) fn linger(&mut self, position: u64, has_come: impl Fn(u64) -> bool) {
        let have_gathered = || has_come(position + GATHERED);
        if position >= self.lingers_from && !have_gathered() && !self.spin(have_gathered) {
            self.lingers_from = position + RESPITE;
        }
    }

    /// Tells whether `look` came true within a short time.
    pub(super) fn spin(&self, mut look: impl FnMut() -> bool) -> bool {
        let settings = &self.handle.settings;
        let may_spin = settings.mode != ProgressMode::Interrupt
            && !settings.spin.is_zero()
            && !self.handle.is_simulated;
        may_spin
            && self.waiting.is_none()
            && (0..LOOKS).any(|_| {
                (0..PAUSES).for_each(|_| std::hint::spin_loop());
                look()
            })
    }

    /// Waits until `is_done`, which is asked under the engine's lock and otherwise makes sure of news.
    pub(super) fn poll_until(
        &mut self,
        cx: &mut Context<'_>,
        mut is_done: impl FnMut(&mut State) -> Result<bool>,
    ) -> Poll<Result<()>> {
        loop {
            let mut state = self.handle.lock();
            if let Some(result) =
                is_done(&mut state).map(|is_done| is_done.then_some(())).transpose()
            {
                drop(state);
                self.waiting = None;
                return Poll::Ready(result);
            }
            let waiting = self.waiting.get_or_insert_with(|| {
                Operation::waiting(
                    Entry::new(&self.handle, state.start_pipe_wait(self.id)),
                    Outcome::into_result,
                )
            });
            drop(state);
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
        self.handle.lock().wake_other_end(self.id);
    }

    #[cold]
    pub(super) fn expel(&self, violation: Violation) -> Error {
        self.handle.lock().expel(self.id.peer, violation);
        violation.by(self.id.peer)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.waiting = None;
        match self.id.side {
            Side::Reader => self.handle.lock().drop_inlet(self.id, self.taken),
            Side::Writer => self.handle.lock().drop_outlet(self.id),
        }
    }
}
