//! Makes the links between the ranks of a job.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Instant;

use rma_core::Rank;
use rma_core::error::{Result, lost};
use rma_core::handshake::{Refusal, Unreadable};
use rma_core::transport::Event;
use rma_net::socket::{
    MOST_DIALS, Received, Record, Socket, cannot_dial, is_hang_up, why_silent, why_unreachable,
    why_unreadable,
};
use rustix::io::Errno;

use super::TcpTransport;
use crate::hello::Greeting;

#[derive(Default)]
pub(super) struct Joining {
    pub(super) encrypts: bool,
    dials: BTreeMap<Rank, Dial>,
    /// The ranks that have been cut off, and may not connect again.
    gone: BTreeSet<Rank>,
}

struct Dial {
    socket: Socket<Greeting>,
    address: SocketAddr,
    hello: Greeting,
    attempt: u32,
    /// When the dial fails. `None` once the hello is sent: its welcome takes as long as the peer is stopped.
    due: Option<Instant>,
    /// The peer dialled as we did. The lower rank's connection is kept, and the higher rank drops
    /// its own when it takes that. If we closed it before then, the peer would dial again.
    crossed: Option<Socket<Greeting>>,
}

impl Joining {
    pub(super) fn fds(&self) -> usize {
        self.dials.values().map(|dial| 1 + usize::from(dial.crossed.is_some())).sum()
    }
}

impl TcpTransport {
    pub(super) fn is_known(&self, peer: Rank) -> bool {
        self.links.contains(peer)
            || self.joining.dials.contains_key(&peer)
            || self.joining.gone.contains(&peer)
    }

    pub(super) fn stop_joining(&mut self, peer: Rank) {
        if self.door.is_some() {
            self.joining.dials.remove(&peer);
            self.joining.gone.insert(peer);
        }
    }

    fn fail_dial(&mut self, peer: Rank, error: rma_core::error::Error) {
        self.stop_joining(peer);
        self.report(peer, Event::Lost { peer, error, silent: false });
    }

    pub(super) fn dial(&mut self, peer: Rank, address: SocketAddr, attempt: u32) -> Result<()> {
        let (ours, epoll) = (&self.membership, &self.bell.epoll);
        let hello = Greeting::signed(ours, peer, self.joining.encrypts, None);
        let hello = hello.map_err(|error| cannot_dial(peer, error))?;
        let socket = Socket::for_address(address, epoll, peer.into(), ours.timeout);
        let (socket, due) =
            (socket.map_err(|error| cannot_dial(peer, error))?, Instant::now() + ours.timeout);
        let crossed = self.joining.dials.remove(&peer).and_then(|earlier| earlier.crossed);
        self.joining
            .dials
            .insert(peer, Dial { socket, address, hello, attempt, due: Some(due), crossed });
        self.bell.ring_by(due);
        self.go_on_dialling(peer);
        Ok(())
    }

    pub(super) fn go_on_dialling(&mut self, peer: Rank) {
        if let Err(error) = self.advance_dial(peer) {
            self.fail_dial(peer, error);
        }
    }

    fn advance_dial(&mut self, peer: Rank) -> Result<()> {
        let Some(dial) = self.joining.dials.get_mut(&peer) else { return Ok(()) };
        let Dial { address, hello, attempt, .. } = *dial;
        if dial.due.is_some() {
            if dial
                .socket
                .dial(address)
                .map_err(|error| lost(peer, why_unreachable(address, error)))?
            {
                dial.socket.watch(peer.into());
                dial.socket.send(&hello);
                dial.due = None;
            }
            return Ok(());
        }
        let why = match dial.socket.receive() {
            Received::Nothing => return Ok(()),
            Received::Record(welcome) => match welcome.check_welcome(&self.membership, &hello) {
                Ok(()) => {
                    let dial = self.joining.dials.remove(&peer).expect("it was there just now");
                    let terms = Greeting::terms(&self.membership, &hello, &welcome);
                    return self.add_link(dial.socket.into_fd(), terms, true);
                }
                Err(Some(refusal)) => {
                    format!("{address} refused the connection: {}", refusal.reason())
                }
                Err(None) => why_unreadable(address, Unreadable::Garbage),
            },
            Received::Unreadable(why) => why_unreadable(address, why),
            Received::End(Some(error)) if !is_hang_up(Some(error)) => {
                why_silent(self.membership.timeout, error)
            }
            // A peer that has gone will refuse the next dial.
            Received::End(_) if attempt < MOST_DIALS => {
                return self.dial(peer, address, attempt + 1);
            }
            Received::End(_) => format!("{address} keeps hanging up during the handshake"),
        };
        Err(lost(peer, why))
    }

    pub(super) fn end_overdue_dials(&mut self) {
        let now = Instant::now();
        for peer in self.joining.dials.keys().copied().collect::<Vec<_>>() {
            self.go_on_dialling(peer);
            match self.joining.dials.get(&peer).and_then(|dial| Some((dial.due?, dial.address))) {
                Some((due, _)) if due > now => self.bell.ring_by(due),
                Some((_, address)) => {
                    self.fail_dial(peer, lost(peer, why_unreachable(address, Errno::TIMEDOUT)))
                }
                None => {}
            }
        }
    }

    /// Reads from a stranger at the door, and welcomes it if it is a rank that we have no link to.
    pub(super) fn question(&mut self, token: u64) {
        let heard = self.door.as_mut().and_then(|door| door.question(token, Greeting::check_hello));
        let Some((socket, hello)) = heard else { return };
        let (ours, peer) = (&self.membership, hello.from);
        if self.links.contains(peer) || self.joining.gone.contains(&peer) {
            return socket.send(&Greeting::refusal(Refusal::Unwelcome));
        } else if let Some(dial) = self.joining.dials.get_mut(&peer).filter(|_| ours.rank < peer) {
            socket.unwatch();
            dial.crossed = Some(socket);
            return;
        }
        let Ok(welcome) = Greeting::signed(ours, peer, self.joining.encrypts, Some(&hello)) else {
            return socket.send(&Greeting::refusal(Refusal::Limit));
        };
        socket.send(&welcome);
        self.joining.dials.remove(&peer);
        if let Err(error) =
            self.add_link(socket.into_fd(), Greeting::terms(ours, &hello, &welcome), false)
        {
            self.fail_dial(peer, error);
        }
    }
}
