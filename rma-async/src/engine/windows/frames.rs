//! Passes frames and losses to a window's protocols, and acts on what comes out.

use rma_core::Rank;
use rma_core::error::{Error, Result, Violation};
use rma_core::ops::OpId;
use rma_core::window::{Event, Events};
use rma_core::wire::{self, Frame, status};

use super::epochs::Part;
use super::{Protocol, Task, Window};
use crate::engine::State;
use crate::engine::op::Prize;
use crate::engine::send::refusal;

type Checked = std::result::Result<(), Violation>;

impl Window {
    /// `peer` will answer nothing more.
    fn on_gone(&mut self, peer: Rank, error: &Error) {
        self.directory.on_answer(peer, Err(error.clone()), &mut self.events);
        match &mut self.protocol {
            Protocol::Pscw(pscw) => pscw.on_gone(peer, error, &mut self.events),
            Protocol::Locks { locks, .. } => locks.on_owner_gone(peer, error, &mut self.events),
            Protocol::None => {}
        }
    }
}

impl State {
    pub(in crate::engine) fn on_window_frame(
        &mut self,
        peer: Rank,
        window: u64,
        frame: Frame,
    ) -> Checked {
        if let Frame::Found(wire::Found { status: status::OK, region, .. }) = frame {
            // Its revocation follows, even if the window is gone here.
            self.on_grant(peer, region)?;
        }
        let theirs = self.links.get(peer).and_then(|link| Some(&link.neighbour.as_ref()?.theirs));
        let Some(this) = self.windows.table.get_mut(window) else {
            if let Frame::Seek(_) | Frame::Post(_) | Frame::Lock(_) | Frame::Unlock(_) = frame {
                self.post(peer, wire::Left { window, fault: self.why_left(window) });
            }
            return Ok(());
        };
        let events = &mut this.events;
        let checked = match (frame, &mut this.protocol) {
            (Frame::Seek(_), _) => {
                self.on_seek(peer, window);
                Ok(())
            }
            (Frame::Found(wire::Found { status, region, .. }), _) => {
                let part = (status == status::OK).then_some(Part { region, spare: None });
                this.directory.on_answer(peer, part.ok_or_else(|| refusal(peer, status)), events);
                Ok(())
            }
            (Frame::Left(left), _) => {
                this.on_gone(peer, &left.fault.error(peer));
                Ok(())
            }
            (Frame::Post(post), Protocol::Pscw(pscw)) => pscw.on_post(peer, post, events),
            (Frame::Complete(done), Protocol::Pscw(pscw)) => pscw.on_complete(peer, done, events),
            (Frame::Lock(lock), Protocol::Locks { locks, slot: index }) => {
                let (slot, index) = (theirs.and_then(|_| locks.new_slot(peer)), *index as u32);
                let checked = locks.on_lock(peer, lock, events);
                slot.inspect(|&slot| self.post(peer, wire::Slot { window, index, slot }));
                checked
            }
            (Frame::Unlock(unlock), Protocol::Locks { locks, .. }) => {
                locks.on_unlock(peer, unlock, events)
            }
            (Frame::Verdict(verdict), Protocol::Locks { locks, .. }) => {
                locks.on_verdict(peer, verdict, events)
            }
            (Frame::Slot(wire::Slot { index, slot, .. }), Protocol::Locks { locks, .. }) => locks
                .on_slot(peer, theirs.and_then(|control| control.lock_words(index as usize)), slot),
            _ => Err(Violation("it used a window in another mode")),
        };
        self.review_window(window);
        checked
    }

    fn on_seek(&mut self, peer: Rank, window: u64) {
        let Some(region) = self.windows.get(window).region else {
            return self.post(peer, wire::Left { window, fault: self.why_left(window) });
        };
        let offer = self.offer(region, peer);
        let (status, region) = (offer.err().unwrap_or(status::OK), offer.unwrap_or_default());
        self.post(peer, wire::Found { window, status, region });
        let this = self.windows.get(window);
        if let Protocol::Pscw(pscw) = &mut this.protocol {
            pscw.on_interest(peer, &mut this.events);
        }
    }

    /// `peer` will release no lock any more. If it is `lost`, it will answer nothing either.
    pub(in crate::engine) fn lose_window_peer(&mut self, peer: Rank, lost: Option<&Error>) {
        for window in self.windows.table.ids() {
            let Some(this) = self.windows.table.get_mut(window) else { continue };
            lost.inspect(|error| this.on_gone(peer, error));
            if let Protocol::Locks { locks, .. } = &mut this.protocol {
                locks.on_holder_gone(peer, &mut this.events);
            }
            self.review_window(window);
        }
    }

    /// Acts on the window's events, and on whatever else has changed.
    #[inline(never)]
    pub(super) fn review_window(&mut self, window: u64) {
        while let Some(this) = self.windows.table.get_mut(window) {
            match this.events.take() {
                Some(event) => self.on_window_event(window, event),
                None if this.is_given_up() || self.refusal.is_some() => {
                    return self.wind_up(window);
                }
                None => return,
            }
        }
    }

    #[inline(always)]
    fn on_window_event(&mut self, window: u64, event: Event) {
        let op = |state: &Self, ticket| {
            state.ops.unfinished(ticket).expect("a ticket is an operation that waits")
        };
        match event {
            Event::Started(ticket, targets) => self.on_started(window, op(self, ticket), targets),
            Event::Waited(ticket, Ok(())) => self.give_window(op(self, ticket)),
            Event::Waited(ticket, Err(error)) => self.ruin(op(self, ticket), error),
            Event::Send(peer, frame) => self.send_for_window(window, peer, *frame),
            Event::Found(ticket, result) => self.on_found(window, op(self, ticket), result),
            Event::Locked(ticket, hold) => self.on_locked(window, op(self, ticket), hold),
            Event::Unlocked(ticket) => self.on_unlocked(op(self, ticket)),
        }
    }

    #[inline(never)]
    fn send_for_window(&mut self, window: u64, peer: Rank, frame: Frame) {
        match self.connect(peer).and_then(|link| link.check_alive()) {
            Ok(()) => self.post(peer, frame),
            Err(error) => self.windows.get(window).on_gone(peer, &error),
        }
    }

    #[inline(never)]
    fn on_found(&mut self, window: u64, id: OpId, result: Result<()>) {
        match (&self.window_work(id).task, result) {
            (&Task::Target { epoch, peer }, result) => {
                self.windows.get(window).lookups -= 1;
                match result.and_then(|()| self.pass_of(window, epoch, peer)) {
                    Ok(pass) => self.award(id, Prize::Pass(pass.expect("it has been found"))),
                    Err(error) => self.complete(id, Err(error)),
                }
            }
            (&Task::Lock(request), Ok(())) => self.acquire(window, id, request),
            (_, result) => self.refuse_lock(window, id, result),
        }
    }

    #[inline(never)]
    fn on_unlocked(&mut self, id: OpId) {
        let (Task::Unlocking(result) | Task::Withdrawing(result)) = &self.window_work(id).task
        else {
            unreachable!("it has let go")
        };
        let result = result.clone();
        self.complete(id, result);
    }

    /// What a window that has been removed still had to say.
    pub(super) fn send_last_words(&mut self, mut events: Events) {
        while let Some(event) = events.take() {
            if let Event::Send(peer, frame) = event
                && self.links.contains(peer)
            {
                self.post(peer, *frame);
            }
        }
    }
}
