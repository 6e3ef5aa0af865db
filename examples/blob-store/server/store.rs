//! The keys, and what each request does to them.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rma_async::Peer;
use rma_async::service::{BoxError, ReplySink, Service, async_trait};

use super::blob::Blob;
use super::loan::Loan;
use super::room::{Capacity, Room};
use super::upload;
use crate::protocol::{Answer, LONGEST_KEY, Refusal, Reply, Request};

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

    async fn put(&self, client: Peer, key: String, expected: u64) -> Reply {
        let mut room = Room::none_of(&self.capacity);
        room.grow_to(expected)?;
        // Nobody sees it until it is whole, so a put that ends early changes nothing.
        let blob = upload::receive(&client, room).await?;
        let old = self.blobs().insert(key, blob);
        if let Some(old) = old {
            old.withdraw().await;
        }
        Ok(Answer::Done)
    }

    fn lend(&self, key: &str) -> Option<Loan> {
        self.blobs().get(key).map(Loan::of)
    }

    /// The entry that follows the key `after`.
    fn next_entry(&self, after: Option<String>) -> Option<(String, u64)> {
        let blobs = self.blobs();
        let (key, blob) = blobs.range((after.map_or(Unbounded, Excluded), Unbounded)).next()?;
        Some((key.clone(), blob.size))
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
            Request::Put { key, expected } => self.put(client, key, expected).await,
            Request::Delete { key } => self.delete(key).await,
            // A get is a stream, which comes here only for its refusal.
            Request::Get { key } => Err(Refusal::NoSuchKey(key)),
            Request::List => Err(Refusal::Failed("a list is a stream".into())),
        }
    }

    async fn stream(
        &self,
        client: Peer,
        request: Request,
        replies: &mut ReplySink<Reply>,
    ) -> Result<(), BoxError> {
        if let Request::List = request {
            let mut after = None;
            while let Some((key, size)) = self.next_entry(after) {
                after = Some(key.clone());
                replies.send(Ok(Answer::Entry { key, size })).await?;
            }
        } else if let Request::Get { key } = &request
            && let Some(loan) = self.lend(key)
        {
            loan.run(client, replies, self.grace).await?;
        } else {
            replies.send(self.call(client, request).await).await?;
        }
        Ok(())
    }
}
