//! [`ReplySink`].

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use futures::future::FusedFuture;
use futures::{Stream, StreamExt};
use rma_core::error::{Cause, Error, Result, invalid};
use rma_core::matching::Tag;
use serde::Serialize;
use tokio::sync::Semaphore;

use super::BoxError;
use super::answer::Answer;
use super::share::{backlog_of, too_much_unread};
use super::wire::{self, status};
use crate::memory::Account;
use crate::{Operation, Peer};

/// The way from a server to one stream of a client.
pub(super) struct Outlet {
    pub(super) client: Peer,
    /// The items of all its streams that are in our heap.
    pub(super) unread: Account,
    pub(super) tag: Tag,
    /// The most bytes in an item.
    pub(super) limit: usize,
    pub(super) credit: Arc<Semaphore>,
}

/// Takes the replies of one call to [`Service::stream`](super::Service::stream), which has an example.
pub struct ReplySink<Reply> {
    outlet: Outlet,
    /// The send of the latest item.
    sending: Operation<()>,
    /// Why an item has not gone, for the service and for the client.
    failure: Option<(Error, Answer)>,
    reply: PhantomData<fn(Reply)>,
}

impl<R: Serialize> ReplySink<R> {
    pub(super) fn new(outlet: Outlet) -> Self {
        Self { outlet, sending: Operation::spent(), failure: None, reply: PhantomData }
    }

    /// Sends the next reply. It waits while the client has 256 replies or 256 KiB unread, or two larger replies.
    ///
    /// # Errors
    ///
    /// If the reply cannot be encoded or is over the [limit](crate::Builder::call_limit), if the client's
    /// streams together have more unread than its [quota](crate::Builder::peer_quota) allows, or if the client has gone.
    /// The stream then fails at the client, whatever the service returns, and so do later sends.
    ///
    /// # Cancel safety
    ///
    /// The reply is sent whole or not at all.
    pub async fn send(&mut self, reply: R) -> Result<()> {
        let item = Answer::of(status::ITEM, &reply, self.outlet.limit);
        drop(reply);
        self.flush().await?;
        if item.is_failure() {
            return Err(self.fail(self.error_of(&item), item));
        }
        let Outlet { client, unread, tag, credit, .. } = &self.outlet;
        let permit = credit.acquire_many(wire::cost_of(item.body.len())).await;
        permit.expect("the semaphore is never closed").forget();
        // Waiting for room would let a stream that is not read hold up the others.
        let room = item.is_large().then(|| backlog_of(client));
        self.sending = match room.filter(|&room| unread.held() + item.body.len() > room) {
            Some(room) => Operation::refused(too_much_unread(room)),
            None => item.send(client, *tag, false, Some(unread), |_| {}),
        };
        self.flush().await
    }

    /// Sends every reply of `replies`, as [`send`](Self::send) does.
    ///
    /// # Errors
    ///
    /// With the first error of `replies` or of a send.
    ///
    /// # Cancel safety
    ///
    /// A reply that has been taken from `replies` may not have been sent.
    pub async fn send_all<E: Into<BoxError>>(
        &mut self,
        replies: impl Stream<Item = Result<R, E>>,
    ) -> Result<(), BoxError> {
        let mut replies = std::pin::pin!(replies.map(|reply| reply.map_err(Into::into)));
        while let Some(reply) = replies.next().await {
            self.send(reply?).await?;
        }
        Ok(())
    }

    fn error_of(&self, Answer { body, trailer }: &Answer) -> Error {
        let (rank, wire::Reply { status, len, limit }) = (self.outlet.client.rank, *trailer);
        match status {
            status::REPLY_TOO_LARGE => Cause::TooLarge { rank, what: "reply", len, limit }.into(),
            _ => invalid(String::from_utf8_lossy(body)),
        }
    }

    fn fail(&mut self, error: Error, answer: Answer) -> Error {
        self.failure.get_or_insert((error, answer)).0.clone()
    }

    async fn flush(&mut self) -> Result<()> {
        if !self.sending.is_terminated()
            && let Err(error) = (&mut self.sending).await
        {
            self.fail(error.clone(), Answer::failure(error));
        }
        self.failure.as_ref().map_or(Ok(()), |(error, _)| Err(error.clone()))
    }

    /// The answer that ends the stream of a service that has returned `result`.
    pub(super) async fn finish(mut self, result: Result<(), BoxError>) -> Answer {
        _ = self.flush().await;
        match (self.failure, result) {
            (Some((_, answer)), _) => answer,
            (None, Err(error)) => Answer::failure(error),
            (None, Ok(())) => Answer::bare(status::END),
        }
    }
}

impl<R> fmt::Debug for ReplySink<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplySink")
            .field("rank", &self.outlet.client.rank())
            .finish_non_exhaustive()
    }
}
