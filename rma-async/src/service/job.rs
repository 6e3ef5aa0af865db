//! One call at its server.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{AbortRegistration, Abortable};
use rma_core::error::{Error, ErrorKind, Result};

use super::share::{Claim, Share};
use super::wire::{self, INLINE, MOST_TEXT, Reply, Request, status};
use super::{Service, encoding};
use crate::memory::Raw;
use crate::{Operation, Peer};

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

fn text_of(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref().copied()).unwrap_or("it gave no message")
}

/// A request that has been read. If it is dropped before it is answered, the client is told so.
pub(super) struct Job {
    client: Peer,
    request: Request,
    head: Raw,
    has_body: bool,
    is_answered: bool,
}

impl Job {
    pub(super) fn new(client: Peer, request: Request, head: Raw) -> Self {
        Self { client, request, head, has_body: false, is_answered: false }
    }

    fn send(&mut self, answer: Answer) -> Operation<()> {
        if !std::mem::replace(&mut self.is_answered, true)
            && !self.has_body
            && self.request.len > INLINE as u64
        {
            wire::discard(&self.client, wire::body_tag(self.request.call));
        }
        answer.send(&self.client, self.request.call)
    }

    pub(super) fn refuse(&mut self, status: u64) {
        drop(self.send(Answer::failure(status, String::new())));
    }

    /// Gives the number of the call, once its reply has gone.
    pub(super) async fn run(
        mut self,
        service: Arc<impl Service>,
        share: Arc<Share>,
        registration: AbortRegistration,
    ) -> u64 {
        // Dropping the service's future may panic too.
        let handling = async { Abortable::new(self.answer(&*service, &share), registration).await };
        let (answer, _claim) = match AssertUnwindSafe(handling).catch_unwind().await {
            Ok(Ok(answered)) => answered,
            Ok(Err(_)) => (Answer::failure(status::CANCELLED, String::new()), None),
            Err(panic) => {
                // The message may hold anything that the server knows.
                let (client, message) = (self.client.rank(), text_of(&*panic));
                rma_core::log!(error, client, message, "a call has panicked");
                (Answer::failure(status::PANICKED, String::new()), None)
            }
        };
        // A failure that names the client is its own to see. One of ours would leave it waiting.
        let is_ours =
            |error: &Error| error.rank().is_none() || error.kind() == ErrorKind::QueueFull;
        if let Some(error) = self.send(answer).await.err().filter(is_ours) {
            _ = self.client.ready().await;
            let excuse = self.send(Answer::failure(status::FAILED, error.to_string())).await;
            if excuse.is_err_and(|error| error.kind() != ErrorKind::Closed)
                && self.client.is_connection()
            {
                self.client.disconnect();
            }
        }
        self.request.call
    }

    /// The answer, and its room in the client's share if it is large.
    async fn answer<'a>(
        &mut self,
        service: &impl Service,
        share: &'a Share,
    ) -> (Answer, Option<Claim<'a>>) {
        let answer = self
            .handle(service, share)
            .await
            .unwrap_or_else(|error| Answer::failure(status::FAILED, error.to_string()));
        if answer.0.len() <= INLINE {
            return (answer, None);
        }
        match share.hold_reply(answer.0.len()).await {
            Ok(claim) => (answer, Some(claim)),
            Err(error) => (Answer::failure(status::FAILED, error.to_string()), None),
        }
    }

    async fn handle(&mut self, service: &impl Service, share: &Share) -> Result<Answer> {
        let (Request { call, len, limit }, ours) =
            (self.request, self.client.handle.settings.call_limit as u64);
        if len > ours {
            return Ok(Answer::too_large(status::REQUEST_TOO_LARGE, len, ours));
        }
        share.admit().await;
        let request = if len > INLINE as u64 {
            let _claim = share.hold(len as usize).await;
            let body = wire::receive(&self.client, wire::body_tag(call), len as usize).await?;
            self.has_body = true;
            encoding::decode(body.bytes())
        } else {
            encoding::decode(&self.head.bytes()[..len as usize])
        };
        share.admit().await;
        let reply = match request {
            Ok(request) => service.call(self.client.clone(), request).await,
            Err(why) => return Ok(Answer::failure(status::UNREADABLE, why)),
        };
        Ok(match (encoding::encode(&reply), limit.min(ours)) {
            (Ok(body), limit) if body.len() as u64 > limit => {
                Answer::too_large(status::REPLY_TOO_LARGE, body.len() as u64, limit)
            }
            (Ok(body), _) => Answer(body, Reply { status: status::OK, len: 0, limit: 0 }),
            (Err(why), _) => {
                Answer::failure(status::FAILED, format!("cannot encode the reply: {why}"))
            }
        })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        match (self.is_answered, self.client.is_connection()) {
            (true, _) => {}
            // Its session is being dropped too, and does the same.
            (false, true) => self.client.disconnect(),
            (false, false) => self.refuse(status::CANCELLED),
        }
    }
}
