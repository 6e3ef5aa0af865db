//! Passes frames and losses to a window's protocols, and acts on the events that come out.

use rma_core::error::{Checked, Error, Result, Violation};
use rma_core::ops::OpId;
use rma_core::wire::{self, Frame, status};
use rma_core::{Rank, window};

use super::epochs::RankPart;
use super::{Granted, Protocol, Task, Window, Windows};
use crate::engine::base::result_of;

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

impl Windows<'_> {
    pub(crate) fn on_frame(&mut self, peer: Rank, window: u64, frame: Frame) -> Checked {
        if let Frame::Found(wire::Found { status: status::OK, region, .. }) = frame {
            // The region's revoke will follow, even if the window is gone here.
            self.regions().on_grant(peer, region)?;
        }
        let theirs =
            self.base.links.get(peer).and_then(|link| Some(&link.neighbour.as_ref()?.theirs));
        let Some(this) = self.own.table.get_mut(window) else {
            if let Frame::Seek(_) | Frame::Post(_) | Frame::Lock(_) | Frame::Unlock(_) = frame {
                self.base.post(peer, wire::Left { window, fault: self.why_left(window) });
            }
            return Ok(());
        };
        let (events, mut checked) = (&mut this.events, Ok(()));
        match (frame, &mut this.protocol) {
            (Frame::Seek(_), _) => self.on_seek(peer, window),
            (Frame::Found(wire::Found { status, region, .. }), _) => {
                let part =
                    result_of(peer, status).map(|()| RankPart { region, spares: Vec::new() });
                this.directory.on_answer(peer, part, events);
            }
            (Frame::Left(left), _) => this.on_gone(peer, &left.fault.error(peer)),
            (Frame::Post(post), Protocol::Pscw(pscw)) => checked = pscw.on_post(peer, post, events),
            (Frame::Complete(done), Protocol::Pscw(pscw)) => {
                checked = pscw.on_complete(peer, done, events)
            }
            (Frame::Lock(lock), Protocol::Locks { locks, set }) => {
                if let Some(slot) = theirs.and_then(|_| locks.new_slot(peer)) {
                    self.base.post(peer, wire::Slot { window, index: *set as u32, slot });
                }
                checked = locks.on_lock(peer, lock, events);
            }
            (Frame::Unlock(unlock), Protocol::Locks { locks, .. }) => {
                checked = locks.on_unlock(peer, unlock, events)
            }
            (Frame::Verdict(verdict), Protocol::Locks { locks, .. }) => {
                checked = locks.on_verdict(peer, verdict, events)
            }
            (Frame::Slot(wire::Slot { index, slot, .. }), Protocol::Locks { locks, .. }) => {
                checked = locks.on_slot(
                    peer,
                    theirs.and_then(|control| control.lock_words(index as usize)),
                    slot,
                )
            }
            _ => checked = Err(Violation("it used a window in another mode")),
        }
        self.review(window);
        checked
    }

    fn on_seek(&mut self, peer: Rank, window: u64) {
        let Some(region) = self.own.get(window).region else {
            return self.base.post(peer, wire::Left { window, fault: self.why_left(window) });
        };
        let offer = self.regions().offer(region, peer);
        let (status, region) = (offer.err().unwrap_or(status::OK), offer.unwrap_or_default());
        self.base.post(peer, wire::Found { window, status, region });
        if let Window { protocol: Protocol::Pscw(pscw), events, .. } = self.own.get(window) {
            pscw.on_interest(peer, events);
        }
    }

    /// `peer` will release no more locks. If it is `lost`, it will answer nothing either.
    pub(crate) fn on_peer_gone(&mut self, peer: Rank, lost: Option<&Error>) {
        for window in self.own.table.ids() {
            let Some(this) = self.own.table.get_mut(window) else { continue };
            lost.inspect(|error| this.on_gone(peer, error));
            if let Protocol::Locks { locks, .. } = &mut this.protocol {
                locks.on_holder_gone(peer, &mut this.events);
            }
            self.review(window);
        }
    }

    /// Acts on a window's events, and takes the next step towards its end if one is due.
    #[inline(never)]
    pub(super) fn review(&mut self, window: u64) {
        while let Some(this) = self.own.table.get_mut(window) {
            match this.events.take() {
                Some(event) => self.on_event(window, event),
                None if this.is_given_up() || self.base.refusal.is_some() => {
                    return self.wind_up(window);
                }
                None => return,
            }
        }
    }

    fn on_event(&mut self, window: u64, event: window::Event) {
        let op =
            |ticket| self.base.ops.unfinished(ticket).expect("a ticket is an operation that waits");
        match event {
            window::Event::Started(ticket, targets) => self.on_started(window, op(ticket), targets),
            window::Event::Waited(ticket, Ok(())) => self.base.complete(op(ticket), Ok(())),
            window::Event::Waited(ticket, Err(error)) => self.ruin(op(ticket), error),
            window::Event::Found(ticket, result) => self.on_found(window, op(ticket), result),
            window::Event::Locked(ticket, hold) => self.on_locked(window, op(ticket), hold),
            window::Event::Unlocked(ticket) => self.on_unlocked(op(ticket)),
            window::Event::Send(peer, frame) => {
                match self.base.connect(peer).and_then(|link| link.check_alive()) {
                    Ok(()) => self.base.post(peer, *frame),
                    Err(error) => self.own.get(window).on_gone(peer, &error),
                }
            }
        }
    }

    fn on_found(&mut self, window: u64, id: OpId, result: Result<()>) {
        match (&self.request(id).task, result) {
            (&Task::Target { epoch, peer }, result) => {
                self.own.get(window).lookups -= 1;
                match result.and_then(|()| self.handle_of(window, epoch, peer)) {
                    Ok(handle) => {
                        self.grant(id, Granted::Target(handle.expect("the address has been found")))
                    }
                    Err(error) => self.base.complete(id, Err(error)),
                }
            }
            (&Task::Lock(request), Ok(())) => self.acquire(window, id, request),
            (_, result) => self.refuse_guard(window, id, result),
        }
    }
}
