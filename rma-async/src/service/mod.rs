//! Typed calls from one peer to a service at another.
//!
//! Requests and replies are anything that serde can write, [`Token`](crate::Token)s included, so a call
//! says what to do and RMA moves the data. They are encoded as CBOR, with the names of fields and variants. So
//! either side may reorder those, add an optional field, or add a variant. A message that does not fit
//! the other side's type fails its call with [`Mismatch`](crate::ErrorKind::Mismatch). Values may be nested 256 deep.
//!
//! CBOR writes `Some(None)` as it does `None`, so a message that holds one is refused: use an
//! enum there. A `Vec<u8>` takes up to two bytes for each, and a `bytes::Bytes` one.
//!
//! ```
//! use rma_async::service::{Client, Server, Service, async_trait};
//! use rma_async::{Endpoint, Peer, Token};
//!
//! /// Sums numbers that stay in the client's memory until they are needed.
//! struct Adder;
//!
//! #[async_trait]
//! impl Service for Adder {
//!     type Request = Token<u64>;
//!     type Reply = Result<u64, String>;
//!
//!     async fn call(&self, client: Peer, numbers: Token<u64>) -> Self::Reply {
//!         let numbers = client.attach(numbers).await.map_err(|error| error.to_string())?;
//!         let numbers = numbers.get_vec(0, numbers.len()).await.map_err(|error| error.to_string())?;
//!         Ok(numbers.iter().sum())
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let listener = Endpoint::new()?.listen("127.0.0.1:0")?;
//! let (address, server) = (listener.address().clone(), Server::new(Adder));
//! let serving = tokio::spawn(server.serve(listener));
//!
//! let endpoint = Endpoint::new()?;
//! let adder = Client::<Token<u64>, Result<u64, String>>::new(endpoint.connect(&address).await?);
//! let numbers = endpoint.expose(endpoint.buf_from(&[1, 2, 3])?.freeze())?;
//! assert_eq!(adder.call(&numbers.token()).await??, 6);
//!
//! server.drain();
//! serving.await??;
//! # Ok(()) }
//! ```

mod answer;
mod call_table;
mod channel;
mod client;
mod deadline;
mod encoding;
mod exchange;
mod handler;
mod job;
mod reader;
mod server;
mod session;
mod share;
mod sink;
#[cfg(feature = "tower")]
mod tower;
mod wire;

use std::time::Instant;

#[doc(no_inline)]
pub use async_trait::async_trait;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use channel::Channel;
pub use client::{Call, Client, ReplyStream};
pub use server::Server;
pub use sink::ReplySink;

use crate::Peer;

/// Any error with which a service ends a stream.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The [deadline](Client::with_deadline) of the call that is being handled, on this host's clock.
///
/// `None` if the call has none, and outside the future of a handler, such as in a task that it has spawned.
pub fn deadline() -> Option<Instant> {
    job::CURRENT.try_with(|(_, deadline)| deadline.as_ref().map(|it| it.at)).ok()?
}

/// The client of the call that is being handled, for code that is not given it. `None` outside the future of a handler.
pub fn caller() -> Option<Peer> {
    job::CURRENT.try_with(|(client, _)| client.clone()).ok()
}

/// What a [`Server`] does with each request.
#[async_trait]
pub trait Service: Send + Sync + 'static {
    /// What clients send. An enum gives a service several methods.
    type Request: DeserializeOwned + Send + 'static;
    /// What they get back. Make it a `Result` to tell them of the service's own errors.
    type Reply: Serialize + Send + 'static;

    /// Handles one request of `client`, at the same time as others.
    ///
    /// A panic fails this call alone, with [`Panicked`](crate::ErrorKind::Panicked). Its message goes to
    /// this process's panic hook and log, and not to the client.
    ///
    /// # Cancel safety
    ///
    /// The future is dropped, at any of its awaits, if the client cancels the call, closes or is lost,
    /// if the call's [`deadline`](deadline()) passes, or if the future that serves it is dropped.
    async fn call(&self, client: Peer, request: Self::Request) -> Self::Reply;

    /// Handles one request that has come from [`Client::stream`], with any number of replies. By default, sends
    /// the one reply of [`call`](Self::call).
    ///
    /// ```
    /// use futures::TryStreamExt;
    /// use rma_async::service::{BoxError, Client, ReplySink, Server, Service, async_trait};
    /// use rma_async::{Endpoint, Peer};
    ///
    /// struct Squares;
    ///
    /// #[async_trait]
    /// impl Service for Squares {
    ///     type Request = u64;
    ///     type Reply = u64;
    ///
    ///     async fn call(&self, _: Peer, number: u64) -> u64 {
    ///         number * number
    ///     }
    ///
    ///     async fn stream(&self, _: Peer, last: u64, replies: &mut ReplySink<u64>) -> Result<(), BoxError> {
    ///         for number in 1..=last {
    ///             replies.send(number * number).await?;
    ///         }
    ///         Ok(())
    ///     }
    /// }
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> rma_async::Result<()> {
    /// # let listener = Endpoint::new()?.listen("127.0.0.1:0")?;
    /// # let address = listener.address().clone();
    /// # tokio::spawn(Server::new(Squares).serve(listener));
    /// let client = Client::<u64, u64>::new(Endpoint::new()?.connect(&address).await?);
    /// assert_eq!(client.stream(&3).try_collect::<Vec<_>>().await?, [1, 4, 9]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// An error reaches the client after the replies before it, as [`PeerFailed`](crate::ErrorKind::PeerFailed)
    /// with the first 1,024 bytes of its text.
    ///
    /// # Cancel safety
    ///
    /// As for `call`. The client cancels by dropping its stream.
    async fn stream(
        &self,
        client: Peer,
        request: Self::Request,
        replies: &mut ReplySink<Self::Reply>,
    ) -> Result<(), BoxError> {
        Ok(replies.send(self.call(client, request).await).await?)
    }

    /// Called once for each client after its last call has ended, to free what was kept for it.
    /// Until then its [`rank`](Peer::rank) is that of no other connection, and so can be the key to that.
    ///
    /// # Cancel safety
    ///
    /// If the future that serves the client is dropped, this is dropped too, or is never called.
    async fn parted(&self, _client: Peer) {}
}
