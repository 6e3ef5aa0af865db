//! The four things that a client can ask.

mod download;
mod sink;
mod source;
mod upload;

use std::path::Path;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use indicatif::ProgressBar;
use rma_async::service::Client;
use rma_async::{Address, Endpoint, ErrorKind};

use crate::protocol::{Answer, Error, Reply, Request, Result};

/// How long a server has to agree to close. The outcome is known by then.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const UNEXPECTED: &str = "the server's answer does not fit the request";

type Server = Client<Request, Reply>;

pub struct Connection(Server);

impl Connection {
    pub async fn open(endpoint: &Endpoint, address: &Address) -> Result<Self> {
        Ok(Self(Client::new(endpoint.connect(address).await?)))
    }

    pub async fn put(self, key: &str, file: &Path, bar: ProgressBar) -> Result<()> {
        self.close_after(upload::put(&self.0, key, file, bar)).await
    }

    pub async fn get(self, key: &str, file: &Path, bar: ProgressBar) -> Result<()> {
        self.close_after(download::get(&self.0, key, file, bar)).await
    }

    /// Each key that is there throughout comes once, in order, with its size.
    pub async fn list(self) -> Result<Vec<(String, u64)>> {
        let entries = self.0.stream(&Request::List).map(|reply| match reply?? {
            Answer::Entry { key, size } => Ok((key, size)),
            _ => Err(UNEXPECTED.into()),
        });
        self.close_after(entries.try_collect()).await
    }

    pub async fn delete(self, key: &str) -> Result<()> {
        let call = self.0.call(&Request::Delete { key: key.into() });
        self.close_after(async { done(call.await?) }).await
    }

    /// A client that merely exited would count as lost, and the server could not reuse what it had read.
    async fn close_after<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = work.await;
        _ = tokio::time::timeout(CLOSE_TIMEOUT, self.0.peer().close()).await;
        outcome.map_err(|error| match kind_of(&error) {
            Some(ErrorKind::PeerLost) => format!("the connection has broken: {error}").into(),
            Some(ErrorKind::Closed) => "the server is shutting down".into(),
            _ => error,
        })
    }
}

fn done(reply: Reply) -> Result<()> {
    match reply? {
        Answer::Done => Ok(()),
        _ => Err(UNEXPECTED.into()),
    }
}

fn kind_of(error: &Error) -> Option<ErrorKind> {
    error.downcast_ref().map(rma_async::Error::kind)
}
