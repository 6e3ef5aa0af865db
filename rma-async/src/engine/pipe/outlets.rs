//! The writing end of a pipe, and the stream of a writer that cannot map the ring.
//!
//! Such a writer's messages are copied into frames. The first goes at once. Those that follow before
//! anybody has polled share frames, which go when they are full or at that poll.

use std::collections::VecDeque;
use std::mem::{replace, take};

use rma_core::error::{Cause, Error, Result};
use rma_core::pipe::{self, Budget};
use rma_core::wire;

use super::{Bell, PipeId, PipePeer, PipeState, Pipes, Side};
use crate::engine::base::{Busy, LinkId};

/// How many emptied frames are kept for each peer.
const SPARE_FRAMES: usize = 4;
/// Frames lie outside the heap, so a writer waits once this many wait for the transport.
const MOST_SEALED: usize = 64;

#[derive(Default)]
pub(super) struct Outlet {
    pub(super) bell: Bell,
    /// The frame that is being filled, and how many others wait to go.
    open: Vec<u8>,
    sealed: usize,
    /// The cells and messages that the reader has freed, and that the writer's budget has yet to count.
    refund: (usize, usize),
    /// The reader has been told that we wait for room, and has not answered since.
    is_wanting: bool,
    is_flushing: bool,
    pub(super) is_ended: bool,
    /// The stream was ended by a drop.
    is_broken: bool,
    /// The reader's rank has the whole stream.
    has_arrived: bool,
    /// Once the reader is gone, the low bits of how many messages it had taken.
    taken: Option<u32>,
    is_dropped: bool,
    /// The spilled messages that the reader's rank has yet to take, and the error of the first that it refused.
    pub(super) spills: usize,
    pub(super) refused_spill: Option<Error>,
}

/// The frames of all pipes that wait to go to one peer.
#[derive(Default)]
pub(super) struct Staging {
    sealed: VecDeque<(u32, Vec<u8>)>,
    /// The outlets whose open frame may hold something.
    open: Vec<u32>,
    spares: Vec<Vec<u8>>,
    /// Something has been written since the last poll.
    is_hot: bool,
}

impl Staging {
    fn seal(&mut self, number: u32, outlet: &mut Outlet) {
        self.sealed.push_back((number, take(&mut outlet.open)));
        outlet.sealed += 1;
    }

    /// Frames have `room` bytes. The bytes of an entry may be split between two, and its head may not.
    fn append(
        &mut self,
        number: u32,
        outlet: &mut Outlet,
        room: usize,
        entry: pipe::Entry,
        mut bytes: &[u8],
    ) {
        if outlet.open.len() + size_of::<pipe::Entry>() > room {
            self.seal(number, outlet);
        }
        let mut head = &entry.0.to_le_bytes()[..];
        loop {
            if outlet.open.is_empty() {
                outlet.open = self.spares.pop().unwrap_or_default();
                self.open.extend((self.open.last() != Some(&number)).then_some(number));
            }
            outlet.open.extend_from_slice(take(&mut head));
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(room - outlet.open.len()));
            outlet.open.extend_from_slice(part);
            if bytes.is_empty() {
                return;
            }
            self.seal(number, outlet);
        }
    }
}

impl PipePeer {
    fn outlet(&mut self, id: PipeId) -> (&mut Outlet, &mut Staging) {
        (
            self.outlets.get_mut(&id.number).expect("an outlet stays while its writer does"),
            &mut self.staging,
        )
    }

    fn seal_all(&mut self) {
        while let Some(number) = self.staging.open.pop() {
            if let Some(outlet) =
                self.outlets.get_mut(&number).filter(|outlet| !outlet.open.is_empty())
            {
                self.staging.seal(number, outlet);
            }
        }
    }
}

impl PipeState {
    /// Whether nothing of a stream waits to go to a peer.
    #[inline]
    pub(crate) fn is_flushed(&self, link: LinkId) -> bool {
        let Staging { sealed, open, .. } = &self.peers[link].staging;
        sealed.is_empty() && open.is_empty()
    }

    pub(crate) fn on_poll(&mut self, link: LinkId) {
        self.peers[link].staging.is_hot = false;
    }
}

impl Pipes<'_> {
    pub(super) fn outlet(&mut self, id: PipeId) -> &mut Outlet {
        self.peer(id.peer).outlet(id).0
    }

    /// Appends to a stream whose budget has room. Returns true if the writer must `refill` before the next message.
    pub(crate) fn stream(&mut self, id: PipeId, entry: pipe::Entry, bytes: &[u8]) -> Result<bool> {
        self.check(id)?;
        let (coalesces, room, this) =
            (self.base.settings.coalesces, self.base.link(id.peer).room.packet, self.peer(id.peer));
        let (outlet, staging) = this.outlet(id);
        staging.append(id.number, outlet, room, entry, bytes);
        let is_backed_up = outlet.sealed >= MOST_SEALED;
        if !replace(&mut staging.is_hot, coalesces) {
            this.seal_all();
        }
        let (has_sealed, has_open) =
            (!this.staging.sealed.is_empty(), !this.staging.open.is_empty());
        if has_sealed {
            self.base.mark_dirty(id.peer);
        }
        if has_open {
            self.base.put_off(id.peer)
        } else {
            self.base.hold_back(id.peer)
        }
        Ok(is_backed_up)
    }

    /// Adds what has been freed to `budget`. Returns true if it then has `cells`, and otherwise news will come.
    pub(crate) fn refill(&mut self, id: PipeId, budget: &mut Budget, cells: usize) -> Result<bool> {
        self.check(id)?;
        let (room, this) = (self.base.link(id.peer).room.packet, self.peer(id.peer));
        let (outlet, staging) = this.outlet(id);
        outlet.is_flushing = outlet.sealed >= MOST_SEALED;
        if outlet.is_flushing {
            return Ok(false);
        }
        let (freed, messages) = take(&mut outlet.refund);
        if let Err(violation) = budget.refund(freed, messages) {
            self.base.expel(id.peer, violation);
            return Err(violation.by(id.peer));
        }
        if !budget.has(cells) && !replace(&mut outlet.is_wanting, true) {
            staging.append(id.number, outlet, room, pipe::Entry::new(pipe::Kind::Want, 0, 0), &[]);
            this.seal_all();
            self.base.mark_dirty(id.peer);
        }
        Ok(budget.has(cells))
    }

    /// Changes an outlet, if it is still there, and tells its writer.
    fn update_outlet(&mut self, id: PipeId, change: impl FnOnce(&mut Outlet)) {
        self.peer(id.peer).outlets.get_mut(&id.number).map(change);
        self.ring(id);
    }

    pub(super) fn on_freed(&mut self, id: PipeId, cells: u32, messages: u32) {
        self.update_outlet(id, |Outlet { refund, is_wanting, .. }| {
            *refund = (
                refund.0.saturating_add(cells as usize),
                refund.1.saturating_add(messages as usize),
            );
            *is_wanting = false;
        });
    }

    pub(super) fn on_stream_arrived(&mut self, id: PipeId) {
        self.update_outlet(id, |outlet| outlet.has_arrived = true);
    }

    pub(super) fn on_reader_gone(&mut self, id: PipeId, taken: u32) {
        self.peer(id.peer).pairing.drop_ring(id.number);
        self.update_outlet(id, |outlet| {
            outlet.taken = Some(taken);
            outlet.bell.failure.get_or_insert(Cause::BrokenPipe { rank: id.peer }.into());
        });
    }

    /// Sends what has been held back. Returns true if the transport has it all, and otherwise news will come.
    pub(crate) fn flush(&mut self, id: PipeId) -> Result<bool> {
        self.peer(id.peer).seal_all();
        self.base.mark_dirty(id.peer);
        let outlet = self.outlet(id);
        outlet.is_flushing = outlet.sealed > 0 || !outlet.open.is_empty();
        if outlet.is_flushing {
            self.base.link(id.peer).check_alive().map(|()| false)
        } else {
            Ok(true)
        }
    }

    /// Fails if any of the `sent` messages is known to be lost. Returns true if the reader is known to have
    /// taken them all, or to have been given the end of the stream.
    pub(crate) fn check_delivered(&mut self, id: PipeId, sent: u64) -> Result<bool> {
        let Outlet { bell, has_arrived, taken, .. } = self.outlet(id);
        match (&bell.failure, *has_arrived) {
            _ if *taken == Some(sent as u32) => Ok(true),
            (Some(error), _) => Err(error.clone()),
            (None, true) => Ok(true),
            (None, false) => self.base.link(id.peer).check_alive().map(|()| false),
        }
    }

    /// The same for a writer that maps the ring, and whose reader is still there. A reader can read the
    /// ring for as long as its process lives.
    pub(crate) fn check_mapped(&mut self, id: PipeId, sent: u64) -> Result<()> {
        let has_closed =
            self.base.link(id.peer).is_closing && self.outlet(id).bell.failure.is_none();
        if has_closed { Ok(()) } else { self.check_delivered(id, sent).map(drop) }
    }

    /// Follows the stream with an empty frame. A writer that maps the ring has ended the ring first.
    pub(crate) fn end_outlet(&mut self, id: PipeId) {
        let (is_lost, this) = (self.base.link(id.peer).is_lost(), self.peer(id.peer));
        this.seal_all();
        let (outlet, staging) = this.outlet(id);
        if !replace(&mut outlet.is_ended, true) && !is_lost {
            staging.seal(id.number, outlet);
            self.base.mark_dirty(id.peer);
        }
    }

    pub(crate) fn drop_outlet(&mut self, id: PipeId) {
        let outlet = self.outlet(id);
        (outlet.is_broken, outlet.is_dropped) = (!outlet.is_ended, true);
        self.end_outlet(id);
        if self.base.link(id.peer).is_lost() || self.outlet(id).sealed == 0 {
            self.peer(id.peer).outlets.remove(&id.number);
        }
    }

    #[inline]
    pub(crate) fn transmit(&mut self, link: LinkId) -> Result<(), Busy> {
        self.send_offers(link);
        if self.own.is_flushed(link) && self.own.peers[link].debtors.is_empty() {
            Ok(())
        } else {
            self.send_staged(link)
        }
    }

    fn send_staged(&mut self, link: LinkId) -> Result<(), Busy> {
        let peer = self.base.links[link].peer;
        if !self.own.peers[link].staging.is_hot {
            self.own.peers[link].seal_all();
            self.pay_debts(peer);
        }
        loop {
            let PipePeer { staging, outlets, .. } = &mut self.own.peers[link];
            let Some(&(number, ref bytes)) = staging.sealed.front() else { return Ok(()) };
            let outlet =
                outlets.get_mut(&number).expect("an outlet stays until its frames have gone");
            self.base.links.transmit(
                link,
                wire::Stream { pipe: number, is_broken: outlet.is_broken.into() }.into(),
                bytes,
            )?;
            if let Some((_, mut frame)) =
                staging.sealed.pop_front().filter(|_| staging.spares.len() < SPARE_FRAMES)
            {
                frame.clear();
                staging.spares.push(frame);
            }
            outlet.sealed -= 1;
            if outlet.sealed == 0 && outlet.is_dropped {
                outlets.remove(&number);
            } else if outlet.sealed == 0 && take(&mut outlet.is_flushing) {
                self.ring(PipeId { peer, number, side: Side::Writer });
            }
        }
    }
}
