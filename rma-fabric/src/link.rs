//! What the transport keeps for each peer in use.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use rma_core::Rank;
use rma_core::error::Error;

use crate::control::{Counts, Membership, Record, Socket};
use crate::ofi::Address;
use crate::transport::{Path, Round};

pub(crate) enum Phase {
    /// The control connection is being made.
    Dialling(SocketAddr),
    /// Our hello awaits its welcome. That takes as long as the peer is stopped.
    Greeted(SocketAddr),
    /// It is from outside the job, has proved itself, and has yet to say hello.
    Adopted,
    Joined,
    /// The peer is lost, and the engine is told once its last messages have come.
    Ending(Error),
    /// We have cut it off, and one of us has yet to show that it has all the messages of the other.
    Leaving,
    Gone,
}

/// How we address a peer on the fabric.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub(crate) address: Address,
    pub(crate) token: u64,
}

/// Messages that the peer has sent are overdue.
pub(crate) struct Audit {
    pub(crate) awaited: u64,
    /// The link's [`life`](Link::life) at the last ping, and how many pings there have been since that rose.
    pub(crate) seen: u64,
    pub(crate) rounds: u32,
}

pub(crate) struct Link {
    pub(crate) phase: Phase,
    /// The number by which the peer knows us, and the secret that both sign with.
    pub(crate) alias: Rank,
    pub(crate) secret: [u8; 32],
    pub(crate) socket: Option<Socket>,
    /// The peer dialled as we did. The lower rank's connection is kept, and the higher rank drops
    /// its own when it takes that; closed by us before then, it would look like our death.
    pub(crate) crossed: Option<Socket>,
    /// Messages from the peer bear this.
    pub(crate) token: u64,
    pub(crate) route: Option<Route>,
    /// One for each rail that both sides have, or none if that is only the first.
    pub(crate) paths: Vec<Path>,
    /// The host of a rank or of its lane, while the link is among that host's.
    pub(crate) host: Option<IpAddr>,
    /// Each side opens with an empty message, the dialler first, so the provider connects one way only.
    pub(crate) owes_probe: bool,
    /// A message has come, and the engine knows of the link.
    pub(crate) is_open: bool,
    pub(crate) dials: u32,
    /// We have dialled it from outside any job.
    pub(crate) is_server: bool,
    pub(crate) sent: u64,
    /// How many of those the peer has been told of.
    pub(crate) told: u64,
    pub(crate) received: u64,
    /// The transfers that have succeeded: ours, and those that the peer has told of.
    pub(crate) transfers: u64,
    pub(crate) their_transfers: u64,
    /// How many messages its `Bye` says that it has sent.
    pub(crate) last_count: Option<u64>,
    /// It has all our messages, or is dead.
    pub(crate) has_hung_up: bool,
    /// Operations that the provider has, and the bytes of those that are transfers.
    pub(crate) posts: usize,
    pub(crate) bytes: usize,
    pub(crate) reads: Round,
    pub(crate) audit: Option<Audit>,
    pub(crate) awaits_pong: bool,
    /// When the phase runs out, or the audit takes its next step.
    pub(crate) due: Option<Instant>,
    /// The time for parting has run out, with this many messages received.
    pub(crate) overdue_at: Option<u64>,
    /// When the control connection was last read for the sake of a transfer.
    pub(crate) checked: Instant,
}

impl Link {
    /// It is gone until it is given a socket.
    pub(crate) fn new(token: u64, membership: &Membership) -> Self {
        Self {
            alias: membership.rank,
            secret: membership.secret,
            phase: Phase::Gone,
            socket: None,
            crossed: None,
            token,
            route: None,
            paths: Vec::new(),
            host: None,
            owes_probe: false,
            is_open: false,
            dials: 0,
            is_server: false,
            sent: 0,
            told: 0,
            received: 0,
            transfers: 0,
            their_transfers: 0,
            last_count: None,
            has_hung_up: false,
            posts: 0,
            bytes: 0,
            reads: Round::default(),
            audit: None,
            awaits_pong: false,
            due: None,
            overdue_at: None,
            checked: Instant::now(),
        }
    }

    /// Says how many messages we have sent, and how many transfers we have made.
    pub(crate) fn tell(&mut self, record: fn(Counts) -> Record) {
        self.told = self.sent;
        let counts = Counts { sent: self.sent, transfers: self.transfers };
        self.socket.iter().for_each(|socket| socket.send(&record(counts)));
    }

    /// It changes whenever the fabric is known to have carried something from the peer. The completion
    /// of a send shows nothing, since it means only that the provider has copied the message.
    pub(crate) fn life(&self) -> u64 {
        (self.received + self.transfers).wrapping_add(self.their_transfers)
    }

    /// Whether the engine has no more interest in it.
    pub(crate) fn is_cut(&self) -> bool {
        matches!(self.phase, Phase::Leaving | Phase::Gone)
    }
}
