//! The counts of calls and of bytes that each link keeps, and who is at the other end of a connection.

use std::fmt;
use std::mem::take;
use std::net::SocketAddr;

use rma_core::transport::{Direction, Moved};
use rma_core::{Rank, wire};

use super::{Base, LinkId};

/// The owner of a region cannot see RDMA, so a connection tells it of its transfers once they add up to this.
const WORTH_A_REPORT: u64 = 64 << 10;

/// The other end of a connection, from [`Peer::address`](crate::Peer::address).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PeerAddress {
    /// The far end of the TCP connection, which is that of the NAT or proxy if there is one.
    Socket(SocketAddr),
    /// The id of a process on this host that shares memory with us. It is zero if our PID namespace hides that process.
    Process(u32),
}

impl fmt::Display for PeerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(address) => address.fmt(f),
            Self::Process(id) => write!(f, "process {id}"),
        }
    }
}

/// Counts of [calls](crate::service), from [`Peer::calls`](crate::Peer::calls) and [`Stats::calls`](crate::Stats::calls).
/// A stream of replies is one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallCounts {
    pub(crate) made: u64,
    pub(crate) made_errors: u64,
    pub(crate) served: u64,
    pub(crate) served_errors: u64,
}

impl CallCounts {
    /// The calls that this side has started.
    pub fn made(&self) -> u64 {
        self.made
    }

    /// Those of them that have returned an error. A reply that holds an error of the service's own is none.
    pub fn made_errors(&self) -> u64 {
        self.made_errors
    }

    /// The calls that have ended at this side's servers, in any way.
    pub fn served(&self) -> u64 {
        self.served
    }

    /// Those of them that ended without their reply: refused, cancelled, expired, unreadable, too large or failed.
    pub fn served_errors(&self) -> u64 {
        self.served_errors
    }
}

/// The bytes that have passed a connection, from [`Peer::bytes`](crate::Peer::bytes) and
/// [`Stats::connection_bytes`](crate::Stats::connection_bytes).
///
/// They are those of every kind of operation, whichever side has started it, with some tens of bytes of header for
/// each. Only the peer can see its RDMA, so those bytes count as it reports them, which is after each 64 KiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByteCounts(pub(super) Moved);

impl ByteCounts {
    /// The bytes that have gone to the peer, such as those of its gets.
    pub fn sent(&self) -> u64 {
        self.0.sent
    }

    /// The bytes that have come from the peer.
    pub fn received(&self) -> u64 {
        self.0.received
    }

    fn add(&mut self, Moved { sent, received }: Moved) {
        self.0.sent = self.0.sent.wrapping_add(sent);
        self.0.received = self.0.received.wrapping_add(received);
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub(crate) calls: CallCounts,
    pub(crate) bytes: ByteCounts,
}

impl Counts {
    fn add(&mut self, Self { calls, bytes }: Self) {
        self.calls.made += calls.made;
        self.calls.made_errors += calls.made_errors;
        self.calls.served += calls.served;
        self.calls.served_errors += calls.served_errors;
        self.bytes.add(bytes.0);
    }

    #[inline(always)]
    pub(crate) fn on_sent(&mut self, len: usize) {
        self.bytes.add(Moved { sent: len as u64, received: 0 });
    }

    #[inline(always)]
    pub(crate) fn on_received(&mut self, len: usize) {
        self.bytes.add(Moved { sent: 0, received: len as u64 });
    }
}

/// The counts of one link at one moment.
#[cfg_attr(not(feature = "metrics"), allow(dead_code, reason = "only the export reads them all"))]
pub(crate) struct Reading {
    pub(crate) peer: Rank,
    pub(crate) address: Option<PeerAddress>,
    pub(crate) counts: Counts,
}

/// What is left of the links that have been forgotten.
#[derive(Default)]
pub(crate) struct Forgotten {
    total: Counts,
    /// Their last readings, if somebody collects those.
    pub(crate) readings: Option<Vec<Reading>>,
}

impl Base {
    /// Brings the counts of a link up to date. A rank's have no bytes, since mapped accesses never come here.
    pub(crate) fn read_counts(&mut self, id: LinkId) -> Reading {
        let mut bytes = self.links[id].counts.bytes;
        self.links.for_each_channel(id, |channel| bytes.add(channel.take_moved()));
        let link = &mut self.links[id];
        link.counts.bytes = bytes;
        let bytes = link.connection.as_ref().map(|_| link.counts.bytes).unwrap_or_default();
        let address = link.connection.as_ref().and_then(|it| it.address);
        Reading { peer: link.peer, address, counts: Counts { bytes, ..link.counts } }
    }

    pub(crate) fn read_all_counts(&mut self) -> impl Iterator<Item = Reading> {
        (0..self.links.table.capacity()).filter_map(|index| {
            let peer = self.links.table.get(index)?.peer;
            Some(self.read_counts(self.id(peer)))
        })
    }

    pub(crate) fn total_counts(&mut self) -> Counts {
        let mut total = self.forgotten.total;
        self.read_all_counts().for_each(|reading| total.add(reading.counts));
        total
    }

    /// Keeps the counts of a link that is about to be forgotten.
    pub(super) fn keep_counts(&mut self, id: LinkId) {
        let last = self.read_counts(id);
        self.forgotten.total.add(last.counts);
        if let Some(readings) = &mut self.forgotten.readings {
            readings.push(last);
        }
    }

    /// Counts a transfer that we have posted by RDMA, and tells a connection of it.
    pub(crate) fn count_rdma(&mut self, id: LinkId, direction: Direction, len: usize) {
        let link = &mut self.links[id];
        let Some(connection) = link.connection.as_mut() else { return };
        let moved = match direction {
            Direction::Write => Moved { sent: len as u64, received: 0 },
            Direction::Read => Moved { sent: 0, received: len as u64 },
        };
        link.counts.bytes.add(moved);
        connection.unreported.add(moved);
        if connection.unreported.sent() + connection.unreported.received() >= WORTH_A_REPORT {
            self.report_rdma(id);
        }
    }

    pub(crate) fn report_rdma(&mut self, id: LinkId) {
        let (peer, connection) = (self.links[id].peer, self.links[id].connection.as_mut());
        let moved = connection.map(|it| take(&mut it.unreported).0).unwrap_or_default();
        if moved != Moved::default() {
            self.post(peer, wire::Moved { written: moved.sent, read: moved.received });
        }
    }

    /// A peer whose every byte we apply has nothing to report, so it is not believed.
    pub(crate) fn on_moved(&mut self, peer: Rank, wire::Moved { written, read }: wire::Moved) {
        let id = self.id(peer);
        if !self.links.ends_all_access(id) {
            self.links[id].counts.bytes.add(Moved { sent: read, received: written });
        }
    }
}
