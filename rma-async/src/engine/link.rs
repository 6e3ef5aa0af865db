//! What the engine keeps for each peer in use, and whether an operation on it may start.

use std::collections::BTreeMap;
use std::sync::Arc;

use rma_core::credit::{self, Ledger};
use rma_core::error::{Cause, Error, Result};
use rma_core::flush::Flushes;
use rma_core::ops::OpId;

use rma_core::sequence::Resequencer;
use rma_core::transport::Mappable;
use rma_core::transport::SHORT_FRAME;
use rma_core::wire;
use rma_core::{Rank, lane};
use slab::Slab;

use super::attach::Attached;
use super::connections::Connection;
use super::joints::JointKind;
use super::lessee::Lessee;
use super::lessor::Lessor;
use super::lock::Kick;
use super::mail::Order;
use super::op::{Op, Work};
use super::outbox::Outbox;
use super::pipes::Pipes;
use super::unpacking::Unpacking;
use super::wants::Asked;
use super::{LOOPBACK, NETWORK, State};
use crate::memory::Neighbour;

#[derive(Default)]
pub(super) enum Status {
    #[default]
    Connecting,
    Open,
    Lost(Error),
}

/// The most bytes that go in one frame: of a message or a notified put, and of a packet or a pipe's stream.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub(super) eager: usize,
    pub(super) packet: usize,
}

impl Room {
    fn new(frame: usize, eager_limit: usize) -> Self {
        Self { eager: wire::eager_room(frame).min(eager_limit), packet: wire::packet_room(frame) }
    }
}

impl Default for Room {
    /// Until the transport has said, a pipe may fill frames and nothing is sent.
    fn default() -> Self {
        Self::new(SHORT_FRAME, 0)
    }
}

#[derive(Default)]
pub(super) struct Link {
    pub(super) status: Status,
    pub(super) transport: usize,
    pub(super) room: Room,
    /// Present if we can map the peer's memory.
    pub(super) neighbour: Option<Arc<Neighbour>>,
    pub(super) outbox: Outbox,
    pub(super) is_stirred: bool,
    pub(super) is_blocked: bool,

    /// The peer's further lanes.
    pub(super) guests: Vec<Rank>,

    pub(super) order: Resequencer,
    pub(super) unpacking: Unpacking,
    pub(super) messages: Ledger<{ credit::MESSAGES }>,
    pub(super) eager: Ledger<{ credit::EAGER_BYTES }>,
    pub(super) notices: Ledger<{ credit::NOTICES }>,
    pub(super) asked: [Asked; 2],

    /// Unfinished operations that count against the queue limit.
    pub(super) queued: usize,
    /// Who waits for there to be fewer, by the operation that the program awaits, of which it may be a part.
    pub(super) wants_room: BTreeMap<OpId, OpId>,
    pub(super) flushes: Flushes<OpId>,
    /// What the end of the link must find: operations, moves, and the regions that the peer holds.
    pub(super) ops: Slab<OpId>,
    pub(super) moves: Slab<usize>,
    pub(super) regions: Slab<usize>,
    /// How many of its messages are in the inbox.
    pub(super) inbox_len: usize,
    /// How many pieces of transfers have ended.
    pub(super) pieces_done: u32,
    /// Why one-sided operations have failed that may yet land, in this lane or, as flushes have told, in another.
    pub(super) doubt: Option<Error>,
    /// The peer is lost and has stopped for good, so nothing that lands there matters.
    pub(super) is_dead: bool,

    /// The peer's regions that we may use, by their index.
    pub(super) attachments: BTreeMap<u64, Attached>,
    /// Regions to grant when the connection is made.
    pub(super) grants: Vec<wire::RegionId>,
    /// That of the peer's last eager message.
    pub(super) world: u64,

    pub(super) lessee: Lessee,
    pub(super) lessor: Lessor,
    pub(super) pipes: Pipes,
    /// The number of the latest call that we have made to it.
    pub(super) calls: u64,
    /// The worlds in which a server of ours takes its calls.
    pub(super) served: Vec<u64>,
    /// Present if it is from outside the job.
    pub(super) connection: Option<Box<Connection>>,
    /// Why new operations fail, once either side has closed that connection.
    pub(super) shut: Option<Error>,
    /// The peer will send no more messages, and receive none.
    pub(super) is_closing: bool,
    pub(super) told_closing: bool,
    pub(super) told_goodbye: bool,
    /// What each side has told the other after a [failed last barrier](super::close).
    pub(super) told_sweep: wire::Sweep,
    pub(super) heard_sweep: wire::Sweep,
}

impl Link {
    #[inline(always)]
    pub(super) fn check_alive(&self) -> Result<()> {
        match &self.status {
            Status::Lost(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    pub(super) fn is_lost(&self) -> bool {
        matches!(self.status, Status::Lost(_))
    }

    /// Fails if nothing new may start.
    #[inline(always)]
    pub(super) fn check_usable(&self) -> Result<()> {
        self.shut.as_ref().map_or_else(|| self.check_alive(), |error| Err(error.clone()))
    }

    /// Whether no message, no notification and nothing of a pipe waits to go.
    pub(super) fn has_said_all(&self) -> bool {
        self.outbox.messages.is_empty()
            && self.outbox.held_notices.is_empty()
            && self.pipes.is_flushed()
    }

    /// Fails if no message can pass any more, in either direction.
    #[inline(always)]
    pub(super) fn check_listening(&self, peer: Rank) -> Result<()> {
        self.check_alive()?;
        if self.is_closing { Err(Cause::PeerClosed { rank: peer }.into()) } else { Ok(()) }
    }
}

impl State {
    /// Any peer that has been seen has one, but for a connection that nothing refers to any more.
    #[inline(always)]
    pub(super) fn link(&mut self, peer: Rank) -> &mut Link {
        self.links.get_mut(peer).expect("the peer has a link")
    }

    fn route(&self, peer: Rank) -> usize {
        if peer == self.rank { LOOPBACK } else { NETWORK }
    }

    pub(crate) fn transport_to(&self, peer: Rank) -> Option<&str> {
        let link = self.links.get(peer).filter(|link| matches!(link.status, Status::Open))?;
        Some(self.transports[link.transport].name_for(peer))
    }

    pub(super) fn link_or_new(&mut self, peer: Rank) -> &mut Link {
        let transport = self.route(peer);
        self.links.get_or_insert_with(peer, || {
            self.guests += usize::from(lane::is_remote_lane(peer));
            Box::new(Link { transport, ..Link::default() })
        })
    }

    /// The link to `peer`, which is dialled on first use. It may be lost.
    #[inline(always)]
    pub(super) fn connect(&mut self, peer: Rank) -> Result<&mut Link> {
        if !self.links.contains(peer) {
            self.dial(peer)?;
        }
        Ok(self.link(peer))
    }

    #[cold]
    fn dial(&mut self, peer: Rank) -> Result<()> {
        let transport = self.route(peer);
        self.transports.get_mut(transport).ok_or(Cause::Closed)?.connect(peer)?;
        self.link_or_new(peer);
        self.kick(Kick::IfAsleep);
        Ok(())
    }

    pub(super) fn on_connected(&mut self, peer: Rank, mappable: Option<Mappable>) {
        rma_core::log!(debug, rank = self.rank, peer, mapped = mappable.is_some(), "connected");
        if lane::is_remote_lane(peer) {
            return self.on_guest_connected(peer);
        }
        let is_outsider = self.is_outsider(peer);
        let alias = match self.links.get(peer).and_then(|link| link.connection.as_ref()) {
            Some(connection) => connection.alias,
            None if is_outsider => return,
            None => self.rank,
        };
        let neighbour = mappable.map(|theirs| {
            Neighbour::new(alias, self.regions.control().clone(), theirs, !is_outsider)
        });
        neighbour.iter().filter(|_| self.refusal.is_some()).for_each(|new| new.refuse_new());
        let frame = self.transports.get(self.route(peer)).map(|via| via.max_frame(peer));
        let room = Room::new(frame.unwrap_or(SHORT_FRAME), self.settings.eager_limit);
        let link = self.link_or_new(peer);
        if matches!(link.status, Status::Connecting) {
            (link.status, link.neighbour, link.room) = (Status::Open, neighbour, room);
            for id in std::mem::take(&mut link.grants) {
                if let Ok(region) = self.offer(id, peer) {
                    self.post(peer, wire::Grant { region });
                }
            }
            self.stir(peer);
            if is_outsider {
                self.on_connection_open(peer);
            }
        }
    }

    /// Fails once this rank has begun to close.
    #[inline(always)]
    pub(super) fn check_running(&self) -> Result<()> {
        self.refusal.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// The link to `peer`, if the program may use it.
    #[inline(always)]
    pub(super) fn reach(&mut self, peer: Rank) -> Result<&mut Link> {
        self.check_running()?;
        let link = self.connect(peer)?;
        link.check_usable().map(|()| link)
    }

    /// As `reach`, if there is also room for one more operation.
    pub(super) fn admit(&mut self, peer: Rank) -> Result<&mut Link> {
        let limit = self.settings.queue_limit;
        let link = self.reach(peer)?;
        if link.queued >= limit {
            Err(Cause::QueueFull { rank: peer, limit }.into())
        } else {
            Ok(link)
        }
    }

    /// Sends the peer the credit that is free again, if enough is.
    #[inline(always)]
    pub(super) fn return_credit(&mut self, peer: Rank, release: impl FnOnce(&mut Link)) {
        let link = self.link(peer);
        release(link);
        if link.messages.is_due() || link.eager.is_due() || link.notices.is_due() {
            let (messages, eager, notices) =
                (link.messages.take_owed(), link.eager.take_owed(), link.notices.take_owed());
            self.post(peer, wire::Credit { messages, eager, notices, reserved: 0 });
        }
    }

    /// In a further lane it is a part of `parent`.
    pub(crate) fn start_ready(&mut self, peer: Rank, parent: Option<OpId>) -> OpId {
        let own = self.ops.insert(Op::new(Work::Ready, Some(peer), None));
        let limit = self.settings.queue_limit;
        let is_full = self.reach(peer).map(|link| link.queued >= limit);
        let waits = matches!(is_full, Ok(true));
        if !waits {
            self.complete(own, is_full.map(drop));
        }
        let id = self.in_all_lanes(own, JointKind::Ready(peer));
        if waits {
            self.link(peer).wants_room.insert(parent.unwrap_or(id), own);
        }
        id
    }

    /// Ends the wait for room that is `id`, or a part of it, in every lane.
    pub(super) fn cancel_ready(&mut self, id: OpId, peer: Rank) {
        self.order(Order::CancelReady(id, peer));
        if let Some(waiter) = self.links.get_mut(peer).and_then(|link| link.wants_room.remove(&id))
        {
            self.complete(waiter, Ok(()));
        }
    }

    pub(crate) fn start_closed(&mut self, peer: Rank) -> OpId {
        let id = self.ops.insert(Op::new(Work::Closed, Some(peer), None));
        if self.links.get(peer).is_some_and(|link| link.is_closing) {
            self.complete(id, Ok(()));
        } else if let Err(error) = self.reach(peer) {
            self.complete(id, Err(error));
        } else {
            self.track(peer, id);
        }
        id
    }
}
