//! The port at which a rank takes connections from the other ranks of its job.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rma_core::error::{Cause, Result, system};
use rma_core::handshake::{Refusal, Unreadable};
use rma_core::{Rank, lane};
use rma_fork::CloseOnFork;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use crate::bell::{Bell, DOOR, FIRST_STRANGER};
use crate::socket::{self, FLAGS, Received, Record, Socket};

/// Connections that have yet to say hello, beyond one for each rank. Then the oldest is turned away.
const MOST_STRANGERS: usize = 256;
/// Connections accepted in one go, so that a flood of them cannot hold up the engine.
const ACCEPTS_PER_TURN: usize = 64;

/// Who an endpoint is, in which job.
#[derive(Clone)]
pub struct Membership {
    pub secret: [u8; 32],
    pub rank: Rank,
    pub size: Rank,
    /// How long a peer's host may be silent before the peer is lost.
    pub timeout: Duration,
}

impl Membership {
    /// The membership of a transport that has only connections from outside any job.
    pub fn none(timeout: Duration) -> Self {
        Self { secret: [0; 32], rank: 0, size: 1, timeout }
    }

    /// Checks that a hello is meant for this rank, and comes from another rank of the job or from a lane of one.
    pub fn check_hello(&self, from: Rank, to: Rank) -> Result<(), Refusal> {
        let is_other = lane::rank_of(from) != self.rank && lane::is_member(from, self.size);
        (to == self.rank && is_other).then_some(()).ok_or(Refusal::Unwelcome)
    }
}

/// Until it has proved the secret, a caller is a *stranger*: it gets room for one record, and the peer timeout.
pub struct Door<R> {
    membership: Membership,
    /// One for each rail, with its address.
    listeners: Vec<(CloseOnFork, SocketAddr)>,
    epoll: Arc<OwnedFd>,
    /// The strangers and their deadlines, by their tokens and so the oldest first.
    strangers: BTreeMap<u64, (Socket<R>, Instant)>,
    next_token: u64,
    /// Closed to make room when we are out of fds, so that a caller can be told so.
    spare: Option<CloseOnFork>,
}

impl<R: Record> Door<R> {
    /// A door that has yet to [`listen`](Self::listen).
    pub fn new(membership: Membership, bell: &Bell) -> Self {
        let (listeners, strangers, epoll) = (Vec::new(), BTreeMap::new(), bell.epoll.clone());
        Self { membership, listeners, epoll, strangers, next_token: FIRST_STRANGER, spare: None }
    }

    /// Listens at the first free one of `ports`. Port 0 is any.
    pub fn listen(&mut self, ip: IpAddr, ports: RangeInclusive<u16>) -> Result<SocketAddr> {
        let mut tries = ports.clone().map(|port| socket::listen(SocketAddr::new(ip, port)));
        let listener = tries.find(|tried| !matches!(tried, Err(Errno::ADDRINUSE)));
        let listener = listener.ok_or_else(|| {
            let (first, last) = ports.into_inner();
            Cause::Limit(format!(
                "every port from {first} to {last} is in use at {ip}; RMA_PORTS needs one for each rank of a host"
            ))
        })?;
        let open = || {
            let (listener, address) = listener?;
            epoll::add(&self.epoll, &listener, EventData::new_u64(DOOR), EventFlags::IN)?;
            self.spare = Some(socket::open(address)?);
            self.listeners.push((listener, address));
            Ok(address)
        };
        open().map_err(|error: Errno| system(format!("listen for peers at {ip}"), error))
    }

    pub fn fds(&self) -> usize {
        self.listeners.len() + self.strangers.len() + usize::from(self.spare.is_some())
    }

    pub fn accept(&mut self, bell: &mut Bell) {
        for _ in 0..ACCEPTS_PER_TURN {
            match self.accept_one() {
                Ok(socket) => {
                    if self.strangers.len() >= MOST_STRANGERS + self.membership.size as usize {
                        self.strangers.pop_first();
                    }
                    let due = Instant::now() + self.membership.timeout;
                    self.strangers.insert(self.next_token, (socket, due));
                    self.next_token += 1;
                    bell.ring_by(due);
                }
                Err(Errno::MFILE | Errno::NFILE) if self.strangers.pop_first().is_some() => {}
                Err(Errno::MFILE | Errno::NFILE) => {
                    self.spare = None;
                    let refused = self.accept_one().map(|socket| socket.refuse(Refusal::Limit));
                    self.spare = socket::open(self.listeners[0].1).ok();
                    if refused.is_err() {
                        return;
                    }
                }
                Err(_) => return,
            }
        }
    }

    fn accept_one(&self) -> rustix::io::Result<Socket<R>> {
        let accept = |(listener, _): &(_, _)| {
            CloseOnFork::open(|| rustix::net::accept_with(listener, FLAGS))
        };
        let mut tries = self.listeners.iter().map(accept);
        let fd =
            tries.find(|tried| !matches!(tried, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))?;
        Socket::new(fd, &self.epoll, self.next_token, self.membership.timeout)
    }

    /// Hangs up on the strangers whose time has run out. A rank that was only slow dials again.
    pub fn run_timers(&mut self, bell: &mut Bell) {
        let now = Instant::now();
        while let Some(oldest) = self.strangers.first_entry() {
            match oldest.get().1 {
                due if due > now => return bell.ring_by(due),
                _ => drop(oldest.remove()),
            }
        }
    }

    /// Reads from the stranger with `token`, and returns its socket if `admit` accepts its first record.
    pub fn question<T>(
        &mut self,
        token: u64,
        admit: impl FnOnce(R, &Membership) -> Result<T, Refusal>,
    ) -> Option<(Socket<R>, T)> {
        let verdict = match self.strangers.get_mut(&token)?.0.receive() {
            Received::Nothing => return None,
            Received::End(_) => None,
            Received::Record(record) => Some(admit(record, &self.membership)),
            Received::Unreadable(Unreadable::Version(_)) => Some(Err(Refusal::Version)),
            Received::Unreadable(Unreadable::Garbage) => Some(Err(Refusal::Garbage)),
        };
        let (socket, _) = self.strangers.remove(&token)?;
        match verdict? {
            Ok(hello) => Some((socket, hello)),
            Err(refusal) => {
                socket.refuse(refusal);
                None
            }
        }
    }
}
