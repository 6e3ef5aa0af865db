//! The pieces of a move that the transport reads or writes in place.

use rma_core::Rank;
use rma_core::error::Result;
use rma_core::packet::Action;
use rma_core::transport::{Direction, Locator, Post, Transfer};

use super::{Move, Purpose};
use crate::engine::State;
use crate::engine::lock::Kick;
use crate::engine::outbox::Busy;

const OPENING_PIECE: usize = 60 << 10;
/// A run of a layout goes in place from this length on, where it would take half a packet.
const LONG_RUN: usize = 8 << 10;

/// Bytes that are contiguous on both sides.
struct Run {
    near: usize,
    far: usize,
    len: usize,
}

impl Move {
    /// The run that comes next if that goes in place, and otherwise where the next such starts.
    fn next_run(&self) -> std::result::Result<Run, usize> {
        let (plan, offset) = (&self.plan, self.region().1);
        let (start, end) = (self.unclaimed.start, self.unclaimed.end);
        if plan.is_plain() || start == end {
            return Ok(Run { near: start, far: offset + start, len: end - start });
        }
        let mut shapes = plan.near.iter().chain(&plan.far);
        if plan.action.reduce().is_some() || shapes.any(|shape| shape.longest_block() < LONG_RUN) {
            return Err(end);
        }
        let (mut near, mut far) =
            (plan.near_at(start).cursor(), plan.far_at(offset, start).cursor());
        let mut at = start;
        while at < end {
            let len = (end - at).min(near.run()).min(far.run());
            let run = Run { near: near.take(len), far: far.take(len), len };
            if len >= LONG_RUN {
                return if at == start { Ok(run) } else { Err(at) };
            }
            at += len;
        }
        Err(end)
    }
}

impl State {
    /// Posts pieces of the peer's moves in turn, so that a large one does not hold up the rest.
    pub(in crate::engine) fn pump_moves(&mut self, peer: Rank) -> std::result::Result<(), Busy> {
        while let Some(key) = self.link(peer).outbox.moves.pop_front() {
            let is_opening = self.is_opening(key);
            match self.post_piece(peer, key, if is_opening { OPENING_PIECE } else { usize::MAX }) {
                Ok(Post::Busy) => {
                    self.link(peer).outbox.moves.push_front(key);
                    return Err(Busy);
                }
                Ok(_) if self.moves[key].unclaimed.is_empty() => {}
                Ok(_) => {
                    self.link(peer).outbox.moves.push_back(key);
                    if is_opening {
                        return Err(Busy);
                    }
                }
                Err(error) => {
                    self.moves[key].unclaimed = 0..0;
                    self.stop_move(key, error);
                }
            }
            self.finish_move_if_done(key);
        }
        Ok(())
    }

    /// Posting a write in software copies it, and the call that starts a large one must not take
    /// that long. So it posts a little, and the rest waits for the next thread to poll: the caller if
    /// it awaits, or else the progress task, which that little's completion wakes.
    fn is_opening(&self, key: usize) -> bool {
        let this = &self.moves[key];
        this.plan.action == Action::Put
            && this.unclaimed.start == 0
            && this.attachment().is_some_and(|far| self.is_offloaded(far, this.unclaimed.end))
    }

    fn post_piece(&mut self, peer: Rank, key: usize, most: usize) -> Result<Post> {
        let link = self.links.get(peer).expect("the peer has a link");
        let this = &mut self.moves[key];
        let attachment = this.region().0;
        if matches!(this.purpose, Purpose::Op(_)) {
            attachment.check_attached()?;
        }
        let Locator { key: remote_key, address } = attachment.region.locator;
        let run = match this.next_run() {
            Ok(run) => run,
            Err(end) => {
                let job = this.claim_for_packing(key, end);
                self.pack_stream(peer, job);
                return Ok(Post::Done);
            }
        };
        let transport = &mut self.transports[link.transport];
        let len = run.len.min(transport.max_transfer()).min(most);
        if len == 0 {
            return Ok(Post::Done);
        }
        let transfer = Transfer {
            id: key,
            direction: if this.plan.action.writes() { Direction::Write } else { Direction::Read },
            local: this.local.extent(run.near, len),
            remote: Locator { key: remote_key, address: address.wrapping_add(run.far as u64) },
        };
        // SAFETY: the move holds these bytes as a `Lent` until the piece completes, and no other of its
        // pieces writes them. If that never happens, they are retired.
        let post = unsafe { transport.transfer(peer, transfer) }?;
        if post != Post::Busy {
            this.unclaimed.start += len;
        }
        if post == Post::InFlight {
            this.outstanding += 1;
            self.kick(Kick::IfAsleep);
        }
        Ok(post)
    }
}
