//! Keeps the requests and replies that a server holds for one client within that client's quota.
//!
//! A message that does not fit waits, and no handler starts while a reply does. So a client that stops
//! reading is left with its quota and the replies of the handlers that were already running.

use std::sync::{Mutex, MutexGuard, PoisonError};

use rma_core::error::{Cause, Error, Result};
use tokio::sync::Notify;

use super::answer::Answer;
use crate::Peer;

/// However small the quota, a backlog may be this many times the call limit.
const LEAST_BACKLOG: usize = 4;

/// The most bytes of requests that are being handled, of replies that wait for room, and of the items of streams.
pub(super) fn backlog_of(client: &Peer) -> usize {
    client
        .handle
        .lock()
        .base
        .quota_of(client.rank)
        .max(LEAST_BACKLOG * client.handle.settings.call_limit)
}

pub(super) fn too_much_unread(room: usize) -> Error {
    Cause::Limit(format!(
        "the caller has over {room} bytes of replies unread; raise RMA_PEER_QUOTA there"
    ))
    .into()
}

type Line = tokio::sync::Mutex<()>;

pub(super) struct Share {
    client: Peer,
    bytes: Mutex<Bytes>,
    freed: Notify,
    /// The calls that wait to start, for room in the heap, and for room among the handled. Only the first of each is woken.
    starting: Line,
    holding: Line,
    handling: Line,
}

/// The bytes of messages in the heap, of replies that wait outside it, and of the large requests that are being handled.
#[derive(Default)]
struct Bytes {
    held: usize,
    waiting: usize,
    handled: usize,
}

/// Counts bytes until it is dropped.
pub(super) struct Claim<'a> {
    share: &'a Share,
    count: fn(&mut Bytes) -> &mut usize,
    len: usize,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        *(self.count)(&mut self.share.bytes()) -= self.len;
        self.share.freed.notify_waiters();
    }
}

impl Share {
    pub(super) fn new(client: Peer) -> Self {
        let (bytes, freed, starting, holding, handling) = Default::default();
        Self { client, bytes, freed, starting, holding, handling }
    }

    fn bytes(&self) -> MutexGuard<'_, Bytes> {
        self.bytes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn quota(&self) -> usize {
        self.client.handle.lock().base.quota_left(self.client.rank)
    }

    /// Counts `len` bytes, if there is room for them.
    fn try_claim(
        &self,
        count: fn(&mut Bytes) -> &mut usize,
        len: usize,
        room: usize,
    ) -> Option<Claim<'_>> {
        let mut bytes = self.bytes();
        let counted = count(&mut bytes);
        // One message always fits, so that a small quota only slows calls down.
        (*counted == 0 || *counted + len <= room).then(|| {
            *counted += len;
            Claim { share: self, count, len }
        })
    }

    async fn until<R>(&self, line: &Line, mut check: impl FnMut() -> Option<R>) -> R {
        let _first = line.lock().await;
        loop {
            let freed = self.freed.notified();
            match check() {
                Some(found) => return found,
                None => freed.await,
            }
        }
    }

    /// Waits until a handler may start.
    pub(super) async fn admit(&self) {
        if self.bytes().waiting > 0 {
            self.until(&self.starting, || (self.bytes().waiting == 0).then_some(())).await
        }
    }

    /// Waits until a handler may have a request of `len` bytes.
    pub(super) async fn hold_handled(&self, len: usize) -> Claim<'_> {
        self.until(&self.handling, || {
            self.try_claim(|bytes| &mut bytes.handled, len, backlog_of(&self.client))
        })
        .await
    }

    /// Waits for room in the heap.
    pub(super) async fn hold(&self, len: usize) -> Claim<'_> {
        self.until(&self.holding, || self.try_claim(|bytes| &mut bytes.held, len, self.quota()))
            .await
    }

    /// The same for an answer, if it is large. It takes memory while it waits, so this fails if too many do.
    pub(super) async fn hold_answer(&self, answer: &Answer) -> Result<Option<Claim<'_>>> {
        if !answer.is_large() {
            return Ok(None);
        }
        let (len, quota) = (answer.body.len(), self.quota());
        if let Some(claim) = self.try_claim(|bytes| &mut bytes.held, len, quota) {
            return Ok(Some(claim));
        }
        let room = backlog_of(&self.client);
        let _waiting = self
            .try_claim(|bytes| &mut bytes.waiting, len, room)
            .ok_or_else(|| too_much_unread(room))?;
        Ok(Some(self.hold(len).await))
    }
}
