//! The messages of a call. Each has a tag of the world of calls, and ends with a fixed trailer.
//!
//! A client numbers its calls in the order of their requests. Each request is answered by exactly one
//! reply, even if it is cancelled, so that no message is left unreceived. The items of a stream precede that reply.

use bytemuck::{Pod, Zeroable};
use rma_core::element::Element;
use rma_core::error::Error;
use rma_core::matching::{Pattern, SERVING, STREAMING, Tag, world};
use rma_core::ops::OpId;

use crate::engine::message::Accepts;
use crate::finish::{self, Finish};
use crate::memory::Raw;
use crate::operation::Entry;
use crate::{Operation, Peer};

/// A request of up to this many bytes has its body with it. A longer one follows, so that it can be refused unread.
pub(super) const INLINE: usize = 4096 - size_of::<Request>();
/// The most that a reply has of text that says why a call has failed.
pub(super) const MOST_TEXT: usize = 1024;

const fn tag(value: u64) -> Tag {
    Tag { value, world: world::CALLS }
}

/// Each world has tags of its own for requests and for signals, so it can have a server of its own.
pub(super) fn request_tag(peer: &Peer) -> Tag {
    tag(SERVING | peer.handle.context << 1 & !STREAMING)
}

pub(super) fn signal_tag(peer: &Peer) -> Tag {
    tag(request_tag(peer).value | 1)
}

/// Before a server that has drained closes a connection, it sends the number of the last request that it has read.
pub(super) const LAST_CALL: Tag = tag(0);

/// Calls are numbered from one, across all worlds, and stay below this.
pub(super) const MOST_CALLS: u64 = STREAMING >> 1;

pub(super) fn reply_tag(call: u64, is_stream: bool) -> Tag {
    tag(call << 1 | if is_stream { STREAMING } else { 0 })
}

pub(super) fn body_tag(call: u64) -> Tag {
    tag(call << 1 | 1)
}

/// The `timeout` of a request that has no deadline. Its `sent` means nothing.
pub(super) const NO_TIMEOUT: u64 = u64::MAX;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Request {
    pub(super) call: u64,
    /// The client's [clock](crate::engine::base::call_clock), and the nanoseconds from then to the deadline.
    pub(super) sent: u64,
    pub(super) timeout: u64,
    /// Of the body.
    pub(super) len: u32,
    /// The most that the client takes as a reply.
    pub(super) limit: u32,
    pub(super) is_stream: u64,
}

impl Request {
    pub(super) fn reply_tag(&self) -> Tag {
        reply_tag(self.call, self.is_stream != 0)
    }
}

/// What a client tells the server of a call that is under way.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Signal {
    pub(super) call: u64,
    pub(super) kind: u32,
    pub(super) credit: u32,
}

/// The values of [`Signal::kind`].
pub(super) mod signal {
    pub(in crate::service) const CANCEL: u32 = 0;
    /// The program has taken items of a stream that had cost `credit`.
    pub(in crate::service) const TAKEN: u32 = 1;
    /// The server has let the call expire too early, so it is wrong about the client's clock.
    pub(in crate::service) const EARLY: u32 = 2;
}

/// The credit of a stream: how far its items may be ahead of the program that reads them.
pub(super) const WINDOW: u32 = 256 << 10;

/// The credit that an item of `len` bytes costs. A stream has between 2 and 256 items on their way.
pub(super) fn cost_of(len: usize) -> u32 {
    len.clamp(WINDOW as usize / 256, WINDOW as usize / 2) as u32
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Reply {
    pub(super) status: u64,
    /// What was too large, and the limit.
    pub(super) len: u64,
    pub(super) limit: u64,
}

/// The values of [`Reply::status`]. The body is a value after `OK` and `ITEM`, and otherwise text.
pub(super) mod status {
    pub(in crate::service) const OK: u64 = 0;
    pub(in crate::service) const CANCELLED: u64 = 1;
    pub(in crate::service) const PANICKED: u64 = 2;
    pub(in crate::service) const REQUEST_TOO_LARGE: u64 = 3;
    pub(in crate::service) const REPLY_TOO_LARGE: u64 = 4;
    pub(in crate::service) const UNREADABLE: u64 = 5;
    /// The server could not take the request or send the reply.
    pub(in crate::service) const FAILED: u64 = 6;
    pub(in crate::service) const DRAINING: u64 = 7;
    pub(in crate::service) const EXPIRED: u64 = 8;
    /// An item of a stream, and the clean end of one.
    pub(in crate::service) const ITEM: u64 = 9;
    pub(in crate::service) const END: u64 = 10;
}

pub(super) fn split<T: Pod>(message: &[u8]) -> Option<(&[u8], T)> {
    let (body, trailer) = message.split_at(message.len().checked_sub(size_of::<T>())?);
    Some((body, bytemuck::pod_read_unaligned(trailer)))
}

/// Nobody hears of a failure, which the peer's loss or closing explains.
pub(super) fn send_signal(server: &Peer, call: u64, kind: u32, credit: u32) {
    let signal = Signal { call, kind, credit };
    let send = server.handle.lock().messages().send_signal(
        server.rank,
        signal_tag(server),
        bytemuck::bytes_of(&signal),
    );
    drop(sending(server, Ok(send)));
}

/// The future of a send that the engine has started, if it has not ended at once.
pub(super) fn sending(peer: &Peer, send: Result<Option<OpId>, Error>) -> Operation<()> {
    match send {
        Ok(None) => Operation::ready(()),
        Ok(Some(id)) => Operation::waiting(Entry::new(&peer.handle, id), finish::done),
        Err(error) => Operation::refused(error),
    }
}

/// A longer message than `most` is dropped, and is an error.
pub(super) fn receive(peer: &Peer, tag: Tag, most: usize) -> Operation<Raw> {
    start(peer, tag, Accepts::Capped(most), finish::raw)
}

/// Drops the message with `tag`, whenever it comes.
pub(super) fn discard(peer: &Peer, tag: Tag) {
    drop(start(peer, tag, Accepts::Discard, finish::done));
}

fn start<T>(peer: &Peer, tag: Tag, accepts: Accepts, finish: Finish<T, Error>) -> Operation<T> {
    let pattern = Pattern::new(tag, Some(peer.rank));
    Operation::start(
        &peer.handle,
        |driver| driver.messages().start_receive(pattern, Element::of::<u8>(), accepts, None),
        finish,
    )
}
