//! What the two kinds of worker agree on.

use rma_async::Token;
use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A process that has this variable is a prefill worker of the decode worker at that address.
pub const ADDRESS: &str = "KV_CACHE_ADDRESS";
/// The requests that are in flight together.
pub const CONCURRENCY: usize = 4;

/// Asks for the cache of request `id` to be put into `pages`.
#[derive(Serialize, Deserialize)]
pub struct Prefill {
    pub id: u64,
    pub pages: Token<u64>,
}

/// Why the cache has not been put.
pub type Outcome = std::result::Result<(), String>;

/// The words of the page at `index` in the cache of request `id`. None is zero.
pub fn cache(id: u64, index: usize) -> std::ops::RangeFrom<u64> {
    (id + 1) << 32 | (index as u64) << 20..
}
