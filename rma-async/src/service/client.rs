//! [`Client`], [`Call`] and [`ReplyStream`].

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures::Stream;
use futures::future::FusedFuture;
use futures::stream::FusedStream;
use rma_core::error::{Result, invalid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::encoding;
use super::exchange::{Exchange, Terms};
use crate::Peer;

/// Calls the [`Service`](super::Service) at a peer. It is cheap to clone, and calls run at the same time.
/// [The module](super) has an example.
pub struct Client<Request, Reply> {
    peer: Peer,
    time_limit: TimeLimit,
    /// The calls of all clones that await their one reply.
    in_flight: Arc<AtomicUsize>,
    types: PhantomData<fn(Request) -> Reply>,
}

/// How long the calls of a client may take.
#[derive(Clone, Copy, Default)]
pub(super) struct TimeLimit {
    pub(super) timeout: Option<Duration>,
    pub(super) deadline: Option<Instant>,
}

impl TimeLimit {
    /// The deadline of a call that starts now. A timeout that no clock can reach is none.
    pub(super) fn deadline(self) -> Option<Instant> {
        let timed = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        timed.into_iter().chain(self.deadline).min()
    }
}

pub(super) fn encode(request: &impl Serialize) -> Result<Vec<u8>> {
    encoding::encode(request).map_err(|why| invalid(format!("cannot encode the request: {why}")))
}

impl<Q: Serialize, R: DeserializeOwned> Client<Q, R> {
    /// For a connection, or a rank of a world. Calls wait until the peer serves them.
    pub fn new(peer: Peer) -> Self {
        peer.handle.export_metrics();
        Self {
            peer,
            time_limit: TimeLimit::default(),
            in_flight: Arc::default(),
            types: PhantomData,
        }
    }

    /// The peer, for attaching the tokens in its replies.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// A clone whose calls and streams each have a [deadline](Self::with_deadline) this long after their start.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        self.clone().with_time_limit(TimeLimit { timeout: Some(timeout), ..self.time_limit })
    }

    /// A clone whose calls and streams fail with [`TimedOut`](crate::ErrorKind::TimedOut) unless they end by
    /// `deadline`. If it also has a timeout, the earlier holds.
    ///
    /// The deadline travels with the call. The service can [read](super::deadline()) it, is not started once it
    /// has passed, and is dropped when it passes. The clocks of the two hosts need not agree: the server reads
    /// ours before it starts the first such call, which takes one more round trip.
    #[must_use]
    pub fn with_deadline(&self, deadline: Instant) -> Self {
        self.clone().with_time_limit(TimeLimit { deadline: Some(deadline), ..self.time_limit })
    }

    pub(super) fn with_time_limit(self, time_limit: TimeLimit) -> Self {
        Self { time_limit, ..self }
    }

    /// Sends `request` now, and gives the future of the reply.
    ///
    /// It fails with [`TooLarge`](crate::ErrorKind::TooLarge) if either is over the
    /// [limit](crate::Builder::call_limit), [`Panicked`](crate::ErrorKind::Panicked) if the service does,
    /// [`Mismatch`](crate::ErrorKind::Mismatch) if one cannot be decoded, [`PeerFailed`](crate::ErrorKind::PeerFailed) if the
    /// server cannot take the request or send the reply, [`TimedOut`](crate::ErrorKind::TimedOut) at its deadline, and
    /// [`Closed`](crate::ErrorKind::Closed) if the server is draining. The connection outlasts all but the last.
    ///
    /// # Cancel safety
    ///
    /// The service's future is dropped once word arrives. It may have done any part of its work by then.
    pub fn call(&self, request: &Q) -> Call<R> {
        self.start(encode(request), self.time_limit.deadline())
    }

    pub(super) fn start(&self, request: Result<Vec<u8>>, deadline: Option<Instant>) -> Call<R> {
        let is_pipelined = self.in_flight.fetch_add(1, Relaxed) > 0;
        let exchange = Exchange::start(
            &self.peer,
            request,
            Terms { deadline, is_stream: false, is_pipelined },
        );
        Call { exchange, in_flight: Some(self.in_flight.clone()), reply: PhantomData }
    }

    /// Sends `request` now to [`Service::stream`](super::Service::stream), which has an example, and gives its replies.
    ///
    /// The stream ends cleanly only if the service has returned `Ok` and every reply has come. Otherwise its
    /// last item is an error, as for [`call`](Self::call). The service waits while replies are unread.
    ///
    /// # Cancel safety
    ///
    /// Dropping the stream cancels the call. Dropping the future of its next item loses nothing.
    pub fn stream(&self, request: &Q) -> ReplyStream<R> {
        let terms =
            Terms { deadline: self.time_limit.deadline(), is_stream: true, is_pipelined: false };
        ReplyStream {
            exchange: Exchange::start(&self.peer, encode(request), terms),
            reply: PhantomData,
        }
    }
}

impl<Q, R> Clone for Client<Q, R> {
    fn clone(&self) -> Self {
        Self { peer: self.peer.clone(), in_flight: self.in_flight.clone(), ..*self }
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
    pub(super) exchange: Exchange,
    in_flight: Option<Arc<AtomicUsize>>,
    reply: PhantomData<fn() -> Reply>,
}

impl<R> Call<R> {
    fn land(&mut self) {
        self.in_flight.take().map(|count| count.fetch_sub(1, Relaxed));
    }
}

impl<R: DeserializeOwned> Future for Call<R> {
    type Output = Result<R>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<R>> {
        let this = self.get_mut();
        let reply = ready!(this.exchange.poll_reply(cx));
        this.land();
        Poll::Ready(reply.map(|reply| reply.expect("only a stream ends without a reply")))
    }
}

impl<R: DeserializeOwned> FusedFuture for Call<R> {
    fn is_terminated(&self) -> bool {
        self.exchange.answer.is_terminated()
    }
}

impl<R> Drop for Call<R> {
    fn drop(&mut self) {
        self.land();
    }
}

impl<R> fmt::Debug for Call<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("rank", &self.exchange.peer.rank()).finish_non_exhaustive()
    }
}

/// The replies of one call, in order, from [`Client::stream`]. It runs on any executor.
#[must_use = "dropping a stream cancels its call"]
pub struct ReplyStream<Reply> {
    exchange: Exchange,
    reply: PhantomData<fn() -> Reply>,
}

impl<R: DeserializeOwned> Stream for ReplyStream<R> {
    type Item = Result<R>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<R>>> {
        if self.is_terminated() {
            return Poll::Ready(None);
        }
        self.get_mut().exchange.poll_reply(cx).map(Result::transpose)
    }
}

impl<R: DeserializeOwned> FusedStream for ReplyStream<R> {
    fn is_terminated(&self) -> bool {
        self.exchange.answer.is_terminated()
    }
}

impl<R> fmt::Debug for ReplyStream<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplyStream")
            .field("rank", &self.exchange.peer.rank())
            .finish_non_exhaustive()
    }
}
