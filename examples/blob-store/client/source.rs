//! The file that a put reads.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rma_async::{Buf, Endpoint};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use crate::protocol::{CHUNK, Error, Result};

pub struct Source {
    /// Only a guess: a pipe has none, those in `/proc` say 0, and any file may change.
    pub expected: u64,
    path: PathBuf,
    chunks: mpsc::Receiver<io::Result<Buf<u8>>>,
}

fn unreadable(path: &Path, error: io::Error) -> Error {
    format!("cannot read {}: {error}", path.display()).into()
}

impl Source {
    /// Starts to read ahead, on a thread of its own.
    pub async fn open(path: &Path, endpoint: Endpoint) -> Result<Self> {
        let owned = path.to_owned();
        let opened = spawn_blocking(|| File::open(owned).and_then(|it| Ok((it.metadata()?, it))));
        let (metadata, file) = opened.await?.map_err(|error| unreadable(path, error))?;
        let (sender, chunks) = mpsc::channel(1);
        spawn_blocking(move || {
            let mut chunk = Vec::with_capacity(CHUNK);
            loop {
                chunk.clear();
                let read = (&file).take(CHUNK as u64).read_to_end(&mut chunk);
                let is_last = !matches!(read, Ok(CHUNK));
                if sender.blocking_send(read.and_then(|_| Ok(endpoint.buf_from(&chunk)?))).is_err()
                    || is_last
                {
                    return;
                }
            }
        });
        Ok(Self { expected: metadata.len(), path: path.into(), chunks })
    }

    pub async fn next_chunk(&mut self) -> Result<Option<Buf<u8>>> {
        let chunk =
            self.chunks.recv().await.transpose().map_err(|error| unreadable(&self.path, error))?;
        Ok(chunk.filter(|chunk| !chunk.is_empty()))
    }
}
