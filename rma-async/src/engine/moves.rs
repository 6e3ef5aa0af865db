//! A move is the bytes of one put, get or message on their way, a piece at a time.
//!
//! Pieces of a mapped region are copied by whichever threads ask for chores. Pieces of any other
//! are posted to the transport.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Cause, Error, Result, lost};
use rma_core::ops::OpId;
use rma_core::transport::{Direction, Locator, Post, Transfer};
use slab::Slab;

use super::lock::Kick;
use super::outbox::Busy;
use super::{Attachment, State};
use crate::memory::{Chunk, Lent, Raw};

/// A copy is cut into about this many chunks, within the bounds below. Small chunks share the work
/// evenly and keep a hazard short; large ones spend less on the lock.
const CHUNKS: usize = 16;
const SMALLEST_CHUNK: usize = 64 << 10;
const LARGEST_CHUNK: usize = 512 << 10;
const OPENING_PIECE: usize = 60 << 10;

pub(super) type Moves = Slab<Move>;

pub(super) enum Far {
    Region {
        attachment: Arc<Attachment>,
        offset: usize,
    },
    /// A message that is already here, but not in the buffer of its receiver.
    Stored(Lent),
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Op(OpId),
    Message(usize),
    /// Its peer is lost and its owner has been told. It stays only to hold memory for the transport.
    None,
}

pub(super) struct Move {
    direction: Direction,
    local: Lent,
    far: Far,
    len: usize,
    unclaimed: Range<usize>,
    /// Pieces that are being copied or are with the transport.
    outstanding: usize,
    error: Option<Error>,
    purpose: Purpose,
    /// Its place among the chores, if it is copied.
    ticket: Option<u64>,
}

impl Move {
    fn attachment(&self) -> Option<&Arc<Attachment>> {
        if let Far::Region { attachment, .. } = &self.far { Some(attachment) } else { None }
    }

    /// The peer, if its transport has to move the bytes.
    fn posted_to(&self) -> Option<Rank> {
        self.attachment()
            .filter(|attachment| attachment.mapped.is_none())
            .map(|attachment| attachment.peer)
    }

    fn piece(&mut self, key: usize, part: Range<usize>) -> Piece {
        self.outstanding += 1;
        let far = match &self.far {
            Far::Region { attachment, offset } => {
                FarPiece::Region(attachment.clone(), offset + part.start)
            }
            Far::Stored(stored) => FarPiece::Stored(stored.chunk(part.start, part.len())),
        };
        Piece {
            key,
            direction: self.direction,
            local: self.local.chunk(part.start, part.len()),
            far,
        }
    }
}

/// A copy that needs no lock.
pub(crate) struct Piece {
    key: usize,
    direction: Direction,
    local: Chunk,
    far: FarPiece,
}

enum FarPiece {
    Region(Arc<Attachment>, usize),
    Stored(Chunk),
}

impl Piece {
    /// Returns what `on_piece_copied` needs.
    pub(super) fn copy(self) -> (usize, bool) {
        let landed = match self.far {
            FarPiece::Region(attachment, offset) => attachment
                .mapped
                .as_ref()
                .is_some_and(|far| self.local.exchange(self.direction, far, offset)),
            FarPiece::Stored(source) => {
                self.local.fill_from(source);
                true
            }
        };
        (self.key, landed)
    }
}

impl State {
    /// Whether a transfer is so large, and its transport such, that it takes a core for a while.
    pub(super) fn is_offloaded(&self, far: &Attachment, len: usize) -> bool {
        far.mapped.is_none() && len >= self.settings.offload_threshold && self.moves_in_software()
    }

    /// Starts the move that gets the next vacant key. A small copy is over before this returns.
    pub(super) fn start_move(
        &mut self,
        direction: Direction,
        buffer: Raw,
        len: usize,
        far: Far,
        purpose: Purpose,
    ) {
        let local = Lent::new(buffer);
        let new = Move {
            direction,
            local,
            far,
            len,
            unclaimed: 0..len,
            outstanding: 0,
            error: None,
            purpose,
            ticket: None,
        };
        let peer = new.posted_to();
        let key = self.moves.insert(new);
        if let Some(peer) = peer {
            self.link(peer).outbox.moves.push_back(key);
            self.stir(peer);
        } else if len < self.settings.offload_threshold {
            self.moves[key].unclaimed = 0..0;
            let (key, landed) = self.moves[key].piece(key, 0..len).copy();
            self.on_piece_copied(key, landed);
        } else {
            self.moves[key].ticket = Some(self.need_copy(key));
        }
    }

    /// Takes a chunk of a move that is among the chores.
    ///
    /// Whoever awaits it works from one end and the progress task from the other, so a repeated
    /// transfer finds each half in the same cache. Of two ranks each starts from its own end, so
    /// that holds for a buffer that goes back and forth too.
    pub(super) fn take_piece(&mut self, key: usize, is_awaiter: bool) -> Option<Piece> {
        let this = &mut self.moves[key];
        let ticket = this.ticket?;
        let from_front = is_awaiter == this.attachment().is_none_or(|far| self.rank <= far.peer);
        let size = (this.len / CHUNKS).next_multiple_of(4096).clamp(SMALLEST_CHUNK, LARGEST_CHUNK);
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

    pub(super) fn on_piece_copied(&mut self, key: usize, landed: bool) {
        let this = &self.moves[key];
        let result = match this.attachment() {
            Some(far) if !landed => {
                let is_public = !far.is_lease && matches!(this.purpose, Purpose::Op(_));
                Err(self.why_unreachable(far.peer, is_public))
            }
            _ => Ok(()),
        };
        self.on_piece_done(key, result);
    }

    /// Why a region of `peer` turned away an access that was in bounds and allowed. That can
    /// come before the news of a loss, which is the only thing that ends a lease or a message early.
    pub(super) fn why_unreachable(&mut self, peer: Rank, is_public: bool) -> Error {
        let link = self.link(peer);
        let is_down = link.neighbour.as_ref().is_some_and(|neighbour| neighbour.theirs.is_down());
        match link.check_alive() {
            Err(error) => error,
            Ok(()) if is_public && !is_down => Cause::Revoked { rank: peer }.into(),
            Ok(()) => lost(peer, "it has gone, or has disconnected this rank"),
        }
    }

    pub(super) fn on_piece_done(&mut self, key: usize, result: Result<()>) {
        self.moves[key].outstanding -= 1;
        if let Err(error) = result {
            self.stop_move(key, error);
        }
        self.finish_move_if_done(key);
    }

    /// Starts no more pieces.
    fn stop_move(&mut self, key: usize, error: Error) {
        let this = &mut self.moves[key];
        this.error.get_or_insert(error);
        if let Some(ticket) = this.ticket.take() {
            self.chores.remove_copy(ticket);
        }
        if !std::mem::take(&mut this.unclaimed).is_empty()
            && let Some(peer) = this.posted_to()
        {
            self.link(peer).outbox.moves.retain(|&queued| queued != key);
        }
    }

    fn finish_move_if_done(&mut self, key: usize) {
        if self.moves[key].outstanding > 0 || !self.moves[key].unclaimed.is_empty() {
            return;
        }
        let Move { local, far, error, purpose, .. } = self.moves.remove(key);
        // SAFETY: every piece has been reported done, and no more will start.
        let buffer = unsafe { local.reclaim() };
        match far {
            // SAFETY: as above; and this end was lent to nothing but the move.
            Far::Stored(stored) => self.free(Some(unsafe { stored.reclaim() })),
            Far::Region { attachment, .. } if matches!(purpose, Purpose::Op(_)) => {
                self.leave_attachment(&attachment)
            }
            Far::Region { .. } => {}
        }
        self.report_move(purpose, Some(buffer), error.map_or(Ok(()), Err));
    }

    fn report_move(&mut self, purpose: Purpose, buffer: Option<Raw>, result: Result<()>) {
        match purpose {
            Purpose::Op(id) => self.on_transfer_moved(id, buffer, result),
            Purpose::Message(key) => self.on_message_moved(key, buffer, result),
            Purpose::None => self.free(buffer),
        }
    }

    /// Posts pieces of the peer's moves in turn, so that a large one does not hold up the rest.
    pub(super) fn pump_moves(&mut self, peer: Rank) -> std::result::Result<(), Busy> {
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
        this.direction == Direction::Write
            && this.unclaimed.start == 0
            && !self.turns.habit.awaits_at_once()
            && this.attachment().is_some_and(|far| self.is_offloaded(far, this.len))
    }

    fn post_piece(&mut self, peer: Rank, key: usize, most: usize) -> Result<Post> {
        let link = self.links.get(peer).expect("the peer has a link");
        let this = &mut self.moves[key];
        let Far::Region { attachment, offset } = &this.far else {
            unreachable!("stored messages are copied")
        };
        if matches!(this.purpose, Purpose::Op(_)) {
            link.check_attached(attachment)?;
        }
        let transport = &mut self.transports[link.transport];
        let (start, len) =
            (this.unclaimed.start, this.unclaimed.len().min(transport.max_transfer()).min(most));
        if len == 0 {
            return Ok(Post::Done);
        }
        let Locator { key: remote_key, address } = attachment.region.locator;
        let remote =
            Locator { key: remote_key, address: address.wrapping_add((offset + start) as u64) };
        let transfer = Transfer {
            id: key,
            direction: this.direction,
            local: this.local.extent(start, len),
            remote,
        };
        // SAFETY: the move holds these bytes as a `Lent` until the piece completes. If that never
        // happens, they are retired.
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

    pub(super) fn has_moves_posted_to(&self, peer: Rank) -> bool {
        self.moves.iter().any(|(_, this)| this.posted_to() == Some(peer))
    }

    /// Fails the moves of a lost peer. Chunks that are being copied end soon, and are waited for.
    /// Pieces that a transport has may never end, so their owner is told now and loses its buffer.
    pub(super) fn fail_moves(&mut self, peer: Rank, error: &Error) {
        let is_theirs =
            |this: &Move| this.attachment().is_some_and(|attachment| attachment.peer == peer);
        let keys: Vec<usize> =
            self.moves.iter().filter(|(_, this)| is_theirs(this)).map(|(key, _)| key).collect();
        for key in keys {
            self.stop_move(key, error.clone());
            let this = &mut self.moves[key];
            if this.outstanding > 0 && this.posted_to().is_some() {
                let purpose = std::mem::replace(&mut this.purpose, Purpose::None);
                self.report_move(purpose, None, Err(error.clone()));
            } else {
                self.finish_move_if_done(key);
            }
        }
    }

    /// Retires what the transports never gave back: one that cannot close safely goes on holding it.
    pub(super) fn forget_posted_moves(&mut self) {
        self.moves.retain(|_, this| this.posted_to().is_none());
    }
}
