//! A TCP socket that carries records, never blocks, and notices a silent host.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rma_fork::CloseOnFork;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt,
};

use super::Unreadable;
use super::record::{Record, SIZE};

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(crate) struct Socket {
    fd: CloseOnFork,
    epoll: Arc<OwnedFd>,
    /// The next record, of which `len` bytes have come.
    record: Box<[u8; SIZE]>,
    len: usize,
}

pub(crate) enum Received {
    Nothing,
    Record(Record),
    Unreadable(Unreadable),
    /// The connection has been closed, or has failed.
    End(Option<Errno>),
}

pub(super) fn open(address: SocketAddr) -> Result<CloseOnFork> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    CloseOnFork::open(|| rustix::net::socket_with(family, SocketType::STREAM, FLAGS, None))
}

impl Socket {
    /// Its `token` comes up in `epoll` when there is something to receive.
    pub(crate) fn new(
        fd: CloseOnFork,
        epoll: &Arc<OwnedFd>,
        token: u64,
        timeout: Duration,
    ) -> Result<Self> {
        // The kernel looks at its own limit only as it probes, and its timers run late.
        let interval = Duration::from_secs((timeout / 10).as_secs().max(1));
        sockopt::set_socket_keepalive(&fd, true)?;
        sockopt::set_tcp_keepidle(&fd, interval)?;
        sockopt::set_tcp_keepintvl(&fd, interval)?;
        sockopt::set_tcp_user_timeout(
            &fd,
            (timeout * 7 / 8).saturating_sub(interval).as_millis().max(1000) as u32,
        )?;
        sockopt::set_tcp_nodelay(&fd, true)?;
        epoll::add(epoll, &fd, EventData::new_u64(token), EventFlags::IN)?;
        Ok(Self { fd, epoll: epoll.clone(), record: Box::new([0; SIZE]), len: 0 })
    }

    /// A socket for `address`, which has yet to [`dial`](Self::dial) it.
    pub(crate) fn for_address(
        address: SocketAddr,
        epoll: &Arc<OwnedFd>,
        token: u64,
        timeout: Duration,
    ) -> Result<Self> {
        let this = Self::new(open(address)?, epoll, token, timeout)?;
        epoll::modify(epoll, &this.fd, EventData::new_u64(token), EventFlags::OUT).map(|()| this)
    }

    /// Starts to connect, or tells whether that is done.
    pub(crate) fn dial(&self, address: SocketAddr) -> Result<bool> {
        match rustix::net::connect(&self.fd, &address) {
            Ok(()) | Err(Errno::ISCONN) => Ok(true),
            Err(Errno::INPROGRESS | Errno::ALREADY | Errno::INTR) => Ok(false),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn watch(&self, token: u64) {
        // It fails only for a socket that is not in the set.
        let _ = epoll::modify(&self.epoll, &self.fd, EventData::new_u64(token), EventFlags::IN);
    }

    pub(crate) fn unwatch(&self) {
        let _ = epoll::delete(&self.epoll, &self.fd);
    }

    /// Only a few records are ever unread, so the buffer has room. If it has not, or the connection
    /// has failed, that ends it, and `receive` says so.
    pub(crate) fn send(&self, record: &Record) {
        if rustix::net::send(&self.fd, &record.encode(), SendFlags::NOSIGNAL) != Ok(SIZE) {
            let _ = rustix::net::shutdown(&self.fd, Shutdown::Both);
        }
    }

    pub(crate) fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.fd, Shutdown::Write);
    }

    pub(crate) fn receive(&mut self) -> Received {
        match rustix::net::recv(&self.fd, &mut self.record[self.len..], RecvFlags::empty()) {
            Ok((0, _)) => return Received::End(None),
            Ok((len, _)) => self.len += len,
            Err(Errno::AGAIN | Errno::INTR) => return Received::Nothing,
            Err(error) => return Received::End(Some(error)),
        }
        let Some(outcome) = Record::decode(&self.record[..self.len]).transpose() else {
            return Received::Nothing;
        };
        self.len = 0;
        outcome.map_or_else(Received::Unreadable, Received::Record)
    }

    pub(crate) fn peer_address(&self) -> Option<SocketAddr> {
        rustix::net::getpeername(&self.fd).ok()??.try_into().ok()
    }
}

impl Drop for Socket {
    /// Closing would not do it while a child that has yet to `exec` has a copy.
    fn drop(&mut self) {
        self.unwatch();
    }
}
