//! Lends a blob to a reader, and takes it back.
//!
//! Each reader has regions of its own over the same frozen chunks, so a revoke that does not end
//! tells who is stuck.

use std::time::Duration;

use futures::future::join_all;
use rma_async::service::ReplySink;
use rma_async::{Frozen, Peer, Region, Result};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::blob::Blob;
use crate::protocol::{Answer, Reply};

/// Over RDMA, a client answers a revoke in the background, whatever its program does. One that takes this long is stuck.
const STUCK: Duration = Duration::from_secs(3);

pub struct Loan {
    chunks: Vec<Frozen<u8>>,
    size: u64,
    withdrawn: watch::Receiver<()>,
}

impl Loan {
    /// Call it while the blob is in the store, so that its withdrawal waits for this.
    pub fn of(blob: &Blob) -> Self {
        Self { chunks: blob.chunks.clone(), size: blob.size, withdrawn: blob.withdrawn.subscribe() }
    }

    /// It lasts until the reader drops its stream, which drops this future, or for `grace` after the blob has gone.
    pub async fn run(
        mut self,
        reader: Peer,
        replies: &mut ReplySink<Reply>,
        grace: Duration,
    ) -> Result<()> {
        let regions = self.chunks.drain(..).map(|chunk| reader.endpoint().expose(chunk));
        let regions = regions.collect::<Result<Vec<_>, _>>()?;
        let chunks = regions.iter().map(Region::token).collect();
        let overdue = async {
            _ = self.withdrawn.changed().await;
            // Without it, a blob that is often replaced might never be read to its end.
            sleep(grace).await;
        };
        tokio::select! {
            Err(error) = replies.send(Ok(Answer::Blob { size: self.size, chunks })) => return Err(error),
            () = overdue => {}
        }
        if timeout(STUCK, join_all(regions.into_iter().map(Region::revoke))).await.is_err() {
            reader.disconnect();
        }
        Ok(())
    }
}
