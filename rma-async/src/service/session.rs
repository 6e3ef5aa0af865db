//! The server's side of one client's calls.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::future::{AbortHandle, BoxFuture, FusedFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, select_biased};
use rma_core::error::{ErrorKind, Result, Violation};

use tokio::task::coop::unconstrained;

use super::Service;
use super::job::Job;
use super::server::{Draining, spawn};
use super::share::Share;
use super::wire::{self, INLINE, Request, status};
use crate::memory::Raw;
use crate::{Operation, Peer};

const MOST_RUNNING: usize = 256;
/// Cancellations that are remembered for requests which have not been read. Beyond it, those run.
const MOST_EARLY_CANCELS: usize = 1 << 16;
const MALFORMED: Violation = Violation("it sent a malformed request");

pub(super) struct Session<S> {
    service: Arc<S>,
    client: Peer,
    share: Arc<Share>,
    /// Another server has the client, so this one must leave it alone.
    is_refused: bool,
    is_serving: bool,
    /// Each gives its number when its reply has gone.
    running: FuturesUnordered<BoxFuture<'static, u64>>,
    aborts: BTreeMap<u64, AbortHandle>,
    /// The number of the latest request.
    latest: u64,
    early_cancels: BTreeSet<u64>,
    is_draining: bool,
}

impl<S: Service> Session<S> {
    pub(super) fn new(service: Arc<S>, client: Peer) -> Self {
        let (running, aborts, latest, early_cancels, is_draining) = Default::default();
        let share = Arc::new(Share::new(client.clone()));
        Self {
            service,
            client,
            share,
            is_refused: false,
            is_serving: false,
            running,
            aborts,
            latest,
            early_cancels,
            is_draining,
        }
    }

    pub(super) async fn run(mut self, draining: Draining) -> Result<()> {
        let begun = self
            .client
            .handle
            .lock()
            .messages()
            .begin_serving(self.client.rank, self.client.handle.context);
        (self.is_serving, self.is_refused) = (begun.is_ok(), begun.is_err());
        begun?;
        let result = self.take_calls(draining).await;
        let client = self.client.clone();
        if let Err(error) = &result {
            rma_core::log!(debug, client = client.rank(), %error, "stopped serving");
            // It would wait for replies for ever.
            if !matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerLost)
                && client.is_connection()
            {
                client.disconnect();
            }
        }
        self.aborts.values().for_each(AbortHandle::abort);
        while self.running.next().await.is_some() {}
        _ = AssertUnwindSafe(async { self.service.parted(client.clone()).await })
            .catch_unwind()
            .await;
        match result {
            Err(error) if error.kind() != ErrorKind::Closed => Err(error),
            _ if client.is_connection() => client.close().await,
            _ => Ok(()),
        }
    }

    /// Succeeds when a drain has ended.
    async fn take_calls(&mut self, mut draining: Draining) -> Result<()> {
        let (mut request, mut cancel) = (Operation::spent(), Operation::spent());
        loop {
            if request.is_terminated() && self.running.len() < MOST_RUNNING {
                request = wire::receive(
                    &self.client,
                    wire::request_tag(&self.client),
                    INLINE + size_of::<Request>(),
                );
            }
            if self.is_draining && self.running.is_empty() {
                // A rank of a world is not closed, so those that have come need their answer. Closing gives it.
                let waiting = (!self.client.is_connection())
                    .then(|| unconstrained(&mut request).now_or_never());
                let Some(message) = waiting.flatten() else { return Ok(()) };
                self.on_request(message?)?;
                continue;
            }
            if cancel.is_terminated() {
                cancel =
                    wire::receive(&self.client, wire::cancel_tag(&self.client), size_of::<u64>());
            }
            select_biased! {
                _ = draining => self.is_draining = true,
                call = self.running.select_next_some() => _ = self.aborts.remove(&call),
                message = cancel => self.on_cancel(message?.bytes())?,
                message = request => self.on_request(message?)?,
            }
        }
    }

    fn on_cancel(&mut self, message: &[u8]) -> Result<()> {
        let call =
            u64::from_le_bytes(message.try_into().map_err(|_| self.client.expel(MALFORMED))?);
        self.aborts.get(&call).into_iter().for_each(AbortHandle::abort);
        if call > self.latest && self.early_cancels.len() < MOST_EARLY_CANCELS {
            self.early_cancels.insert(call);
        }
        Ok(())
    }

    fn on_request(&mut self, message: Raw) -> Result<()> {
        let is_sound = |(body, request): &(&[u8], Request)| {
            let inline = if request.len > INLINE as u64 { 0 } else { request.len };
            request.call > self.latest
                && request.call < wire::MOST_CALLS
                && body.len() as u64 == inline
        };
        let (_, request) = wire::split(message.bytes())
            .filter(is_sound)
            .ok_or_else(|| self.client.expel(MALFORMED))?;
        self.latest = request.call;
        let mut job = Job::new(self.client.clone(), request, message);
        if self.is_draining {
            job.refuse(status::DRAINING);
            return Ok(());
        }
        let (abort, registration) = AbortHandle::new_pair();
        if self.early_cancels.remove(&request.call) {
            abort.abort();
        }
        self.aborts.insert(request.call, abort);
        self.running.push(spawn(job.run(self.service.clone(), self.share.clone(), registration)));
        Ok(())
    }
}

impl<S> Drop for Session<S> {
    /// Unless its connection has ended, it was cancelled, and nobody would be left to give up a client that is stuck.
    fn drop(&mut self) {
        if self.is_serving {
            self.client
                .handle
                .lock()
                .messages()
                .end_serving(self.client.rank, self.client.handle.context);
        }
        if self.client.is_connection() && !self.is_refused {
            self.client.disconnect();
        }
    }
}
