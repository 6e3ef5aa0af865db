//! The control frames and the requests that wait to go to a peer, and which links have something to transmit.
//!
//! Each service queues its own traffic apart, so one that is out of credit holds up no other. Queueing
//! marks the link dirty, and the driver transmits on every dirty link before the lock is released.

use std::collections::VecDeque;
use std::mem::replace;

use rma_core::credit::{self, Wallet};
use rma_core::error::{Cause, Checked, Error, ErrorKind, Result, Violation};
use rma_core::ops::OpId;
use rma_core::wire::{Frame, status};
use rma_core::{Rank, control};
use smallvec::SmallVec;

use super::Base;
use super::link::LinkId;
use super::routes::Route;
use super::upcall::Kick;

/// Twice what a peer can cause by revoking all its regions at once.
const MOST_RESPONSES: usize = 2 * control::REGIONS;

/// The transport had no room.
pub(crate) struct Busy;

#[derive(Default)]
pub(crate) struct Outbox {
    pub(super) sequence: u32,
    /// Control frames need no credit, and go first and in order. An operation may end when its frame has gone.
    control: VecDeque<(Frame, Box<[u8]>, Option<OpId>)>,
    /// How many of `control` are replies, which the peer's request credit bounds.
    replies: u32,
    /// Upper bound on the frames in `control` that the peer's own frames have caused.
    responses: usize,
    /// How many `Leave` frames we owe the peer.
    pub(crate) leaves: usize,
    requests: VecDeque<Frame>,
    pub(crate) request_credit: Wallet<{ credit::REQUESTS }>,
    is_dirty: bool,
    is_blocked: bool,
    /// Traffic was waiting for credit after the last transmit.
    is_starved: bool,
    turn: bool,
}

impl Outbox {
    pub(crate) fn queued_control(&self) -> usize {
        self.control.len()
    }

    /// Whether a request could go now without overtaking another.
    pub(crate) fn may_request(&self) -> bool {
        self.requests.is_empty() && self.request_credit.has(1)
    }

    /// Returns true at every other call, so that two kinds of traffic can take turns to go first.
    pub(crate) fn take_turn(&mut self) -> bool {
        self.turn ^= true;
        self.turn
    }

    /// Drops the frames of a lost link.
    pub(super) fn clear(&mut self) {
        *self = Self { is_dirty: self.is_dirty, is_blocked: self.is_blocked, ..Self::default() };
    }

    /// Checks what handling one of the peer's frames has queued. `before` is the earlier `queued_control`.
    #[inline]
    pub(crate) fn check_responses(&mut self, before: usize) -> Checked {
        self.responses += self.control.len().saturating_sub(before);
        if self.replies > credit::REQUESTS {
            Err(Violation("it asked more than its credit allows"))
        } else if self.responses + self.leaves > MOST_RESPONSES {
            Err(Violation("it keeps asking, and takes no answer"))
        } else {
            Ok(())
        }
    }
}

/// The error for the `status` with which `peer` has refused a request.
pub(crate) fn refusal(peer: Rank, code: u64) -> Error {
    match code {
        status::REVOKED => Cause::Revoked { rank: peer }.into(),
        status::CLOSED => Cause::Unreceived { rank: peer }.into(),
        status::CANCELLED => Cause::Aborted.into(),
        _ => Cause::PeerLimit { rank: peer }.into(),
    }
}

/// Whether an error comes from this rank's lack of memory or registrations, which a peer cannot know of.
pub(crate) fn is_local(error: &Error) -> bool {
    error.rank().is_none() && error.kind() != ErrorKind::Closed
}

/// The result that the `status` of an answer from `peer` stands for.
pub(crate) fn result_of(peer: Rank, code: u64) -> Result<()> {
    if code == status::OK { Ok(()) } else { Err(refusal(peer, code)) }
}

impl Base {
    /// Sends a frame straight to the transport, unless it would overtake a control frame or the transport
    /// is busy. Every path that skips the queues goes through here. Returns true if the frame has gone.
    #[inline(always)]
    pub(crate) fn send_now(&mut self, id: LinkId, frame: Frame, body: &[u8]) -> bool {
        self.send_as(id, frame, body, false)
    }

    /// As `send_now`. A frame that `may_wait` can stay in the transport until that is next polled.
    #[inline(always)]
    pub(crate) fn send_as(
        &mut self,
        id: LinkId,
        frame: Frame,
        body: &[u8],
        may_wait: bool,
    ) -> bool {
        let link = &self.links[id];
        self.needs_drain |= link.route == Some(Route::LOOPBACK);
        let is_clear = link.is_open() && link.outbox.control.is_empty();
        let is_waiting =
            is_clear.then(|| self.links.transmit_as(id, frame, body, may_wait).ok()).flatten();
        if is_waiting == Some(true) {
            self.kick(Kick::IfAsleep);
        }
        is_waiting.is_some()
    }

    /// As `send_now`, to a peer that may have no link yet.
    #[inline(always)]
    pub(crate) fn send_now_to(&mut self, peer: Rank, frame: Frame, body: &[u8]) -> bool {
        self.links.find(peer).is_some_and(|id| self.send_now(id, frame, body))
    }

    /// Queues a control frame. A frame for a lost peer is dropped.
    pub(crate) fn post(&mut self, peer: Rank, frame: impl Into<Frame>) {
        self.post_for(peer, frame.into(), None);
    }

    /// As `post`, and completes the tracked operation `id` when the frame has gone.
    pub(crate) fn post_for(&mut self, peer: Rank, frame: Frame, id: Option<OpId>) {
        self.post_with(peer, frame, Box::default(), id);
    }

    /// As `post_for`, for a frame with a payload.
    pub(crate) fn post_with(
        &mut self,
        peer: Rank,
        frame: Frame,
        payload: Box<[u8]>,
        id: Option<OpId>,
    ) {
        let link = self.link(peer);
        if !link.is_lost() {
            link.outbox.replies += u32::from(frame.is_reply());
            link.outbox.control.push_back((frame, payload, id));
            self.mark_dirty(peer);
        }
    }

    /// Queues a frame that needs request credit. The peer's reply returns the credit.
    pub(crate) fn request(&mut self, peer: Rank, frame: impl Into<Frame>) {
        self.link(peer).outbox.requests.push_back(frame.into());
        self.mark_dirty(peer);
    }

    /// Has the driver transmit to `peer` before the lock is released.
    pub(crate) fn mark_dirty(&mut self, peer: Rank) {
        if !replace(&mut self.link(peer).outbox.is_dirty, true) {
            self.dirty.push(peer);
        }
        self.needs_drain = true;
    }

    #[inline]
    pub(crate) fn next_dirty(&mut self) -> Option<Rank> {
        self.dirty.pop().inspect(|&peer| self.link(peer).outbox.is_dirty = false)
    }

    /// Leaves the traffic for `peer` to the next thread that polls, and makes sure that one will.
    pub(crate) fn put_off(&mut self, peer: Rank) {
        self.hold_back(peer);
        self.kick(Kick::IfAsleep);
    }

    /// As `put_off`, where an event is due that will wake the progress task anyway.
    pub(crate) fn hold_back(&mut self, peer: Rank) {
        if !replace(&mut self.link(peer).outbox.is_blocked, true) {
            self.blocked.push(peer);
        }
    }

    #[inline]
    pub(crate) fn has_blocked(&self) -> bool {
        !self.blocked.is_empty()
    }

    /// Takes the peers whose traffic has been put off.
    pub(crate) fn take_blocked(&mut self) -> SmallVec<[Rank; 8]> {
        let peers: SmallVec<_> = self.blocked.drain(..).collect();
        peers.iter().for_each(|&peer| self.link(peer).outbox.is_blocked = false);
        peers
    }

    #[inline]
    pub(crate) fn transmit_control(&mut self, id: LinkId) -> Result<(), Busy> {
        while let Some((frame, payload, op)) = self.links[id].outbox.control.pop_front() {
            let sent = self.links.transmit(id, frame, &payload);
            let outbox = &mut self.links[id].outbox;
            if sent.is_err() {
                outbox.control.push_front((frame, payload, op));
                return sent;
            }
            outbox.replies -= u32::from(frame.is_reply());
            outbox.responses = outbox.responses.saturating_sub(1);
            if let Some(op) = op {
                self.complete(op, Ok(()));
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn transmit_requests(&mut self, id: LinkId) -> Result<(), Busy> {
        while let Some(&frame) = self.links[id].outbox.requests.front()
            && self.links[id].outbox.request_credit.has(1)
        {
            self.links.transmit(id, frame, &[])?;
            let outbox = &mut self.links[id].outbox;
            outbox.requests.pop_front();
            outbox.request_credit.spend(1);
        }
        Ok(())
    }

    /// Counts a wait for credit if one begins. `is_starved` covers the traffic that services queue.
    #[inline]
    pub(crate) fn count_starving(&mut self, id: LinkId, is_starved: bool) {
        let outbox = &mut self.links[id].outbox;
        let is_starved = is_starved || !outbox.requests.is_empty();
        self.credit_waits += u64::from(!replace(&mut outbox.is_starved, is_starved) && is_starved);
    }
}
