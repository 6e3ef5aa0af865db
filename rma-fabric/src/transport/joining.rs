//! Makes links, and reads their control connections.

use std::net::SocketAddr;
use std::sync::Once;

use rma_core::Rank;
use rma_core::error::Result;
use rma_net::socket::{
    MOST_DIALS, WRONG_INTERFACE, cannot_dial, is_hang_up, why_unreachable, why_unreadable,
};
use rustix::io::Errno;

use super::FabricTransport;
use crate::control::{Greeting, Received, Record, Refusal, Socket, Unreadable};
use crate::link::{Phase, Route};
use crate::ofi::Kind;

/// Records read in one go, so that a flood of them cannot hold up the engine.
const RECORDS_PER_TURN: usize = 16;
/// The peers from which rxm's buffers for each connection are worth a warning.
const CROWD: usize = 256;

pub(super) fn new_token() -> std::io::Result<u64> {
    Ok(getrandom::u64()?)
}

impl FabricTransport {
    pub(super) fn dial(&mut self, peer: Rank, address: SocketAddr) -> Result<()> {
        let token = new_token().map_err(|error| cannot_dial(peer, error))?;
        let timeout = self.membership.timeout;
        let socket = Socket::for_address(address, &self.bell.epoll, peer.into(), timeout);
        let socket = socket.map_err(|error| cannot_dial(peer, error))?;
        let link = self.link_or_new(peer, token);
        (link.phase, link.socket, link.dials) =
            (Phase::Dialling(address), Some(socket), link.dials + 1);
        self.set_timer(peer, timeout);
        self.go_on_dialling(peer, address);
        Ok(())
    }

    /// Tries again if our hello has been hung up on. A peer that has gone will refuse the next.
    fn redial(&mut self, peer: Rank, error: Option<Errno>) -> bool {
        let link = self.link(peer);
        match link.phase {
            Phase::Greeted(address) if is_hang_up(error) => {
                link.dials < MOST_DIALS && self.dial(peer, address).is_ok()
            }
            _ => false,
        }
    }

    fn go_on_dialling(&mut self, peer: Rank, address: SocketAddr) {
        let link = self.links.get_mut(peer).expect("the peer has a link");
        let Some(socket) = &link.socket else { return };
        match socket.dial(address) {
            Ok(false) => {}
            Ok(true) => {
                socket.watch(peer.into());
                self.say_hello(peer, address);
            }
            Err(error) => self.fail(peer, why_unreachable(address, error)),
        }
    }

    pub(super) fn say_hello(&mut self, peer: Rank, address: SocketAddr) {
        self.greet(peer, Record::Hello, None);
        let link = self.link(peer);
        (link.phase, link.due) = (Phase::Greeted(address), None);
    }

    fn greet(&self, peer: Rank, record: fn(Box<Greeting>) -> Record, answers: Option<u64>) {
        let link = self.links.get(peer).expect("the peer has a link");
        let record =
            record(self.greeting.signed([link.alias, peer], link.token, &link.secret, answers));
        link.socket.iter().for_each(|socket| socket.send(&record));
    }

    pub(super) fn on_dial_overdue(&mut self, peer: Rank, address: SocketAddr) {
        self.go_on_dialling(peer, address);
        if matches!(self.link(peer).phase, Phase::Dialling(_)) {
            self.fail(peer, why_unreachable(address, Errno::TIMEDOUT));
        }
    }

    /// A member has dialled us.
    pub(super) fn on_hello(&mut self, socket: Socket, hello: &Greeting) {
        let (peer, rank) = (hello.from, self.membership.rank);
        let token = match self.links.get_mut(peer) {
            None => new_token().map_err(|_| Refusal::Limit),
            Some(link) if matches!(link.phase, Phase::Dialling(_) | Phase::Greeted(_)) => {
                if rank < peer {
                    socket.unwatch();
                    link.crossed = Some(socket);
                    return;
                }
                Ok(link.token)
            }
            Some(_) => Err(Refusal::Unwelcome),
        };
        let token = match token {
            Ok(token) => token,
            Err(refusal) => return socket.send(&Record::Refuse(refusal)),
        };
        socket.watch(peer.into());
        self.link_or_new(peer, token).socket = Some(socket);
        self.welcome(peer, hello);
    }

    fn welcome(&mut self, peer: Rank, hello: &Greeting) {
        self.greet(peer, Record::Welcome, Some(hello.token));
        self.link(peer).phase = Phase::Joined;
        self.join(peer, hello);
    }

    fn join(&mut self, peer: Rank, theirs: &Greeting) {
        let (ours, provider) = (self.greeting.provider(), theirs.provider());
        if (&ours, self.greeting.protocol) != (&provider, theirs.protocol) {
            return self.fail(
                peer,
                format!(
                    "it uses {provider} {:?} and this rank {ours} {:?} (protocol, version, address format); \
                     give all ranks the same libfabric, RMA_PROVIDER and kind of RMA_INTERFACE",
                    theirs.protocol, self.greeting.protocol
                ),
            );
        }
        let Some(address) = self.port().insert(theirs.name) else {
            return self
                .fail(peer, format!("{ours} does not accept its address; {WRONG_INTERFACE}"));
        };
        self.port().on_joined();
        self.family.note_door(peer, theirs.door());
        let link = self.link(peer);
        (link.phase, link.crossed) = (Phase::Joined, None);
        link.route = Some(Route { address, token: theirs.token });
        self.is_in_use = true;
        self.join_host(peer);
        self.offer_rails(peer, theirs.token);
        self.warn_of_crowd();
        self.audit(peer, 1);
    }

    /// rxm reads its settings from the environment, which a library cannot safely change.
    fn warn_of_crowd(&mut self) {
        static WARNED: Once = Once::new();
        let is_set = || std::env::var_os("FI_OFI_RXM_USE_SRX").is_some();
        if self.peers.len() >= CROWD && self.rails().kind() == Kind::Verbs && !is_set() {
            WARNED.call_once(|| rma_core::alert!(
                "rma: this process has {CROWD} peers over verbs, for each of which libfabric pins 2 MiB; set \
                 FI_OFI_RXM_USE_SRX=1, and FI_UNIVERSE_SIZE to the number of peers if that is above 1024"
            ));
        }
    }

    pub(super) fn read_socket(&mut self, peer: Rank) {
        for _ in 0..RECORDS_PER_TURN {
            let link = self.link(peer);
            if let Phase::Dialling(address) = link.phase {
                return self.go_on_dialling(peer, address);
            }
            match link.socket.as_mut().map_or(Received::Nothing, Socket::receive) {
                Received::Nothing => return,
                Received::End(error) => {
                    if !self.redial(peer, error) {
                        self.on_hang_up(peer, error);
                    }
                    return;
                }
                Received::Record(Record::Bye(counts)) => return self.on_bye(peer, counts.sent),
                Received::Record(record) => self.on_record(peer, record),
                Received::Unreadable(why) => self.fail_as_stranger(peer, why),
            }
        }
    }

    fn on_record(&mut self, peer: Rank, record: Record) {
        let link = self.links.get_mut(peer).expect("the peer has a link");
        match (&link.phase, record) {
            (Phase::Greeted(_), Record::Welcome(welcome))
                if welcome.from == peer && welcome.is_signed(&link.secret, Some(link.token)) =>
            {
                link.owes_probe = true;
                self.retry_later(peer);
                self.join(peer, &welcome);
            }
            (Phase::Adopted, Record::Hello(hello))
                if hello.from == peer && hello.is_signed(&link.secret, None) =>
            {
                self.welcome(peer, &hello)
            }
            (Phase::Greeted(address), Record::Refuse(refusal)) => {
                let why = format!("{address} refused the connection: {}", refusal.reason());
                self.fail(peer, why);
            }
            (Phase::Joined, Record::Rail(rail))
                if rail.is_signed(&link.secret, Some(link.token)) =>
            {
                self.on_rail(peer, &rail)
            }
            (Phase::Joined, Record::Ping(counts)) => self.on_ping(peer, counts),
            (Phase::Joined, Record::Pong(counts)) if link.awaits_pong => self.on_pong(peer, counts),
            _ => self.fail_as_stranger(peer, Unreadable::Garbage),
        }
    }

    fn fail_as_stranger(&mut self, peer: Rank, why: Unreadable) {
        let why = match self.link(peer).phase {
            Phase::Greeted(address) => why_unreadable(address, why),
            _ => "it broke the protocol on its control connection".into(),
        };
        self.fail(peer, why);
    }
}
