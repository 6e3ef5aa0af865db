//! How a connection from outside the job begins.
//!
//! Each side gives it a rank of its own, above those of the job. Its link exists from before the
//! handshake ends until [it is forgotten](super::hangups), so nothing else ever makes one.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;

use rma_core::Rank;
use rma_core::control::ControlSegment;
use rma_core::error::{Cause, Error, Result, invalid};
use rma_core::lane::MOST_RANKS;
use rma_core::ops::OpId;
use rma_core::queue::Queue;
use rma_core::transport::{Terms, Transport};
use rma_fork::CloseOnFork;

use super::hangups::Deadline;
use super::op::{Op, Prize, Work};
use super::{Exit, Kick, NETWORK, State};
use crate::router::{Carrier, Gateway};

#[derive(Default)]
pub(super) struct Outside {
    /// The rank that was given last.
    latest: Rank,
    /// Connections that have not ended, and those of them that came to a listener.
    pub(super) live: usize,
    pub(super) accepted: usize,
    listeners: BTreeMap<ListenerId, Backlog>,
    listeners_opened: u64,
    /// Those that are draining and have news, and those that have ended and that the program has let go of.
    pub(super) changed: Vec<Rank>,
    pub(super) spent: Vec<Rank>,
    /// Those that drain with nobody to give them up, in the order in which they are looked at.
    pub(super) deadlines: VecDeque<Deadline>,
    pub(super) is_sweep_due: bool,
}

#[derive(Default)]
struct Backlog {
    open: VecDeque<Rank>,
    accepts: Queue<OpId>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ListenerId(u64);

#[derive(Default)]
pub(super) struct Connection {
    /// The rank by which the peer knows us.
    pub(super) alias: Rank,
    pub(super) incarnation: u64,
    pub(super) listener: Option<ListenerId>,
    /// This side has closed it, and so receives no more.
    pub(super) is_hung_up: bool,
    pub(super) told_quiet: bool,
    pub(super) is_quiet: bool,
    pub(super) is_released: bool,
    /// The program has disconnected it.
    pub(super) is_given_up: bool,
}

/// What a handshake hands over.
pub(crate) struct Introduction {
    pub(crate) carrier: Carrier,
    pub(crate) socket: CloseOnFork,
    pub(crate) terms: Terms,
    pub(crate) incarnation: u64,
    pub(crate) dialled: Option<SocketAddr>,
}

impl Outside {
    fn backlog(&mut self, id: ListenerId) -> Option<&mut Backlog> {
        self.listeners.get_mut(&id)
    }
}

impl State {
    #[inline(always)]
    pub(super) fn is_outsider(&self, peer: Rank) -> bool {
        (self.size..MOST_RANKS).contains(&peer)
    }

    pub(super) fn connection(&mut self, peer: Rank) -> &mut Connection {
        self.link(peer).connection.as_mut().expect("it is from outside the job")
    }

    /// Puts a gateway in front of the job's transport, the first time.
    pub(crate) fn gateway(&mut self) -> Result<&mut Gateway> {
        self.check_running()?;
        let network: &dyn Transport = &*self.transports[NETWORK];
        if network.wait_fd().is_none() {
            return Err(invalid("a simulated world can neither listen nor connect"));
        }
        if !(network as &dyn Any).is::<Gateway>() {
            let job = self.transports.remove(NETWORK);
            self.transports.push(Box::new(Gateway::new(job, self.size)));
        }
        let network: &mut dyn Any = &mut *self.transports[NETWORK];
        Ok(network.downcast_mut().expect("it has been put there"))
    }

    pub(crate) fn control(&self) -> ControlSegment {
        self.regions.control().clone()
    }

    /// Makes the link of a connection that we dial, or that has come to `listener`.
    pub(crate) fn reserve_connection(&mut self, listener: Option<ListenerId>) -> Result<Rank> {
        self.gateway()?;
        if let Some(id) = listener {
            let waiting = self.outside.backlog(id).ok_or(Cause::Deaf)?.open.len();
            let limit = self.settings.connection_limit;
            if self.outside.accepted.max(waiting) >= limit {
                let why = format!(
                    "it has {limit} connections, which is its limit; raise RMA_CONNECTION_LIMIT there"
                );
                return Err(Cause::Limit(why).into());
            }
        }
        let next = self.outside.latest.saturating_add(1).max(self.size);
        let peer =
            (next..MOST_RANKS).chain(self.size..next).find(|&peer| !self.links.contains(peer));
        let peer = peer.ok_or_else(|| Cause::Limit("every rank is in use".into()))?;
        self.outside.latest = peer;
        self.outside.live += 1;
        self.outside.accepted += usize::from(listener.is_some());
        self.link_or_new(peer).connection =
            Some(Box::new(Connection { listener, ..Default::default() }));
        self.plan_sweep();
        Ok(peer)
    }

    /// Ends the handshake of a connection, unless that has been given up meanwhile.
    pub(crate) fn introduce(&mut self, peer: Rank, outcome: Result<Introduction>) {
        if self.links.get(peer).is_none_or(|link| link.is_lost()) {
            return;
        }
        let adopted =
            outcome.and_then(|Introduction { carrier, socket, terms, incarnation, dialled }| {
                let connection = self.connection(peer);
                (connection.alias, connection.incarnation) = (terms.alias, incarnation);
                self.gateway()?.adopt(carrier, socket, terms, dialled)
            });
        match adopted {
            Ok(()) => self.kick(Kick::Now),
            Err(error) => self.lose(peer, error, true, Exit::Died),
        }
    }

    pub(crate) fn start_connect(&mut self, peer: Rank) -> OpId {
        let op = Op::new(Work::Connect, Some(peer), None);
        // Another thread may have closed the endpoint since the link was made.
        match self.link(peer).check_alive() {
            Ok(()) => {
                let id = self.ops.insert(op);
                self.track(peer, id);
                id
            }
            Err(error) => self.fail(op, error),
        }
    }

    pub(super) fn on_connection_open(&mut self, peer: Rank) {
        if self.connection(peer).listener.is_some() {
            return self.offer_connection(peer, false);
        }
        for id in self.ops_on(peer) {
            self.complete(id, Ok(()));
        }
    }

    /// Gives an open connection to whoever accepts next. One that `is_returned` has had its turn.
    pub(super) fn offer_connection(&mut self, peer: Rank, is_returned: bool) {
        let listener = self.connection(peer).listener.expect("it has come to one");
        let Some(backlog) = self.outside.backlog(listener) else {
            return self.release_connection(peer);
        };
        match backlog.accepts.pop_front() {
            Some(id) => self.award(id, Prize::Connection(peer)),
            None if is_returned => backlog.open.push_front(peer),
            None => backlog.open.push_back(peer),
        }
    }

    pub(crate) fn open_listener(&mut self) -> Result<ListenerId> {
        self.gateway()?;
        self.outside.listeners_opened += 1;
        let id = ListenerId(self.outside.listeners_opened);
        self.outside.listeners.insert(id, Backlog::default());
        Ok(id)
    }

    pub(crate) fn close_listener(&mut self, id: ListenerId) {
        let Backlog { open, mut accepts } = self.outside.listeners.remove(&id).unwrap_or_default();
        accepts.take_all().for_each(|accept| self.complete(accept, Err(Cause::Deaf.into())));
        open.into_iter().for_each(|peer| self.release_connection(peer));
    }

    pub(crate) fn start_accept(&mut self, listener: ListenerId) -> OpId {
        let op = Op::new(Work::Accept(listener), None, None);
        if let Err(error) = self.check_running() {
            return self.fail(op, error);
        }
        let id = self.ops.insert(op);
        let backlog = self.outside.backlog(listener).expect("its owner has asked");
        match backlog.open.pop_front() {
            Some(peer) => self.award(id, Prize::Connection(peer)),
            None => backlog.accepts.push_back(id),
        }
        id
    }

    pub(super) fn cancel_accept(&mut self, id: OpId, listener: ListenerId) {
        self.outside.backlog(listener).map(|backlog| backlog.accepts.remove(id));
        self.complete(id, Ok(()));
    }

    /// Fails the accepts, and has every connection drain.
    pub(super) fn stop_connections(&mut self, error: &Error) {
        let accepts = self.outside.listeners.iter_mut().flat_map(|(_, it)| it.accepts.take_all());
        for id in accepts.collect::<Vec<_>>() {
            self.complete(id, Err(error.clone()));
        }
        let connections = self.links.iter().filter(|(_, link)| link.connection.is_some());
        for peer in connections.map(|(peer, _)| peer).collect::<Vec<_>>() {
            self.hang_up(peer, error.clone());
            if self.connection(peer).is_given_up {
                self.hand_over_errors(peer);
            }
        }
        let unaccepted = self.outside.listeners.values_mut().flat_map(|it| it.open.drain(..));
        for peer in unaccepted.collect::<Vec<_>>() {
            self.release_connection(peer);
        }
    }
}
