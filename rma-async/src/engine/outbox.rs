//! What waits to go to a peer, for want of a connection, of room or of credit.
//!
//! Each kind of traffic queues apart, so that one that is out of credit holds up no other. Posting
//! only queues; `settle` sends before the lock is released, so no handler runs inside another.

use std::collections::VecDeque;

use rma_core::Rank;
use rma_core::credit::{self, Wallet};
use rma_core::error::Violation;
use rma_core::matching::Tag;
use rma_core::ops::OpId;
use rma_core::ranks::RankMap;
use rma_core::transport::{Post, Transport};
use rma_core::wants::{Backlog, HeldNotices};
use rma_core::wire::{self, Frame, MAX_HEAD};

use super::link::{Link, Status};
use super::lock::Kick;
use super::packing::Packing;
use super::{LOOPBACK, NETWORK, State};

/// Twice what a peer can cause by revoking all its regions at once.
const MOST_RESPONSES: usize = 2 * rma_core::control::REGIONS;

#[derive(Default)]
pub(super) struct Outbox {
    pub(super) sequence: u32,
    /// That of the last eager message.
    pub(super) world: u64,
    /// Needs no credit, since each answers something that did. Goes first, and in order.
    pub(super) control: VecDeque<Frame>,
    /// How many of `control` are replies. The peer's request credit bounds it.
    replies: u32,
    /// No more than how many of `control` the peer's own frames have called for, and its farewells that have not gone.
    pub(super) responses: usize,
    pub(super) farewells: usize,
    /// Collective contexts that have a header for the peer.
    pub(super) headers: VecDeque<u64>,
    pub(super) requests: VecDeque<Frame>,
    pub(super) notices: VecDeque<(Tag, OpId)>,
    /// Notifications whose operations have ended, and that wait for credit.
    pub(super) held_notices: HeldNotices,
    /// Sends, deliveries and farewells.
    pub(super) messages: Backlog<OpId>,
    /// Keys of moves with pieces to post.
    pub(super) moves: VecDeque<usize>,
    pub(super) packing: Packing,

    pipes_go_first: bool,
    /// Something was left waiting for credit the last time that all was looked at.
    is_starved: bool,

    pub(super) request_credit: Wallet<{ credit::REQUESTS }>,
    pub(super) notice_credit: Wallet<{ credit::NOTICES }>,
    pub(super) message_credit: Wallet<{ credit::MESSAGES }>,
    pub(super) eager_credit: Wallet<{ credit::EAGER_BYTES }>,
}

/// The transport had no room.
pub(super) struct Busy;

#[inline(always)]
fn send(
    via: &mut dyn Transport,
    peer: Rank,
    sequence: &mut u32,
    frame: Frame,
    body: &[u8],
) -> Result<(), Busy> {
    if via.send(peer, frame.encode(*sequence, &mut [0; MAX_HEAD]), body) == Post::Busy {
        return Err(Busy);
    }
    *sequence = sequence.wrapping_add(1);
    Ok(())
}

impl Outbox {
    #[inline(always)]
    pub(super) fn transmit(
        &mut self,
        via: &mut dyn Transport,
        peer: Rank,
        frame: Frame,
        body: &[u8],
    ) -> Result<(), Busy> {
        send(via, peer, &mut self.sequence, frame, body)
    }

    pub(super) fn push_control(&mut self, frame: Frame) {
        self.replies += u32::from(frame.is_reply());
        self.control.push_back(frame);
    }

    pub(super) fn pop_control(&mut self) {
        self.replies -= self.control.pop_front().map_or(0, |frame| frame.is_reply().into());
        self.responses = self.responses.saturating_sub(1);
    }

    /// Tells whether something waits for credit, and nothing did before.
    #[inline]
    fn starts_to_starve(&mut self) -> bool {
        let is_starved = !self.messages.is_empty()
            || !self.held_notices.is_empty()
            || !self.requests.is_empty()
            || self.packing.is_starved();
        !std::mem::replace(&mut self.is_starved, is_starved) && is_starved
    }

    pub(super) fn check_replies(&self) -> Result<(), Violation> {
        if self.replies > credit::REQUESTS {
            Err(Violation("it asked more than its credit allows"))
        } else if self.responses + self.farewells > MOST_RESPONSES {
            Err(Violation("it keeps asking, and takes no answer"))
        } else {
            Ok(())
        }
    }

    pub(super) fn on_credit(&mut self, credit: wire::Credit) -> Result<(), Violation> {
        self.message_credit.refund(credit.messages)?;
        self.eager_credit.refund(credit.eager)?;
        self.notice_credit.refund(credit.notices)
    }
}

/// Sends a frame to another rank now, if it would overtake no control frame, and tells whether it did.
#[inline(always)]
pub(super) fn try_transmit(
    links: &mut RankMap<Box<Link>>,
    transports: &mut [Box<dyn Transport>],
    peer: Rank,
    frame: Frame,
    body: &[u8],
) -> bool {
    let Some(link) = links.get_mut(peer) else { return false };
    matches!(link.status, Status::Open)
        && link.transport == NETWORK
        && link.outbox.control.is_empty()
        && link.outbox.transmit(&mut *transports[NETWORK], peer, frame, body).is_ok()
}

impl State {
    /// Queues a control frame. One to a lost peer is dropped.
    pub(super) fn post(&mut self, peer: Rank, frame: impl Into<Frame>) {
        let (link, frame) = (self.link(peer), frame.into());
        if !link.is_lost() {
            link.outbox.push_control(frame);
            self.stir(peer);
        }
    }

    /// As `post`, but it does not queue unless it has to.
    #[inline(always)]
    pub(super) fn post_at_once(&mut self, peer: Rank, frame: Frame) {
        if !try_transmit(&mut self.links, &mut self.transports, peer, frame, &[]) {
            self.post(peer, frame);
        }
    }

    pub(super) fn request(&mut self, peer: Rank, frame: impl Into<Frame>) {
        self.link(peer).outbox.requests.push_back(frame.into());
        self.stir(peer);
    }

    /// Has the outbox of `peer` looked at before the lock is released.
    pub(super) fn stir(&mut self, peer: Rank) {
        if !std::mem::replace(&mut self.link(peer).is_stirred, true) {
            self.stirred.push(peer);
        }
        self.unsettle();
    }

    pub(super) fn transmit(&mut self, peer: Rank, frame: Frame) -> Result<(), Busy> {
        let link = self.links.get_mut(peer).expect("the peer has a link");
        link.outbox.transmit(&mut *self.transports[link.transport], peer, frame, &[])
    }

    /// Takes every step that needs no news from outside.
    #[inline(always)]
    pub(super) fn settle(&mut self) {
        if self.after.is_unsettled {
            self.settle_now();
        }
    }

    #[inline(never)]
    fn settle_now(&mut self) {
        while std::mem::take(&mut self.after.is_unsettled) {
            while let Some(peer) = self.stirred.pop() {
                self.link(peer).is_stirred = false;
                if self.pump(peer).is_err() {
                    self.put_off(peer);
                }
            }
            if let Some(event) = self.next_event(LOOPBACK) {
                self.on_event(event);
                self.unsettle();
            }
            if !self.ended_parts.is_empty() {
                self.hand_in_parts();
            }
            self.ask_for_awaited();
            self.advance_connections();
            self.advance_close();
        }
    }

    /// Leaves the outbox of `peer` to the next thread that polls.
    pub(super) fn put_off(&mut self, peer: Rank) {
        self.hold_back(peer);
        self.kick(Kick::IfAsleep);
    }

    /// As `put_off`, if an event is due that will wake the progress task anyway.
    pub(super) fn hold_back(&mut self, peer: Rank) {
        if !std::mem::replace(&mut self.link(peer).is_blocked, true) {
            self.blocked.push(peer);
        }
    }

    /// Tries again for the peers whose transport was busy.
    pub(super) fn retry_blocked(&mut self) {
        let mut blocked = std::mem::take(&mut self.blocked);
        blocked.retain(|&peer| {
            self.packing(peer).on_poll();
            self.link(peer).pipes.on_poll();
            let is_blocked = self.pump(peer).is_err();
            self.link(peer).is_blocked = is_blocked;
            is_blocked
        });
        self.blocked = blocked;
    }

    fn pump(&mut self, peer: Rank) -> Result<(), Busy> {
        if !matches!(self.link(peer).status, Status::Open) {
            return Ok(());
        }
        self.serve_allocs(peer);

        while let Some(&frame) = self.link(peer).outbox.control.front() {
            self.transmit(peer, frame)?;
            self.link(peer).outbox.pop_control();
            if let Frame::Sealed(sealed) = frame {
                self.on_sealed_sent(sealed);
            }
        }
        self.pump_headers(peer)?;
        self.pump_answers(peer)?;
        loop {
            let outbox = &mut self.link(peer).outbox;
            let Some(&frame) = outbox.requests.front().filter(|_| outbox.request_credit.has(1))
            else {
                break;
            };
            self.transmit(peer, frame)?;
            let outbox = &mut self.link(peer).outbox;
            outbox.requests.pop_front();
            outbox.request_credit.spend(1);
        }
        self.pump_notices(peer)?;
        self.pump_messages(peer)?;
        // None waits for another to have room, and a pipe that never pauses gets only every other chance.
        let outbox = &mut self.link(peer).outbox;
        outbox.pipes_go_first ^= true;
        let pipes = outbox.pipes_go_first.then(|| self.pump_pipes(peer));
        let others = self.pump_packets(peer).and(self.pump_moves(peer));
        self.credit_waits += u64::from(self.link(peer).outbox.starts_to_starve());
        let pipes = pipes.unwrap_or_else(|| self.pump_pipes(peer));
        self.review_connection(peer);
        others.and(pipes)
    }
}
