//! Lends a blob to a reader, and takes it back.
//!
//! Each reader has regions of its own over the same frozen chunks, so a revoke that does not end
//! tells who is stuck.

use std::time::Duration;

use rma_async::{Frozen, Peer, Region, Result};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::blob::Blob;
use crate::protocol::Answer;

/// A client answers a revoke in the background, whatever its program does. One that takes this long is stuck.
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

    /// It lasts until the reader has gone, or for `grace` after the blob has.
    pub fn start(self, reader: Peer, grace: Duration) -> Result<Answer> {
        let (Self { chunks, size, mut withdrawn }, endpoint) = (self, reader.endpoint());
        let regions = chunks.into_iter().map(|chunk| endpoint.expose(chunk));
        let regions = regions.collect::<Result<Vec<_>, _>>()?;
        let chunks = regions.iter().map(Region::token).collect();
        tokio::spawn(async move {
            let overdue = async {
                _ = withdrawn.changed().await;
                // Without it, a blob that is often replaced might never be read to its end.
                sleep(grace).await;
            };
            tokio::select! {
                _ = reader.closed() => {}
                () = overdue => {}
            }
            if timeout(STUCK, take_back(regions, &reader)).await.is_err() {
                reader.disconnect();
            }
            drop(withdrawn);
        });
        Ok(Answer::Blob { size, chunks })
    }
}

async fn take_back(regions: Vec<Region<Frozen<u8>>>, reader: &Peer) {
    let revokes: Vec<_> = regions.into_iter().map(Region::revoke).collect();
    let revoked = async {
        for revoke in revokes {
            _ = revoke.await;
        }
    };
    tokio::select! {
        // Once a reader is lost, a revoke that is awaited makes a copy, and one that is dropped does not.
        biased;
        _ = reader.closed() => drop(reader.close().await),
        () = revoked => {}
    }
}
