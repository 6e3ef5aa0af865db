//! A window's end.
//!
//! Its region stays until every rank has freed the window or is closing. But if an operation fails that
//! has the window, nobody knows any more who is inside. The window is then *ruined*: its region is
//! revoked at once, and the operation gives the buffer.

use rma_core::collective::{Call, SyncKind};
use rma_core::error::{Error, Result, invalid};
use rma_core::ops::OpId;
use rma_core::wire::RegionId;

use super::Ending;
use super::{OWN_EPOCH, Protocol, Task, Window, Windows};
use crate::engine::State;
use crate::engine::contexts::Collective;
use crate::engine::op::Work;

pub(super) enum Parting {
    NotYet,
    Meeting,
    Over(Result<()>),
}

impl Windows {
    /// Whether every release that has begun has been sent, and answered if it will be.
    pub(in crate::engine) fn are_quiet(&self) -> bool {
        self.table.values().all(Window::is_quiet)
    }
}

impl Window {
    fn is_quiet(&self) -> bool {
        self.drains == 0
            && !matches!(&self.protocol, Protocol::Locks { locks, .. } if !locks.is_idle())
    }

    /// Whether the program has let go of the window, and of all that came from it.
    #[inline(always)]
    pub(super) fn is_given_up(&self) -> bool {
        (self.heir.is_some() || self.region.is_none()) && self.guards == 0
    }
}

impl State {
    #[cold]
    pub(super) fn ruin(&mut self, id: OpId, error: Error) {
        let window = self.window_work(id).window;
        let Some(this) = self.windows.table.get_mut(window) else {
            return self.complete(id, Err(error));
        };
        this.parting = Parting::Over(Err(error.clone()));
        let region = this.region.take().expect("it is ruined once");
        self.stop_context(window, error.clone());
        self.bequeath(region, id, Err(error));
        self.review_window(window);
    }

    fn bequeath(&mut self, region: RegionId, heir: OpId, result: Result<()>) {
        let is_implicit =
            matches!(self.window_work(heir).task, Task::Free(Ending::Dropped | Ending::Panicked));
        self.ops[heir].work = Work::Revoke { retired: None, is_implicit };
        self.end_region(region.index as usize, Some(heir), result);
    }

    pub(crate) fn start_free(&mut self, window: u64) -> Result<OpId> {
        if self.windows.get(window).guards > 0 {
            self.drop_window(window, Ending::Dropped);
            return Err(invalid(
                "a window cannot be freed while this rank holds or awaits a lock or an access epoch of it; end those first",
            ));
        }
        Ok(self.give_up_window(window, Ending::Explicit))
    }

    pub(crate) fn drop_window(&mut self, window: u64, ending: Ending) {
        let id = self.give_up_window(window, ending);
        self.abandon(id);
    }

    fn give_up_window(&mut self, window: u64, ending: Ending) -> OpId {
        let busy = self.close_epoch(window, OWN_EPOCH);
        let id = self.window_op(window, Task::Free(ending), None);
        self.drain(id, busy);
        id
    }

    /// Takes the next step towards its end, if one is due.
    #[cold]
    pub(super) fn wind_up(&mut self, window: u64) {
        self.nudge_close();
        let has_flushed = self.has_flushed();
        let Some(this) = self.windows.table.get_mut(window).filter(|this| this.is_quiet()) else {
            return;
        };
        match &this.parting {
            Parting::NotYet if has_flushed || this.is_given_up() => {
                this.parting = Parting::Meeting;
                let failed = this.heir.as_ref().and_then(|(_, spoilt)| spoilt.clone());
                let id = self.window_op(window, Task::Part, None);
                self.abandon(id);
                self.leave_epochs(window);
                self.enter_context(window, Collective::new(id, Call::sync(SyncKind::Free), failed));
            }
            Parting::Over(result) if this.is_given_up() => {
                let result = result.clone();
                self.remove_window(window, result);
            }
            _ => {}
        }
    }

    #[cold]
    pub(super) fn on_parted(&mut self, window: u64, id: OpId, result: Result<()>) {
        self.complete(id, Ok(()));
        if let Some(this) = self.windows.table.get_mut(window) {
            this.parting = Parting::Over(result);
        }
        self.review_window(window);
    }

    fn leave_epochs(&mut self, window: u64) {
        let fault = self.why_left(window);
        if let Some(Window { protocol: Protocol::Pscw(pscw), events, .. }) =
            self.windows.table.get_mut(window)
        {
            pscw.leave(fault, events);
        }
        self.review_window(window);
    }

    fn remove_window(&mut self, window: u64, result: Result<()>) {
        let fault = self.why_left(window);
        let mut this = self.windows.table.remove(window).expect("it is removed once");
        match &mut this.protocol {
            Protocol::Pscw(pscw) => pscw.leave(fault, &mut this.events),
            Protocol::Locks { locks, slot } => {
                locks.retire(fault, &mut this.events);
                self.windows.free_slots.extend(locks.is_reusable(result.is_ok()).then_some(*slot));
            }
            Protocol::None => {}
        }
        self.send_last_words(this.events);
        self.leave_context(window);
        if let (Some(region), Some((heir, spoilt))) = (this.region, this.heir) {
            self.bequeath(region, heir, spoilt.map_or(result, Err));
        }
    }

    /// This rank is closing, which ends the waits for locks, posts and addresses.
    pub(in crate::engine) fn stop_windows(&mut self, error: &Error) {
        self.cancel_window_waits(error, |_| true);
        if self.has_flushed() {
            self.windows.table.ids().into_iter().for_each(|window| self.leave_epochs(window));
        }
    }
}
