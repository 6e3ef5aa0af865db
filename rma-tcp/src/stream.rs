//! The bytes of one connection, encrypted or not. No call blocks.

use std::fmt::Display;
use std::os::fd::{AsFd, BorrowedFd};

use rma_core::stream::{HEAD, MOST_BUFFERS, Sink, Source};
use rma_fork::CloseOnFork;
use rustix::io::Errno;
use rustix::net::{RecvFlags, Shutdown};
use smallvec::SmallVec;

use crate::inbox::Inbox;
use crate::sys;
use crate::tls::Tls;

/// Why a connection cannot go on.
#[derive(Debug)]
pub(crate) enum End {
    /// The socket has failed, or else the peer has closed it.
    Socket(Option<Errno>),
    /// This side has found the fault.
    Fault(String),
    /// The peer's host has ended or refused a further rail.
    Rail(String),
}

impl End {
    pub(crate) fn tls(error: impl Display) -> Self {
        Self::Fault(format!("its encrypted connection has failed: {error}"))
    }
}

/// `None` if the call would have blocked.
#[inline]
pub(crate) fn unless_blocked(result: rustix::io::Result<usize>) -> Result<Option<usize>, End> {
    match result {
        Ok(len) => Ok(Some(len)),
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        Err(error) => Err(End::Socket(Some(error))),
    }
}

pub(crate) struct Stream {
    pub(crate) fd: CloseOnFork,
    pub(crate) tls: Option<Box<Tls>>,
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Stream {
    pub(crate) fn is_handshaking(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.is_handshaking())
    }

    /// Whether the stream holds bytes that the socket has yet to take. Any `write` offers them again.
    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.has_backlog())
    }

    /// Returns how many bytes it has taken.
    #[inline]
    pub(crate) fn write(&mut self, sources: &[Source<'_>]) -> Result<usize, End> {
        match &mut self.tls {
            Some(tls) => tls.write(self.fd.as_fd(), sources),
            None => {
                unless_blocked(sys::send(self.fd.as_fd(), sources)).map(Option::unwrap_or_default)
            }
        }
    }

    /// Reads into `sinks` if it can, and then into `inbox`. Returns how many bytes the sinks have got, or
    /// `None` if the socket had nothing.
    #[inline]
    pub(crate) fn read<'a>(
        &mut self,
        sinks: Option<impl Iterator<Item = Sink<'a>>>,
        inbox: &mut Inbox,
    ) -> Result<Option<usize>, End> {
        let (fd, wanted) = (self.fd.as_fd(), inbox.wanted());
        let (room, mut sink_len) = (inbox.room(), 0);
        let received = match (&mut self.tls, sinks) {
            (Some(tls), _) => {
                return Ok(tls.read(fd, room)?.map(|len| inbox.extend(len)).map(|()| 0));
            }
            // Another chunk may follow, so only its head is read ahead.
            (None, Some(sinks)) => {
                let mut all = SmallVec::<[Sink<'_>; 16]>::new();
                for sink in sinks.take(MOST_BUFFERS - 1) {
                    sink_len += sink.len();
                    all.push(sink);
                }
                all.push((&mut room[..HEAD]).into());
                sys::receive(fd, &all)
            }
            (None, None) => {
                rustix::net::recv(fd, &mut room[..wanted], RecvFlags::empty()).map(|(len, _)| len)
            }
        };
        match unless_blocked(received)? {
            None => Ok(None),
            Some(0) => Err(End::Socket(None)),
            Some(len) => {
                inbox.extend(len.saturating_sub(sink_len));
                Ok(Some(len.min(sink_len)))
            }
        }
    }

    pub(crate) fn shut_down(&self, how: Shutdown) {
        // It fails only for a connection that has ended already.
        let _ = rustix::net::shutdown(&self.fd, how);
    }
}
