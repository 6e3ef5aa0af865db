//! [`Listener`].

use std::fmt;

use crate::connection::Listening;
use crate::engine::driver::Accepted;
use crate::{Address, Operation, Peer};

/// Takes connections from whoever has its [`address`](Self::address). [`Endpoint::listen`](crate::Endpoint::listen) makes one.
///
/// Handshakes go on in the background, so a client's `connect` does not wait for an `accept`. Dropping
/// this frees the port and closes the connections that have not been accepted. The others go on.
///
/// ```
/// # futures::executor::block_on(async {
/// use rma_async::Endpoint;
///
/// let listener = Endpoint::new()?.listen("127.0.0.1:0")?;
/// let address = listener.address().to_string(); // give it to a client, which does this:
/// let server = Endpoint::new()?.connect(&address.parse()?).await?;
/// server.send_value(0, 42u64).await?;
///
/// let client = listener.accept().await?;
/// assert_eq!(client.recv_value::<u64>(0).await?, 42);
/// server.close().await?;
/// client.closed().await
/// # }).unwrap();
/// ```
#[must_use = "it stops listening when this is dropped"]
pub struct Listener(pub(crate) Listening);

impl Listener {
    /// What clients pass to [`Endpoint::connect`](crate::Endpoint::connect).
    pub fn address(&self) -> &Address {
        &self.0.address
    }

    /// Waits for the next client. One that has come and gone meanwhile is still given, with the
    /// messages that it left.
    ///
    /// It fails only if the endpoint closes or this listener is dropped, and never because of a client.
    ///
    /// # Cancel safety
    ///
    /// The connection is taken only as the future returns it.
    pub fn accept(&self) -> Operation<Peer> {
        Operation::start(
            &self.0.handle,
            |driver| driver.connections().start_accept(self.0.id),
            |wait| wait.map(|Accepted(peer), handle| Peer::of_connection(handle.connect(peer))),
        )
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("address", self.address()).finish_non_exhaustive()
    }
}
