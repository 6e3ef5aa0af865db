//! What client and server say to each other. A connection carries one put, get, list or delete.

use rma_async::Token;
use serde::{Deserialize, Serialize};

pub type Error = Box<dyn std::error::Error + Send + Sync>;
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Blobs travel, and are kept, in chunks of this many bytes. Only the last may be shorter.
pub const CHUNK: usize = 2 << 20;
/// The chunks that one transfer has under way at once.
pub const IN_FLIGHT: usize = 4;
/// In bytes.
pub const LONGEST_KEY: usize = 1024;
/// The tag of the messages of a put.
pub const CHUNKS: u64 = 0;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Each chunk follows as two messages, its length and its bytes, and a length of 0 is the end. All of that
    /// is within this one call, so a drain waits for it, and the loss of the client drops it.
    ///
    /// `expected` lets a full store refuse at once. The blob may turn out longer or shorter.
    Put {
        key: String,
        expected: u64,
    },
    /// A stream with one reply, which lends the blob's chunks for as long as the stream lasts. The server
    /// ends it some time after the blob is replaced or deleted.
    Get {
        key: String,
    },
    /// A stream with an entry for each key, in order.
    List,
    Delete {
        key: String,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Done,
    Blob { size: u64, chunks: Vec<Token<u8>> },
    Entry { key: String, size: u64 },
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("there is no key {0:?}")]
    NoSuchKey(String),
    #[error("the key has {0} bytes, and the limit is {LONGEST_KEY}")]
    LongKey(usize),
    #[error(
        "the store is full: this needs {wanted} bytes, and {free} of {capacity} are free; delete something, or raise --capacity"
    )]
    Full { wanted: u64, free: u64, capacity: u64 },
    #[error("the server has failed: {0}")]
    Failed(String),
}

impl From<rma_async::Error> for Refusal {
    fn from(error: rma_async::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

pub type Reply = Result<Answer, Refusal>;
