//! Clients as `tower` services, and servers of any such service.

use std::future::poll_fn;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tower_service::Service;

use super::answer::Answer;
use super::handler::{Handler, Replies};
use super::job::CURRENT;
use super::wire::status;
use super::{BoxError, Call, Channel, Client, ReplySink, Server, encoding};
use crate::{Error, Peer, Result};

/// Needs the feature `tower`. A client is always ready.
impl<Q: Serialize, R: DeserializeOwned> Service<Q> for Client<Q, R> {
    type Response = R;
    type Error = Error;
    type Future = Call<R>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Q) -> Call<R> {
        Client::call(self, &request)
    }
}

/// Needs the feature `tower`. A channel is always ready, and each call waits for the connection.
impl<Q: Serialize + 'static, R: DeserializeOwned + 'static> Service<Q> for Channel<Q, R> {
    type Response = R;
    type Error = Error;
    type Future = BoxFuture<'static, Result<R>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Q) -> Self::Future {
        Channel::call(self, &request).boxed()
    }
}

impl<S: Clone + Send + Sync + 'static> Server<S> {
    /// A server of a `tower` service. Needs the feature `tower`.
    ///
    /// Each call gets a clone of the service, and waits until that is ready. An error of the service fails the call
    /// with [`PeerFailed`](crate::ErrorKind::PeerFailed) and the error's text. The service learns the client from
    /// [`caller`](super::caller). A client that asks for a stream gets the one reply.
    pub fn from_tower<Q>(service: S) -> Self
    where
        S: Service<Q, Response: Serialize + Send, Error: Into<BoxError>, Future: Send>,
        Q: DeserializeOwned + Send + 'static,
    {
        let service = Arc::new(service);
        Self::with_handler(service.clone(), Arc::new(Tower(service, PhantomData)))
    }
}

struct Tower<S, Q>(Arc<S>, PhantomData<fn(Q)>);

impl<S, Q> Handler for Tower<S, Q>
where
    S: Service<Q, Response: Serialize + Send, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + Sync,
    Q: DeserializeOwned + Send,
{
    fn start(
        &self,
        _: Peer,
        request: &[u8],
        replies: Replies,
    ) -> Result<BoxFuture<'_, Answer>, String> {
        let request = encoding::decode(request)?;
        Ok(async move {
            let mut service = S::clone(&self.0);
            let ready = poll_fn(|cx| service.poll_ready(cx).map_err(Into::<BoxError>::into)).await;
            if let Some(mut deadline) = CURRENT.with(|(_, deadline)| deadline.clone())
                && let Err(refusal) = deadline.check().await
            {
                return refusal;
            }
            let calling = async move {
                ready?;
                service.call(request).await.map_err(Into::<BoxError>::into)
            };
            match (calling.await, replies) {
                (Err(error), _) => Answer::failure(error),
                (Ok(reply), Replies::One(limit)) => Answer::of(status::OK, &reply, limit),
                (Ok(reply), Replies::Stream(outlet)) => {
                    let mut sink = ReplySink::new(outlet);
                    let sent = sink.send(reply).await;
                    sink.finish(sent.map_err(Into::into)).await
                }
            }
        }
        .boxed())
    }
}
