//! The transfers that go through [rings](crate::bulk).

use rma_core::Rank;
use rma_core::error::{Cause, Result};
use rma_core::memory::Extent;
use rma_core::stream::{Channel, MOST_TRANSFERS, Span};
use rma_core::transport::{Locator, Post, Rdma, Transfer};

use super::ShmTransport;

impl ShmTransport {
    fn channel(&mut self, peer: Rank) -> Option<&mut Channel> {
        let index = self.find(peer).ok()?;
        self.links[index].channel()
    }

    fn write_bulk(&mut self, peer: Rank) {
        _ = self.find(peer).map(|index| self.links[index].write_bulk());
    }
}

impl Rdma for ShmTransport {
    fn is_streamed(&self) -> bool {
        true
    }

    fn for_each_channel(&mut self, peer: Rank, visit: &mut dyn FnMut(&mut Channel)) {
        self.channel(peer).map(visit);
    }

    fn register(&mut self, peer: Rank, extent: Extent<'_>, writable: bool) -> Result<Locator> {
        Ok(self.channel(peer).ok_or(Cause::Closed)?.register(Span::new(extent, writable)))
    }

    fn deregister(&mut self, peer: Rank, locator: Locator) {
        self.channel(peer).into_iter().for_each(|channel| channel.deregister(locator.key));
        self.write_bulk(peer);
    }

    fn max_transfer(&self) -> usize {
        usize::MAX
    }

    fn is_software(&self) -> bool {
        true
    }

    fn is_polled_by_system_call(&self) -> bool {
        false
    }

    #[allow(unsafe_code)]
    unsafe fn transfer(&mut self, peer: Rank, transfer: Transfer<'_>) -> Result<Post> {
        let channel = self.channel(peer).filter(|channel| channel.transfers() < MOST_TRANSFERS);
        let Some(channel) = channel else { return Ok(Post::Busy) };
        channel.start(transfer);
        self.write_bulk(peer);
        Ok(Post::InFlight)
    }

    fn cancel(&mut self, peer: Rank, id: usize) {
        self.channel(peer).into_iter().for_each(|channel| channel.cancel(id));
        self.write_bulk(peer);
    }
}
