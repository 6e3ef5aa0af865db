//! The writer's side of a pipe, and above all of one whose ring it cannot map.
//!
//! Its messages are copied into frames. The first goes at once. Those that follow before anybody has
//! polled share frames, which go when they are full or at that poll.

use std::collections::VecDeque;

use rma_core::Rank;
use rma_core::error::{Error, Result};
use rma_core::pipe::{Budget, Entry, Kind};
use rma_core::wire;

use super::{PipeId, Pipes, Post, Side};
use crate::engine::State;
use crate::engine::outbox::Busy;

/// Emptied frames that are kept for each peer.
const SPARE_FRAMES: usize = 4;
/// Frames lie outside the heap, so a writer waits once it has so many that the transport has not taken.
const MOST_SEALED: usize = 64;

#[derive(Default)]
pub(super) struct Outlet {
    pub(super) post: Post,
    /// The frame that is being filled, and how many others wait to go.
    open: Vec<u8>,
    sealed: usize,
    /// Cells and messages that the reader has freed, and the writer's budget has yet to count.
    refund: (usize, usize),
    /// The reader has been told that we wait for room, and has not answered since.
    is_wanting: bool,
    is_flushing: bool,
    pub(super) is_ended: bool,
    /// It was ended by a drop.
    is_broken: bool,
    /// The reader's rank has the whole stream.
    pub(super) has_arrived: bool,
    /// The low bits of how many messages the reader had taken, once it is gone.
    pub(super) taken: Option<u32>,
    is_dropped: bool,
    /// Spilled messages that the reader's rank has yet to take, and the first that it has refused.
    pub(super) spills: usize,
    pub(super) refused_spill: Option<Error>,
}

/// What waits to go to one peer, from all pipes.
#[derive(Default)]
pub(super) struct Staging {
    sealed: VecDeque<(u32, Vec<u8>)>,
    /// Outlets whose open frame may hold something.
    open: Vec<u32>,
    spares: Vec<Vec<u8>>,
    /// Something has been written since the last poll.
    is_hot: bool,
}

impl Staging {
    fn seal(&mut self, number: u32, outlet: &mut Outlet) {
        self.sealed.push_back((number, std::mem::take(&mut outlet.open)));
        outlet.sealed += 1;
    }

    /// An entry is never split between frames of `room` bytes, and its bytes may be.
    fn append(
        &mut self,
        number: u32,
        outlet: &mut Outlet,
        room: usize,
        entry: Entry,
        mut bytes: &[u8],
    ) {
        if outlet.open.len() + size_of::<Entry>() > room {
            self.seal(number, outlet);
        }
        let mut head = &entry.0.to_le_bytes()[..];
        loop {
            if outlet.open.is_empty() {
                outlet.open = self.spares.pop().unwrap_or_default();
                self.open.extend((self.open.last() != Some(&number)).then_some(number));
            }
            outlet.open.extend_from_slice(std::mem::take(&mut head));
            let part = bytes.split_off(..bytes.len().min(room - outlet.open.len()));
            outlet.open.extend_from_slice(part.expect("it is no longer than the whole"));
            if bytes.is_empty() {
                return;
            }
            self.seal(number, outlet);
        }
    }
}

impl Pipes {
    pub(in crate::engine) fn is_flushed(&self) -> bool {
        self.staging.sealed.is_empty() && self.staging.open.is_empty()
    }

    pub(in crate::engine) fn on_poll(&mut self) {
        self.staging.is_hot = false;
    }

    fn outlet(&mut self, id: PipeId) -> (&mut Outlet, &mut Staging) {
        (
            self.outlets.get_mut(&id.number).expect("it stays while its writer does"),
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

impl State {
    /// Appends to the stream of a pipe. The writer's budget has room. Tells whether it must `refill` before the next.
    pub(crate) fn stream(&mut self, id: PipeId, entry: Entry, bytes: &[u8]) -> Result<bool> {
        let (coalesces, room) = (self.settings.coalesces, self.link(id.peer).room.packet);
        let pipes = self.pipes(id.peer);
        pipes.check(id)?;
        let (outlet, staging) = pipes.outlet(id);
        staging.append(id.number, outlet, room, entry, bytes);
        let is_backed_up = outlet.sealed >= MOST_SEALED;
        if !std::mem::replace(&mut staging.is_hot, coalesces) {
            pipes.seal_all();
        }
        let (has_sealed, has_open) =
            (!pipes.staging.sealed.is_empty(), !pipes.staging.open.is_empty());
        if has_sealed {
            self.stir(id.peer);
        }
        if has_open {
            self.put_off(id.peer)
        } else {
            self.hold_back(id.peer)
        }
        Ok(is_backed_up)
    }

    /// Adds what has been freed to `budget`, and tells whether that has `cells`. If not, news will come.
    pub(crate) fn refill(&mut self, id: PipeId, budget: &mut Budget, cells: usize) -> Result<bool> {
        let room = self.link(id.peer).room.packet;
        let pipes = self.pipes(id.peer);
        pipes.check(id)?;
        let (outlet, staging) = pipes.outlet(id);
        outlet.is_flushing = outlet.sealed >= MOST_SEALED;
        if outlet.is_flushing {
            return Ok(false);
        }
        let (freed, messages) = std::mem::take(&mut outlet.refund);
        if let Err(violation) = budget.refund(freed, messages) {
            self.expel(id.peer, violation);
            return self.check_pipe(id).map(|()| false);
        }
        if !budget.has(cells) && !std::mem::replace(&mut outlet.is_wanting, true) {
            staging.append(id.number, outlet, room, Entry::new(Kind::Want, 0, 0), &[]);
            pipes.seal_all();
            self.stir(id.peer);
        }
        Ok(budget.has(cells))
    }

    pub(super) fn on_freed(&mut self, id: PipeId, cells: u32, messages: u32) {
        if let Some(Outlet { refund, is_wanting, .. }) =
            self.pipes(id.peer).outlets.get_mut(&id.number)
        {
            *refund = (
                refund.0.saturating_add(cells as usize),
                refund.1.saturating_add(messages as usize),
            );
            *is_wanting = false;
            self.ring(id);
        }
    }

    /// Sends what has been held back, and tells whether the transport has all of it. If not, news will come.
    pub(crate) fn flush_outlet(&mut self, id: PipeId) -> Result<bool> {
        self.pipes(id.peer).seal_all();
        self.stir(id.peer);
        self.settle();
        let link = self.link(id.peer);
        let outlet = link.pipes.outlet(id).0;
        outlet.is_flushing = outlet.sealed > 0 || !outlet.open.is_empty();
        let is_flushed = !outlet.is_flushing;
        if is_flushed { Ok(true) } else { link.check_alive().map(|()| false) }
    }

    /// Fails if any of the `sent` messages is known to be lost. Returns true if the reader is known to
    /// have taken them all, or to have been given the end of the stream.
    pub(crate) fn check_delivered(&mut self, id: PipeId, sent: u64) -> Result<bool> {
        let link = self.link(id.peer);
        let Outlet { post, has_arrived, taken, .. } = link.pipes.outlet(id).0;
        match (&post.failure, *has_arrived) {
            _ if *taken == Some(sent as u32) => Ok(true),
            (Some(error), _) => Err(error.clone()),
            (None, true) => Ok(true),
            (None, false) => link.check_alive().map(|()| false),
        }
    }

    /// The same for a writer that maps the ring, and whose reader is still there. That can read the
    /// ring for as long as its process lives.
    pub(crate) fn check_mapped(&mut self, id: PipeId, sent: u64) -> Result<()> {
        let link = self.link(id.peer);
        let has_closed = link.is_closing && link.pipes.outlet(id).0.post.failure.is_none();
        if has_closed { Ok(()) } else { self.check_delivered(id, sent).map(drop) }
    }

    /// Returns true once every spilled message is in the reader's memory, and fails if one never will be.
    pub(crate) fn check_spills(&mut self, id: PipeId) -> Result<bool> {
        let Outlet { spills, refused_spill, .. } = self.pipes(id.peer).outlet(id).0;
        refused_spill.clone().map_or(Ok(*spills == 0), Err)
    }

    /// Follows the stream with an empty frame. A writer that maps the ring has ended that first.
    pub(crate) fn end_outlet(&mut self, id: PipeId) {
        let link = self.link(id.peer);
        let is_lost = link.is_lost();
        link.pipes.seal_all();
        let (outlet, staging) = link.pipes.outlet(id);
        if !std::mem::replace(&mut outlet.is_ended, true) && !is_lost {
            staging.seal(id.number, outlet);
            self.stir(id.peer);
        }
    }

    pub(crate) fn drop_outlet(&mut self, id: PipeId) {
        let outlet = self.pipes(id.peer).outlet(id).0;
        outlet.is_broken = !outlet.is_ended;
        self.end_outlet(id);
        let link = self.link(id.peer);
        link.pipes.outlet(id).0.is_dropped = true;
        if link.is_lost() || link.pipes.outlet(id).0.sealed == 0 {
            link.pipes.outlets.remove(&id.number);
        }
    }

    #[inline]
    pub(super) fn pump_streams(&mut self, peer: Rank) -> std::result::Result<(), Busy> {
        let pipes = self.pipes(peer);
        if pipes.is_flushed() && pipes.debtors.is_empty() { Ok(()) } else { self.send_staged(peer) }
    }

    fn send_staged(&mut self, peer: Rank) -> std::result::Result<(), Busy> {
        if !self.pipes(peer).staging.is_hot {
            self.pipes(peer).seal_all();
            self.pay_debts(peer);
        }
        loop {
            let link = self.links.get_mut(peer).expect("the peer has a link");
            let Pipes { staging, outlets, .. } = &mut link.pipes;
            let Some(&(number, ref bytes)) = staging.sealed.front() else { return Ok(()) };
            let outlet = outlets.get_mut(&number).expect("it stays until its frames have gone");
            let stream = wire::Stream { pipe: number, is_broken: outlet.is_broken.into() };
            link.outbox.transmit(
                &mut *self.transports[link.transport],
                peer,
                stream.into(),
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
            } else if outlet.sealed == 0 && std::mem::take(&mut outlet.is_flushing) {
                self.ring(PipeId { peer, number, side: Side::Writer });
            }
            self.nudge_close();
        }
    }
}
