//! An open connection to one peer: its stream, its protocol, and its place in the epoll set.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rma_core::Rank;
use rma_core::error::{Result, lost, system};
use rma_core::stream::{CHUNK, Channel, FRAME_BACKLOG, Head, Source};
use rma_core::transport::{Post, Terms};
use rma_fork::CloseOnFork;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::{Shutdown, sockopt};
use zerocopy::IntoBytes;

use crate::inbox::Inbox;
use crate::liveness::{self, Watch};
use crate::stream::{End, Stream};
use crate::sys;
use crate::tls::Tls;

/// Copying this many bytes costs about as much as a system call.
const WORTH_A_WRITE: usize = 16 << 10;

pub(crate) struct Link {
    pub(crate) stream: Stream,
    pub(crate) channel: Channel,
    pub(crate) terms: Terms,
    pub(crate) is_dialler: bool,
    /// The start of a record, while the inbox serves another link.
    pub(crate) unread: Vec<u8>,
    /// The engine has been told that the link is open.
    pub(crate) is_announced: bool,
    /// Present while the link is checked on the timer.
    pub(crate) watch: Option<Watch>,
    /// Why nothing more is written. The peer is lost for this reason once all that it has sent is read.
    pub(crate) failure: Option<End>,
    /// How many bytes have been written, and how many reads have brought any.
    pub(crate) motion: u64,
    epoll: Arc<OwnedFd>,
    token: u64,
    /// The socket comes up in the set whenever it has room.
    wants_room: bool,
}

impl Link {
    pub(crate) fn new(
        fd: CloseOnFork,
        terms: Terms,
        is_dialler: bool,
        timeout: Duration,
        epoll: &Arc<OwnedFd>,
    ) -> Result<Self> {
        let Terms { peer, secret, is_encrypted, their_timeout, .. } = terms;
        let tls = is_encrypted.then(|| Tls::new(&secret, is_dialler).map(Box::new)).transpose();
        let tls = tls.map_err(|error| lost(peer, format!("TLS cannot start: {error}")))?;
        let prepare = || {
            sockopt::set_tcp_nodelay(&fd, true)?;
            // What the kernel has taken, no frame can overtake.
            sys::set_tcp_option(fd.as_fd(), sys::TCP_NOTSENT_LOWAT, CHUNK as u32)?;
            liveness::keep_alive(fd.as_fd(), timeout.min(their_timeout))?;
            epoll::add(epoll, &fd, EventData::new_u64(peer.into()), EventFlags::IN)
        };
        prepare().map_err(|error| system("set up a TCP connection", error))?;
        Ok(Self {
            stream: Stream { fd, tls },
            channel: Channel::default(),
            terms,
            is_dialler,
            unread: Vec::new(),
            is_announced: false,
            watch: None,
            failure: None,
            motion: 0,
            epoll: epoll.clone(),
            token: Rank::into(peer),
            wants_room: false,
        })
    }

    /// Moves the socket to another epoll set.
    pub(crate) fn move_to(&mut self, epoll: &Arc<OwnedFd>, token: u64) -> rustix::io::Result<()> {
        epoll::delete(&self.epoll, &self.stream)?;
        (self.epoll, self.token, self.wants_room) = (epoll.clone(), token, false);
        epoll::add(epoll, &self.stream, EventData::new_u64(token), EventFlags::IN)
    }

    #[inline]
    pub(crate) fn has_output(&self) -> bool {
        (!self.channel.outbox.is_empty() || self.stream.has_backlog()) && self.failure.is_none()
    }

    /// Has the socket come up in its set for as long as it has both room and output.
    #[inline]
    pub(crate) fn update_interest(&mut self) {
        if self.wants_room != self.has_output() {
            self.wants_room ^= true;
            let events =
                if self.wants_room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            // It fails only for a socket that is not in the set.
            let _ =
                epoll::modify(&self.epoll, &self.stream, EventData::new_u64(self.token), events);
        }
    }

    /// Stops writing. The socket reads as ended after what it has received.
    #[cold]
    pub(crate) fn fail(&mut self, why: End) {
        self.failure.get_or_insert(why);
        self.stream.shut_down(Shutdown::Both);
    }

    #[inline]
    fn count_written(&mut self, outcome: Result<usize, End>) -> usize {
        let written = outcome.map_err(|why| self.fail(why)).unwrap_or(0);
        self.motion += written as u64;
        written
    }

    #[inline]
    pub(crate) fn send(&mut self, head: &[u8], body: &[u8]) -> Post {
        if self.channel.outbox.queued_bytes() >= FRAME_BACKLOG || self.failure.is_some() {
            return Post::Busy;
        }
        let record = Head::frame(head.len() + body.len());
        let parts = [record.as_bytes(), head, body];
        if self.has_output() {
            self.channel.outbox.push(&parts, 0);
            self.flush();
        } else {
            let outcome = self.stream.write(&parts.map(Source::from));
            let written = self.count_written(outcome);
            self.channel.outbox.push(&parts, written);
            self.update_interest();
        }
        if self.failure.is_some() { Post::Busy } else { Post::Done }
    }

    /// Leaves a frame to the next write, if it is short enough to gain by that. Returns true if it has.
    #[inline]
    pub(crate) fn queue(&mut self, head: &[u8], body: &[u8]) -> bool {
        let len = head.len() + body.len();
        let fits =
            self.channel.outbox.queued_bytes() + len < WORTH_A_WRITE && self.failure.is_none();
        if fits {
            self.channel.outbox.push(&[Head::frame(len).as_bytes(), head, body], 0);
        }
        fits
    }

    /// Writes once if there is output. Returns true if that has moved any bytes or ended the output.
    #[inline]
    pub(crate) fn flush(&mut self) -> bool {
        let has_moved = self.has_output() && {
            let outcome =
                self.channel.outbox.write_with(usize::MAX, |sources| self.stream.write(sources));
            self.count_written(outcome) > 0 || !self.has_output()
        };
        self.update_interest();
        has_moved
    }

    /// Reads once. Returns true if any bytes have come.
    #[inline]
    pub(crate) fn read(&mut self, inbox: &mut Inbox) -> Result<bool, End> {
        let landed = self.stream.read(self.channel.sinks(), inbox)?;
        self.motion += u64::from(landed.is_some());
        Ok(landed.map(|len| self.channel.advance(len)).is_some())
    }
}

impl Drop for Link {
    /// Closing would not leave the set while a child that has yet to `exec` has a copy of the socket.
    fn drop(&mut self) {
        let _ = epoll::delete(&self.epoll, &self.stream);
    }
}
