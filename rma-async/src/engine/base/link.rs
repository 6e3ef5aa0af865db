//! The state that all services share for each peer in use, and whether an operation on a peer may start.

use std::collections::BTreeMap;
use std::mem::take;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use rma_core::error::{Cause, Error, Result};
use rma_core::flush::Flushes;
use rma_core::ops::OpId;
use rma_core::ranks::RankMap;
use rma_core::sequence::Resequencer;
use rma_core::stream::Channel;
use rma_core::transport::{Mappable, Mapping, Post, Rdma, SHORT_FRAME, Transport};
use rma_core::wire::{self, Frame, MAX_HEAD};
use rma_core::{Rank, lane};
use slab::Slab;

use super::Base;
use super::counts::{ByteCounts, Counts, PeerAddress};
use super::op::Tracked;
use super::outbox::{Busy, Outbox};
use super::routes::{Route, Routes};
use super::upcall::Kick;
use crate::memory::{Account, Neighbour};

/// A link's index. It is dense, so each service finds its own state for a peer in a [`PerLink`].
#[derive(Clone, Copy)]
pub(crate) struct LinkId(u32);

/// One service's state for each link. An entry that has never been written reads as the default.
#[derive(Default)]
pub(crate) struct PerLink<T> {
    entries: Vec<T>,
    default: T,
}

impl<T: Default> Index<LinkId> for PerLink<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: LinkId) -> &T {
        self.entries.get(id.0 as usize).unwrap_or(&self.default)
    }
}

impl<T: Default> IndexMut<LinkId> for PerLink<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: LinkId) -> &mut T {
        if id.0 as usize >= self.entries.len() {
            self.grow(id);
        }
        &mut self.entries[id.0 as usize]
    }
}

impl<T: Default> PerLink<T> {
    #[cold]
    fn grow(&mut self, id: LinkId) {
        self.entries.resize_with(id.0 as usize + 1, T::default);
    }

    /// Takes the entry of a link that has ended, and leaves the default.
    pub(crate) fn take(&mut self, id: LinkId) -> T {
        self.entries.get_mut(id.0 as usize).map(take).unwrap_or_default()
    }
}

#[derive(Default)]
pub(crate) enum Status {
    #[default]
    Connecting,
    Open,
    Lost(Error),
}

/// The most payload bytes in one frame: of a message or an inline put, and of a packet or a pipe's stream.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub(crate) eager: usize,
    /// As `eager`, for a frame that the transport may refuse for any time.
    pub(crate) tried: usize,
    pub(crate) packet: usize,
}

impl Room {
    fn new(frames: [usize; 2], eager_limit: usize) -> Self {
        let ([eager, tried], [frame, _]) =
            (frames.map(|it| wire::eager_room(it).min(eager_limit)), frames);
        Self { eager, tried, packet: wire::packet_room(frame) }
    }
}

impl Default for Room {
    /// A pipe may fill frames before the transport has given its limit.
    fn default() -> Self {
        Self::new([SHORT_FRAME; 2], 0)
    }
}

/// What services need to know about a peer from outside the job.
#[derive(Default)]
pub(crate) struct Connection {
    /// `None` until the handshake has ended.
    pub(crate) address: Option<PeerAddress>,
    pub(crate) incarnation: u64,
    /// What we have moved by RDMA, and have not told the peer of.
    pub(super) unreported: ByteCounts,
    /// This side has closed the connection, and so receives no more.
    pub(crate) is_hung_up: bool,
    /// The program has dropped its last handle, or was never given one.
    pub(crate) is_released: bool,
    /// The program has disconnected the peer.
    pub(crate) is_given_up: bool,
    /// The program trusts the peer to run this library.
    pub(crate) is_trusted: bool,
}

#[derive(Default)]
pub(crate) struct Link {
    pub(crate) peer: Rank,
    pub(crate) status: Status,
    /// `None` until a transport has the peer.
    pub(crate) route: Option<Route>,
    pub(crate) room: Room,
    /// Present if we can map the peer's memory.
    pub(crate) neighbour: Option<Arc<Neighbour>>,
    /// The links to the peer's further lanes.
    pub(crate) remote_lanes: Vec<Rank>,
    pub(crate) outbox: Outbox,
    pub(crate) order: Resequencer,
    pub(super) ops: Slab<Tracked>,
    /// The weight of the unfinished operations, which the queue limit bounds.
    pub(crate) queued: usize,
    /// The waits for `queued` to fall, each under the operation that the program awaits.
    pub(super) wants_room: BTreeMap<OpId, OpId>,
    pub(crate) flushes: Flushes<OpId>,
    /// The link is among those that may have signals whose answers nobody has asked for.
    pub(super) has_signals: bool,
    /// Something waits for those answers.
    pub(crate) wants_answers: bool,
    /// How many pieces of transfers have ended.
    pub(crate) pieces_done: u32,
    pub(crate) counts: Counts,
    /// The latest reading of its [clock](super::call_clock) that the peer has sent.
    pub(crate) clock: u64,
    /// The error of a write that has failed and may still land, in any lane.
    pub(crate) in_doubt: Option<Error>,
    /// The peer is lost and has stopped for good, so a late write there harms nobody.
    pub(crate) is_dead: bool,
    /// How much of our heap the peer may hold, if that differs from the default, and how much it holds.
    pub(crate) quota: Option<usize>,
    pub(crate) account: Account,
    pub(crate) connection: Option<Connection>,
    /// Why new operations fail, once either side has closed the connection.
    pub(crate) shut: Option<Error>,
    /// The peer will send no more messages, and receive none.
    pub(crate) is_closing: bool,
    /// We have told the peer the same of us.
    pub(crate) told_closing: bool,
}

impl Link {
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        matches!(self.status, Status::Open)
    }

    #[inline]
    pub(crate) fn is_lost(&self) -> bool {
        matches!(self.status, Status::Lost(_))
    }

    #[inline]
    pub(crate) fn check_alive(&self) -> Result<()> {
        if let Status::Lost(error) = &self.status { Err(error.clone()) } else { Ok(()) }
    }

    /// Fails if no new operation may start.
    #[inline]
    pub(crate) fn check_usable(&self) -> Result<()> {
        self.shut.clone().map_or_else(|| self.check_alive(), Err)
    }

    /// Fails if no message can pass any more, in either direction.
    #[inline]
    pub(crate) fn check_listening(&self) -> Result<()> {
        self.check_alive()?;
        if self.is_closing { Err(Cause::PeerClosed { rank: self.peer }.into()) } else { Ok(()) }
    }

    /// Whether any operation, flush included, still refers to this link.
    pub(crate) fn is_in_use(&self) -> bool {
        !self.ops.is_empty() || !self.flushes.is_idle()
    }
}

/// A peer gets a link on first use and keeps it. Only the link of a connection is ever removed.
pub(crate) struct Links {
    ids: RankMap<LinkId>,
    pub(super) table: Slab<Link>,
    pub(crate) routes: Routes,
}

impl Links {
    pub(super) fn new(routes: Routes) -> Self {
        Self { ids: RankMap::default(), table: Slab::new(), routes }
    }

    #[inline(always)]
    pub(crate) fn find(&self, peer: Rank) -> Option<LinkId> {
        self.ids.get(peer).copied()
    }

    #[inline]
    pub(crate) fn get(&self, peer: Rank) -> Option<&Link> {
        self.find(peer).map(|id| &self[id])
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, peer: Rank) -> Option<&mut Link> {
        self.find(peer).map(|id| &mut self[id])
    }

    #[inline]
    pub(crate) fn connection(&self, peer: Rank) -> Option<&Connection> {
        self.get(peer)?.connection.as_ref()
    }

    pub(crate) fn get_or_new(&mut self, peer: Rank) -> &mut Link {
        let new = || LinkId(self.table.insert(Link { peer, ..Link::default() }) as u32);
        let id = *self.ids.get_or_insert_with(peer, new);
        &mut self[id]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Link> {
        self.table.iter().map(|(_, link)| link)
    }

    /// The peers whose links pass `test`.
    pub(crate) fn peers(&self, test: impl Fn(LinkId, &Link) -> bool) -> Vec<Rank> {
        self.table
            .iter()
            .filter(|&(id, link)| test(LinkId(id as u32), link))
            .map(|(_, link)| link.peer)
            .collect()
    }

    #[inline]
    pub(crate) fn mapping(&mut self, id: LinkId) -> Option<&mut dyn Mapping> {
        self.routes.get(self[id].route?)?.mapping()
    }

    #[inline]
    pub(crate) fn rdma(&mut self, id: LinkId) -> Option<&mut dyn Rdma> {
        self.routes.get(self[id].route?)?.rdma()
    }

    pub(crate) fn for_each_channel(&mut self, id: LinkId, mut visit: impl FnMut(&mut Channel)) {
        let peer = self[id].peer;
        self.rdma(id).into_iter().for_each(|rdma| rdma.for_each_channel(peer, &mut visit));
    }

    /// Whether this process applies every byte of a link, so that the link's end is the end of every access.
    pub(crate) fn ends_all_access(&mut self, id: LinkId) -> bool {
        self[id].route.and_then(|route| self.routes.get(route)).is_some_and(|via| {
            via.mapping().is_none() && via.rdma().is_none_or(|rdma| rdma.is_streamed())
        })
    }

    /// The part of a link's motion that only its transport sees.
    pub(super) fn streamed(&self, link: &Link) -> u64 {
        link.route.map_or(0, |route| self.routes.motion(route, link.peer))
    }

    /// A number that changes whenever a frame or some bytes of a transfer pass.
    pub(crate) fn motion(&self, link: &Link) -> u64 {
        let counts = [link.order.due(), link.outbox.sequence, link.pieces_done];
        counts.into_iter().map(u64::from).sum::<u64>() + self.streamed(link)
    }

    /// Sends a frame now, with the link's next sequence number. The link is open.
    #[inline(always)]
    pub(crate) fn transmit(&mut self, id: LinkId, frame: Frame, body: &[u8]) -> Result<(), Busy> {
        self.transmit_as(id, frame, body, false).map(drop)
    }

    /// As `transmit`. A frame that `may_wait` can stay in the transport until that is next polled. Returns true if it does.
    #[inline(always)]
    pub(super) fn transmit_as(
        &mut self,
        id: LinkId,
        frame: Frame,
        body: &[u8],
        may_wait: bool,
    ) -> Result<bool, Busy> {
        let Link { peer, route, outbox, counts, .. } = &mut self.table[id.0 as usize];
        let (via, mut head) =
            (route.and_then(|route| self.routes.get(route)).ok_or(Busy)?, [0; MAX_HEAD]);
        let head = frame.encode(outbox.sequence, &mut head);
        let post =
            if may_wait { via.send_soon(*peer, head, body) } else { via.send(*peer, head, body) };
        if post == Post::Busy {
            return Err(Busy);
        }
        counts.on_sent(head.len() + body.len());
        outbox.sequence = outbox.sequence.wrapping_add(1);
        Ok(may_wait && post == Post::InFlight)
    }
}

impl Index<LinkId> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, id: LinkId) -> &Link {
        &self.table[id.0 as usize]
    }
}

impl IndexMut<LinkId> for Links {
    #[inline(always)]
    fn index_mut(&mut self, id: LinkId) -> &mut Link {
        &mut self.table[id.0 as usize]
    }
}

/// By default a connection may hold one of this many shares of the heap.
const SHARES: usize = 8;

impl Base {
    #[inline(always)]
    pub(crate) fn id(&self, peer: Rank) -> LinkId {
        self.links.find(peer).expect("the peer has a link")
    }

    #[inline(always)]
    pub(crate) fn link(&mut self, peer: Rank) -> &mut Link {
        let id = self.id(peer);
        &mut self.links[id]
    }

    /// The link to `peer`, which is dialled on first use. The link may be lost.
    #[inline(always)]
    pub(crate) fn connect(&mut self, peer: Rank) -> Result<&mut Link> {
        let id = self.links.find(peer).map_or_else(|| self.dial(peer), Ok)?;
        Ok(&mut self.links[id])
    }

    #[cold]
    fn dial(&mut self, peer: Rank) -> Result<LinkId> {
        if self.is_down() {
            return Err(Cause::Closed.into());
        }
        self.links.routes.dial(peer)?;
        self.links.get_or_new(peer);
        self.kick(Kick::IfAsleep);
        Ok(self.id(peer))
    }

    /// The link to `peer`, if the program may use it.
    #[inline]
    pub(crate) fn reach(&mut self, peer: Rank) -> Result<&mut Link> {
        self.check_running()?;
        let link = self.connect(peer)?;
        link.check_usable().map(|()| link)
    }

    /// As `reach`, and fails if the queue has no room for another operation.
    pub(crate) fn admit(&mut self, peer: Rank) -> Result<&mut Link> {
        let limit = self.settings.queue_limit;
        if self.reach(peer)?.queued >= limit {
            self.ask_for_answers(peer);
            return Err(Cause::QueueFull { rank: peer, limit }.into());
        }
        Ok(self.link(peer))
    }

    /// Does the transports' system calls. Returns true if there is traffic that may bring no event.
    pub(crate) fn service(&mut self) -> bool {
        let (has_traffic, found) = self.links.routes.service();
        for (peer, way) in found {
            if matches!(self.link(peer).status, Status::Connecting)
                && let Err(error) = way.and_then(|way| self.links.routes.dial_at(peer, way))
            {
                self.on_lost(peer, error, false);
            }
        }
        has_traffic
    }

    /// Opens the link that `route` has connected. Returns true if services can now use it.
    pub(crate) fn on_connected(
        &mut self,
        peer: Rank,
        route: Route,
        mappable: Option<Mappable>,
    ) -> bool {
        rma_core::log!(debug, rank = self.rank, peer, mapped = mappable.is_some(), "connected");
        if lane::is_remote_lane(peer) {
            self.on_lane_connected(peer, route);
            return false;
        }
        if self.is_outsider(peer) && self.links.connection(peer).is_none() {
            return false;
        }
        let neighbour =
            mappable.map(|theirs| Neighbour::new(self.rank, self.control.clone(), theirs));
        neighbour.iter().filter(|_| self.refusal.is_some()).for_each(|new| new.refuse_new());
        self.links.routes.on_connected(route);
        let via = self.links.routes.get(route);
        let frames =
            via.map_or([SHORT_FRAME; 2], |via| [via.max_frame(peer), via.max_tried_frame(peer)]);
        let link = self.links.get_or_new(peer);
        if !matches!(link.status, Status::Connecting) {
            return false;
        }
        (link.status, link.route, link.neighbour) = (Status::Open, Some(route), neighbour);
        link.room = Room::new(frames, self.settings.eager_limit);
        self.mark_dirty(peer);
        true
    }

    /// A further lane of a peer has a link of its own, and sends nothing but packets.
    fn on_lane_connected(&mut self, remote: Rank, route: Route) {
        match self.links.get_mut(lane::rank_of(remote)).filter(|link| link.is_open()) {
            Some(link) => {
                link.remote_lanes.push(remote);
                let link = self.links.get_or_new(remote);
                (link.status, link.route) = (Status::Open, Some(route));
            }
            None => self.links.routes.disconnect(remote, Some(route)),
        }
    }

    /// Removes the link of a connection that nothing refers to. Its rank and its id are then free.
    pub(crate) fn forget(&mut self, peer: Rank) {
        self.keep_counts(self.id(peer));
        self.dirty.retain(|&other| other != peer);
        self.blocked.retain(|&other| other != peer);
        self.signalled.retain(|&other| other != peer);
        self.links.ids.remove(peer).map(|id| self.links.table.remove(id.0 as usize));
    }

    pub(crate) fn transport_to(&mut self, peer: Rank) -> Option<&dyn Transport> {
        let route = self.links.get(peer).filter(|link| link.is_open())?.route?;
        Some(self.links.routes.get(route)?)
    }

    /// The quota that the program has set for `peer`, if it has.
    pub(crate) fn chosen_quota(&self, peer: Rank) -> Option<usize> {
        self.links.get(peer).and_then(|link| link.quota).or(self.settings.peer_quota)
    }

    pub(crate) fn quota_of(&self, peer: Rank) -> usize {
        let default = if self.is_outsider(peer) { self.heap.limit() / SHARES } else { usize::MAX };
        self.chosen_quota(peer).unwrap_or(default)
    }

    /// How much more of our memory `peer` may hold.
    pub(crate) fn quota_left(&mut self, peer: Rank) -> usize {
        self.quota_of(peer).saturating_sub(self.link(peer).account.held())
    }
}
