//! The messages of a call. Each has a tag of the world of calls, and ends with a fixed trailer.
//!
//! A client numbers its calls in the order of their requests. Each request is answered by exactly one
//! reply, even if it is cancelled, so that no message is left unreceived. A cancellation holds just the number.

use bytemuck::{Pod, Zeroable};
use rma_core::element::Element;
use rma_core::error::Error;

use rma_core::matching::{Pattern, SERVING, Tag, world};

use crate::engine::message::Accepts;
use crate::finish::{self, Finish};
use crate::memory::Raw;

use crate::{Operation, Peer};

/// A request of up to this many bytes has its body with it. A longer one follows, so that it can be refused unread.
pub(super) const INLINE: usize = 4096 - size_of::<Request>();
/// The most that a reply has of text that says why a call has failed.
pub(super) const MOST_TEXT: usize = 1024;

const fn tag(value: u64) -> Tag {
    Tag { value, world: world::CALLS }
}

/// Each world has tags of its own for requests and for cancellations, so it can have a server of its own.
pub(super) fn request_tag(peer: &Peer) -> Tag {
    tag(SERVING | peer.handle.context << 1)
}

pub(super) fn cancel_tag(peer: &Peer) -> Tag {
    tag(request_tag(peer).value | 1)
}

/// Calls are numbered from one, across all worlds, and stay below this.
pub(super) const MOST_CALLS: u64 = SERVING >> 1;

pub(super) fn reply_tag(call: u64) -> Tag {
    tag(call << 1)
}

pub(super) fn body_tag(call: u64) -> Tag {
    tag(call << 1 | 1)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Request {
    pub(super) call: u64,
    /// Of the body.
    pub(super) len: u64,
    /// The most that the client takes as a reply.
    pub(super) limit: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Reply {
    pub(super) status: u64,
    /// What was too large, and the limit.
    pub(super) len: u64,
    pub(super) limit: u64,
}

/// The values of [`Reply::status`]. The body of any but the first is text.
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
}

pub(super) fn split<T: Pod>(message: &[u8]) -> Option<(&[u8], T)> {
    let (body, trailer) = message.split_at(message.len().checked_sub(size_of::<T>())?);
    Some((body, bytemuck::pod_read_unaligned(trailer)))
}

/// Sends a copy of `bytes`. Nobody hears of a later failure, which the peer's loss or closing explains.
pub(super) fn send(peer: &Peer, tag: Tag, bytes: &[u8]) -> Operation<()> {
    peer.send_copy(tag, Element::of::<u8>(), bytes)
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
