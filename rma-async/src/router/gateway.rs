//! The transport of an endpoint that has listened or connected: the job's own, and beside it those
//! that carry connections from outside the job.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Result, invalid, lost, system};
use rma_core::memory::{Extent, Memory};
use rma_core::ranks::RankMap;
use rma_core::transport::{
    Event, FOREIGN_TOKEN, Landing, Locator, Post, Sleep, Terms, Transfer, Transport, Usage,
};
use rma_fabric::FabricTransport;
use rma_fork::CloseOnFork;
use rma_shm::ShmTransport;
use rustix::event::epoll::{self, EventData, EventFlags};

const JOB: usize = 0;

/// Names a transport for connections. The fabric has one for each of our addresses that is in use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Carrier {
    Shm,
    Fabric(IpAddr),
}

pub(crate) struct Gateway {
    /// The job's, and then one for each of `carriers`.
    transports: Vec<Box<dyn Transport>>,
    carriers: Vec<Carrier>,
    /// The ranks of the job lie below this, and their lanes above all connections.
    size: Rank,
    /// The transport of each connection whose handshake has ended.
    ways: RankMap<usize>,
    /// The one that is polled first, so that a busy one starves no other.
    turn: usize,
}

impl Gateway {
    pub(crate) fn new(job: Box<dyn Transport>, size: Rank) -> Self {
        Self {
            transports: vec![job],
            carriers: Vec::new(),
            size,
            ways: RankMap::default(),
            turn: JOB,
        }
    }

    pub(crate) fn has(&self, carrier: Carrier) -> bool {
        self.carriers.contains(&carrier)
    }

    /// The progress task sleeps on the job's fd, so that is made to show the news of the others too.
    pub(crate) fn add(&mut self, carrier: Carrier, transport: Box<dyn Transport>) -> Result<()> {
        let (ours, theirs) =
            self.wait_fd().zip(transport.wait_fd()).ok_or_else(|| invalid("it cannot wait"))?;
        epoll::add(ours, theirs, EventData::new_u64(FOREIGN_TOKEN), EventFlags::IN)
            .map_err(|error| system("wait for connections", error))?;
        self.transports.push(transport);
        self.carriers.push(carrier);
        Ok(())
    }

    /// Hands the socket of a handshake to a carrier that has been added.
    pub(crate) fn adopt(
        &mut self,
        carrier: Carrier,
        socket: CloseOnFork,
        terms: Terms,
        dialled: Option<SocketAddr>,
    ) -> Result<()> {
        let way =
            1 + self.carriers.iter().position(|&it| it == carrier).expect("it has been added");
        let transport: &mut dyn std::any::Any = &mut *self.transports[way];
        match transport.downcast_mut::<FabricTransport>() {
            Some(fabric) => fabric.adopt(socket, terms, dialled)?,
            None => transport
                .downcast_mut::<ShmTransport>()
                .expect("it is one of the two")
                .adopt(socket, terms)?,
        }
        self.ways.get_or_insert_with(terms.peer, || way);
        Ok(())
    }

    #[inline]
    fn way(&self, peer: Rank) -> Option<usize> {
        if rma_core::lane::rank_of(peer) < self.size {
            Some(JOB)
        } else {
            self.ways.get(peer).copied()
        }
    }

    #[inline]
    fn to(&mut self, peer: Rank) -> Result<&mut dyn Transport> {
        let way = self.way(peer).ok_or_else(|| lost(peer, "its connection has ended"))?;
        Ok(&mut *self.transports[way])
    }

    fn next_in_turn(&mut self) -> &mut dyn Transport {
        self.turn = if self.turn + 1 < self.transports.len() { self.turn + 1 } else { JOB };
        &mut *self.transports[self.turn]
    }
}

impl Transport for Gateway {
    fn name(&self) -> &str {
        self.transports[JOB].name()
    }

    fn name_for(&self, peer: Rank) -> &str {
        self.transports[self.way(peer).unwrap_or(JOB)].name_for(peer)
    }

    fn connect(&mut self, peer: Rank) -> Result<()> {
        self.to(peer)?.connect(peer)
    }

    fn disconnect(&mut self, peer: Rank) {
        _ = self.to(peer).map(|via| via.disconnect(peer));
    }

    fn give_up(&mut self, peer: Rank, why: &str) -> bool {
        self.to(peer).is_ok_and(|via| via.give_up(peer, why))
    }

    fn is_parting(&self, peer: Rank) -> bool {
        self.way(peer).is_some_and(|way| self.transports[way].is_parting(peer))
    }

    fn forget(&mut self, peer: Rank) -> bool {
        let is_forgotten = self.to(peer).map_or(true, |via| via.forget(peer));
        if is_forgotten {
            self.ways.remove(peer);
        }
        is_forgotten
    }

    fn max_frame(&self, peer: Rank) -> usize {
        self.transports[self.way(peer).unwrap_or(JOB)].max_frame(peer)
    }

    fn send(&mut self, peer: Rank, head: &[u8], body: &[u8]) -> Post {
        self.to(peer).map_or(Post::Busy, |via| via.send(peer, head, body))
    }

    fn register(&mut self, peer: Rank, extent: Extent<'_>, writable: bool) -> Result<Locator> {
        self.to(peer)?.register(peer, extent, writable)
    }

    fn deregister(&mut self, peer: Rank, locator: Locator) {
        _ = self.to(peer).map(|via| via.deregister(peer, locator));
    }

    fn map(&mut self, peer: Rank, key: u64) -> Result<Arc<dyn Memory>> {
        self.to(peer)?.map(peer, key)
    }

    fn give(&mut self, peer: Rank, key: u32, memory: &Arc<dyn Memory>) -> Result<()> {
        self.to(peer)?.give(peer, key, memory)
    }

    fn claim(&mut self, peer: Rank, key: u32) -> Result<Arc<dyn Memory>> {
        self.to(peer)?.claim(peer, key)
    }

    fn max_transfer(&self) -> usize {
        self.transports.iter().map(|via| via.max_transfer()).fold(usize::MAX, usize::min)
    }

    fn is_software(&self) -> bool {
        self.transports.iter().any(|via| via.is_software())
    }

    #[allow(unsafe_code)]
    unsafe fn transfer(&mut self, peer: Rank, transfer: Transfer<'_>) -> Result<Post> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.to(peer)?.transfer(peer, transfer) }
    }

    fn poll(&mut self, frame: &mut [u8]) -> Option<Event> {
        (0..self.transports.len()).find_map(|_| self.next_in_turn().poll(frame))
    }

    fn poll_into(&mut self, frame: &mut [u8], landing: &mut Landing<'_>) -> Option<Event> {
        (0..self.transports.len()).find_map(|_| self.next_in_turn().poll_into(frame, landing))
    }

    fn service(&mut self) -> bool {
        self.transports.iter_mut().fold(false, |has_traffic, via| via.service() | has_traffic)
    }

    fn arm(&mut self) -> Sleep {
        self.transports.iter_mut().map(|via| via.arm()).fold(Sleep::UntilReadable, Sleep::min)
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        self.transports[JOB].wait_fd()
    }

    fn count(&self, usage: &mut Usage) {
        self.transports.iter().for_each(|via| via.count(usage));
    }

    fn is_flushed(&self) -> bool {
        self.transports.iter().all(|via| via.is_flushed())
    }
}
