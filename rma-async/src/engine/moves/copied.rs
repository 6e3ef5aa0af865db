//! The pieces of a move that threads copy, with no lock held.

use std::ops::Range;
use std::sync::Arc;

use super::{Far, Move, Plan, Purpose};
use crate::engine::packing::Job;
use crate::engine::{Attachment, State};
use crate::memory::{Chunk, Entry, Stop, View};

/// A copy is cut into about this many chunks, within the bounds below. Small chunks share the work
/// evenly and keep a hazard short; large ones spend less on the lock.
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

impl Move {
    fn piece(&mut self, key: usize, positions: Range<usize>) -> Piece {
        self.outstanding += 1;
        let far = match &self.far {
            Far::Region { attachment, offset } => FarPiece::Region(attachment.clone(), *offset),
            Far::Stored(stored) => FarPiece::Stored(stored.chunk()),
        };
        Piece { key, plan: Plan { positions, ..self.plan.clone() }, local: self.local.chunk(), far }
    }
}

impl Piece {
    pub(in crate::engine) fn copy(self) -> Copied {
        let Self { key, plan, local, far } = self;
        let part = plan.positions.clone();
        let perform = |view: &View<'_>, offset| {
            let near = local.near().at(plan.near.as_deref(), part.start);
            view.perform(plan.action, plan.far_at(offset, part.start), near, part.len())
        };
        let outcome = match far {
            FarPiece::Region(attachment, offset) => {
                attachment.mapped.as_ref().map_or(Err(Stop::Refused), |far| {
                    far.with_view(Entry::Admitted, |view| perform(view, offset))
                })
            }
            FarPiece::Stored(source) => perform(&source.view(), 0),
        };
        Copied { key, part, outcome }
    }
}

impl State {
    pub(super) fn start_copy(&mut self, key: usize, len: usize) {
        if len < self.settings.offload_threshold {
            let this = &mut self.moves[key];
            let all = std::mem::take(&mut this.unclaimed);
            let copied = this.piece(key, all).copy();
            self.on_piece_copied(copied);
        } else {
            self.moves[key].ticket = Some(self.need_copy(key));
        }
    }

    /// Takes a chunk of a move that is among the chores.
    ///
    /// Whoever awaits it works from one end and the progress task from the other, so a repeated
    /// transfer finds each half in the same cache. Of two ranks each starts from its own end, so
    /// that holds for a buffer that goes back and forth too.
    pub(in crate::engine) fn take_piece(&mut self, key: usize, is_awaiter: bool) -> Option<Piece> {
        let this = &mut self.moves[key];
        let ticket = this.ticket?;
        let from_front = is_awaiter == this.attachment().is_none_or(|far| self.rank <= far.peer);
        let size = (this.plan.positions.len() / CHUNKS).next_multiple_of(4096);
        let size = size.clamp(SMALLEST_CHUNK, LARGEST_CHUNK);
        let Range { start, end } = this.unclaimed;
        let part = if from_front {
            start..end.min(start + size)
        } else {
            start.max((end - 1) / size * size)..end
        };
        this.unclaimed = if from_front { part.end..end } else { start..part.start };
        if this.unclaimed.is_empty() {
            this.ticket = None;
            self.chores.remove_copy(ticket);
        }
        Some(this.piece(key, part))
    }

    pub(in crate::engine) fn on_piece_copied(&mut self, Copied { key, part, outcome }: Copied) {
        let Err(stop) = outcome else { return self.on_piece_done(key, Ok(())) };
        let (this, far) = (&self.moves[key], self.moves[key].region().0);
        let (peer, is_public) = (far.peer, !far.is_lease && matches!(this.purpose, Purpose::Op(_)));
        match stop {
            Stop::Blocked(done, _) if !self.link(peer).is_lost() => {
                self.pack_stream(peer, Job::Part { key, range: part.start + done..part.end });
            }
            _ => {
                let error = self.why_unreachable(peer, is_public);
                self.on_piece_done(key, Err(error));
            }
        }
    }
}
