//! Accepts control connections, and lets in those that prove the secret.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rma_core::error::{Result, system};
use rma_core::lane;
use rma_fork::CloseOnFork;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use super::socket::{self, FLAGS};
use super::{Greeting, Membership, Received, Record, Refusal, Socket, Unreadable};
use crate::bell::{DOOR, FIRST_STRANGER};

/// Connections that have yet to say hello, beyond one for each rank. Then the oldest is turned away.
const MOST_STRANGERS: usize = 256;
const BACKLOG: i32 = 4096;
/// Connections accepted in one go, so that a flood of them cannot hold up the engine.
const ACCEPTS_PER_TURN: usize = 64;

pub(crate) struct Door {
    membership: Membership,
    pub(crate) address: SocketAddr,
    listener: CloseOnFork,
    epoll: Arc<OwnedFd>,
    /// By their tokens, and so the oldest first.
    strangers: BTreeMap<u64, Socket>,
    next_token: u64,
    /// Closed to make room when we are out of fds, so that a caller can be told so.
    spare: Option<CloseOnFork>,
}

impl Door {
    pub(crate) fn open(membership: Membership, ip: IpAddr, epoll: &Arc<OwnedFd>) -> Result<Self> {
        let any_port = SocketAddr::new(ip, 0);
        let open = || {
            let listener = socket::open(any_port)?;
            rustix::net::bind(&listener, &any_port)?;
            rustix::net::listen(&listener, BACKLOG)?;
            epoll::add(epoll, &listener, EventData::new_u64(DOOR), EventFlags::IN)?;
            Ok(Self {
                membership,
                address: rustix::net::getsockname(&listener)?.try_into()?,
                listener,
                epoll: epoll.clone(),
                strangers: BTreeMap::new(),
                next_token: FIRST_STRANGER,
                spare: Some(socket::open(any_port)?),
            })
        };
        open().map_err(|error: Errno| system(format!("listen for peers at {ip}"), error))
    }

    pub(crate) fn fds(&self) -> usize {
        1 + self.strangers.len() + usize::from(self.spare.is_some())
    }

    pub(crate) fn accept(&mut self) {
        for _ in 0..ACCEPTS_PER_TURN {
            match self.accept_one() {
                Ok(socket) => {
                    if self.strangers.len() >= MOST_STRANGERS + self.membership.size as usize {
                        self.strangers.pop_first();
                    }
                    self.strangers.insert(self.next_token, socket);
                    self.next_token += 1;
                }
                Err(Errno::MFILE | Errno::NFILE) if self.strangers.pop_first().is_some() => {}
                Err(Errno::MFILE | Errno::NFILE) => {
                    self.spare = None;
                    let refused = self.accept_one().map(|socket| refuse(socket, Refusal::Limit));
                    self.spare = socket::open(self.address).ok();
                    if refused.is_err() {
                        return;
                    }
                }
                Err(_) => return,
            }
        }
    }

    fn accept_one(&self) -> rustix::io::Result<Socket> {
        let fd = CloseOnFork::open(|| rustix::net::accept_with(&self.listener, FLAGS))?;
        Socket::new(fd, &self.epoll, self.next_token, self.membership.timeout)
    }

    /// Hears the stranger with `token`, and returns it if it has proved to be a member.
    pub(crate) fn question(&mut self, token: u64) -> Option<(Socket, Box<Greeting>)> {
        let Membership { secret, rank, size, .. } = &self.membership;
        let verdict = match self.strangers.get_mut(&token)?.receive() {
            Received::Nothing => return None,
            Received::End(_) => Err(None),
            Received::Record(Record::Hello(hello)) if !hello.is_signed(secret, None) => {
                Err(Some(Refusal::Secret))
            }
            Received::Record(Record::Hello(hello)) => {
                let is_expected = hello.to == *rank
                    && lane::rank_of(hello.from) != *rank
                    && lane::is_member(hello.from, *size);
                is_expected.then_some(hello).ok_or(Some(Refusal::Unwelcome))
            }
            Received::Unreadable(Unreadable::Version(_)) => Err(Some(Refusal::Version)),
            Received::Record(_) | Received::Unreadable(_) => Err(Some(Refusal::Garbage)),
        };
        let socket = self.strangers.remove(&token)?;
        match verdict {
            Ok(hello) => return Some((socket, hello)),
            Err(Some(refusal)) => refuse(socket, refusal),
            Err(None) => {}
        }
        None
    }
}

fn refuse(socket: Socket, refusal: Refusal) {
    rma_core::log!(warn, from = ?socket.peer_address(), why = refusal.reason(), "refused a connection");
    socket.send(&Record::Refuse(refusal));
}
