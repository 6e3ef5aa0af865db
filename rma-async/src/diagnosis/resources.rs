//! [`Resources`].

use rma_core::transport::Usage;

use crate::progress::Engine;

/// What an endpoint holds at one moment, from [`Endpoint::resources`](crate::Endpoint::resources).
///
/// A libfabric provider does not tell of the sockets and buffers that it keeps for each endpoint, so
/// those are not among the fds and bytes. They can be much more than ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resources {
    lanes: usize,
    usage: Usage,
}

impl Resources {
    pub(crate) fn of(first: &Engine) -> Self {
        let (bytes, segments) = first.heap.backing();
        let mut this = Self { lanes: 0, usage: Usage { fds: segments, bytes, ..Usage::default() } };
        for lane in first.all_lanes() {
            let driver = lane.lock();
            driver.base.links.routes.count(&mut this.usage);
            driver.regions.count(&mut this.usage);
            this.usage.fds += lane.places.fds();
            this.lanes += 1;
        }
        this
    }

    /// The lanes that have been opened, which is at least one.
    pub fn lanes(&self) -> usize {
        self.lanes
    }

    /// libfabric domains.
    pub fn domains(&self) -> usize {
        self.usage.domains
    }

    /// libfabric endpoints.
    pub fn endpoints(&self) -> usize {
        self.usage.endpoints
    }

    /// Completion queues, and a ring for each peer in use on this host.
    pub fn queues(&self) -> usize {
        self.usage.queues
    }

    /// Registrations with libfabric that outlast a transfer: of regions, and of message buffers.
    pub fn registrations(&self) -> usize {
        self.usage.registrations
    }

    /// File descriptors, but for the connection to the launcher.
    pub fn fds(&self) -> usize {
        self.usage.fds
    }

    /// Memory for communication: the part of the heap that is backed, rings, and message buffers.
    pub fn bytes(&self) -> usize {
        self.usage.bytes
    }
}
