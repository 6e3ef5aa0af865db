//! The server's side of one client's calls.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::future::{AbortHandle, AbortRegistration, Abortable, BoxFuture, FusedFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, select_biased};
use rma_core::error::{Error, ErrorKind, Result, Violation};

use tokio::task::coop::unconstrained;

use super::Service;
use super::server::{Draining, spawn};
use super::wire::{self, CANCELS, INLINE, MOST_TEXT, REQUESTS, Reply, Request, status};
use crate::memory::Raw;
use crate::{Operation, Peer};

const MOST_RUNNING: usize = 256;
/// Cancellations that are remembered for requests which have not been read. Beyond it, those run.
const MOST_EARLY_CANCELS: usize = 1 << 16;
const MALFORMED: Violation = Violation("it sent a malformed request");

pub(super) struct Session<S> {
    service: Arc<S>,
    client: Peer,
    /// Each gives its number when its reply has gone.
    running: FuturesUnordered<BoxFuture<'static, u64>>,
    aborts: BTreeMap<u64, AbortHandle>,
    /// The number of the latest request.
    latest: u64,
    early_cancels: BTreeSet<u64>,
    is_draining: bool,
}

/// A reply, with its trailer yet to be added.
struct Answer(Vec<u8>, Reply);

impl Answer {
    fn failure(status: u64, mut text: String) -> Self {
        text.truncate(text.floor_char_boundary(MOST_TEXT));
        Self(text.into(), Reply { status, len: 0, limit: 0 })
    }

    fn too_large(status: u64, len: u64, limit: u64) -> Self {
        Self(Vec::new(), Reply { status, len, limit })
    }

    fn send(mut self, client: &Peer, call: u64) -> Operation<()> {
        self.0.extend_from_slice(bytemuck::bytes_of(&self.1));
        wire::send(client, wire::reply_tag(call), &self.0)
    }
}

fn text_of(panic: Box<dyn Any + Send>) -> String {
    let text = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or_else(|| panic.downcast_ref().copied());
    text.unwrap_or("it gave no message").into()
}

impl<S: Service> Session<S> {
    pub(super) fn new(service: Arc<S>, client: Peer) -> Self {
        let (running, aborts, latest, early_cancels, is_draining) = Default::default();
        Self { service, client, running, aborts, latest, early_cancels, is_draining }
    }

    pub(super) async fn run(mut self, draining: Draining) -> Result<()> {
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
                request = wire::receive(&self.client, REQUESTS, INLINE + size_of::<Request>());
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
                cancel = wire::receive(&self.client, CANCELS, size_of::<u64>());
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
            request.call > self.latest && request.call < 1 << 63 && body.len() as u64 == inline
        };
        let (_, request) = wire::split(message.bytes())
            .filter(is_sound)
            .ok_or_else(|| self.client.expel(MALFORMED))?;
        self.latest = request.call;
        let job = Job {
            service: self.service.clone(),
            client: self.client.clone(),
            request,
            head: message,
        };
        if self.is_draining {
            job.drop_body();
            drop(Answer::failure(status::DRAINING, String::new()).send(&self.client, request.call));
            return Ok(());
        }
        let (abort, registration) = AbortHandle::new_pair();
        if self.early_cancels.remove(&request.call) {
            abort.abort();
        }
        self.aborts.insert(request.call, abort);
        self.running.push(spawn(job.run(registration)));
        Ok(())
    }
}

impl<S> Drop for Session<S> {
    /// Unless its connection has ended, it was cancelled, and nobody would be left to give up a client that is stuck.
    fn drop(&mut self) {
        if self.client.is_connection() {
            self.client.disconnect();
        }
    }
}

/// One call.
struct Job<S> {
    service: Arc<S>,
    client: Peer,
    request: Request,
    head: Raw,
}

impl<S: Service> Job<S> {
    fn drop_body(&self) {
        if self.request.len > INLINE as u64 {
            wire::discard(&self.client, wire::body_tag(self.request.call));
        }
    }

    async fn run(self, registration: AbortRegistration) -> u64 {
        let (call, mut has_body) = (self.request.call, false);
        // Dropping the service's future may panic too.
        let handling = async { Abortable::new(self.answer(&mut has_body), registration).await };
        let answer = match AssertUnwindSafe(handling).catch_unwind().await {
            Ok(Ok(answer)) => answer,
            Ok(Err(_)) => Answer::failure(status::CANCELLED, String::new()),
            Err(panic) => Answer::failure(status::PANICKED, text_of(panic)),
        };
        if !has_body {
            self.drop_body();
        }
        // A failure that names the client is its own to see. One of ours would leave it waiting.
        let is_ours =
            |error: &Error| error.rank().is_none() || error.kind() == ErrorKind::QueueFull;
        if let Some(error) = answer.send(&self.client, call).await.err().filter(is_ours) {
            _ = self.client.ready().await;
            let excuse =
                Answer::failure(status::FAILED, error.to_string()).send(&self.client, call).await;
            if excuse.is_err_and(|error| error.kind() != ErrorKind::Closed)
                && self.client.is_connection()
            {
                self.client.disconnect();
            }
        }
        call
    }

    async fn answer(&self, has_body: &mut bool) -> Answer {
        let (Request { call, len, limit }, ours) =
            (self.request, self.client.handle.settings.call_limit as u64);
        if len > ours {
            return Answer::too_large(status::REQUEST_TOO_LARGE, len, ours);
        }
        let request = if len > INLINE as u64 {
            match wire::receive(&self.client, wire::body_tag(call), len as usize).await {
                Ok(body) => {
                    *has_body = true;
                    wire::decode(body.bytes())
                }
                Err(error) => return Answer::failure(status::FAILED, error.to_string()),
            }
        } else {
            wire::decode(&self.head.bytes()[..len as usize])
        };
        let reply = match request {
            Ok(request) => self.service.call(self.client.clone(), request).await,
            Err(why) => return Answer::failure(status::UNREADABLE, why),
        };
        match (wire::encode(&reply), limit.min(ours)) {
            (Ok(body), limit) if body.len() as u64 > limit => {
                Answer::too_large(status::REPLY_TOO_LARGE, body.len() as u64, limit)
            }
            (Ok(body), _) => Answer(body, Reply { status: status::OK, len: 0, limit: 0 }),
            (Err(why), _) => {
                Answer::failure(status::FAILED, format!("cannot encode the reply: {why}"))
            }
        }
    }
}
