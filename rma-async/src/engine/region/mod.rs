//! Regions: exporting memory, attaching to a peer's, and revoking.
//!
//! The owner decides for each region and peer how the peer reaches it, and says so in the descriptor.

mod attach;
mod exports;
mod holders;
mod revoke;
mod tables;

use std::collections::BTreeMap;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::element::Element;
use rma_core::error::Error;
use rma_core::ops::OpId;
use rma_core::wire::RegionId;
use rma_shm::SharedWords;
use slab::Slab;

use attach::Attached;
pub(crate) use attach::{Access, Attachment};
use exports::Exports;
pub(crate) use exports::Role;
use tables::Tables;

use crate::engine::base::ANSWER;
use crate::engine::base::{Base, Handler, Pending, PerLink};

pub(crate) struct RegionState {
    requests: Slab<RegionRequest>,
    exports: Exports,
    peers: PerLink<RegionPeer>,
}

#[derive(Default)]
struct RegionPeer {
    /// The indices of our regions that the peer holds.
    held: Slab<usize>,
    /// The regions to grant when the link opens.
    grants: Vec<RegionId>,
    /// The peer's regions that we may use, by their index.
    attachments: BTreeMap<u64, Attached>,
    tables: Tables,
}

enum RegionRequest {
    Attach {
        element: Element,
        found: Option<Arc<Attachment>>,
    },
    /// Takes back the region with this index.
    Revoke(usize),
}

pub(crate) struct Regions<'a> {
    pub(crate) base: &'a mut Base,
    pub(crate) own: &'a mut RegionState,
}

impl RegionState {
    pub(crate) fn new(control: SharedWords) -> Self {
        Self { requests: Slab::new(), exports: Exports::new(control), peers: PerLink::default() }
    }
}

impl Regions<'_> {
    fn peer(&mut self, peer: Rank) -> &mut RegionPeer {
        &mut self.own.peers[self.base.id(peer)]
    }

    fn request(&mut self, id: OpId) -> &mut RegionRequest {
        &mut self.own.requests[self.base.key(id)]
    }

    /// Stops waiting for a lost peer, and takes back its leases.
    pub(crate) fn on_lost(&mut self, peer: Rank, is_silent: bool) {
        let this = self.peer(peer);
        (this.grants, this.attachments) = Default::default();
        this.tables.forget_received();
        self.lose_holder(peer, is_silent);
    }
}

impl Handler for Regions<'_> {
    fn fail(&mut self, id: OpId, error: Error) {
        self.base.complete(id, Err(error));
    }

    fn release(&mut self, key: usize) {
        self.own.requests.remove(key);
    }

    fn inspect(&mut self, id: OpId, pending: &mut Pending) -> Option<&'static str> {
        let RegionRequest::Revoke(index) = *self.request(id) else { return Some(ANSWER) };
        (pending.peer, pending.size) = (self.own.live_holder(index), self.own.len_of(index));
        Some("the peer to stop using the region")
    }
}
