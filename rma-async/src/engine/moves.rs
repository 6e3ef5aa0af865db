//! A move is the bytes of one put, get, accumulate or message on their way, a piece at a time.
//!
//! Pieces of a mapped region are [copied](copied) by whichever threads ask for chores. Pieces of any
//! other are [posted](posted) to the transport if they are long runs, and otherwise [packed](packed).
#![allow(unsafe_code)]

mod copied;
mod packed;
mod posted;

use std::ops::Range;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Cause, Error, ErrorKind, Result, lost};
use rma_core::layout::Shape;
use rma_core::ops::OpId;
use rma_core::packet::Action;
use slab::Slab;

pub(crate) use copied::Piece;

use super::inspect::Finding;
use super::packing::{Job, SMALL};
use super::{Attachment, State};
use crate::OperationKind;
use crate::diagnosis::Pending;
use crate::memory::{Lent, Place, Raw};

pub(super) type Moves = Slab<Move>;

/// What is done, and to which bytes of each side. Both have been checked to have `positions`.
#[derive(Clone)]
pub(crate) struct Plan {
    pub(crate) action: Action,
    pub(crate) near: Option<Arc<Shape>>,
    pub(crate) far: Option<Arc<Shape>>,
    pub(crate) positions: Range<usize>,
}

impl Plan {
    #[inline(always)]
    pub(crate) fn plain(action: Action, len: usize) -> Self {
        Self { action, near: None, far: None, positions: 0..len }
    }

    /// Whether a transport can do it in one run.
    pub(super) fn is_plain(&self) -> bool {
        self.action.reduce().is_none() && self.near.is_none() && self.far.is_none()
    }

    fn near_at(&self, position: usize) -> Place<'_> {
        Place { shape: self.near.as_deref(), offset: 0, position }
    }

    fn far_at(&self, offset: usize, position: usize) -> Place<'_> {
        Place { shape: self.far.as_deref(), offset, position }
    }
}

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
    plan: Plan,
    local: Lent,
    far: Far,
    unclaimed: Range<usize>,
    /// Pieces that are being copied, are with the transport, or are on their way in packets.
    outstanding: usize,
    error: Option<Error>,
    purpose: Purpose,
    /// Its place among the chores, if it is copied.
    ticket: Option<u64>,
    /// Its place among the moves of its peer's link, if it has a peer.
    slot: usize,
    /// It is small, and went by itself because nothing was in flight before it.
    is_lone: bool,
}

impl Move {
    fn attachment(&self) -> Option<&Arc<Attachment>> {
        if let Far::Region { attachment, .. } = &self.far { Some(attachment) } else { None }
    }

    fn region(&self) -> (&Attachment, usize) {
        let Far::Region { attachment, offset } = &self.far else {
            unreachable!("stored messages are copied")
        };
        (attachment, *offset)
    }

    /// The peer, if its transport has to move the bytes.
    fn posted_to(&self) -> Option<Rank> {
        self.attachment()
            .filter(|attachment| attachment.mapped.is_none())
            .map(|attachment| attachment.peer)
    }

    /// Takes what is unclaimed up to `end`, as one piece to be packed.
    fn claim_for_packing(&mut self, key: usize, end: usize) -> Job {
        self.outstanding += 1;
        Job::Part { key, range: std::mem::replace(&mut self.unclaimed.start, end)..end }
    }
}

impl State {
    /// Whether a transfer is so large, and its transport such, that it takes a core for a while.
    pub(super) fn is_offloaded(&self, far: &Attachment, len: usize) -> bool {
        far.mapped.is_none() && len >= self.settings.offload_threshold && self.moves_in_software()
    }

    /// Starts the move that gets the next vacant key. A small copy is over before this returns.
    pub(super) fn start_move(&mut self, plan: Plan, buffer: Raw, far: Far, purpose: Purpose) {
        let (unclaimed, local) = (plan.positions.clone(), Lent::new(buffer));
        let (outstanding, error, ticket, is_lone) = Default::default();
        let slot = match &far {
            Far::Region { attachment, .. } => {
                let key = self.moves.vacant_key();
                self.link(attachment.peer).moves.insert(key)
            }
            Far::Stored(_) => 0,
        };
        let new = Move {
            plan,
            local,
            far,
            unclaimed,
            outstanding,
            error,
            purpose,
            ticket,
            slot,
            is_lone,
        };
        let (peer, len) = (new.posted_to(), new.unclaimed.len());
        let is_small = (1..=SMALL).contains(&len)
            && new.plan.far.is_none()
            && matches!(purpose, Purpose::Op(_));
        let key = self.moves.insert(new);
        let Some(peer) = peer else { return self.start_copy(key, len) };
        let packing = &mut self.links.get_mut(peer).expect("the peer has a link").outbox.packing;
        let this = &mut self.moves[key];
        let is_held = this.attachment().is_some_and(|far| far.holds_puts)
            && self.other_lanes + self.lane == 0;
        if is_small && is_held && this.plan.action == Action::Put && packing.is_idle() {
            let job = this.claim_for_packing(key, this.unclaimed.end);
            return self.hold_put(peer, job, len);
        }
        let may_go_alone = this.plan.is_plain() && (packing.is_idle() || !self.settings.coalesces);
        if is_small && !may_go_alone {
            let job = this.claim_for_packing(key, this.unclaimed.end);
            return self.pack_small(peer, job, len);
        }
        this.is_lone = is_small;
        packing.lone += usize::from(is_small);
        self.link(peer).outbox.moves.push_back(key);
        self.stir(peer);
    }

    /// Why a region of `peer` turned away an access that was in bounds and allowed. That can
    /// come before the news of a loss, which is the only thing that ends a lease or a message early.
    pub(super) fn why_unreachable(&mut self, peer: Rank, is_public: bool) -> Error {
        let link = self.link(peer);
        let is_down = link
            .neighbour
            .as_ref()
            .is_some_and(|neighbour| neighbour.has_cut_us_off() || neighbour.theirs.is_down());
        match link.check_alive() {
            Err(error) => error,
            Ok(()) if is_public && !is_down => Cause::Revoked { rank: peer }.into(),
            Ok(()) => lost(
                peer,
                "it has gone, or has disconnected this rank; what was under way may or may not have been applied",
            ),
        }
    }

    pub(super) fn on_piece_done(&mut self, key: usize, result: Result<()>) {
        self.pieces_done += 1;
        if let Some(peer) = self.moves[key].posted_to() {
            let done = &mut self.link(peer).pieces_done;
            *done = done.wrapping_add(1);
        }
        self.moves[key].outstanding -= 1;
        if let Err(error) = result {
            self.stop_move(key, error);
        }
        self.finish_move_if_done(key);
    }

    /// A packed piece will never be answered. `fail_moves` follows.
    pub(super) fn forget_piece(&mut self, key: usize) {
        self.moves[key].outstanding -= 1;
    }

    /// Starts no more pieces.
    fn stop_move(&mut self, key: usize, error: Error) {
        let this = &mut self.moves[key];
        // A loss comes before any other error, for after it a piece may yet land.
        this.error.take_if(|first| {
            first.kind() != ErrorKind::PeerLost && error.kind() == ErrorKind::PeerLost
        });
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

    fn remove_move(&mut self, key: usize) -> Move {
        let this = self.moves.remove(key);
        if let Some(attachment) = this.attachment() {
            self.link(attachment.peer).moves.remove(this.slot);
        }
        this
    }

    fn finish_move_if_done(&mut self, key: usize) {
        if self.moves[key].outstanding > 0 || !self.moves[key].unclaimed.is_empty() {
            return;
        }
        let Move { local, far, error, purpose, is_lone, .. } = self.remove_move(key);
        // SAFETY: every piece has been reported done, and no more will start.
        let buffer = unsafe { local.reclaim() };
        match far {
            // SAFETY: as above; and this end was lent to nothing but the move.
            Far::Stored(stored) => self.free(Some(unsafe { stored.reclaim() })),
            Far::Region { attachment, .. } if matches!(purpose, Purpose::Op(_)) => {
                if is_lone {
                    self.on_lone_ended(attachment.peer);
                }
                match error.as_ref().filter(|error| error.kind() == ErrorKind::PeerLost) {
                    // A write of it may yet land, so the owner must not be told that the region has drained.
                    Some(error) => self.report_if_lost(error),
                    None => self.leave_attachment(&attachment),
                }
            }
            Far::Region { .. } => {}
        }
        self.report_move(purpose, Some(buffer), error.map_or(Ok(()), Err));
    }

    fn on_lone_ended(&mut self, peer: Rank) {
        let packing = self.packing(peer);
        // Losing the peer has reset the count.
        packing.lone = packing.lone.saturating_sub(1);
        if packing.release() {
            self.stir(peer);
        }
    }

    fn report_move(&mut self, purpose: Purpose, buffer: Option<Raw>, result: Result<()>) {
        match purpose {
            Purpose::Op(id) => self.on_transfer_moved(id, buffer, result),
            Purpose::Message(key) => self.on_message_moved(key, buffer, result),
            Purpose::None => self.free(buffer),
        }
    }

    /// What the operation of a move [waits for](super::inspect).
    pub(super) fn inspect_move(&self, key: usize, pending: &mut Pending) -> Finding {
        let this = &self.moves[key];
        pending.size = this.plan.positions.end;
        let kind = match this.plan.action {
            Action::Put => OperationKind::Put,
            Action::Get => OperationKind::Get,
            Action::Accumulate(_) | Action::GetAccumulate(_) => OperationKind::Accumulate,
        };
        let wait = match (this.posted_to(), this.outstanding) {
            (None, _) if this.ticket.is_some() => "this rank's progress to copy it",
            (Some(_), 0) => "room in the transport",
            _ => "its transfer to complete",
        };
        (kind, wait)
    }

    pub(super) fn is_put(&self, key: usize) -> bool {
        self.moves[key].plan.action == Action::Put
    }

    pub(super) fn has_moves_posted_to(&self, peer: Rank) -> bool {
        let link = self.links.get(peer).expect("the peer has a link");
        link.moves.iter().any(|(_, &key)| self.moves[key].posted_to().is_some())
    }

    /// Fails the moves of a lost peer. Chunks that are being copied end soon, and are waited for.
    /// Pieces that a transport has may never end, so their owner is told now and loses its buffer.
    pub(super) fn fail_moves(&mut self, peer: Rank, error: &Error) {
        let keys: Vec<usize> = self.link(peer).moves.iter().map(|(_, &key)| key).collect();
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
        let posted = self.moves.iter().filter(|(_, this)| this.posted_to().is_some());
        for key in posted.map(|(key, _)| key).collect::<Vec<_>>() {
            self.remove_move(key);
        }
    }
}
