//! Typed calls from one peer to a service at another.
//!
//! Requests and replies are anything that serde can write, [`Token`](crate::Token)s included, so a call
//! says what to do and RMA moves the data. They are encoded as CBOR, with the names of fields and variants. So
//! either side may reorder those, add an optional field, or add a variant. A message that does not fit
//! the other side's type fails its call with [`Mismatch`](crate::ErrorKind::Mismatch). Values may be nested 256 deep.
//!
//! CBOR writes `Some(None)` and `Some(())` as it does `None`, so a message that holds one is refused: use an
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

mod client;
mod encoding;
mod job;
mod server;
mod session;
mod share;
mod wire;

#[doc(no_inline)]
pub use async_trait::async_trait;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use client::{Call, Client};
pub use server::Server;

use crate::Peer;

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
    /// or if the future that serves it is dropped.
    async fn call(&self, client: Peer, request: Self::Request) -> Self::Reply;

    /// Called once for each client after its last call has ended, to free what was kept for it.
    /// Until then its [`rank`](Peer::rank) is that of no other connection, and so can be the key to that.
    ///
    /// # Cancel safety
    ///
    /// If the future that serves the client is dropped, this is dropped too, or is never called.
    async fn parted(&self, _client: Peer) {}
}
