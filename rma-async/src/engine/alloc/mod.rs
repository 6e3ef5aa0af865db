//! Remote allocation. The [server](server) leases zeroed chunks of its heap, and the [client](client)
//! divides them into blocks without any message.

mod blocks;
mod client;
mod server;
mod stats;
mod waiting;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use rma_core::Rank;
use rma_core::error::Error;
use rma_core::matching::Tag;
use rma_core::ops::OpId;
use slab::Slab;

use blocks::Block;
use client::Client;
pub(crate) use server::Application;
use server::{Server, Shortage};
pub use stats::AllocStats;

use crate::engine::base::ANSWER;
use crate::engine::base::{Base, Handler, LinkId, Part, Pending, PerLink};
use crate::engine::group::GroupState;
use crate::engine::message::{MessageState, Messages};
use crate::engine::region::{Attachment, RegionState, Regions};
use crate::engine::rma::RmaState;

pub(super) const ALIGN: usize = 64;
/// The size of the largest lease, unless one block needs more.
pub(super) const LEASE: usize = 1 << 20;

pub(crate) struct AllocState {
    requests: Slab<AllocRequest>,
    blocks: Slab<Block>,
    clients: PerLink<Client>,
    servers: PerLink<Server>,
    /// The requests for a lease that wait to be decided outside the lock.
    applications: VecDeque<Application>,
    shortage: Shortage,
    /// When to look for idle leases next. A simulation has no clock, and never does.
    idle_check: Option<Instant>,
    has_clock: bool,
}

enum AllocRequest {
    /// `waits` is whether the allocation waits for room.
    Alloc { len: usize, waits: bool, placed: Option<Placement> },
    /// A delivery holds a use of `block` until it has been announced.
    Deliver { tag: Tag, len: usize, block: Option<usize> },
}

/// The result of an allocation.
pub(crate) struct Placement {
    pub(crate) attachment: Arc<Attachment>,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    pub(crate) block: usize,
}

pub(crate) struct Alloc<'a> {
    pub(crate) base: &'a mut Base,
    pub(crate) regions: &'a mut RegionState,
    pub(crate) rma: &'a mut RmaState,
    pub(crate) groups: &'a mut GroupState,
    pub(crate) messages: &'a mut MessageState,
    pub(crate) own: &'a mut AllocState,
}

impl AllocState {
    /// `kick` wakes the progress task.
    pub(crate) fn new(kick: Waker, has_clock: bool) -> Self {
        let (requests, blocks, clients, servers, applications, idle_check) = Default::default();
        Self {
            requests,
            blocks,
            clients,
            servers,
            applications,
            shortage: Shortage::new(kick),
            idle_check,
            has_clock,
        }
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.idle_check
    }

    pub(crate) fn forget(&mut self, link: LinkId) {
        self.clients.take(link);
        self.servers.take(link);
    }
}

impl Alloc<'_> {
    fn regions(&mut self) -> Regions<'_> {
        Regions { base: self.base, own: self.regions }
    }

    fn messages(&mut self) -> Messages<'_> {
        Messages {
            base: self.base,
            regions: self.regions,
            rma: self.rma,
            groups: self.groups,
            own: self.messages,
        }
    }

    #[inline]
    fn client(&mut self, peer: Rank) -> &mut Client {
        &mut self.own.clients[self.base.id(peer)]
    }

    fn server(&mut self, peer: Rank) -> &mut Server {
        &mut self.own.servers[self.base.id(peer)]
    }

    fn request(&mut self, id: OpId) -> &mut AllocRequest {
        &mut self.own.requests[self.base.key(id)]
    }

    /// Forgets the leases from and to a lost peer. The driver then fails the operations.
    pub(crate) fn on_lost(&mut self, peer: Rank) {
        let link = self.base.id(peer);
        self.own.clients.take(link);
        self.own.servers[link].undelivered.clear();
    }

    pub(crate) fn take_placement(&mut self, id: OpId) -> Option<Placement> {
        if let AllocRequest::Alloc { placed, .. } = self.request(id) { placed.take() } else { None }
    }
}

impl Handler for Alloc<'_> {
    fn cancel(&mut self, id: OpId) {
        if let AllocRequest::Alloc { waits, .. } = self.request(id) {
            *waits = false;
            self.stop_waiting(id);
        }
    }

    fn fail(&mut self, id: OpId, error: Error) {
        // A delivery that has not been announced fails with its announcement.
        if !matches!(self.request(id), AllocRequest::Deliver { block: Some(_), .. }) {
            self.base.complete(id, Err(error));
        }
    }

    fn on_part(&mut self, id: OpId, part: &mut Part) {
        self.on_announced(id, part.result.clone());
    }

    fn release(&mut self, key: usize) {
        if let AllocRequest::Alloc { placed: Some(placed), .. } = self.own.requests.remove(key) {
            self.release_block(placed.block);
        }
    }

    fn inspect(&mut self, id: OpId, pending: &mut Pending) -> Option<&'static str> {
        let link = self.base.id(pending.peer?);
        Some(match *self.request(id) {
            AllocRequest::Alloc { len, .. } => {
                pending.size = len;
                if self.own.clients[link].parked.contains(id) {
                    "room in the peer's heap or quota"
                } else {
                    ANSWER
                }
            }
            AllocRequest::Deliver { tag, len, block } => {
                (pending.tag, pending.size) = (Some(tag.value), len);
                if block.is_some() {
                    self.messages.why_queued(link)
                } else {
                    "operations on the box to end"
                }
            }
        })
    }
}
