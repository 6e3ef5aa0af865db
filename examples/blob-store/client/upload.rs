//! The client's side of a put.

use std::path::Path;

use indicatif::ProgressBar;
use rma_async::{Error, Frozen};

use super::source::Source;
use super::{Server, done};
use crate::protocol::{CHUNK, FILLED, IN_FLIGHT, Request, Result, slot_of};

pub async fn put(server: &Server, key: &str, file: &Path, bar: ProgressBar) -> Result<()> {
    let (peer, endpoint) = (server.peer(), server.peer().endpoint());
    let mut source = Source::open(file).await?;
    let (mut chunk, expected) = (source.next_chunk().await?, source.expected);
    let ring_len = if chunk.len() < CHUNK { chunk.len() } else { IN_FLIGHT * CHUNK };
    let ring = endpoint.expose(endpoint.buf::<u8>(ring_len)?)?;
    let mut call =
        server.call(&Request::Put { key: key.into(), expected, ring: ring.grant(peer)? });

    let feed = async {
        let mut index = 0;
        while !chunk.is_empty() {
            let ((slot, offset), len) = (slot_of(index), chunk.len() as u64);
            if index >= IN_FLIGHT {
                peer.notified(slot).await?;
            }
            ring.put(offset, Frozen::from(chunk)).await.map_err(Error::from)?;
            peer.send_value(FILLED, len).await?;
            bar.set_length(expected.max(bar.position() + len));
            bar.inc(len);
            (chunk, index) = (source.next_chunk().await?, index + 1);
        }
        // Only this lets the server keep the blob, so no failure here can leave it a short one.
        Result::<()>::Ok(peer.send_value(FILLED, 0u64).await?)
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
