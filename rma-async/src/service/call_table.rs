//! The calls of one client that have been read and have not ended, and the client's signals about them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::task::{Poll, Waker};

use futures::future::AbortHandle;
use rma_core::error::{Result, Violation};
use tokio::sync::Semaphore;

use super::deadline::ClientClock;
use super::job::Admission;
use super::wire::{self, INLINE, Request, Signal, WINDOW, signal};
use crate::memory::Raw;
use crate::{Operation, Peer};

/// Cancellations that are remembered for requests which have not been read. Beyond it, those run.
const MOST_EARLY_CANCELS: usize = 1 << 16;
/// Signals that are read in one go, so that a flood of them keeps no thread for ever.
const SIGNALS_AT_ONCE: usize = 1024;
const MALFORMED: Violation = Violation("it sent a malformed request");

struct Running {
    abort: AbortHandle,
    credit: Option<Arc<Semaphore>>,
}

pub(super) struct CallTable {
    client: Peer,
    signal: Option<Operation<Raw>>,
    running: HashMap<u64, Running>,
    /// The number of the latest request.
    pub(super) latest: u64,
    early_cancels: BTreeSet<u64>,
    clock: Arc<ClientClock>,
}

impl CallTable {
    pub(super) fn new(client: Peer) -> Self {
        let (signal, running, latest, early_cancels) = Default::default();
        let clock = ClientClock::new(client.clone());
        Self { client, signal, running, latest, early_cancels, clock }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.running.len() >= self.client.handle.settings.call_concurrency
    }

    /// Checks a request, and counts it as running until [`Self::remove`]. Unless it `may_start`, it is only refused.
    pub(super) fn admit(&mut self, message: Raw, may_start: bool) -> Result<Admission> {
        let is_sound = |(body, request): &(&[u8], Request)| {
            let inline = if request.len as usize > INLINE { 0 } else { request.len as usize };
            request.call > self.latest && request.call < wire::MOST_CALLS && body.len() == inline
        };
        let (_, request) = wire::split(message.bytes())
            .filter(is_sound)
            .ok_or_else(|| self.client.expel(MALFORMED))?;
        self.latest = request.call;
        let (abort, registration) = AbortHandle::new_pair();
        if self.early_cancels.remove(&request.call) {
            abort.abort();
        }
        let credit = (request.is_stream != 0).then(|| Arc::new(Semaphore::new(WINDOW as usize)));
        self.running.insert(request.call, Running { abort, credit: credit.clone() });
        let deadline = self.clock.deadline_of(&request);
        let registration = may_start.then_some(registration);
        Ok(Admission { request, head: Some(message), deadline, registration, credit })
    }

    pub(super) fn remove(&mut self, call: u64) {
        self.running.remove(&call);
    }

    /// Cancels every call, and reads no more signals.
    pub(super) fn abort_all(&mut self) {
        self.signal = None;
        self.running.values().for_each(|running| running.abort.abort());
    }

    /// Acts on the signals that have come. The next one wakes `waker`.
    pub(super) fn read_signals(&mut self, waker: &Waker) -> Result<()> {
        for _ in 0..SIGNALS_AT_ONCE {
            let receive =
                || wire::receive(&self.client, wire::signal_tag(&self.client), size_of::<Signal>());
            let Poll::Ready(message) = self.signal.get_or_insert_with(receive).watch(waker) else {
                return Ok(());
            };
            self.signal = None;
            let signal = bytemuck::try_pod_read_unaligned(message?.bytes()).ok();
            signal
                .and_then(|signal| self.on_signal(signal))
                .ok_or_else(|| self.client.expel(MALFORMED))?;
        }
        waker.wake_by_ref();
        Ok(())
    }

    fn on_signal(&mut self, Signal { call, kind, credit }: Signal) -> Option<()> {
        match (kind, self.running.get(&call)) {
            (signal::CANCEL, Some(running)) => running.abort.abort(),
            (signal::CANCEL, None)
                if call > self.latest && self.early_cancels.len() < MOST_EARLY_CANCELS =>
            {
                self.early_cancels.insert(call);
            }
            (signal::TAKEN, Some(Running { credit: Some(ours), .. })) => {
                (ours.available_permits() + credit as usize <= WINDOW as usize).then_some(())?;
                ours.add_permits(credit as usize);
            }
            (signal::EARLY, _) => self.clock.forget(),
            (signal::CANCEL | signal::TAKEN, _) => {}
            _ => return None,
        }
        Some(())
    }
}
