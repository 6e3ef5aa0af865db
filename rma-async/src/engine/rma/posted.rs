//! The pieces of a transfer that an RDMA transport reads or writes in place. All others are handed on to be packed.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use rma_core::error::{Cause, Result};
use rma_core::layout::{Shape, locate};
use rma_core::memory::Extent;
use rma_core::packet::Action;
use rma_core::transport::{self, Direction, Locator, Post};

use super::Rma;
use super::packing::SMALL;
use super::transfer::Transfer;
use crate::engine::base::{Busy, Kick, LinkId, is_local};
use crate::engine::region::Access;

/// The size of the first piece of a large put over a transport that copies in software.
const OPENING_PIECE: usize = 60 << 10;
/// A run of a layout goes in place from this length on, where it would take half a packet.
const LONG_RUN: usize = 8 << 10;
/// The same for any run over a stream, where a run in place costs its receiver a system call.
const LONG_STREAMED_RUN: usize = 16 << 10;

/// Bytes that follow each other on both sides, by their offsets in the buffer and in the region.
struct Run {
    near: usize,
    far: usize,
    len: usize,
}

impl Transfer {
    /// The next run if it goes in place, and otherwise the position up to which the bytes must be packed.
    fn next_run(&self) -> Result<Run, usize> {
        let (plan, (attachment, offset)) = (&self.plan, self.region());
        let Range { start, end } = self.unclaimed;
        let long_run = match &attachment.access {
            Access::Rdma(_, far) => {
                let near = self.local.extent(0, 0).pages;
                let is_tiny = |pages: &Arc<Shape>| pages.size() / pages.blocks() < SMALL;
                if far.iter().chain(near).any(is_tiny) {
                    return Err(end);
                }
                LONG_RUN
            }
            Access::Streamed(_) if plan.positions.len() >= LONG_STREAMED_RUN => LONG_STREAMED_RUN,
            _ => return Err(end),
        };
        let run = |near, far, len| Run { near, far, len };
        if plan.is_plain() {
            return Ok(run(start, offset + start, end - start));
        }
        let mut shapes = plan.near.iter().chain(&plan.far);
        if plan.action.reduce().is_some() || shapes.any(|shape| shape.longest_block() < long_run) {
            return Err(end);
        }
        let (mut near, mut far) =
            (plan.near_at(start).cursor(), plan.far_at(offset, start).cursor());
        let mut at = start;
        while at < end {
            let len = (end - at).min(near.run()).min(far.run());
            let run = run(near.take(len), far.take(len), len);
            if len >= long_run {
                return if at == start { Ok(run) } else { Err(at) };
            }
            at += len;
        }
        Err(end)
    }

    /// The two ends of as much of `run` as one piece can move. A NIC needs each end to be contiguous.
    fn ends_of(&self, Run { near, far, len }: Run) -> (Extent<'_>, Locator) {
        let (local, far, locator) = match &self.region().0.access {
            Access::Rdma(locator, pages) => {
                let (far, run) = locate(pages.as_deref(), far);
                (self.local.extent(near, len.min(run)).first_run(), far, *locator)
            }
            Access::Streamed(locator) => (self.local.extent(near, len), far, *locator),
            _ => unreachable!("only these have runs"),
        };
        (local, locator.plus(far))
    }
}

impl Rma<'_> {
    /// Posts pieces of a peer's transfers in turn, so that a large one does not hold up the rest.
    #[inline]
    pub(crate) fn transmit_transfers(&mut self, link: LinkId) -> Result<(), Busy> {
        while let Some(&key) = self.own.peers[link].posting.front() {
            let is_opening = self.is_opening(key);
            let posted =
                self.post_piece(link, key, if is_opening { OPENING_PIECE } else { usize::MAX });
            if matches!(posted, Ok(Post::Busy)) {
                return Err(Busy);
            }
            self.own.peers[link].posting.pop_front();
            if let Err(error) = posted {
                self.own.transfers[key].unclaimed = 0..0;
                self.stop_transfer(key, error);
            } else if !self.own.transfers[key].unclaimed.is_empty() {
                self.own.peers[link].posting.push_back(key);
                if is_opening {
                    return Err(Busy);
                }
            }
            self.finish_if_done(key);
        }
        Ok(())
    }

    /// Posting a write in software copies it, and the call that starts a large put must not take that long.
    /// So the call posts a small piece, and leaves the rest to the next thread that polls: the caller if it
    /// awaits, or else the progress task, which the completion of that piece wakes.
    fn is_opening(&self, key: usize) -> bool {
        let this = &self.own.transfers[key];
        this.plan.action == Action::Put
            && this.unclaimed.start == 0
            && self.is_offloaded(this.region().0, this.unclaimed.end)
    }

    fn post_piece(&mut self, link: LinkId, key: usize, most: usize) -> Result<Post> {
        let this = &mut self.own.transfers[key];
        let peer = this.region().0.peer;
        this.region().0.check_attached()?;
        if this.unclaimed.is_empty() {
            return Ok(Post::Done);
        }
        let run = match this.next_run() {
            Ok(run) => run,
            Err(end) => {
                let job = this.claim_for_packing(key, end);
                self.pack_stream(peer, job);
                return Ok(Post::Done);
            }
        };
        let rdma = self.base.links.rdma(link).ok_or(Cause::Closed)?;
        let (local, remote) =
            this.ends_of(Run { len: run.len.min(rdma.max_transfer()).min(most), ..run });
        let direction = if this.plan.action.writes() { Direction::Write } else { Direction::Read };
        let (len, piece) = (local.len, transport::Transfer { id: key, direction, local, remote });
        // SAFETY: the transfer holds these bytes as a `Lent` until the piece completes, and none of its
        // other pieces writes them. If the piece never completes, the bytes are retired.
        let post = match unsafe { rdma.transfer(peer, piece) } {
            Err(error) if this.local.is_foreign() && is_local(&error) => {
                rma_core::log!(debug, peer, %error, "packing what cannot be registered");
                let job = this.claim_for_packing(key, this.unclaimed.end);
                self.pack_stream(peer, job);
                return Ok(Post::Done);
            }
            post => post?,
        };
        if post != Post::Busy {
            this.unclaimed.start += len;
            if matches!(this.region().0.access, Access::Rdma(..)) {
                self.base.count_rdma(link, direction, len);
            }
        }
        if post == Post::InFlight {
            this.outstanding += 1;
            self.base.kick(Kick::IfAsleep);
        }
        Ok(post)
    }
}
