//! The pieces of a transfer that threads copy through a mapping. A large copy is offloaded: it is done
//! in chunks, with no lock held, by the progress task and by the future that awaits it.

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use rma_core::error::Result;
use rma_core::ops::OpId;

use super::packing::Job;
use super::transfer::{Far, Plan, Purpose, Transfer};
use super::{Rma, RmaRequest, RmaState};
use crate::engine::base::Kick;
use crate::engine::region::Attachment;
use crate::memory::{self, Chunk, Stop, View};

/// A copy is cut into about this many chunks, within the bounds below. Small chunks share the work
/// evenly and keep a hazard short, and large ones spend less on the lock.
const CHUNKS: usize = 8;
const SMALLEST_CHUNK: usize = 128 << 10;
const LARGEST_CHUNK: usize = 512 << 10;

pub(crate) struct Piece {
    key: usize,
    plan: Plan,
    local: Chunk,
    far: FarPiece,
}

enum FarPiece {
    Region(Arc<Attachment>, usize),
    Stored(Chunk),
}

pub(crate) struct Copied {
    key: usize,
    part: Range<usize>,
    outcome: Result<(), Stop>,
}

impl Transfer {
    fn piece(&mut self, key: usize, positions: Range<usize>) -> Piece {
        self.outstanding += 1;
        let far = match &self.far {
            Far::Region(attachment, offset) => FarPiece::Region(attachment.clone(), *offset),
            Far::Stored(stored) => FarPiece::Stored(stored.chunk()),
        };
        Piece { key, plan: Plan { positions, ..self.plan.clone() }, local: self.local.chunk(), far }
    }
}

impl Piece {
    pub(crate) fn copy(self) -> Copied {
        let Self { key, plan, local, far } = self;
        let part = plan.positions.clone();
        let perform = |view: &View<'_>, offset| {
            let near = local.near().at(plan.near.as_deref(), part.start);
            view.perform(plan.action, plan.far_at(offset, part.start), near, part.len())
        };
        let outcome = match far {
            FarPiece::Region(attachment, offset) => {
                attachment.mapped().map_or(Err(Stop::Refused), |far| {
                    far.with_view(memory::Entry::Admitted, |view| perform(view, offset))
                })
            }
            FarPiece::Stored(source) => perform(&source.view(), 0),
        };
        Copied { key, part, outcome }
    }
}

impl RmaState {
    #[inline]
    pub(crate) fn has_copies(&self) -> bool {
        !self.copies.is_empty()
    }

    pub(crate) fn oldest_copy(&self) -> Option<usize> {
        self.copies.first_key_value().map(|(_, &key)| key)
    }
}

impl Rma<'_> {
    pub(super) fn start_copy(&mut self, key: usize, len: usize) {
        let this = &mut self.own.transfers[key];
        if len < self.base.settings.offload_threshold {
            let all = take(&mut this.unclaimed);
            let copied = this.piece(key, all).copy();
            return self.on_piece_copied(copied);
        }
        self.own.last_ticket += 1;
        this.ticket = Some(self.own.last_ticket);
        self.own.copies.insert(self.own.last_ticket, key);
        self.base.kick(Kick::Now);
    }

    /// The transfer of an unfinished operation of this service, if it has one.
    pub(crate) fn transfer_of(&mut self, id: OpId) -> Option<usize> {
        if let RmaRequest::Moving(key, _) = *self.request(id) { Some(key) } else { None }
    }

    /// Takes a chunk of an offloaded copy.
    ///
    /// The awaiting future works from one end and the progress task from the other, so a repeated transfer
    /// finds each half in the same cache. Two ranks start from opposite ends, so that also holds for a
    /// buffer that goes back and forth.
    pub(crate) fn take_piece(&mut self, key: usize, is_awaiter: bool) -> Option<Piece> {
        let this = &mut self.own.transfers[key];
        let ticket = this.ticket?;
        let from_front =
            is_awaiter == this.attachment().is_none_or(|far| self.base.rank <= far.peer);
        let size = (this.plan.positions.len() / CHUNKS)
            .next_multiple_of(4096)
            .clamp(SMALLEST_CHUNK, LARGEST_CHUNK);
        let Range { start, end } = this.unclaimed;
        let part = if from_front {
            start..end.min(start + size)
        } else {
            start.max((end - 1) / size * size)..end
        };
        this.unclaimed = if from_front { part.end..end } else { start..part.start };
        if this.unclaimed.is_empty() {
            this.ticket = None;
            self.own.copies.remove(&ticket);
        }
        Some(this.piece(key, part))
    }

    pub(crate) fn on_piece_copied(&mut self, Copied { key, part, outcome }: Copied) {
        let Err(stop) = outcome else { return self.on_piece_done(key, Ok(())) };
        let (this, far) = (&self.own.transfers[key], self.own.transfers[key].region().0);
        let (peer, is_public) = (far.peer, !far.is_lease && matches!(this.purpose, Purpose::Op(_)));
        match stop {
            // A stripe has stayed locked, so the owner is asked to finish the piece.
            Stop::Blocked(done, _) if !self.base.link(peer).is_lost() => {
                self.pack_stream(peer, Job::Part { key, range: part.start + done..part.end })
            }
            _ => {
                let error = self.why_unreachable(peer, is_public);
                self.on_piece_done(key, Err(error));
            }
        }
    }
}
