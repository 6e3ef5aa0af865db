//! One endpoint's view of the simulated network.
#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rma_core::control::ControlSegment;
use rma_core::error::{Result, lost};
use rma_core::memory::{Extent, Memory};
use rma_core::transport::{
    Direction, Event, Landing, Locator, MAX_FRAME, Mapping, Post, Rdma, SHORT_FRAME, Sleep,
    Transfer, Transport, Usage,
};
use rma_core::{Rank, lane};

use crate::network::{Arrival, Happening, LONGEST_DELAY, Net, Network, Registration};
use crate::piece::{Piece, Place};

/// Like a small completion queue.
const MOST_IN_FLIGHT: usize = 64;
/// Odd, so that transfers are split in the middle of elements.
const MAX_TRANSFER: usize = 100_003;

pub struct SimTransport {
    network: Network,
    rank: Rank,
}

impl SimTransport {
    pub fn new(network: &Network, rank: Rank, control: ControlSegment) -> Self {
        network.lock().node(rank).control = Some(control);
        Self { network: network.clone(), rank }
    }

    /// A further lane of `rank`, on a network that does not map.
    pub fn lane(network: &Network, rank: Rank, lane: usize) -> Self {
        let (mut net, remote_lane) = (network.lock(), lane::remote_lane(rank, lane));
        net.node(remote_lane).down = net.node(rank).down;
        Self { network: network.clone(), rank: remote_lane }
    }

    /// Where a transfer starts in the memory of `peer`, or what is wrong with it.
    fn far_end(
        &self,
        net: &Net,
        peer: Rank,
        transfer: &Transfer<'_>,
    ) -> std::result::Result<Place, &'static str> {
        let Transfer { direction, local, remote, .. } = transfer;
        let target =
            net.registrations.get(&remote.key).ok_or("a key was used after its owner closed it")?;
        let offset = remote.address.wrapping_sub(target.address) as usize;
        if (target.owner, target.user) != (peer, lane::rank_of(self.rank)) {
            Err("a key was used by the wrong rank")
        } else if offset > target.len || local.len > (target.len - offset).min(MAX_TRANSFER) {
            Err("a transfer is out of range")
        } else if !target.writable && *direction == Direction::Write {
            Err("a read-only key was written")
        } else {
            Ok(target.start.plus(offset))
        }
    }

    /// Decides whether a post is taken, and counts it if so.
    fn admits(&self, net: &mut Net, peer: Rank) -> bool {
        let node = net.node(self.rank);
        if !node.open.contains(&peer) || node.in_flight >= MOST_IN_FLIGHT || net.random.one_in(8) {
            return false;
        }
        net.burn_fuse(self.rank);
        let node = net.node(self.rank);
        node.in_flight += 1;
        !node.down
    }
}

impl Transport for SimTransport {
    fn name(&self) -> &str {
        "sim"
    }

    fn connect(&mut self, peer: Rank, _address: Option<SocketAddr>) -> Result<()> {
        let mut net = self.network.lock();
        if net.node(peer).down || net.node(peer).deaf_to.contains(&self.rank) {
            // Late enough for whatever it sent to arrive first.
            net.after(
                LONGEST_DELAY + 1,
                peer,
                self.rank,
                Happening::Lost { why: "it is not there", silent: false },
            );
        } else if net.dialled.insert((peer.min(self.rank), peer.max(self.rank))) {
            net.soon(self.rank, peer, Happening::Connected);
            net.soon(peer, self.rank, Happening::Connected);
        }
        Ok(())
    }

    fn disconnect(&mut self, peer: Rank) {
        let mut net = self.network.lock();
        let node = net.node(self.rank);
        node.open.remove(&peer);
        node.deaf_to.insert(peer);
        node.inbox.retain(|arrival| match arrival {
            Arrival::Frame(from, _)
            | Arrival::Event(
                Event::Connected { peer: from, .. } | Event::Lost { peer: from, .. },
            ) => *from != peer,
            Arrival::Event(_) => true,
        });
        net.soon(self.rank, peer, Happening::Lost { why: "it disconnected", silent: false });
    }

    fn max_frame(&self, peer: Rank) -> usize {
        let is_for_lane = lane::is_remote_lane(self.rank) || lane::is_remote_lane(peer);
        if self.network.lock().has_long_frames && !is_for_lane { MAX_FRAME } else { SHORT_FRAME }
    }

    fn send(&mut self, peer: Rank, head: &[u8], body: &[u8]) -> Post {
        assert!(head.len() + body.len() <= self.max_frame(peer), "a frame is too long");
        let mut net = self.network.lock();
        if !self.admits(&mut net, peer) {
            return Post::Busy;
        }
        let frame = [head, body].concat();
        let frames = match net.tampers.get_mut(&(self.rank, peer)) {
            Some(tamper) => tamper(frame),
            None => vec![frame],
        };
        let in_flight = &mut net.node(self.rank).in_flight;
        *in_flight = *in_flight + frames.len() - 1;
        frames.into_iter().for_each(|frame| net.soon(self.rank, peer, Happening::Frame(frame)));
        Post::Done
    }

    fn poll(&mut self, frame: &mut [u8], _landing: Option<&mut Landing<'_>>) -> Option<Event> {
        let mut net = self.network.lock();
        net.tick();
        Some(match net.node(self.rank).inbox.pop_front()? {
            Arrival::Event(event) => event,
            Arrival::Frame(peer, bytes) => {
                frame[..bytes.len()].copy_from_slice(&bytes);
                Event::Frame { peer, len: bytes.len() }
            }
        })
    }

    /// Like a provider that has no wait fd.
    fn arm(&mut self) -> Sleep {
        if self.network.lock().is_quiet() {
            Sleep::AtMost(Duration::from_micros(500))
        } else {
            Sleep::No
        }
    }

    fn mapping(&mut self) -> Option<&mut dyn Mapping> {
        self.network.is_mapped().then_some(self)
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        let has_rdma = self.network.lock().has_rdma;
        has_rdma.then_some(self)
    }

    fn count(&self, usage: &mut Usage) {
        usage.endpoints += 1;
        usage.queues += 1;
    }

    fn is_flushed(&self) -> bool {
        self.network.lock().node(self.rank).in_flight == 0
    }
}

impl Mapping for SimTransport {
    /// A mapping outlives its region, as a segment does. The generation check turns the peer away.
    fn share(&mut self, peer: Rank, extent: Extent<'_>) -> Result<Locator> {
        self.register(peer, extent, true)
    }

    fn map(&mut self, peer: Rank, key: u64) -> Result<Arc<dyn Memory>> {
        let net = self.network.lock();
        let found = net
            .registrations
            .get(&key)
            .filter(|r| net.mapped && (r.owner, r.user) == (peer, self.rank));
        found
            .map(|registration| registration.start.memory())
            .ok_or_else(|| lost(peer, "it named an unknown key"))
    }

    fn give(&mut self, peer: Rank, key: u32, memory: &Arc<dyn Memory>) -> Result<()> {
        self.network.lock().gifts.insert((self.rank, peer, key), memory.clone());
        Ok(())
    }

    fn claim(&mut self, peer: Rank, key: u32) -> Result<Arc<dyn Memory>> {
        let gift = self.network.lock().gifts.remove(&(peer, self.rank, key));
        gift.ok_or_else(|| lost(peer, "it named an unknown key"))
    }
}

impl Rdma for SimTransport {
    fn register(&mut self, peer: Rank, extent: Extent<'_>, writable: bool) -> Result<Locator> {
        let mut net = self.network.lock();
        let key = net.serial();
        // Without a mapping an address means nothing to the peer, so it is not the offset.
        let address = if net.mapped { extent.offset as u64 } else { net.random.below(1 << 47) };
        let start = Place::start_of(extent);
        let registration = Registration {
            owner: self.rank,
            user: peer,
            start,
            address,
            len: extent.len,
            writable,
        };
        net.registrations.insert(key, registration);
        Ok(Locator::new(key, address))
    }

    fn deregister(&mut self, peer: Rank, locator: Locator) {
        let removed = self.network.lock().registrations.remove(&locator.key);
        assert!(
            removed.is_some_and(|r| (r.owner, r.user) == (self.rank, peer)),
            "a key was closed twice"
        );
    }

    fn max_transfer(&self) -> usize {
        MAX_TRANSFER
    }

    unsafe fn transfer(&mut self, peer: Rank, transfer: Transfer<'_>) -> Result<Post> {
        let mut net = self.network.lock();
        let far = match self.far_end(&net, peer, &transfer) {
            Ok(far) => far,
            Err(mistake) => {
                let node = net.node(peer);
                let is_gone = node.down || node.deaf_to.contains(&lane::rank_of(self.rank));
                let is_closed = is_gone && !net.registrations.contains_key(&transfer.remote.key);
                // Real providers fail later, valid operations for these, so only a lie may lead to one.
                assert!(is_closed || !net.tampers.is_empty(), "{mistake}");
                return Err(lost(peer, "it disconnected"));
            }
        };
        let Transfer { id, direction, local, .. } = transfer;
        let near = Place::start_of(local);
        if !self.admits(&mut net, peer) {
            return Ok(Post::Busy);
        }
        let (from, to) = if direction == Direction::Read { (far, near) } else { (near, far) };
        let mut cuts = [
            0,
            net.random.below(local.len as u64 + 1) as usize,
            net.random.below(9) as usize,
            local.len,
        ];
        cuts = cuts.map(|cut| cut.min(local.len));
        cuts.sort_unstable();
        let mut latest = 0;
        for pair in cuts.windows(2) {
            let delay = net.delay();
            latest = latest.max(delay);
            let piece =
                Piece { from: from.plus(pair[0]), to: to.plus(pair[0]), len: pair[1] - pair[0] };
            net.after(delay, self.rank, peer, Happening::Piece(piece));
        }
        let delay = latest + net.delay();
        net.after(
            delay,
            self.rank,
            peer,
            Happening::Completed { id, is_read: direction == Direction::Read },
        );
        Ok(Post::InFlight)
    }
}

impl Drop for SimTransport {
    fn drop(&mut self) {
        let mut net = self.network.lock();
        net.take_down(self.rank);
        net.node(self.rank).inbox.clear();
        for peer in net.peers_of(self.rank) {
            let silent = !net.mapped;
            net.soon(self.rank, peer, Happening::Lost { why: "it disconnected", silent });
        }
    }
}
