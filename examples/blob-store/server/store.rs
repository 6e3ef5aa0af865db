//! The keys, and what each request does to them.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rma_async::service::{Service, async_trait};
use rma_async::{Peer, Token};

use super::blob::Blob;
use super::loan::Loan;
use super::room::{Capacity, Room};
use super::upload;
use crate::protocol::{Answer, LONGEST_KEY, Refusal, Reply, Request};

/// The keys in one reply. Even the longest stay far below the limit on a call's size.
const PAGE: usize = 256;

pub struct Store {
    blobs: Mutex<BTreeMap<String, Blob>>,
    capacity: Arc<Capacity>,
    grace: Duration,
}

impl Store {
    pub fn new(capacity: u64, grace: Duration) -> Self {
        Self { blobs: Mutex::default(), capacity: Capacity::new(capacity), grace }
    }

    fn blobs(&self) -> MutexGuard<'_, BTreeMap<String, Blob>> {
        self.blobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn put(&self, client: Peer, key: String, expected: u64, ring: Token<u8>) -> Reply {
        let mut room = Room::none_of(&self.capacity);
        room.grow_to(expected)?;
        // Nobody sees it until it is whole, so a put that ends early changes nothing.
        let blob = upload::receive(&client, ring, room).await?;
        let old = self.blobs().insert(key, blob);
        if let Some(old) = old {
            old.withdraw().await;
        }
        Ok(Answer::Done)
    }

    fn get(&self, client: Peer, key: String) -> Reply {
        let loan = self.blobs().get(&key).map(Loan::of).ok_or(Refusal::NoSuchKey(key))?;
        Ok(loan.start(client, self.grace)?)
    }

    fn list(&self, after: Option<String>) -> Reply {
        let blobs = self.blobs();
        let page = blobs.range((after.map_or(Unbounded, Excluded), Unbounded)).take(PAGE);
        Ok(Answer::Page(page.map(|(key, blob)| (key.clone(), blob.size)).collect()))
    }

    async fn delete(&self, key: String) -> Reply {
        let blob = self.blobs().remove(&key).ok_or(Refusal::NoSuchKey(key))?;
        blob.withdraw().await;
        Ok(Answer::Done)
    }
}

#[async_trait]
impl Service for Store {
    type Request = Request;
    type Reply = Reply;

    async fn call(&self, client: Peer, request: Request) -> Reply {
        match request {
            Request::Put { key, .. } | Request::Get { key } | Request::Delete { key }
                if key.len() > LONGEST_KEY =>
            {
                Err(Refusal::LongKey(key.len()))
            }
            Request::Put { key, expected, ring } => self.put(client, key, expected, ring).await,
            Request::Get { key } => self.get(client, key),
            Request::Hold => std::future::pending().await,
            Request::List { after } => self.list(after),
            Request::Delete { key } => self.delete(key).await,
        }
    }
}
