//! A TCP socket that carries records, never blocks, and notices a silent host.

use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rma_core::error;
use rma_core::handshake::{Refusal, Unreadable};
use rma_core::{PROTOCOL_VERSION, Rank};
use rma_fork::CloseOnFork;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt,
};

pub const BACKLOG: i32 = 4096;
pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A door that is short of room or of time turns away those whose hello is late, and they try again.
pub const MOST_DIALS: u32 = 4;
pub const WRONG_INTERFACE: &str = "set RMA_INTERFACE to an interface that joins the hosts";

/// What is said on a socket. All records of a type have one size.
pub trait Record: Sized {
    const SIZE: usize;

    fn encode(&self) -> impl AsRef<[u8]>;

    /// Reads a record, or judges the start of one, so that a stranger is refused at once.
    fn decode(bytes: &[u8]) -> std::result::Result<Option<Self>, Unreadable>;

    fn refusal(why: Refusal) -> Self;
}

pub struct Socket<R> {
    /// Taken only by `into_fd`.
    fd: Option<CloseOnFork>,
    epoll: Arc<OwnedFd>,
    /// The next record, of which `len` bytes have come.
    record: Box<[u8]>,
    len: usize,
    kind: PhantomData<R>,
}

pub enum Received<R> {
    Nothing,
    Record(R),
    Unreadable(Unreadable),
    /// The connection has been closed, or has failed.
    End(Option<Errno>),
}

pub fn open(address: SocketAddr) -> Result<CloseOnFork> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    CloseOnFork::open(|| rustix::net::socket_with(family, SocketType::STREAM, FLAGS, None))
}

/// Gives the socket, and the address that it is bound to.
pub fn listen(address: SocketAddr) -> Result<(CloseOnFork, SocketAddr)> {
    let listener = open(address)?;
    // The connections of an earlier run may still be in TIME_WAIT at this port.
    sockopt::set_socket_reuseaddr(&listener, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&listener, false)?;
    }
    rustix::net::bind(&listener, &address)?;
    rustix::net::listen(&listener, BACKLOG)?;
    let bound = rustix::net::getsockname(&listener)?.try_into()?;
    Ok((listener, bound))
}

/// Starts to connect, or tells whether that is done.
pub fn dial(fd: impl AsFd, address: SocketAddr) -> Result<bool> {
    match rustix::net::connect(fd, &address) {
        Ok(()) | Err(Errno::ISCONN) => Ok(true),
        Err(Errno::INPROGRESS | Errno::ALREADY | Errno::INTR) => Ok(false),
        Err(error) => Err(error),
    }
}

/// The error for a socket that cannot be made for `peer`.
pub fn cannot_dial(peer: Rank, error: impl Into<std::io::Error>) -> error::Error {
    error::system(format!("connect to rank {peer}"), error)
}

/// Why a rank is lost whose `address` has been dialled in vain.
pub fn why_unreachable(address: SocketAddr, error: Errno) -> String {
    match error {
        Errno::CONNREFUSED => format!(
            "nothing listens at {address}, so its process has ended or left the job; if it has not, {WRONG_INTERFACE}"
        ),
        _ => format!("its address {address} cannot be reached: {error}; {WRONG_INTERFACE}"),
    }
}

/// Why a rank is lost whose `address` has answered our hello with something that is no welcome.
pub fn why_unreadable(address: SocketAddr, unreadable: Unreadable) -> String {
    match unreadable {
        Unreadable::Version(theirs) => format!(
            "it speaks version {theirs} of the protocol and this rank version {PROTOCOL_VERSION}; build all ranks with the same release"
        ),
        Unreadable::Garbage => {
            format!("what answers at {address} is no member of this job; {WRONG_INTERFACE}")
        }
    }
}

/// Whether a connection that has ended in this way was ended by the peer's kernel, and not by its silence.
pub fn is_hang_up(error: Option<Errno>) -> bool {
    matches!(error, None | Some(Errno::CONNRESET | Errno::PIPE))
}

/// Why a peer is lost, if that is the fault of one rail among several.
pub fn why_path_failed(interface: &str, why: impl std::fmt::Display) -> String {
    format!("the path to it over {interface} has failed: {why}")
}

/// Why a peer is lost whose host has been silent.
pub fn why_silent(timeout: Duration, error: Errno) -> String {
    format!("its host does not answer within RMA_PEER_TIMEOUT, which is {timeout:?}: {error}")
}

/// Has the kernel end a connection whose other host is silent for nearly `timeout`.
fn probe_often(fd: &CloseOnFork, timeout: Duration) -> Result<()> {
    // The kernel looks at its own limit only as it probes, and its timers run late.
    let interval = Duration::from_secs((timeout / 10).as_secs().max(1));
    sockopt::set_socket_keepalive(fd, true)?;
    sockopt::set_tcp_keepidle(fd, interval)?;
    sockopt::set_tcp_keepintvl(fd, interval)?;
    let limit = (timeout * 7 / 8).saturating_sub(interval);
    sockopt::set_tcp_user_timeout(fd, limit.as_millis().max(1000) as u32)
}

impl<R: Record> Socket<R> {
    /// Its `token` comes up in `epoll` when there is something to receive.
    pub fn new(
        fd: CloseOnFork,
        epoll: &Arc<OwnedFd>,
        token: u64,
        timeout: Duration,
    ) -> Result<Self> {
        probe_often(&fd, timeout)?;
        sockopt::set_tcp_nodelay(&fd, true)?;
        epoll::add(epoll, &fd, EventData::new_u64(token), EventFlags::IN)?;
        let record = vec![0; R::SIZE].into();
        Ok(Self { fd: Some(fd), epoll: epoll.clone(), record, len: 0, kind: PhantomData })
    }

    /// A socket for `address`, which has yet to [`dial`](Self::dial) it.
    pub fn for_address(
        address: SocketAddr,
        epoll: &Arc<OwnedFd>,
        token: u64,
        timeout: Duration,
    ) -> Result<Self> {
        let this = Self::new(open(address)?, epoll, token, timeout)?;
        epoll::modify(epoll, this.fd(), EventData::new_u64(token), EventFlags::OUT).map(|()| this)
    }

    /// Has the connection start at `ip`, for the sake of routes that depend on the source.
    pub fn bind(&self, ip: IpAddr) -> Result<()> {
        rustix::net::bind(self.fd(), &SocketAddr::new(ip, 0))
    }

    /// Probes only often enough to stay in the tables of firewalls, since another socket watches the same host.
    pub fn probe_seldom(&self) {
        // These fail only for values that are out of range.
        _ = sockopt::set_tcp_user_timeout(self.fd(), 0);
        _ = sockopt::set_tcp_keepidle(self.fd(), Duration::from_secs(120));
    }

    /// Undoes [`Self::probe_seldom`].
    pub fn probe_often(&self, timeout: Duration) {
        _ = probe_often(self.fd(), timeout);
    }

    pub fn dial(&self, address: SocketAddr) -> Result<bool> {
        dial(self.fd(), address)
    }

    pub fn watch(&self, token: u64) {
        // It fails only for a socket that is not in the set.
        let _ = epoll::modify(&self.epoll, self.fd(), EventData::new_u64(token), EventFlags::IN);
    }

    /// Only a few records are ever unread, so the buffer has room. If it has not, or the connection
    /// has failed, that ends it, and `receive` says so.
    pub fn send(&self, record: &R) {
        if rustix::net::send(self.fd(), record.encode().as_ref(), SendFlags::NOSIGNAL)
            != Ok(R::SIZE)
        {
            let _ = rustix::net::shutdown(self.fd(), Shutdown::Both);
        }
    }

    pub fn refuse(self, refusal: Refusal) {
        rma_core::log!(warn, from = ?self.peer_address(), why = refusal.reason(), "refused a connection");
        self.send(&R::refusal(refusal));
    }

    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(self.fd(), Shutdown::Write);
    }

    /// Reads nothing beyond the next record.
    pub fn receive(&mut self) -> Received<R> {
        let fd = self.fd.as_ref().expect(TAKEN_LAST);
        match rustix::net::recv(fd, &mut self.record[self.len..], RecvFlags::empty()) {
            Ok((0, _)) => return Received::End(None),
            Ok((len, _)) => self.len += len,
            Err(Errno::AGAIN | Errno::INTR) => return Received::Nothing,
            Err(error) => return Received::End(Some(error)),
        }
        let Some(outcome) = R::decode(&self.record[..self.len]).transpose() else {
            return Received::Nothing;
        };
        self.len = 0;
        outcome.map_or_else(Received::Unreadable, Received::Record)
    }

    pub fn peer_address(&self) -> Option<SocketAddr> {
        rustix::net::getpeername(self.fd()).ok()??.try_into().ok()
    }

    pub fn into_fd(mut self) -> CloseOnFork {
        self.unwatch();
        self.fd.take().expect(TAKEN_LAST)
    }
}

const TAKEN_LAST: &str = "the fd is taken only with the socket";

impl<R> Socket<R> {
    fn fd(&self) -> &CloseOnFork {
        self.fd.as_ref().expect(TAKEN_LAST)
    }

    pub fn unwatch(&self) {
        self.fd.iter().for_each(|fd| _ = epoll::delete(&self.epoll, fd));
    }
}

impl<R> AsFd for Socket<R> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd().as_fd()
    }
}

impl<R> Drop for Socket<R> {
    /// Closing would not do it while a child that has yet to `exec` has a copy.
    fn drop(&mut self) {
        self.unwatch();
    }
}
