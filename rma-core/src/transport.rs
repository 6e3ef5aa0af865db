//! What the engine asks of a transport, and the little that it may assume.
//!
//! The engine calls a transport under its own lock, so no method may block. It assumes no order
//! among frames or transfers, and it sequences, matches, counts credits and revokes by itself.
#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use rma_fork::CloseOnFork;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Rank;
use crate::control::ControlSegment;
use crate::error::{Error, Result};
use crate::memory::{Extent, Flag, Memory};
use crate::stream::Channel;

/// Every transport carries frames of up to this many bytes. With the fabric's stamp, that is the most
/// that rxm sends in one piece.
pub const SHORT_FRAME: usize = 16384 - 16;
/// The frame size of a transport on which a system call for each frame costs more than copying the frame.
pub const MAX_FRAME: usize = (160 << 10) + 112;

/// A *rail* is one of the NICs that a transport uses at once. Frames go on the first, and transfers on all.
pub const MOST_RAILS: usize = 8;

/// How a peer reaches registered bytes. Add an offset to `address` to reach later bytes.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Locator {
    pub key: u64,
    pub address: u64,
    /// The key on each further rail of the fabric, by the rail's number.
    pub rail_keys: [u32; MOST_RAILS],
}

impl Locator {
    pub const fn new(key: u64, address: u64) -> Self {
        Self { key, address, rail_keys: [0; MOST_RAILS] }
    }

    #[inline]
    pub fn plus(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }
}

/// The key under which [given](Mapping::give) memory is stored, among the keys of segments.
pub fn gift_key(key: u32) -> u64 {
    1 << 63 | u64::from(key)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

pub struct Transfer<'a> {
    /// Comes back in [`Event::Completed`]. Several transfers may share it.
    pub id: usize,
    pub direction: Direction,
    pub local: Extent<'a>,
    pub remote: Locator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Post {
    Done,
    /// An [`Event::Completed`] follows, unless the peer is lost first; then it may or may not.
    InFlight,
    /// Nothing was started. Poll, then try again.
    Busy,
}

/// What comes with a peer whose memory can be mapped.
pub struct Mappable {
    pub control: ControlSegment,
    /// Each side raises its flag as it ends the link, to warn the other side's threads that are accessing its memory.
    pub we_cut: Flag,
    pub they_cut: Flag,
}

pub enum Event {
    /// Precedes every frame from `peer`.
    Connected { peer: Rank, mappable: Option<Box<Mappable>> },
    /// A frame is in the buffer that was passed to `poll`.
    Frame { peer: Rank, len: usize },
    /// A read has filled its buffer, or a write is visible at its target.
    Completed { id: usize, result: Result<()> },
    /// No frame follows from `peer`. If it is `silent`, it can never touch our memory again.
    Lost { peer: Rank, error: Error, silent: bool },
    /// [`Rdma::is_parting`] has become false for a peer.
    Parted,
    /// The transport has done work that brings no other event, so polling is worth going on with.
    Traffic,
    /// This endpoint cannot go on.
    Failed(Error),
}

/// Where to copy the rest of a frame, if the frame is from `peer`, starts with `head` and fits.
#[derive(Default)]
pub struct Landing<'a> {
    pub peer: Rank,
    /// The head to match, a whole number of words.
    pub head: &'a [u8],
    pub room: &'a mut [u8],
    /// Set if the rest of the frame just reported is in `room`, and only its head is in the frame buffer.
    pub is_used: bool,
}

impl Landing<'_> {
    /// Copies the rest of `frame`, which is from `peer`, if it belongs here. Returns the part that was not copied.
    #[inline]
    pub fn take<'a>(&mut self, frame: &'a [u8]) -> &'a [u8] {
        let rest = frame.strip_prefix(self.head).filter(|rest| rest.len() <= self.room.len());
        let Some(rest) = rest else { return frame };
        self.room[..rest.len()].copy_from_slice(rest);
        self.is_used = true;
        &frame[..self.head.len()]
    }
}

/// How long the caller of [`Transport::arm`] may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sleep {
    No,
    /// The transport has no way to signal, so it must be polled again this soon.
    AtMost(Duration),
    UntilReadable,
}

/// What a transport holds. It cannot see the fds and the memory that a provider keeps to itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub domains: usize,
    pub endpoints: usize,
    pub queues: usize,
    pub registrations: usize,
    pub fds: usize,
    pub bytes: usize,
}

/// Bytes that have gone to a peer, and that have come from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moved {
    pub sent: u64,
    pub received: u64,
}

/// What a handshake has agreed with a peer from outside the job. Each side has numbered the other.
#[derive(Clone, Copy)]
pub struct Terms {
    pub peer: Rank,
    /// The number by which the peer knows us.
    pub alias: Rank,
    /// A secret for this connection alone.
    pub secret: [u8; 32],
    pub is_encrypted: bool,
    /// How long the peer lets our host be silent.
    pub their_timeout: Duration,
}

/// Carries frames between this rank and its peers. That is enough for every operation. A transport may
/// also offer [`Mapping`] or [`Rdma`], which spare the copies through frames.
pub trait Transport: Send {
    fn name(&self) -> &str;

    /// The name with what is particular to the link to `peer`.
    fn name_for(&self, _peer: Rank) -> &str {
        self.name()
    }

    /// The interfaces or RDMA devices of its rails.
    fn interfaces(&self) -> Vec<String> {
        Vec::new()
    }

    /// Starts to connect to a rank of the job, unless either side has done so. Sends are `Busy` meanwhile.
    /// An error is a failure on our side, and the call may be repeated.
    fn connect(&mut self, peer: Rank, address: Option<SocketAddr>) -> Result<()>;

    /// Makes a link from the non-blocking socket of a handshake with a peer from outside the job. The peer
    /// does the same with its end. The side that has dialled gives the address.
    fn adopt(
        &mut self,
        _socket: CloseOnFork,
        terms: Terms,
        _dialled: Option<SocketAddr>,
    ) -> Result<()> {
        Err(crate::error::lost(terms.peer, format!("{} takes no connections", self.name())))
    }

    /// Cuts `peer` off for good, and lets it know. The only later events for that peer are completions.
    fn disconnect(&mut self, peer: Rank);

    /// Drops all that is known of an adopted peer that has been cut off, so that its number is free.
    /// Returns false if it is too early for that.
    fn forget(&mut self, _peer: Rank) -> bool {
        true
    }

    /// The longest frame to and from a connected `peer`. Both sides give the same answer.
    fn max_frame(&self, _peer: Rank) -> usize {
        SHORT_FRAME
    }

    /// The longest frame that is worth a try. One that is longer than [`max_frame`](Self::max_frame) may be `Busy`
    /// for any time, so its sender needs another way.
    fn max_tried_frame(&self, peer: Rank) -> usize {
        self.max_frame(peer)
    }

    /// Sends `head`, a multiple of 8 bytes, and `body` as one frame. Both are copied, so the
    /// answer is never `InFlight`.
    fn send(&mut self, peer: Rank, head: &[u8], body: &[u8]) -> Post;

    /// As `send`, but the frame may share a system call with others. If the answer is `InFlight`, it waits for
    /// the next poll or `send`, and no event follows.
    fn send_soon(&mut self, peer: Rank, head: &[u8], body: &[u8]) -> Post {
        self.send(peer, head, body)
    }

    /// Takes the next event. `frame` has room for [`MAX_FRAME`] bytes, and the transport may use `landing`
    /// to spare the engine a copy. This is the hot path.
    fn poll(&mut self, frame: &mut [u8], landing: Option<&mut Landing<'_>>) -> Option<Event>;

    /// Does the work that needs system calls, such as handshakes, when the wait fd is readable. Returns
    /// true if there is traffic that may bring no event, as when peers reach our memory through software.
    fn service(&mut self) -> bool {
        false
    }

    /// Asks that the wait fd become readable on any news, room for a `Busy` post included. The
    /// caller then polls and retries its posts once more before it sleeps.
    fn arm(&mut self) -> Sleep;

    /// As [`arm`](Self::arm), for a program that has started a long transfer and now either computes or polls.
    /// Nobody goes to sleep on this, so the program's next poll may undo it and tell nobody.
    fn arm_briefly(&mut self) -> Sleep {
        self.arm()
    }

    /// The fd to sleep on. It is level-triggered, and stays the same for the transport's whole life.
    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// A count that rises as bytes move to or from `peer`, if the transport sees a transfer before its end.
    fn motion(&self, _peer: Rank) -> u64 {
        0
    }

    /// Adds what the transport holds to `usage`.
    fn count(&self, _usage: &mut Usage) {}

    /// Whether every frame sent so far would arrive even if the transport were dropped now. The engine
    /// asks only after it has sent every peer a goodbye.
    fn is_flushed(&self) -> bool {
        true
    }

    fn mapping(&mut self) -> Option<&mut dyn Mapping> {
        None
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        None
    }
}

/// Maps memory between processes. It works for the peers that were [`Mappable`] when they connected.
pub trait Mapping {
    /// Lets `peer` map the segment that `extent` lies in. The address is an offset into that segment.
    fn share(&mut self, peer: Rank, extent: Extent<'_>) -> Result<Locator>;

    /// The segment that `peer` has shared under `key`.
    fn map(&mut self, peer: Rank, key: u64) -> Result<Arc<dyn Memory>>;

    /// Lets `peer` [`claim`](Self::claim) the whole of `memory`, once. Unlike a shared segment, it stays
    /// mapped only for as long as each side holds it.
    fn give(&mut self, peer: Rank, key: u32, memory: &Arc<dyn Memory>) -> Result<()>;

    fn claim(&mut self, peer: Rank, key: u32) -> Result<Arc<dyn Memory>>;
}

/// Reads and writes a peer's memory in place.
pub trait Rdma {
    /// Whether both sides' transports apply every byte themselves, under the engine's lock. Then `deregister`
    /// ends an access at once, and the peer's transfer fails as revoked. `disconnect` ends every access and
    /// every transfer of that peer at once, with no completion. Such a transport is called *streamed*.
    fn is_streamed(&self) -> bool {
        false
    }

    /// Visits the channels of a streamed transport to `peer`, which has one for each rail until it is disconnected.
    fn for_each_channel(&mut self, _peer: Rank, _visit: &mut dyn FnMut(&mut Channel)) {}

    /// Lets a connected `peer` reach `extent`. Unless the transport is streamed, only the engine's protocol ends that access,
    /// and the engine keeps the program's own memory alive until then.
    fn register(&mut self, peer: Rank, extent: Extent<'_>, writable: bool) -> Result<Locator>;

    /// Lets a trusted `peer` read a message at `extent`. The key may reach the rest of the message's [span](crate::spans), and outlast it.
    fn register_message(&mut self, peer: Rank, extent: Extent<'_>) -> Result<Locator> {
        self.register(peer, extent, false)
    }

    fn deregister(&mut self, peer: Rank, locator: Locator);

    /// The most bytes that one [`Self::transfer`] may move.
    fn max_transfer(&self) -> usize;

    /// Whether the threads that post and poll copy the bytes, and not a NIC.
    fn is_software(&self) -> bool {
        false
    }

    /// Whether each poll of the transport is a system call.
    fn is_polled_by_system_call(&self) -> bool {
        self.is_software()
    }

    /// Starts a read or a write. The engine has checked its key and its range.
    ///
    /// # Safety
    ///
    /// Until the transfer completes, which may be never, the local extent is not written by others
    /// and, for a read, not read by them either.
    unsafe fn transfer(&mut self, peer: Rank, transfer: Transfer<'_>) -> Result<Post>;

    /// Cuts short the transfers with `id`, if the transport can. Each still completes. A streamed
    /// transport lets go of their memory at once.
    fn cancel(&mut self, _peer: Rank, _id: usize) {}

    /// Whether a peer that has been cut off may not know it yet, and so would believe that its transfers succeed.
    fn is_parting(&self, _peer: Rank) -> bool {
        false
    }

    /// Sends no more to a connected `peer`, and reports it [lost](Event::Lost) after the frames that it
    /// has already sent. If this returns false, the engine disconnects the peer at once.
    fn give_up(&mut self, _peer: Rank, _why: &str) -> bool {
        false
    }
}
