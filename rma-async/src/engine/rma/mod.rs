//! One-sided operations that could not be done inline: puts, gets, accumulates, atomics and batches.
//!
//! The bytes of an operation travel as a [transfer](transfer), which is [copied](copied) through a mapping,
//! [posted](posted) to an RDMA transport, or [packed](packing) into packets that the owner [applies](unpacking).

mod batch;
mod copied;
mod load;
mod notify;
mod order;
mod packing;
mod posted;
mod receipts;
mod signal;
mod start;
mod transfer;
mod unpacker;
mod unpacking;

use std::collections::{BTreeMap, VecDeque};

use rma_core::Rank;
use rma_core::error::{Cause, Error};
use rma_core::matching::Tag;
use rma_core::ops::OpId;
use slab::Slab;

pub(crate) use batch::Finished;
use batch::Round;
pub(crate) use copied::Piece;
pub(crate) use load::{HoldingBatches, Load, SharedLoad};
use notify::OutgoingNotices;
use order::Order;
use packing::{Packing, Spares};
pub(crate) use start::Site;
use transfer::Transfer;
pub(crate) use transfer::{Far, Plan};
#[cfg(any(test, fuzzing))]
pub(crate) use unpacker::Unpacker;
use unpacking::Unpacking;

use crate::engine::base::{ANSWER, TRANSPORT};
use crate::engine::base::{
    Base, Errors, Handler, LinkId, Op, OperationKind, Part, Pending, PerLink, Service,
};
use crate::engine::region::{RegionState, Regions};

#[derive(Default)]
pub(crate) struct RmaState {
    requests: Slab<RmaRequest>,
    transfers: Slab<Transfer>,
    /// The transfers with chunks left to copy, oldest first, and the ticket of the newest.
    copies: BTreeMap<u64, usize>,
    last_ticket: u64,
    peers: PerLink<RmaPeer>,
    /// The peers whose packets wait for a stripe lock.
    stalled: Vec<Rank>,
    spares: Spares,
}

#[derive(Default)]
struct RmaPeer {
    /// The keys of all transfers on the peer, and of those with pieces to post.
    transfers: Slab<usize>,
    posting: VecDeque<usize>,
    order: Order,
    packing: Packing,
    unpacking: Unpacking,
    notices: OutgoingNotices,
}

enum RmaRequest {
    /// The transfer with this key is moving the data. A notification may follow.
    Moving(usize, Option<Tag>),
    /// The data and its notification have gone in one frame.
    InlinePut(Tag),
    /// The data has moved, and its notification waits to go.
    Notice(Tag),
    Atomic {
        size: usize,
        result: Fetched,
    },
    Signal,
    Batch(Round),
    /// One packet of a batch.
    BatchPacket,
}

/// The result of an atomic: the bits that the word held, and those that it was compared with.
#[derive(Clone, Copy)]
pub(crate) struct Fetched {
    pub(crate) old: u64,
    pub(crate) expected: u64,
}

pub(crate) struct Rma<'a> {
    pub(crate) base: &'a mut Base,
    pub(crate) regions: &'a mut RegionState,
    pub(crate) own: &'a mut RmaState,
}

impl RmaState {
    /// Whether traffic to a peer waits for credit.
    #[inline]
    pub(crate) fn is_starved(&self, link: LinkId) -> bool {
        self.peers[link].packing.is_starved() || self.holds_notices(link)
    }

    /// Whether any transfer, even one whose operation has failed, still refers to a link.
    pub(crate) fn is_using(&self, link: LinkId) -> bool {
        !self.peers[link].transfers.is_empty()
    }

    pub(crate) fn forget(&mut self, link: LinkId, peer: Rank) {
        self.peers.take(link);
        self.stalled.retain(|&other| other != peer);
    }
}

impl Rma<'_> {
    fn regions(&mut self) -> Regions<'_> {
        Regions { base: self.base, own: self.regions }
    }

    #[inline]
    fn peer(&mut self, peer: Rank) -> &mut RmaPeer {
        &mut self.own.peers[self.base.id(peer)]
    }

    fn request(&mut self, id: OpId) -> &mut RmaRequest {
        &mut self.own.requests[self.base.key(id)]
    }

    fn op(&mut self, request: RmaRequest, kind: OperationKind, peer: Rank) -> Op {
        let op = Op::new(Service::Rma, self.own.requests.insert(request), kind, Some(peer));
        Op { errors: Errors::Covered, flushes: self.base.deferred.flushes(), ..op }
    }

    /// Drops all that was on its way to or from a lost peer. The driver then fails the operations.
    pub(crate) fn on_lost(&mut self, peer: Rank, error: &Error) {
        let this = self.peer(peer);
        (this.posting, this.unpacking, this.notices) = Default::default();
        self.drop_packing(peer);
        self.fail_transfers(peer, error);
    }
}

impl Handler for Rma<'_> {
    fn fail(&mut self, id: OpId, error: Error) {
        // An operation with a transfer ends when that transfer does.
        if !matches!(self.request(id), RmaRequest::Moving(..)) {
            self.base.complete(id, Err(error));
        }
    }

    fn cancel(&mut self, id: OpId) {
        if let Some(key) = self.transfer_of(id) {
            self.free_if_cancelled(key);
        }
    }

    fn abort(&mut self, id: OpId) {
        if let Some(key) = self.transfer_of(id) {
            self.cancel_transfer(key, Cause::Aborted.into());
        }
    }

    fn recall(&mut self, id: OpId) -> Option<OpId> {
        // With no transfer, the operation only waits for an answer or to send its notification.
        let unused = self.base.ops[id].buffer.take();
        self.base.free(unused);
        self.transfer_of(id).filter(|&key| !self.free_if_cancelled(key)).map(|_| id)
    }

    fn on_part(&mut self, id: OpId, part: &mut Part) {
        self.on_batch_packet_done(id, part);
    }

    fn release(&mut self, key: usize) {
        self.own.requests.remove(key);
    }

    fn inspect(&mut self, id: OpId, pending: &mut Pending) -> Option<&'static str> {
        Some(match self.own.requests[self.base.key(id)] {
            // These wait for nothing until a flush does.
            RmaRequest::Signal => return None,
            RmaRequest::Moving(key, _) if self.own.transfers[key].is_signalled => return None,
            RmaRequest::Moving(key, notify) => {
                pending.tag = notify.map(|tag| tag.value);
                self.own.transfers[key].inspect(pending)
            }
            RmaRequest::InlinePut(tag) => {
                pending.tag = Some(tag.value);
                ANSWER
            }
            RmaRequest::Notice(tag) => {
                (pending.kind, pending.tag) = (OperationKind::Notify, Some(tag.value));
                TRANSPORT
            }
            RmaRequest::Atomic { size, .. } => {
                pending.size = size;
                ANSWER
            }
            RmaRequest::Batch(ref round) => round.inspect(pending),
            RmaRequest::BatchPacket => ANSWER,
        })
    }
}
