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

/// Only the last chunk of a file is short.
fn read_chunk(mut file: &File, endpoint: &Endpoint) -> io::Result<Buf<u8>> {
    let (mut chunk, mut len) = (endpoint.buf(CHUNK)?, 0);
    while let read @ 1.. = file.read(&mut chunk[len..])? {
        len += read;
    }
    chunk.split_off(len)?;
    Ok(chunk)
}

impl Source {
    /// Starts to read ahead, on a thread of its own.
    pub async fn open(path: &Path, endpoint: Endpoint) -> Result<Self> {
        let owned = path.to_owned();
        let opened = spawn_blocking(|| File::open(owned).and_then(|it| Ok((it.metadata()?, it))));
        let (metadata, file) = opened.await?.map_err(|error| unreadable(path, error))?;
        let (sender, chunks) = mpsc::channel(1);
        spawn_blocking(move || {
            loop {
                let chunk = read_chunk(&file, &endpoint);
                let is_last = !chunk.as_ref().is_ok_and(|chunk| chunk.len() == CHUNK);
                if sender.blocking_send(chunk).is_err() || is_last {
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
