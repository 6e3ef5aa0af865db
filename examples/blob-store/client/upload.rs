//! The client's side of a put.

use std::path::Path;

use indicatif::ProgressBar;

use super::source::Source;
use super::{Server, done};
use crate::protocol::{CHUNKS, Request, Result};

pub async fn put(server: &Server, key: &str, file: &Path, bar: ProgressBar) -> Result<()> {
    let peer = server.peer();
    let mut source = Source::open(file, peer.endpoint()).await?;
    let (mut next, expected) = (source.next_chunk().await?, source.expected);
    let mut call = server.call(&Request::Put { key: key.into(), expected });
    let feed = async {
        while let Some(chunk) = next {
            let len = chunk.len() as u64;
            peer.send_value(CHUNKS, len).await?;
            peer.send(CHUNKS, chunk).await.map_err(rma_async::Error::from)?;
            bar.set_length(expected.max(bar.position() + len));
            bar.inc(len);
            next = source.next_chunk().await?;
        }
        // Only this lets the server keep the blob, so no failure here can leave it a short one.
        Result::<()>::Ok(peer.send_value(CHUNKS, 0u64).await?)
    };
    let reply = tokio::select! {
        // A refusal may come at any time, and says more than what it makes fail.
        biased;
        reply = &mut call => reply,
        fed = feed => {
            fed?;
            call.await
        }
    };
    done(reply?)
}
