//! [`Client`] and [`Call`].

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::future::FusedFuture;
use rma_core::error::{Cause, Error, Result, Violation, invalid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::encoding;
use super::wire::{self, INLINE, MOST_TEXT, Request, status};
use crate::finish::{self};
use crate::memory::Raw;
use crate::operation::Entry;
use crate::{Operation, Peer};

/// Calls the [`Service`](super::Service) at a peer. It is cheap to clone, and calls run at the same time.
/// [The module](super) has an example.
pub struct Client<Request, Reply> {
    peer: Peer,
    types: PhantomData<fn(Request) -> Reply>,
}

impl<Q: Serialize, R: DeserializeOwned> Client<Q, R> {
    /// For a connection, or a rank of a world. Calls wait until the peer serves them.
    pub fn new(peer: Peer) -> Self {
        Self { peer, types: PhantomData }
    }

    /// The peer, for attaching the tokens in its replies.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Sends `request` now, and gives the future of the reply.
    ///
    /// It fails with [`TooLarge`](crate::ErrorKind::TooLarge) if either is over the
    /// [limit](crate::Builder::call_limit), [`Panicked`](crate::ErrorKind::Panicked) if the service does,
    /// [`Mismatch`](crate::ErrorKind::Mismatch) if one cannot be decoded, [`PeerFailed`](crate::ErrorKind::PeerFailed) if the
    /// server cannot take the request or send the reply, and [`Closed`](crate::ErrorKind::Closed)
    /// if the server is draining. The connection outlasts all but the last.
    ///
    /// # Cancel safety
    ///
    /// The service's future is dropped once word arrives. It may have done any part of its work by then.
    pub fn call(&self, request: &Q) -> Call<R> {
        let (peer, reply) = (self.peer.clone(), PhantomData);
        match encoding::encode(request)
            .map_err(|why| invalid(format!("cannot encode the request: {why}")))
            .and_then(|body| start(&peer, body))
        {
            Ok((number, sends, answer)) => {
                Call { peer, number: Some(number), sends, answer, reply }
            }
            Err(error) => Call {
                peer,
                number: None,
                sends: Vec::new(),
                answer: Operation::refused(error),
                reply,
            },
        }
    }
}

/// Gives the call's number, its sends that have not ended, and the receive of its reply.
fn start(peer: &Peer, mut head: Vec<u8>) -> Result<(u64, Vec<Operation<()>>, Operation<Raw>)> {
    let (handle, rank) = (&peer.handle, peer.rank);
    let (len, limit) = (head.len() as u64, handle.settings.call_limit as u64);
    if len > limit {
        return Err(Cause::TooLarge { rank, what: "request", len, limit }.into());
    }
    let body = (head.len() > INLINE)
        .then(|| handle.heap.copy_of(&std::mem::take(&mut head)))
        .transpose()?;

    // One lock numbers and sends it, and nothing after `number_call` can fail for want of room.
    let mut driver = handle.lock();
    let call = driver.messages().number_call(rank, wire::request_tag(peer))?;
    head.extend_from_slice(bytemuck::bytes_of(&Request { call, len, limit }));
    let first = driver.messages().send_internal_copy(rank, wire::request_tag(peer), &head)?;
    let second = body.map(|body| driver.messages().send_internal(rank, wire::body_tag(call), body));
    drop(driver);
    let sends = first
        .into_iter()
        .chain(second)
        .map(|id| Operation::waiting(Entry::new(handle, id), finish::done));
    let most = (limit as usize).max(MOST_TEXT) + size_of::<wire::Reply>();
    Ok((call, sends.collect(), wire::receive(peer, wire::reply_tag(call), most)))
}

impl<Q, R> Clone for Client<Q, R> {
    fn clone(&self) -> Self {
        Self { peer: self.peer.clone(), types: PhantomData }
    }
}

impl<Q, R> fmt::Debug for Client<Q, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("rank", &self.peer.rank()).finish()
    }
}

/// A call that is under way, and the future of its reply. It runs on any executor.
///
/// # Cancel safety
///
/// Dropping it cancels the call.
#[must_use = "dropping a call cancels it"]
pub struct Call<Reply> {
    peer: Peer,
    /// `None` if there is nothing to cancel.
    number: Option<u64>,
    sends: Vec<Operation<()>>,
    answer: Operation<Raw>,
    reply: PhantomData<fn() -> Reply>,
}

impl<R> Call<R> {
    fn cancel(&mut self) {
        let Some(call) = self.number.take() else { return };
        // If the reply has come, this gives it back for the discarding.
        self.answer = Operation::spent();
        wire::discard(&self.peer, wire::reply_tag(call));
        drop(wire::send(&self.peer, wire::cancel_tag(&self.peer), &call.to_le_bytes()));
    }

    /// The error of a send that will keep the reply from coming. Others go with a reply that says more.
    fn poll_sends(&mut self, cx: &mut Context<'_>) -> Option<Error> {
        let errors = self.sends.iter_mut().filter_map(|send| match Pin::new(send).poll(cx) {
            Poll::Ready(Err(error)) => Some(error),
            _ => None,
        });
        errors.filter(|error| error.rank().is_none()).last()
    }
}

fn read<R: DeserializeOwned>(message: &[u8], peer: &Peer) -> Result<R> {
    let rank = peer.rank;
    let malformed = || peer.expel(Violation("it sent a malformed reply"));
    let (body, wire::Reply { status, len, limit }) = wire::split(message).ok_or_else(malformed)?;
    let text = || String::from_utf8_lossy(body).into_owned();
    Err(match status {
        status::OK => {
            return encoding::decode(body)
                .map_err(|why| Cause::Unreadable { rank, what: "reply", why }.into());
        }
        status::PANICKED => Cause::Panicked { rank },
        status::REQUEST_TOO_LARGE => Cause::TooLarge { rank, what: "request", len, limit },
        status::REPLY_TOO_LARGE => Cause::TooLarge { rank, what: "reply", len, limit },
        status::UNREADABLE => Cause::Unreadable { rank, what: "request", why: text() },
        status::FAILED => Cause::CallFailed { rank, why: text() },
        // We never read the reply to a call that we have cancelled.
        status::CANCELLED => Cause::CallFailed { rank, why: "it has stopped serving".into() },
        status::DRAINING => Cause::PeerClosed { rank },
        _ => return Err(malformed()),
    }
    .into())
}

impl<R: DeserializeOwned> Future for Call<R> {
    type Output = Result<R>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<R>> {
        let this = self.get_mut();
        let answer = match this.poll_sends(cx) {
            Some(error) => Err(error),
            None => ready!(Pin::new(&mut this.answer).poll(cx)),
        };
        this.sends.clear();
        // After a failure on this side the reply may still be queued, or yet come.
        let message = answer.inspect_err(|_| this.cancel())?;
        this.number = None;
        Poll::Ready(read(message.bytes(), &this.peer))
    }
}

impl<R: DeserializeOwned> FusedFuture for Call<R> {
    fn is_terminated(&self) -> bool {
        self.answer.is_terminated()
    }
}

impl<R> Drop for Call<R> {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl<R> fmt::Debug for Call<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("rank", &self.peer.rank()).finish_non_exhaustive()
    }
}
