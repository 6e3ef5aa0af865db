//! A value of the store.
//!
//! It is kept in chunks, so its length need not be known ahead, no allocation is huge, and what a lost
//! client may still reach, which the heap never uses again, is only what that client has touched.

use rma_async::Frozen;
use tokio::sync::watch;
use tokio::task::block_in_place;

use super::room::Room;

pub struct Blob {
    pub chunks: Vec<Frozen<u8>>,
    pub size: u64,
    pub room: Room,
    /// Tells the loans that it has left the store. Each holds a receiver until it has ended.
    pub withdrawn: watch::Sender<()>,
}

impl Blob {
    pub fn empty(room: Room) -> Self {
        Self { chunks: Vec::new(), size: 0, room, withdrawn: watch::Sender::new(()) }
    }

    /// Takes it back from its readers, and frees it.
    pub async fn withdraw(self) {
        // As a task, it keeps its room for as long as its memory even if the caller is dropped.
        let task = tokio::spawn(async move {
            self.withdrawn.send_replace(());
            self.withdrawn.closed().await;
            drop(self);
        });
        _ = task.await;
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        // Giving gigabytes back to the system takes a while.
        if self.chunks.len() > 1 {
            block_in_place(|| self.chunks.clear());
        }
    }
}
