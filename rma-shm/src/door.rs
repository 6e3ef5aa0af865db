//! Where connections begin: listening, dialling, and checking who is there.
//!
//! A caller knocks, and sends its hello only once that is answered. So the files of a hello never wait
//! at a rank that is stopped or busy, where they would use up what the whole user may have in flight.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::Poll;

use rma_core::Rank;
use rma_core::control::{self, ControlSegment};
use rma_core::error::{Result, system};
use rma_fork::CloseOnFork;
use rma_os::eventfd::EventFd;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::channel::{Incoming, Outgoing};
use crate::packet::{HELLO, KNOCK, Packet, READY, REFUSED, Received, Refusal, Socket};
use crate::segment::SharedWords;

/// Epoll tokens. A link's token is its peer's rank.
pub(crate) const DOOR: u64 = u64::MAX;
pub(crate) const BELL: u64 = u64::MAX - 1;
pub(crate) const RETRY: u64 = u64::MAX - 2;
/// This plus its rank is the token of a caller whose knock has been answered.
pub(crate) const CALLER: u64 = 1 << Rank::BITS;

/// Connections that have yet to knock. Beyond this many, the oldest is turned away.
const MOST_STRANGERS: usize = 256;
/// Connections accepted in one go. A flood of them cannot hold up the engine for longer.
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
    /// Absent on a connection.
    pub(crate) control: Option<ControlSegment>,
    pub(crate) eventfd: EventFd,
}

/// What a hello says: the secret, and the number by which its receiver knows its sender.
#[derive(Clone, Copy)]
pub(crate) struct Pass {
    pub(crate) secret: [u8; 32],
    pub(crate) rank: Rank,
    /// The two sides are the ends of a connection, and share nothing but their rings.
    pub(crate) is_connection: bool,
}

impl Pass {
    pub(crate) fn packet(&self, kind: u32) -> Packet {
        let mut packet = Packet::new(kind, self.rank.into());
        packet.secret = self.secret;
        packet
    }
}

pub(crate) struct Door {
    identity: Identity,
    /// Absent if there is no job.
    control: Option<ControlSegment>,
    pub(crate) epoll: Arc<OwnedFd>,
    /// Peers ring our doorbell by writing to this.
    pub(crate) eventfd: EventFd,
    /// Absent if there is no other rank.
    listener: Option<Socket>,
    strangers: VecDeque<Socket>,
    /// Members that have knocked, and have yet to say hello.
    callers: BTreeMap<Rank, Socket>,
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
            + self.callers.len()
            + usize::from(self.listener.is_some())
            + usize::from(self.spare.is_some())
    }

    pub(crate) fn open(identity: Identity, control: Option<ControlSegment>) -> Result<Self> {
        let open = || {
            let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
            let eventfd = EventFd::new()?;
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
                control,
                epoll,
                eventfd,
                listener,
                strangers: VecDeque::new(),
                callers: BTreeMap::new(),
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
        Pass { secret: self.identity.secret, rank: self.identity.rank, is_connection: false }
    }

    pub(crate) fn greet(
        &self,
        socket: &Socket,
        outgoing: &Outgoing,
        pass: &Pass,
    ) -> rustix::io::Result<()> {
        let mut files = vec![outgoing.file(), self.eventfd.as_fd()];
        files.extend(self.control.iter().flat_map(|control| control.words().file()));
        socket.send(&pass.packet(HELLO), &files)
    }

    fn check_pass(
        packet: &Packet,
        kind: u32,
        secret: &[u8; 32],
        is_expected: bool,
    ) -> std::result::Result<(), Refusal> {
        if packet.kind != kind {
            return Err(Refusal::Garbage);
        }
        // No early exit, so that the time taken says nothing of the secret.
        if packet.secret.iter().zip(secret).fold(0, |differ, (a, b)| differ | (a ^ b)) != 0 {
            return Err(Refusal::Secret);
        }
        if is_expected { Ok(()) } else { Err(Refusal::Unwelcome) }
    }

    pub(crate) fn check(
        packet: &Packet,
        mut files: Vec<OwnedFd>,
        &Pass { ref secret, is_connection, .. }: &Pass,
        is_expected: bool,
    ) -> std::result::Result<Hello, Refusal> {
        Self::check_pass(packet, HELLO, secret, is_expected)?;
        let control = (!is_connection).then(|| files.pop()).flatten();
        let [channel, eventfd] = files.try_into().map_err(|_| Refusal::Garbage)?;
        let map_control = |file: OwnedFd| {
            SharedWords::map(file.as_fd(), control::BYTES).map(|w| ControlSegment::new(w.words()))
        };
        match (Incoming::map(channel.as_fd()), control.map(map_control).transpose()) {
            (Ok(incoming), Ok(control)) => Ok(Hello {
                rank: packet.value as Rank,
                incoming,
                control,
                eventfd: EventFd(eventfd),
            }),
            (Err(error), _) | (_, Err(error)) => {
                rma_core::log!(warn, %error, rank = packet.value, "cannot take a connection");
                Err(Refusal::Limit)
            }
        }
    }

    /// Accepts whoever is waiting, and answers the knocks of members.
    pub(crate) fn answer(&mut self) {
        for socket in std::mem::take(&mut self.strangers) {
            self.question(socket);
        }
        for _ in 0..BACKLOG {
            match self.accept() {
                Ok(socket) if socket.is_same_user() => self.question(socket),
                Ok(socket) => socket.refuse(Refusal::User),
                Err(Errno::MFILE | Errno::NFILE) if self.turn_away() => {}
                Err(_) => break,
            }
        }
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

    fn question(&mut self, socket: Socket) {
        let Identity { secret, rank, size, .. } = self.identity;
        let knock = match next_packet(&socket) {
            Poll::Ready(Some((knock, _))) => knock,
            Poll::Ready(None) => return,
            Poll::Pending => {
                if self.strangers.len() == MOST_STRANGERS {
                    self.strangers.pop_front();
                }
                return self.strangers.push_back(socket);
            }
        };
        let is_member = knock.value < size.into() && knock.value != rank.into();
        let answered = Self::check_pass(&knock, KNOCK, &secret, is_member).and_then(|()| {
            let ready = || socket.send(&Packet::new(READY, 0), &[]);
            match socket.set_token(CALLER + knock.value).and_then(|()| ready()) {
                // Reading the socket finds that the caller has hung up.
                Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
                Err(_) => Err(Refusal::Limit),
            }
        });
        match answered {
            Ok(()) => _ = self.callers.insert(knock.value as Rank, socket),
            Err(refusal) => socket.refuse(refusal),
        }
    }

    /// The hello of `peer`, if it has knocked and that has come.
    pub(crate) fn hear(&mut self, peer: Rank) -> Option<(Socket, Hello)> {
        let Poll::Ready(next) = next_packet(self.callers.get(&peer)?) else { return None };
        let (socket, (packet, files)) = self.callers.remove(&peer).zip(next)?;
        let hello = Self::check(&packet, files, &self.pass(), packet.value == peer.into());
        hello.inspect_err(|&refusal| socket.refuse(refusal)).ok().map(|hello| (socket, hello))
    }
}

/// `None` if the caller has hung up, has given up, or has been refused for what it sent.
fn next_packet(socket: &Socket) -> Poll<Option<(Packet, Vec<OwnedFd>)>> {
    match socket.receive() {
        Received::Nothing => return Poll::Pending,
        Received::Packet(packet, _) if packet.kind == REFUSED => {}
        Received::Packet(packet, files) => return Poll::Ready(Some((packet, files))),
        Received::End => {}
        Received::OtherVersion(_) => socket.refuse(Refusal::Version),
        Received::Bad(refusal) => socket.refuse(refusal),
    }
    Poll::Ready(None)
}
