//! Makes the links between the ranks of a job, and those of further rails.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Instant;

use rma_core::error::{Cause, Error, Result, lost};
use rma_core::handshake::{Refusal, Unreadable};
use rma_core::transport::{Event, Terms};
use rma_core::{Rank, lane};
use rma_net::Membership;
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
    ours: Membership,
    hello: Greeting,
    attempt: u32,
    /// When the dial fails. `None` once the hello is sent: its welcome takes as long as the peer is stopped.
    due: Option<Instant>,
    /// The peer dialled as we did. The lower rank's connection is kept, and the higher rank drops
    /// its own when it takes that. If we closed it before then, the peer would dial again.
    crossed: Option<Socket<Greeting>>,
}

/// Why a dial has failed.
struct Failure {
    why: String,
    /// The peer's host has answered, as it would after the end of the peer.
    may_have_left: bool,
}

impl Failure {
    fn unreachable(address: SocketAddr, error: Errno) -> Self {
        Self {
            why: why_unreachable(address, error),
            may_have_left: error == Errno::CONNREFUSED || is_hang_up(Some(error)),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { why: error.to_string(), may_have_left: false }
    }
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
        self.joining.dials.remove(&peer);
        if self.is_in_job {
            self.joining.gone.insert(peer);
        }
    }

    fn fail_dial(&mut self, peer: Rank, Failure { why, may_have_left }: Failure) {
        if lane::is_remote_lane(peer) {
            return self.lose_rail(peer, &why, may_have_left);
        }
        self.stop_joining(peer);
        let error = lost(peer, if may_have_left { why } else { self.on_path(peer, &why) });
        self.report(peer, Event::Lost { peer, error, silent: false });
    }

    pub(super) fn dial(&mut self, peer: Rank, address: SocketAddr, attempt: u32) -> Result<()> {
        let rank = lane::rank_of(peer);
        let (ours, encrypts) = self.identity_for(peer).ok_or(Cause::Closed)?;
        let hello = Greeting::signed(&ours, peer, encrypts, None);
        let hello = hello.map_err(|error| cannot_dial(rank, error))?;
        let source = self.rails[lane::number_of(peer)].interface.ip;
        let socket = Socket::for_address(address, &self.bell.epoll, peer.into(), ours.timeout);
        let is_bound = self.rails.len() > 1 && source.is_ipv4() == address.is_ipv4();
        let socket =
            socket.and_then(|it| if is_bound { it.bind(source).map(|()| it) } else { Ok(it) });
        let (socket, due) =
            (socket.map_err(|error| cannot_dial(rank, error))?, Instant::now() + ours.timeout);
        let crossed = self.joining.dials.remove(&peer).and_then(|earlier| earlier.crossed);
        self.joining
            .dials
            .insert(peer, Dial { socket, address, ours, hello, attempt, due: Some(due), crossed });
        self.bell.ring_by(due);
        self.go_on_dialling(peer);
        Ok(())
    }

    pub(super) fn go_on_dialling(&mut self, peer: Rank) {
        if let Err(error) = self.advance_dial(peer) {
            self.fail_dial(peer, error);
        }
    }

    fn advance_dial(&mut self, peer: Rank) -> Result<(), Failure> {
        let Some(dial) = self.joining.dials.get_mut(&peer) else { return Ok(()) };
        let Dial { address, hello, attempt, .. } = *dial;
        if dial.due.is_some() {
            if dial.socket.dial(address).map_err(|error| Failure::unreachable(address, error))? {
                dial.socket.watch(peer.into());
                dial.socket.send(&hello);
                dial.due = None;
            }
            return Ok(());
        }
        let why = match dial.socket.receive() {
            Received::Nothing => return Ok(()),
            Received::Record(welcome) => match welcome.check_welcome(&dial.ours, &hello) {
                Ok(()) => {
                    let dial = self.joining.dials.remove(&peer).expect("it was there just now");
                    let terms = Greeting::terms(&dial.ours, &hello, &welcome, true);
                    return Ok(self.add_link(
                        dial.socket.into_fd(),
                        Terms { peer, ..terms },
                        true,
                    )?);
                }
                Err(Some(refusal)) => {
                    format!("{address} refused the connection: {}", refusal.reason())
                }
                Err(None) => why_unreadable(address, Unreadable::Garbage),
            },
            Received::Unreadable(why) => why_unreadable(address, why),
            Received::End(Some(error)) if !is_hang_up(Some(error)) => {
                return Err(Failure {
                    why: why_silent(self.membership.timeout, error),
                    may_have_left: false,
                });
            }
            // A peer that has gone will refuse the next dial.
            Received::End(_) if attempt < MOST_DIALS => {
                return Ok(self.dial(peer, address, attempt + 1)?);
            }
            Received::End(_) => format!("{address} keeps hanging up during the handshake"),
        };
        Err(Failure { why, may_have_left: true })
    }

    pub(super) fn end_overdue_dials(&mut self) {
        let now = Instant::now();
        for peer in self.joining.dials.keys().copied().collect::<Vec<_>>() {
            self.go_on_dialling(peer);
            match self.joining.dials.get(&peer).and_then(|dial| Some((dial.due?, dial.address))) {
                Some((due, _)) if due > now => self.bell.ring_by(due),
                Some((_, address)) => {
                    self.fail_dial(peer, Failure::unreachable(address, Errno::TIMEDOUT))
                }
                None => {}
            }
        }
    }

    /// Reads from a stranger at the door, and welcomes it if it is a rank or a rail that we have no link to.
    pub(super) fn question(&mut self, token: u64) {
        let Some((socket, hello)) = self.door.question(token, |hello, _| Ok(hello)) else { return };
        let (peer, identity) =
            (hello.from, self.identity_for(hello.from).ok_or(Refusal::Unwelcome));
        let (ours, encrypts) = match identity.and_then(|it| hello.check_hello(&it.0).map(|_| it)) {
            Ok(identity) => identity,
            Err(refusal) => return socket.refuse(refusal),
        };
        let first = self.links.get(lane::rank_of(peer));
        let is_invited = first.is_none_or(|first| !first.is_dialler && first.failure.is_none());
        if self.links.contains(peer) || self.joining.gone.contains(&peer) || !is_invited {
            return socket.send(&Greeting::refusal(Refusal::Unwelcome));
        } else if let Some(dial) = self.joining.dials.get_mut(&peer).filter(|_| ours.rank < peer) {
            socket.unwatch();
            dial.crossed = Some(socket);
            return;
        }
        let Ok(welcome) = Greeting::signed(&ours, peer, encrypts, Some(&hello)) else {
            return socket.send(&Greeting::refusal(Refusal::Limit));
        };
        socket.send(&welcome);
        self.joining.dials.remove(&peer);
        let terms = Greeting::terms(&ours, &hello, &welcome, false);
        if let Err(error) = self.add_link(socket.into_fd(), terms, false) {
            self.fail_dial(peer, error.into());
        }
    }
}
