//! Where connections begin: listening, dialling, and checking who is there.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rma_core::Rank;
use rma_core::board::{self, Board};
use rma_core::error::{Result, system};
use rma_fork::CloseOnFork;
use rustix::event::EventfdFlags;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::channel::{Incoming, Outgoing};
use crate::packet::{HELLO, Packet, Received, Refusal, Socket};
use crate::segment::SharedWords;

/// Epoll tokens. A link's token is its peer's rank.
pub(crate) const DOOR: u64 = u64::MAX;
pub(crate) const BELL: u64 = u64::MAX - 1;

/// Connections that have yet to say hello. Beyond this many, the oldest is turned away.
const MOST_STRANGERS: usize = 256;
/// Connections accepted in one go. A flood of them cannot hold up the engine for longer, and a peer
/// that has dialled is among them, as whoever looks for its hello after its death relies on.
const BACKLOG: i32 = 4096;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Who an endpoint is, in which job.
#[derive(Clone)]
pub struct Identity {
    /// Random, and visible to the whole host in the names of the job's sockets.
    pub job: u128,
    pub secret: [u8; 32],
    pub rank: Rank,
    pub size: Rank,
}

impl Identity {
    pub(crate) fn address(&self, rank: Rank) -> SocketAddrUnix {
        SocketAddrUnix::new_abstract_name(format!("rma-{:032x}-{rank}", self.job).as_bytes())
            .expect("the name is short")
    }
}

/// A peer's hello, checked and mapped.
pub(crate) struct Hello {
    pub(crate) rank: Rank,
    pub(crate) incoming: Incoming,
    pub(crate) board: Board,
    pub(crate) eventfd: OwnedFd,
}

/// What a hello says: the secret, and the number by which its receiver knows its sender.
#[derive(Clone, Copy)]
pub(crate) struct Pass {
    pub(crate) secret: [u8; 32],
    pub(crate) rank: Rank,
}

pub(crate) struct Door {
    identity: Identity,
    board: Board,
    pub(crate) epoll: Arc<OwnedFd>,
    /// Peers ring our doorbell by writing to this.
    pub(crate) eventfd: OwnedFd,
    /// Absent if there is no other rank.
    listener: Option<Socket>,
    strangers: VecDeque<Socket>,
    /// Closed to make room when we are out of fds, so that a caller can be told so.
    spare: Option<CloseOnFork>,
}

pub(crate) fn new_socket() -> rustix::io::Result<CloseOnFork> {
    CloseOnFork::open(|| {
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
    })
}

impl Door {
    pub(crate) fn fds(&self) -> usize {
        2 + self.strangers.len()
            + usize::from(self.listener.is_some())
            + usize::from(self.spare.is_some())
    }

    pub(crate) fn open(identity: Identity, board: Board) -> Result<Self> {
        let open = || {
            let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
            let eventfd =
                rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            epoll::add(&epoll, &eventfd, EventData::new_u64(BELL), EventFlags::IN)?;
            let listen = || {
                let listener = new_socket()?;
                rustix::net::bind(&listener, &identity.address(identity.rank))?;
                rustix::net::listen(&listener, BACKLOG)?;
                Socket::new(listener, &epoll, DOOR)
            };
            let listener = (identity.size > 1).then(listen).transpose()?;
            let spare = listener.as_ref().map(|_| new_socket()).transpose()?;
            Ok(Self {
                identity,
                board,
                epoll,
                eventfd,
                listener,
                strangers: VecDeque::new(),
                spare,
            })
        };
        open().map_err(|error: Errno| system("listen for peers on this host", error))
    }

    /// Connects to `peer`. `None` means that it is not there.
    pub(crate) fn dial(&self, peer: Rank) -> Result<Option<Socket>> {
        let dial = || {
            let fd = new_socket()?;
            match rustix::net::connect(&fd, &self.identity.address(peer)) {
                Err(Errno::CONNREFUSED) => return Ok(None),
                other => other?,
            }
            // Another user may have taken the name of a peer that is gone, and must not see the secret.
            Ok(Some(Socket::new(fd, &self.epoll, peer.into())?).filter(Socket::is_same_user))
        };
        dial().map_err(|error: Errno| system(format!("connect to rank {peer}"), error))
    }

    /// For the ranks of our job.
    pub(crate) fn pass(&self) -> Pass {
        Pass { secret: self.identity.secret, rank: self.identity.rank }
    }

    pub(crate) fn greet(
        &self,
        socket: &Socket,
        outgoing: &Outgoing,
        pass: &Pass,
    ) -> rustix::io::Result<()> {
        let mut hello = Packet::new(HELLO, pass.rank.into());
        hello.secret = pass.secret;
        let board = self.board.words().file().ok_or(Errno::BADF)?;
        socket.send(&hello, &[outgoing.file(), board, self.eventfd.as_fd()])
    }

    pub(crate) fn check(
        packet: &Packet,
        files: Vec<OwnedFd>,
        secret: &[u8; 32],
        is_expected: bool,
    ) -> std::result::Result<Hello, Refusal> {
        if packet.kind != HELLO {
            return Err(Refusal::Garbage);
        }
        // No early exit, so that the time taken says nothing of the secret.
        if packet.secret.iter().zip(secret).fold(0, |differ, (a, b)| differ | (a ^ b)) != 0 {
            return Err(Refusal::Secret);
        }
        if !is_expected {
            return Err(Refusal::Unwelcome);
        }
        let [channel, board, eventfd] = files.try_into().map_err(|_| Refusal::Garbage)?;
        let map_board = |file: BorrowedFd<'_>| {
            SharedWords::map(file, board::BYTES).map(|w| Board::new(w.words()))
        };
        match (Incoming::map(channel.as_fd()), map_board(board.as_fd())) {
            (Ok(incoming), Ok(board)) => {
                Ok(Hello { rank: packet.value as Rank, incoming, board, eventfd })
            }
            (Err(error), _) | (_, Err(error)) => {
                rma_core::log!(warn, %error, rank = packet.value, "cannot take a connection");
                Err(Refusal::Limit)
            }
        }
    }

    /// Accepts whoever is waiting, and returns those that have proved themselves.
    pub(crate) fn answer(&mut self) -> Vec<(Socket, Hello)> {
        let mut members = Vec::new();
        for socket in std::mem::take(&mut self.strangers) {
            self.question(socket, &mut members);
        }
        for _ in 0..BACKLOG {
            match self.accept() {
                Ok(socket) if socket.is_same_user() => self.question(socket, &mut members),
                Ok(socket) => socket.refuse(Refusal::User),
                Err(Errno::MFILE | Errno::NFILE) if self.turn_away() => {}
                Err(_) => break,
            }
        }
        members
    }

    fn accept(&self) -> rustix::io::Result<Socket> {
        let listener = self.listener.as_ref().ok_or(Errno::AGAIN)?;
        Socket::new(
            CloseOnFork::open(|| rustix::net::accept_with(listener, FLAGS))?,
            &self.epoll,
            DOOR,
        )
    }

    /// Refuses one caller for want of fds, and tells whether there was one.
    fn turn_away(&mut self) -> bool {
        self.spare = None;
        let refused = self.accept().map(|socket| socket.refuse(Refusal::Limit)).is_ok();
        self.spare = new_socket().ok();
        refused
    }

    fn question(&mut self, socket: Socket, members: &mut Vec<(Socket, Hello)>) {
        let Identity { secret, rank, size, .. } = self.identity;
        let is_member = |packet: &Packet| packet.value < size.into() && packet.value != rank.into();
        match socket.receive() {
            Received::Nothing => {
                if self.strangers.len() == MOST_STRANGERS {
                    self.strangers.pop_front();
                }
                self.strangers.push_back(socket);
            }
            Received::End => {}
            Received::Packet(packet, files) => {
                match Self::check(&packet, files, &secret, is_member(&packet)) {
                    Ok(hello) => members.push((socket, hello)),
                    Err(refusal) => socket.refuse(refusal),
                }
            }
            Received::OtherVersion(_) => socket.refuse(Refusal::Version),
            Received::Bad(refusal) => socket.refuse(refusal),
        }
    }
}
