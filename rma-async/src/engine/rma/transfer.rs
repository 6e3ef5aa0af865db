//! A transfer is the bytes of one put, get, accumulate or message on their way, a piece at a time.
#![allow(unsafe_code)]

use std::mem::{replace, take};
use std::ops::Range;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Error, ErrorKind, Result, quarantined};
use rma_core::layout::Shape;
use rma_core::ops::OpId;
use rma_core::packet::Action;

use super::packing::{Job, SMALL};
use super::{Rma, RmaPeer, RmaState};
use crate::engine::base::TRANSPORT;
use crate::engine::base::{Kick, LinkId, Pending, Upcall};
use crate::engine::region::{Access, Attachment};
use crate::memory::{Lent, Place, Raw};

/// What a transfer does, and to which bytes of each side. Both sides have been checked to have `positions`.
#[derive(Clone)]
pub(crate) struct Plan {
    pub(crate) action: Action,
    pub(crate) near: Option<Arc<Shape>>,
    pub(crate) far: Option<Arc<Shape>>,
    pub(crate) positions: Range<usize>,
}

impl Plan {
    #[inline]
    pub(crate) fn plain(action: Action, len: usize) -> Self {
        Self { action, near: None, far: None, positions: 0..len }
    }

    /// Whether the plan is one contiguous copy.
    pub(super) fn is_plain(&self) -> bool {
        self.action.reduce().is_none() && self.has_no_layout()
    }

    pub(crate) fn has_no_layout(&self) -> bool {
        self.near.is_none() && self.far.is_none()
    }

    pub(super) fn near_at(&self, position: usize) -> Place<'_> {
        Place { shape: self.near.as_deref(), offset: 0, position }
    }

    pub(super) fn far_at(&self, offset: usize, position: usize) -> Place<'_> {
        Place { shape: self.far.as_deref(), offset, position }
    }
}

/// The other end of a transfer.
pub(crate) enum Far {
    /// A region, from this offset on.
    Region(Arc<Attachment>, usize),
    /// A message that is already here, but not in the buffer of its receiver.
    Stored(Lent),
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Op(OpId),
    /// Reads the message with this key.
    Message(usize),
    /// The peer is lost and the owner has been told. The transfer only holds memory for the transport.
    None,
}

pub(super) struct Transfer {
    pub(super) plan: Plan,
    pub(super) local: Lent,
    pub(super) far: Far,
    pub(super) unclaimed: Range<usize>,
    /// The pieces that are being copied, are with the transport, or are on their way in packets.
    pub(super) outstanding: usize,
    pub(super) error: Option<Error>,
    pub(super) purpose: Purpose,
    /// The transfer's place among the offloaded copies.
    pub(super) ticket: Option<u64>,
    /// The transfer's place among those of its peer.
    slot: usize,
    /// The transfer is small, and was posted by itself because nothing was in flight before it.
    is_lone: bool,
    is_cancelled: bool,
    /// A signal follows the transfer, whose answer will do for both.
    pub(super) is_signalled: bool,
}

impl Transfer {
    pub(super) fn attachment(&self) -> Option<&Arc<Attachment>> {
        if let Far::Region(attachment, _) = &self.far { Some(attachment) } else { None }
    }

    pub(super) fn region(&self) -> (&Attachment, usize) {
        let Far::Region(attachment, offset) = &self.far else {
            unreachable!("stored messages are copied")
        };
        (attachment, *offset)
    }

    /// The peer, if the bytes go through its transport and not through a mapping.
    fn remote_peer(&self) -> Option<Rank> {
        self.attachment().filter(|far| far.mapped().is_none()).map(|far| far.peer)
    }

    /// Claims the bytes up to `end` as one piece to be packed.
    pub(super) fn claim_for_packing(&mut self, key: usize, end: usize) -> Job {
        self.outstanding += 1;
        Job::Part { key, range: replace(&mut self.unclaimed.start, end)..end }
    }

    pub(super) fn inspect(&self, pending: &mut Pending) -> &'static str {
        pending.size = self.plan.positions.end;
        match (self.remote_peer(), self.outstanding) {
            (None, _) if self.ticket.is_some() => "this rank's progress to copy it",
            (Some(_), 0) => TRANSPORT,
            _ => "its transfer to complete",
        }
    }
}

impl RmaState {
    /// The key that the next transfer gets.
    pub(crate) fn next_transfer(&self) -> usize {
        self.transfers.vacant_key()
    }

    /// Whether the transport to a peer has any of our transfers.
    pub(crate) fn has_remote_transfers(&self, link: LinkId) -> bool {
        self.peers[link]
            .transfers
            .iter()
            .any(|(_, &key)| self.transfers[key].remote_peer().is_some())
    }
}

impl Rma<'_> {
    /// Whether a transfer is so large, and its transport such, that it keeps a core busy for a while.
    pub(crate) fn is_offloaded(&self, far: &Attachment, len: usize) -> bool {
        len >= self.base.settings.offload_threshold
            && match far.access {
                Access::Mapped(_) => false,
                Access::Streamed(_) => true,
                Access::Rdma(..) | Access::Frames => self.base.links.routes.is_software(),
            }
    }

    /// Reads the `len` bytes of a message into `buffer`. [`Upcall::Read`] follows, with the key `message`.
    pub(crate) fn start_read(&mut self, message: usize, len: usize, buffer: Raw, far: Far) {
        self.add_transfer(Plan::plain(Action::Get, len), buffer, far, Purpose::Message(message));
    }

    pub(super) fn insert_transfer(
        &mut self,
        plan: Plan,
        buffer: Raw,
        far: Far,
        purpose: Purpose,
    ) -> usize {
        let key = self.own.next_transfer();
        let plan = if plan.positions.is_empty() { Plan::plain(plan.action, 0) } else { plan };
        let (unclaimed, local) = (plan.positions.clone(), Lent::new(buffer));
        let slot = if let Far::Region(far, _) = &far {
            self.peer(far.peer).transfers.insert(key)
        } else {
            0
        };
        let (outstanding, error, ticket, is_lone, is_cancelled, is_signalled) = Default::default();
        self.own.transfers.insert(Transfer {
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
            is_cancelled,
            is_signalled,
        });
        key
    }

    /// A small copy is over before this returns.
    pub(super) fn add_transfer(&mut self, plan: Plan, buffer: Raw, far: Far, purpose: Purpose) {
        let key = self.insert_transfer(plan, buffer, far, purpose);
        let this = &mut self.own.transfers[key];
        if this.plan.action.reduce().is_some() {
            self.start_in_order(key);
            return;
        }
        let len = this.unclaimed.len();
        let Some(peer) = this.remote_peer() else { return self.start_copy(key, len) };
        let RmaPeer { packing, posting, .. } = &mut self.own.peers[self.base.id(peer)];
        // An owner that applies every byte does not wait for us to hear of a revoke, so even an empty transfer asks it.
        let is_small =
            len <= SMALL && (len > 0 || !matches!(this.region().0.access, Access::Rdma(..)));
        if is_small && this.plan.far.is_none() && matches!(purpose, Purpose::Op(_)) {
            let far = this.region().0;
            let is_held = far.holds_puts
                && self.base.other_lanes + self.base.lane == 0
                && this.plan.action == Action::Put
                && packing.is_idle();
            let may_go_alone = matches!(far.access, Access::Rdma(..))
                && this.plan.is_plain()
                && (packing.is_idle() || !self.base.settings.coalesces);
            if is_held || !may_go_alone {
                let job = this.claim_for_packing(key, this.unclaimed.end);
                return if is_held {
                    self.hold_put(peer, job, len)
                } else {
                    self.pack_small(peer, job, len)
                };
            }
            this.is_lone = true;
            packing.lone += 1;
        }
        posting.push_back(key);
        self.base.mark_dirty(peer);
    }

    pub(crate) fn on_piece_done(&mut self, key: usize, result: Result<()>) {
        self.base.pieces_done += 1;
        if let Some(peer) = self.own.transfers[key].remote_peer() {
            let done = &mut self.base.link(peer).pieces_done;
            *done = done.wrapping_add(1);
        }
        self.own.transfers[key].outstanding -= 1;
        if let Err(error) = result {
            self.stop_transfer(key, error);
        }
        self.finish_if_done(key);
    }

    /// Starts no more pieces.
    pub(super) fn stop_transfer(&mut self, key: usize, error: Error) {
        let this = &mut self.own.transfers[key];
        // A loss outranks any other error, because after a loss a piece may still land.
        this.error.take_if(|first| {
            first.kind() != ErrorKind::PeerLost && error.kind() == ErrorKind::PeerLost
        });
        this.error.get_or_insert(error);
        this.ticket.take().map(|ticket| self.own.copies.remove(&ticket));
        if !take(&mut this.unclaimed).is_empty()
            && let Some(peer) = this.remote_peer()
        {
            self.peer(peer).posting.retain(|&queued| queued != key);
        }
    }

    /// Ends a transfer with `error` as soon as its pieces have ended, and cuts those short if the transport can.
    pub(crate) fn cancel_transfer(&mut self, key: usize, error: Error) {
        self.own.transfers[key].is_cancelled = true;
        self.stop_transfer(key, error);
        if let Some(peer) = self.own.transfers[key].remote_peer() {
            // An empty transfer waits there too.
            self.peer(peer).posting.retain(|&queued| queued != key);
            let rdma = self.base.links.rdma(self.base.id(peer));
            rdma.into_iter().for_each(|rdma| rdma.cancel(peer, key));
            self.base.kick(Kick::IfAsleep);
        }
        self.finish_if_done(key);
    }

    /// Frees the buffer of a cancelled transfer that has no future, unless a NIC or a copy may be using it.
    /// Returns false if the transfer goes on with its buffer.
    pub(crate) fn free_if_cancelled(&mut self, key: usize) -> bool {
        let Some(this) = self.own.transfers.get_mut(key) else { return true };
        let is_ours =
            |far: &Arc<Attachment>| matches!(far.access, Access::Streamed(_) | Access::Frames);
        let is_free = this.is_cancelled && this.attachment().is_some_and(is_ours);
        if is_free {
            // SAFETY: a stream has let go of it in the cancel, and no packet of a transfer that has an error touches it.
            self.base.free(Some(unsafe { this.local.take() }));
        }
        is_free
    }

    fn remove_transfer(&mut self, key: usize) -> Transfer {
        let this = self.own.transfers.remove(key);
        if let Some(far) = this.attachment() {
            self.peer(far.peer).transfers.remove(this.slot);
        }
        this
    }

    pub(super) fn finish_if_done(&mut self, key: usize) {
        if self.own.transfers[key].outstanding > 0 || !self.own.transfers[key].unclaimed.is_empty()
        {
            return;
        }
        let Transfer { plan, local, far, error, purpose, is_lone, is_cancelled, .. } =
            self.remove_transfer(key);
        if matches!(purpose, Purpose::None) {
            local.lift_quarantine();
        }
        // SAFETY: every piece has been reported done, and no more will start.
        let buffer = unsafe { local.reclaim() };
        match far {
            Far::Stored(stored) => {
                // SAFETY: as above, and this end was lent to nothing but the transfer.
                let stored = unsafe { stored.reclaim() };
                if let (Purpose::Message(key), true) = (purpose, is_cancelled) {
                    return self.base.upcall(Upcall::Uncopied { key, stored, buffer });
                }
                self.base.free(Some(stored));
            }
            Far::Region(attachment, _) if matches!(purpose, Purpose::Op(_)) => {
                if is_lone {
                    self.on_lone_ended(attachment.peer);
                } else if plan.action.reduce().is_some() {
                    self.poke_if_watched(&attachment);
                }
                match error.as_ref().filter(|error| error.kind() == ErrorKind::PeerLost) {
                    // A write may still land, so the owner must not be told that the region has drained.
                    Some(error) => self.base.report_if_lost(error),
                    None => self.regions().leave_attachment(&attachment),
                }
            }
            Far::Region(..) => {}
        }
        self.report_transfer(purpose, Some(buffer), error.map_or(Ok(()), Err));
    }

    fn report_transfer(&mut self, purpose: Purpose, buffer: Option<Raw>, result: Result<()>) {
        match purpose {
            Purpose::Op(id) => self.on_transfer_done(id, buffer, result),
            Purpose::Message(key) => self.base.upcall(Upcall::Read(key, buffer, result)),
            Purpose::None => self.base.free(buffer),
        }
    }

    /// Fails the transfers of a lost peer. A chunk that is being copied ends soon, and is waited for. A
    /// piece that an RDMA transport has may never end, so its operation fails now and loses its buffer.
    pub(super) fn fail_transfers(&mut self, peer: Rank, error: &Error) {
        for key in self.peer(peer).transfers.iter().map(|(_, &key)| key).collect::<Vec<_>>() {
            self.stop_transfer(key, error.clone());
            let this = &mut self.own.transfers[key];
            if matches!(this.region().0.access, Access::Streamed(_)) {
                this.outstanding = 0;
            }
            if this.outstanding > 0 && this.remote_peer().is_some() {
                let purpose = replace(&mut this.purpose, Purpose::None);
                if !matches!(purpose, Purpose::None) {
                    self.base.free(this.local.quarantine());
                }
                let error = match this.local.is_in_heap() {
                    true => error.clone(),
                    false => quarantined(peer, this.local.page_count(), error),
                };
                self.report_transfer(purpose, None, Err(error));
            } else {
                self.finish_if_done(key);
            }
        }
    }

    /// Retires the memory that the transports never gave back. A transport that cannot close safely still holds it.
    pub(crate) fn retire_posted(&mut self) {
        let posted = self.own.transfers.iter().filter(|(_, this)| this.remote_peer().is_some());
        for key in posted.map(|(key, _)| key).collect::<Vec<_>>() {
            self.remove_transfer(key);
        }
    }
}
