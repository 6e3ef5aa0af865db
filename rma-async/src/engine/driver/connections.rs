//! How a connection from outside the job begins.
//!
//! Each side gives the connection a rank of its own, above those of the job. Its link exists from before
//! the handshake ends until it is [forgotten](super::hangups), so nothing else ever makes one.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;
use std::net::SocketAddr;

use rma_core::Rank;
use rma_core::error::{Cause, Error, Result};
use rma_core::lane::MOST_RANKS;
use rma_core::ops::OpId;
use rma_core::queue::Queue;
use rma_core::transport::Terms;
use rma_fork::CloseOnFork;
use slab::Slab;

use super::hangups::Deadline;
use super::services::Services;
use crate::engine::base::ANSWER;
use crate::engine::base::{
    Base, Carrier, Connection, Exit, Handler, Kick, Op, OperationKind, PeerAddress, Pending,
    PerLink, Route, Service,
};

#[derive(Default)]
pub(super) struct ConnectionState {
    requests: Slab<ConnectionRequest>,
    pub(super) peers: PerLink<ConnectionPeer>,
    /// The rank that was given last.
    latest: Rank,
    /// How many connections have not ended, and how many of those came to a listener.
    pub(super) live: usize,
    pub(super) accepted: usize,
    listeners: BTreeMap<ListenerId, AcceptQueue>,
    listeners_opened: u64,
    /// The connections that have ended and that the program has dropped, and whether to try forgetting them.
    pub(super) spent: Vec<Rank>,
    pub(super) is_forgetting_due: bool,
    /// The dropped connections that are still draining, in the order in which they are checked.
    pub(super) deadlines: VecDeque<Deadline>,
}

#[derive(Default)]
pub(super) struct ConnectionPeer {
    pub(super) listener: Option<ListenerId>,
    /// Whether we have said `Quiet`, and whether the peer has.
    pub(super) told_quiet: bool,
    pub(super) is_quiet: bool,
    /// The loss of the link has been handled.
    pub(super) has_ended: bool,
}

pub(super) enum ConnectionRequest {
    Connect,
    Accept(ListenerId, Option<Rank>),
    Close,
}

/// The result of an accept: the rank of the connection.
pub(crate) struct Accepted(pub(crate) Rank);

#[derive(Default)]
struct AcceptQueue {
    open: VecDeque<Rank>,
    accepts: Queue<OpId>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ListenerId(u64);

/// What a handshake hands over.
pub(crate) struct Introduction {
    pub(crate) carrier: Carrier,
    pub(crate) socket: CloseOnFork,
    pub(crate) terms: Terms,
    pub(crate) incarnation: u64,
    pub(crate) dialled: Option<SocketAddr>,
}

/// `None` if the socket has failed already.
fn address_of(socket: &CloseOnFork, carrier: Carrier) -> Option<PeerAddress> {
    if carrier == Carrier::Shm {
        return rma_shm::process_at(socket).map(PeerAddress::Process);
    }
    let address = SocketAddr::try_from(rustix::net::getpeername(socket).ok()??).ok()?;
    Some(PeerAddress::Socket((address.ip().to_canonical(), address.port()).into()))
}

pub(crate) struct Connections<'a> {
    pub(super) services: &'a mut Services,
    pub(super) own: &'a mut ConnectionState,
}

impl Connections<'_> {
    pub(super) fn peer(&mut self, peer: Rank) -> &mut ConnectionPeer {
        &mut self.own.peers[self.services.base.id(peer)]
    }

    pub(super) fn connection(&mut self, peer: Rank) -> &mut Connection {
        self.services.base.link(peer).connection.as_mut().expect("the peer is from outside the job")
    }

    fn request(&mut self, id: OpId) -> &mut ConnectionRequest {
        &mut self.own.requests[self.services.base.key(id)]
    }

    pub(super) fn start(
        &mut self,
        request: ConnectionRequest,
        kind: OperationKind,
        peer: Option<Rank>,
    ) -> OpId {
        self.services.base.ops.insert(Op::new(
            Service::Connection,
            self.own.requests.insert(request),
            kind,
            peer,
        ))
    }

    /// The transport for connections by `carrier`, if it is open. Fails if there can be no connections.
    pub(crate) fn carrier(&self, carrier: Carrier) -> Result<Option<Route>> {
        self.services.base.check_running()?;
        self.services.base.links.routes.carrier(carrier)
    }

    /// Makes the link of a connection that we dial, or that has come to `listener`.
    pub(crate) fn reserve(&mut self, listener: Option<ListenerId>) -> Result<Rank> {
        self.carrier(Carrier::Shm)?;
        let Base { size, settings, links, .. } = &mut self.services.base;
        if let Some(id) = listener {
            let (waiting, limit) = (
                self.own.listeners.get(&id).ok_or(Cause::Deaf)?.open.len(),
                settings.connection_limit,
            );
            if self.own.accepted.max(waiting) >= limit {
                let remedy = "raise RMA_CONNECTION_LIMIT there";
                return Err(Cause::Limit(format!(
                    "it has {limit} connections, which is its limit; {remedy}"
                ))
                .into());
            }
        }
        let next = self.own.latest.saturating_add(1).max(*size);
        let peer = (next..MOST_RANKS).chain(*size..next).find(|&peer| links.find(peer).is_none());
        let peer = peer.ok_or_else(|| Cause::Limit("every rank is in use".into()))?;
        links.get_or_new(peer).connection = Some(Connection::default());
        *self.peer(peer) = ConnectionPeer { listener, ..Default::default() };
        self.own.latest = peer;
        self.own.live += 1;
        self.own.accepted += usize::from(listener.is_some());
        self.plan_forgetting();
        Ok(peer)
    }

    /// Ends the handshake of a connection, unless the connection has been given up meanwhile.
    pub(crate) fn introduce(&mut self, peer: Rank, outcome: Result<Introduction>) {
        if self.services.base.links.get(peer).is_some_and(|link| !link.is_lost()) {
            match outcome.and_then(|introduction| self.adopt(peer, introduction)) {
                Ok(()) => self.services.base.kick(Kick::Now),
                Err(error) => self.services.base.lose(peer, error, true, Exit::Died),
            }
        }
    }

    fn adopt(
        &mut self,
        peer: Rank,
        Introduction { carrier, socket, terms, incarnation, dialled }: Introduction,
    ) -> Result<()> {
        let (route, connection) = (self.carrier(carrier)?, self.connection(peer));
        (connection.address, connection.incarnation) = (address_of(&socket, carrier), incarnation);
        let base = &mut self.services.base;
        route
            .and_then(|route| base.links.routes.get(route))
            .ok_or(Cause::Closed)?
            .adopt(socket, terms, dialled)?;
        base.link(peer).route = route;
        Ok(())
    }

    pub(crate) fn start_connect(&mut self, peer: Rank) -> OpId {
        let (id, base) = (
            self.start(ConnectionRequest::Connect, OperationKind::Connect, Some(peer)),
            &mut self.services.base,
        );
        // Another thread may have closed the endpoint since the link was made.
        match base.link(peer).check_alive() {
            Ok(()) => base.track(id),
            failed => base.complete(id, failed),
        }
        id
    }

    pub(super) fn on_connected(&mut self, peer: Rank) {
        if !self.services.base.is_outsider(peer) {
            return;
        }
        match self.peer(peer).listener {
            Some(_) => self.offer(peer, false),
            None => self
                .services
                .base
                .ops_on(peer)
                .into_iter()
                .for_each(|id| self.services.base.complete(id, Ok(()))),
        }
    }

    /// Gives an open connection to the next accept, or else queues it: first if it `is_returned`.
    fn offer(&mut self, peer: Rank, is_returned: bool) {
        let listener = self.peer(peer).listener.expect("the connection has come to a listener");
        let Some(queue) = self.own.listeners.get_mut(&listener) else {
            return self.release_connection(peer);
        };
        match queue.accepts.pop_front() {
            Some(id) => {
                *self.request(id) = ConnectionRequest::Accept(listener, Some(peer));
                self.services.base.complete(id, Ok(()));
            }
            None if is_returned => queue.open.push_front(peer),
            None => queue.open.push_back(peer),
        }
    }

    pub(crate) fn open_listener(&mut self) -> Result<ListenerId> {
        self.carrier(Carrier::Shm)?;
        self.own.listeners_opened += 1;
        let id = ListenerId(self.own.listeners_opened);
        self.own.listeners.insert(id, AcceptQueue::default());
        Ok(id)
    }

    pub(crate) fn close_listener(&mut self, id: ListenerId) {
        let queue = self.own.listeners.remove(&id).unwrap_or_default();
        self.turn_away(queue, &Cause::Deaf.into());
    }

    fn turn_away(&mut self, AcceptQueue { open, mut accepts }: AcceptQueue, error: &Error) {
        accepts.take_all().for_each(|id| self.services.base.complete(id, Err(error.clone())));
        open.into_iter().for_each(|peer| self.release_connection(peer));
    }

    pub(crate) fn start_accept(&mut self, listener: ListenerId) -> OpId {
        let id = self.start(ConnectionRequest::Accept(listener, None), OperationKind::Accept, None);
        if let Err(error) = self.services.base.check_running() {
            self.services.base.complete(id, Err(error));
            return id;
        }
        let queue = self.own.listeners.get_mut(&listener).expect("the listener is open");
        queue.accepts.push_back(id);
        if let Some(peer) = queue.open.pop_front() {
            self.offer(peer, true);
        }
        id
    }

    pub(crate) fn take_accepted(&mut self, id: OpId) -> Option<Accepted> {
        if let ConnectionRequest::Accept(_, peer) = self.request(id) {
            peer.take().map(Accepted)
        } else {
            None
        }
    }

    /// The endpoint is closing: fails the accepts, and has every connection drain.
    pub(super) fn stop(&mut self, error: &Error) {
        for peer in self.services.base.links.peers(|_, link| link.connection.is_some()) {
            self.hang_up(peer, error.clone());
            if self.connection(peer).is_given_up {
                self.services.base.hand_over_errors(peer);
            }
        }
        for queue in self.own.listeners.values_mut().map(take).collect::<Vec<_>>() {
            self.turn_away(queue, error);
        }
    }
}

impl Handler for Connections<'_> {
    fn cancel(&mut self, id: OpId) {
        match *self.request(id) {
            ConnectionRequest::Accept(listener, _) => {
                _ = self.own.listeners.get_mut(&listener).map(|queue| queue.accepts.remove(id))
            }
            ConnectionRequest::Connect => {}
            ConnectionRequest::Close => return,
        }
        self.services.base.complete(id, Ok(()));
    }

    fn fail(&mut self, id: OpId, error: Error) {
        let (is_close, base) =
            (matches!(self.request(id), ConnectionRequest::Close), &mut self.services.base);
        let is_orderly = is_close && base.link(base.peer_of(id)).is_closing;
        base.complete(id, if is_orderly { Ok(()) } else { Err(error) });
    }

    fn release(&mut self, key: usize) {
        if let ConnectionRequest::Accept(_, Some(peer)) = self.own.requests.remove(key) {
            self.offer(peer, true);
        }
    }

    fn inspect(&mut self, id: OpId, _pending: &mut Pending) -> Option<&'static str> {
        Some(match self.request(id) {
            ConnectionRequest::Connect => ANSWER,
            ConnectionRequest::Accept(..) => "a client",
            ConnectionRequest::Close => "the peer to take what is under way",
        })
    }
}
