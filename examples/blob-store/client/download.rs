//! The client's side of a get.

use std::path::Path;

use futures::{StreamExt, stream};
use indicatif::ProgressBar;
use rma_async::{Buf, ErrorKind, Peer, Token};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::sink::Sink;
use super::{Server, UNEXPECTED, kind_of};
use crate::protocol::{Answer, IN_FLIGHT, Request, Result};

pub async fn get(server: &Server, key: &str, file: &Path, bar: ProgressBar) -> Result<()> {
    let mut may_start_again = true;
    loop {
        let mut loan = server.stream(&Request::Get { key: key.into() });
        let Answer::Blob { size, chunks } = loan.next().await.ok_or(UNEXPECTED)??? else {
            return Err(UNEXPECTED.into());
        };
        if !may_start_again {
            let file = file.display();
            return Err(format!("{key:?} was replaced when only part had gone to {file}").into());
        }
        bar.set_length(size);
        bar.set_position(0);
        let sink = Sink::create(file).await?;
        match copy(server.peer(), chunks, &sink, &bar).await {
            Ok(()) => return sink.finish().await,
            // It has been replaced or deleted, and asking again tells which.
            Err(error) if kind_of(&error) == Some(ErrorKind::Revoked) => {
                may_start_again = sink.is_temporary() || bar.position() == 0;
            }
            Err(error) => return Err(error),
        }
    }
}

/// Fetches the next chunks while a thread writes the last.
async fn copy(peer: &Peer, chunks: Vec<Token<u8>>, sink: &Sink, bar: &ProgressBar) -> Result<()> {
    let (sender, mut fetched) = mpsc::channel::<Buf<u8>>(1);
    let (mut write, bar) = (sink.writer(), bar.clone());
    let writing = spawn_blocking(move || {
        while let Some(chunk) = fetched.blocking_recv() {
            write(&chunk)?;
            bar.inc(chunk.len() as u64);
        }
        Result::<()>::Ok(())
    });
    let fetching = async move {
        let mut chunks = stream::iter(chunks).map(|token| fetch(peer, token)).buffered(IN_FLIGHT);
        while let Some(chunk) = chunks.next().await {
            // The writer has failed, and says why.
            if sender.send(chunk?).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    let outcome = fetching.await;
    writing.await??;
    outcome
}

async fn fetch(peer: &Peer, token: Token<u8>) -> rma_async::Result<Buf<u8>> {
    let chunk = peer.attach(token).await?;
    Ok(chunk.get(0, peer.endpoint().buf(chunk.len())?).await?)
}
