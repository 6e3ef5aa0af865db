//! The server's side of a put.

use futures::StreamExt;
use futures::future::FusedFuture;
use futures::stream::FuturesOrdered;
use rma_async::{Frozen, Peer, Remote, Token};
use tokio::task::spawn_blocking;

use super::blob::Blob;
use super::room::Room;
use crate::protocol::{CHUNK, FILLED, IN_FLIGHT, Refusal, slot_of};

/// Reads chunks from the client's `ring` as they are announced, until it says that there are no more.
pub async fn receive(client: &Peer, ring: Token<u8>, room: Room) -> Result<Blob, Refusal> {
    let ring = &client.attach(ring).await?;
    let mut blob = Blob::empty(room);
    // The announcements come in order, and several chunks are on their way at once.
    let (mut pulls, mut announced) = (FuturesOrdered::new(), client.recv_value::<u64>(FILLED));
    while !announced.is_terminated() || !pulls.is_empty() {
        tokio::select! {
            Some(chunk) = pulls.next() => blob.chunks.push(chunk?),
            len = &mut announced, if pulls.len() < IN_FLIGHT => match len? {
                0 => {}
                len if len <= CHUNK as u64 => {
                    blob.size += len;
                    blob.room.grow_to(blob.size)?;
                    pulls.push_back(pull(client, ring, blob.chunks.len() + pulls.len(), len as usize));
                    announced = client.recv_value(FILLED);
                }
                len => return Err(Refusal::Failed(format!("a chunk cannot have {len} bytes"))),
            },
        }
    }
    blob.room.shrink_to(blob.size);
    Ok(blob)
}

async fn pull(
    client: &Peer,
    ring: &Remote<u8>,
    index: usize,
    len: usize,
) -> Result<Frozen<u8>, Refusal> {
    let (endpoint, (slot, offset)) = (client.endpoint(), slot_of(index));
    // The system has to find and clear the pages.
    let buffer = spawn_blocking(move || endpoint.buf(len)).await;
    let buffer = buffer.map_err(|error| Refusal::Failed(error.to_string()))??;
    let chunk = ring.get_notify(offset, buffer, slot).await.map_err(rma_async::Error::from)?;
    Ok(chunk.freeze())
}
