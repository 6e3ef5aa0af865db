//! The server's side of a put.

use rma_async::Peer;
use tokio::task::spawn_blocking;

use super::blob::Blob;
use super::room::Room;
use crate::protocol::{CHUNK, CHUNKS, Refusal};

/// Receives chunks until the client says that there are no more.
pub async fn receive(client: &Peer, room: Room) -> Result<Blob, Refusal> {
    let mut blob = Blob::empty(room);
    while let len @ 1.. = client.recv_value::<u64>(CHUNKS).await? {
        if len > CHUNK as u64 {
            return Err(Refusal::Failed(format!("a chunk cannot have {len} bytes")));
        }
        blob.size += len;
        blob.room.grow_to(blob.size)?;
        // The system has to find and clear the pages.
        let endpoint = client.endpoint();
        let buffer = spawn_blocking(move || endpoint.buf(len as usize)).await;
        let buffer = buffer.map_err(|error| Refusal::Failed(error.to_string()))??;
        let chunk = client.recv_into(CHUNKS, buffer).await.map_err(rma_async::Error::from)?;
        blob.chunks.push(chunk.into_buffer().freeze());
    }
    blob.room.shrink_to(blob.size);
    Ok(blob)
}
