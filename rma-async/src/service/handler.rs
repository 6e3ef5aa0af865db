//! What a session needs of a service, with the service's types erased.

use futures::FutureExt;
use futures::future::BoxFuture;

use super::answer::Answer;
use super::sink::Outlet;
use super::wire::status;
use super::{ReplySink, Service, encoding};
use crate::Peer;

/// Where the replies of a call go.
pub(super) enum Replies {
    /// There is one, of at most this many bytes.
    One(usize),
    Stream(Outlet),
}

pub(super) trait Handler: Send + Sync {
    /// Decodes a request, and gives the future of the call's last answer. The call starts when that is polled.
    fn start(
        &self,
        client: Peer,
        request: &[u8],
        replies: Replies,
    ) -> Result<BoxFuture<'_, Answer>, String>;

    fn parted(&self, _client: Peer) -> BoxFuture<'_, ()> {
        async {}.boxed()
    }
}

impl<S: Service> Handler for S {
    fn start(
        &self,
        client: Peer,
        request: &[u8],
        replies: Replies,
    ) -> Result<BoxFuture<'_, Answer>, String> {
        let request = encoding::decode(request)?;
        Ok(match replies {
            Replies::One(limit) => {
                async move { Answer::of(status::OK, &self.call(client, request).await, limit) }
                    .boxed()
            }
            Replies::Stream(outlet) => async move {
                let mut sink = ReplySink::new(outlet);
                let result = self.stream(client, request, &mut sink).await;
                sink.finish(result).await
            }
            .boxed(),
        })
    }

    fn parted(&self, client: Peer) -> BoxFuture<'_, ()> {
        Service::parted(self, client)
    }
}
