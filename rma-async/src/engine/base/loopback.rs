//! The transport from a rank to itself, so that no protocol has a special case for that.

use std::collections::{BTreeMap, VecDeque};
use std::io::Read;
use std::net::SocketAddr;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Result, lost};
use rma_core::memory::{Extent, Memory};
use rma_core::transport::{Event, Landing, Locator, Mapping, Post, Sleep, Transport, gift_key};

pub(super) struct Loopback {
    rank: Rank,
    lens: VecDeque<usize>,
    bytes: VecDeque<u8>,
    segments: BTreeMap<u64, Arc<dyn Memory>>,
}

impl Loopback {
    pub(super) fn new(rank: Rank) -> Self {
        Self { rank, lens: VecDeque::new(), bytes: VecDeque::new(), segments: BTreeMap::new() }
    }
}

impl Transport for Loopback {
    fn name(&self) -> &str {
        "self"
    }

    fn connect(&mut self, _peer: Rank, _address: Option<SocketAddr>) -> Result<()> {
        Ok(())
    }

    fn disconnect(&mut self, _peer: Rank) {
        *self = Self::new(self.rank);
    }

    fn send(&mut self, _peer: Rank, head: &[u8], body: &[u8]) -> Post {
        self.lens.push_back(head.len() + body.len());
        self.bytes.extend(head);
        self.bytes.extend(body);
        Post::Done
    }

    fn poll(&mut self, frame: &mut [u8], _landing: Option<&mut Landing<'_>>) -> Option<Event> {
        let len = self.lens.pop_front()?;
        self.bytes.read_exact(&mut frame[..len]).expect("the bytes were queued with their length");
        Some(Event::Frame { peer: self.rank, len })
    }

    fn arm(&mut self) -> Sleep {
        Sleep::UntilReadable
    }

    fn mapping(&mut self) -> Option<&mut dyn Mapping> {
        Some(self)
    }
}

impl Mapping for Loopback {
    fn share(&mut self, _peer: Rank, extent: Extent<'_>) -> Result<Locator> {
        let key = extent.segment.expect("only a segment is mapped").into();
        self.segments.entry(key).or_insert_with(|| extent.memory.clone());
        Ok(Locator::new(key, extent.offset as u64))
    }

    fn map(&mut self, peer: Rank, key: u64) -> Result<Arc<dyn Memory>> {
        self.segments
            .get(&key)
            .cloned()
            .ok_or_else(|| lost(peer, "it named memory that it never shared"))
    }

    fn give(&mut self, _peer: Rank, key: u32, memory: &Arc<dyn Memory>) -> Result<()> {
        self.segments.insert(gift_key(key), memory.clone());
        Ok(())
    }

    fn claim(&mut self, peer: Rank, key: u32) -> Result<Arc<dyn Memory>> {
        self.segments
            .remove(&gift_key(key))
            .ok_or_else(|| lost(peer, "it named memory that it never gave"))
    }
}
