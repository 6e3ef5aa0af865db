//! Taking and releasing a window's [locks](rma_core::window::Locks). One that needs no message gets no entry in the operation table.

use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Cause, Result};
use rma_core::memory::Words;
use rma_core::ops::OpId;
use rma_core::window::{Events, Hold, Locks, MOST_REQUESTS, Manner, Scope, Ticket};

use super::epochs::Epoch;
use super::{Begun, Protocol, Task, Window};
use crate::engine::op::Prize;
use crate::engine::{Attachment, State};

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) scope: Scope,
    pub(crate) tries: bool,
    /// The program wants its own part as a slice, and so no pass.
    pub(crate) is_local: bool,
}

/// A lock on one rank's part.
pub(crate) struct Grant {
    pub(crate) window: u64,
    pub(crate) hold: Hold,
    pub(crate) pass: Option<Arc<Attachment>>,
}

impl Request {
    /// The rank that it needs a pass to.
    #[inline(always)]
    pub(super) fn target(self) -> Option<Rank> {
        match self.scope {
            Scope::Shared(target) | Scope::Exclusive(target) if !self.is_local => Some(target),
            _ => None,
        }
    }
}

impl Window {
    #[inline(always)]
    pub(super) fn locks(&mut self) -> Option<(&mut Locks<Words>, &mut Events)> {
        let Protocol::Locks { locks, .. } = &mut self.protocol else { return None };
        Some((locks, &mut self.events))
    }

    /// Gives the lock if that needs no message. Otherwise an event follows for `ticket`.
    #[inline(always)]
    fn acquire(
        &mut self,
        ticket: Ticket,
        request: Request,
        is_nested: bool,
    ) -> Result<Option<Hold>> {
        if let Some(target) =
            request.target().filter(|&target| self.directory.get(target).is_none())
        {
            self.directory.seek(target, Some(ticket), &mut self.events);
            return Ok(None);
        }
        let (locks, events) = self.locks().expect("the type has this mode");
        if !locks.has_room() {
            let why = format!(
                "this rank already waits for {MOST_REQUESTS} locks of the window, which is the limit"
            );
            return Err(Cause::Limit(why).into());
        }
        Ok(locks.acquire(ticket, request.scope, Manner { tries: request.tries, is_nested }, events))
    }

    /// Gives a ticket if there is an answer to wait for.
    #[inline(always)]
    pub(super) fn release_lock(&mut self, hold: Hold, is_forfeit: bool) -> Option<Ticket> {
        let ticket = self.next_serial();
        let (locks, events) = self.locks().expect("the type has this mode");
        (!locks.release(ticket, hold, is_forfeit, events)).then_some(ticket)
    }
}

impl State {
    #[inline(always)]
    pub(crate) fn start_lock(&mut self, window: u64, request: Request) -> Begun<Prize> {
        if let Err(error) = self.check_running() {
            return Begun::Done(Err(error));
        }
        let is_nested = self.windows.locks_held > 0;
        let this = self.windows.get(window);
        let ticket = this.next_serial();
        match this.acquire(ticket, request, is_nested) {
            Ok(Some(hold)) => Begun::Done(self.grant_lock(window, request, hold)),
            Ok(None) => Begun::Waiting(self.await_lock(window, ticket, request)),
            Err(error) => Begun::Done(Err(error)),
        }
    }

    #[inline(never)]
    fn await_lock(&mut self, window: u64, ticket: Ticket, request: Request) -> OpId {
        let id = self.await_ticket(window, ticket, Task::Lock { ticket, request });
        self.review_window(window);
        id
    }

    /// The address of its target has been found. `None` if it waits on.
    pub(super) fn resume_lock(
        &mut self,
        window: u64,
        ticket: Ticket,
        request: Request,
    ) -> Result<Option<Prize>> {
        let is_nested = self.windows.locks_held > 0;
        let hold = self.windows.get(window).acquire(ticket, request, is_nested)?;
        hold.map(|hold| self.grant_lock(window, request, hold)).transpose()
    }

    #[inline(always)]
    pub(super) fn grant_lock(
        &mut self,
        window: u64,
        request: Request,
        hold: Hold,
    ) -> Result<Prize> {
        self.windows.locks_held += 1;
        let this = self.windows.get(window);
        if request.scope == Scope::All {
            return Ok(Prize::Epoch { window, epoch: this.open_epoch(Epoch::Locked(hold)) });
        }
        this.guards += 1;
        match request.target().map(|target| self.new_pass(window, target, true)).transpose() {
            Ok(pass) => Ok(Prize::Lock(Grant { window, hold, pass })),
            Err(error) => {
                self.drop_lock(Grant { window, hold, pass: None });
                Err(error)
            }
        }
    }

    #[inline(always)]
    pub(crate) fn unlock(&mut self, Grant { window, hold, pass }: Grant) -> Begun<()> {
        let busy = pass.and_then(|pass| self.windows.get(window).take_back(pass));
        self.end_guard(window, Epoch::Locked(hold), busy.into_iter().collect())
    }

    #[inline(never)]
    pub(crate) fn drop_lock(&mut self, grant: Grant) {
        let begun = self.unlock(grant);
        self.let_run(begun);
    }
}
