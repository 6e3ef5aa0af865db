//! A window's end.
//!
//! Its region stays until every rank has freed the window or is closing. But if an operation fails while
//! it has the window, nobody knows any more who is inside. The window is then *ruined*: its region is
//! revoked at once, and the operation gives the buffer.

use rma_core::collective::{Intent, SyncKind};
use rma_core::error::{Error, Result, invalid};
use rma_core::ops::OpId;
use rma_core::window;
use rma_core::wire::RegionId;

use super::epochs::OWN_EPOCH;
use super::{Ending, Protocol, Task, Window, WindowState, Windows};
use crate::engine::base::Errors;
use crate::engine::collective::Collective;

/// How far the collective that frees a window has come.
#[derive(Default)]
pub(super) enum Parting {
    #[default]
    NotYet,
    Meeting,
    Over(Result<()>),
}

impl WindowState {
    /// Whether every release that has begun has been sent, and answered if it will be.
    pub(crate) fn is_quiet(&self) -> bool {
        self.table.values().all(Window::is_quiet)
    }
}

impl Window {
    fn is_quiet(&self) -> bool {
        self.drains == 0
            && !matches!(&self.protocol, Protocol::Locks { locks, .. } if !locks.is_idle())
    }

    /// Whether the program has let go of the window, and of all that came from it.
    #[inline]
    pub(super) fn is_given_up(&self) -> bool {
        (self.heir.is_some() || self.region.is_none()) && self.guards == 0
    }
}

impl Windows<'_> {
    #[cold]
    pub(super) fn ruin(&mut self, id: OpId, error: Error) {
        let window = self.request(id).window;
        let Some(this) = self.own.table.get_mut(window) else {
            return self.base.complete(id, Err(error));
        };
        this.parting = Parting::Over(Err(error.clone()));
        let region = this.region.take().expect("a window is ruined once");
        self.collectives().stop(window, error.clone());
        self.revoke_for(id, region, Err(error));
        self.review(window);
    }

    /// Makes `id` the revoke of a window's region, so that it ends with the buffer.
    fn revoke_for(&mut self, id: OpId, region: RegionId, result: Result<()>) {
        let errors = match self.own.requests.remove(self.base.key(id)).task {
            Task::Free(Ending::Dropped | Ending::Panicked) => Errors::Ignored,
            _ => Errors::Covered,
        };
        self.regions().revoke_for(id, region.index as usize, errors, result);
    }

    pub(crate) fn start_free(&mut self, window: u64) -> Result<OpId> {
        if self.own.get(window).guards > 0 {
            self.drop_window(window, Ending::Dropped);
            let when = "while this rank holds or awaits a lock or an access epoch of it";
            return Err(invalid(format!("a window cannot be freed {when}; end those first")));
        }
        Ok(self.give_up(window, Ending::Explicit))
    }

    pub(crate) fn drop_window(&mut self, window: u64, ending: Ending) {
        let id = self.give_up(window, ending);
        self.base.abandon(id);
    }

    fn give_up(&mut self, window: u64, ending: Ending) -> OpId {
        // A guard holds the endpoint open. The window's own handle outlives this call, so none is the last.
        self.own.get(window).kept = Default::default();
        let busy = self.close_epoch(window, OWN_EPOCH);
        let id = self.start(window, Task::Free(ending), None);
        self.drain(id, busy);
        id
    }

    /// Takes the next step towards the window's end, if one is due.
    #[cold]
    pub(super) fn wind_up(&mut self, window: u64) {
        let Some(this) = self.own.table.get_mut(window).filter(|this| this.is_quiet()) else {
            return;
        };
        match &this.parting {
            Parting::NotYet if self.base.has_flushed() || this.is_given_up() => {
                this.parting = Parting::Meeting;
                let failed = this.heir.as_ref().and_then(|(_, spoilt)| spoilt.clone());
                let id = self.start(window, Task::Part, None);
                self.base.abandon(id);
                self.leave_epochs(window);
                self.collectives()
                    .enter(window, Collective::new(id, Intent::sync(SyncKind::Free), failed));
            }
            Parting::Over(result) if this.is_given_up() => {
                let result = result.clone();
                self.remove(window, result);
            }
            _ => {}
        }
    }

    #[cold]
    pub(super) fn on_parted(&mut self, window: u64, id: OpId, result: Result<()>) {
        self.base.complete(id, Ok(()));
        if let Some(this) = self.own.table.get_mut(window) {
            this.parting = Parting::Over(result);
        }
        self.review(window);
    }

    fn leave_epochs(&mut self, window: u64) {
        let fault = self.why_left(window);
        if let Some(Window { protocol: Protocol::Pscw(pscw), events, .. }) =
            self.own.table.get_mut(window)
        {
            pscw.leave(fault, events);
        }
        self.review(window);
    }

    fn remove(&mut self, window: u64, result: Result<()>) {
        let (fault, mut this) = (
            self.why_left(window),
            self.own.table.remove(window).expect("a window is removed once"),
        );
        match &mut this.protocol {
            Protocol::Pscw(pscw) => pscw.leave(fault, &mut this.events),
            Protocol::Locks { locks, set } => {
                locks.retire(fault, &mut this.events);
                self.own.free_lock_sets.extend(locks.is_reusable(result.is_ok()).then_some(*set));
            }
            Protocol::None => {}
        }
        while let Some(event) = this.events.take() {
            if let window::Event::Send(peer, frame) = event
                && self.base.links.find(peer).is_some()
            {
                self.base.post(peer, *frame);
            }
        }
        self.collectives().leave(window);
        if let (Some(region), Some((heir, spoilt))) = (this.region, this.heir) {
            self.revoke_for(heir, region, spoilt.map_or(result, Err));
        }
    }

    /// This rank is closing, which ends the waits for locks, posts and addresses.
    pub(crate) fn stop(&mut self, error: &Error) {
        self.cancel_waits(error, |_| true);
        if self.base.has_flushed() {
            self.own.table.ids().into_iter().for_each(|window| self.leave_epochs(window));
        }
    }
}
