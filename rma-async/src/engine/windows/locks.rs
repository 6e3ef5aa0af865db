//! Taking and releasing a window's [locks](rma_core::window::Locks).

use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Cause, Result};
use rma_core::memory::Words;
use rma_core::ops::OpId;
use rma_core::window::{Events, Hold, Locks, MOST_REQUESTS, Manner, Scope};

use super::Ending;
use super::drains::Mishap;
use super::epochs::{Guarded, take_back};
use super::{Begun, Protocol, Task, Window};
use crate::engine::op::Prize;
use crate::engine::{Attachment, State};

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) scope: Scope,
    pub(crate) tries: bool,
    /// The rank that it needs a pass to. A lock that gives a slice has none, nor has lock-all.
    pub(crate) target: Option<Rank>,
}

/// A lock on one rank's part.
pub(crate) struct Grant {
    pub(crate) window: u64,
    pub(crate) hold: Hold,
    pub(crate) pass: Option<Arc<Attachment>>,
}

impl Window {
    #[inline(always)]
    pub(super) fn locks(&mut self) -> (&mut Locks<Words>, &mut Events) {
        let Protocol::Locks { locks, .. } = &mut self.protocol else {
            unreachable!("the type has this mode")
        };
        (locks, &mut self.events)
    }
}

impl State {
    /// Takes a lock on `target` if that needs no message and no new pass, and so no entry in the operation table.
    #[inline(always)]
    pub(crate) fn lock_at_once(
        &mut self,
        window: u64,
        scope: Scope,
        target: Rank,
    ) -> Option<(Hold, Arc<Attachment>)> {
        self.refusal.is_none().then_some(())?;
        let this = self.windows.get(window);
        let Window { directory, protocol: Protocol::Locks { locks, .. }, events, guards, .. } =
            this
        else {
            return None;
        };
        let spare = &mut directory.get(target).filter(|part| part.spare.is_some())?.spare;
        let hold = locks.take_at_once(scope, events)?;
        *guards += 1;
        let pass = spare.take()?;
        self.windows.locks_held += 1;
        Some((hold, pass))
    }

    /// The reverse. It gives the pass back if there is more to it.
    #[inline(always)]
    pub(crate) fn unlock_at_once(
        &mut self,
        window: u64,
        hold: Hold,
        pass: Arc<Attachment>,
    ) -> Option<Arc<Attachment>> {
        let this = self.windows.get(window);
        if self.refusal.is_some() || this.heir.is_some() || !hold.is_by_slot() {
            return Some(pass);
        }
        let busy = take_back(&mut this.directory, pass);
        if busy.is_none() {
            this.guards -= 1;
            let (locks, events) = this.locks();
            locks.release_at_once(hold, events);
            let has_waiters = !events.is_empty();
            self.windows.locks_held -= 1;
            if has_waiters {
                self.review_window(window);
            }
        }
        busy
    }

    #[inline(never)]
    pub(crate) fn start_lock(&mut self, window: u64, request: Request) -> Begun<Prize> {
        if let Err(error) = self.check_running() {
            return Begun::Done(Err(error));
        }
        let id = self.window_op(window, Task::Lock(request), None);
        let this = self.windows.get(window);
        this.guards += 1;
        match request.target {
            Some(target) => this.directory.seek(target, Some(id.to_wire()), &mut this.events),
            None => self.acquire(window, id, request),
        }
        self.review_window(window);
        Begun::Waiting(id)
    }

    /// The address of its target is known.
    pub(super) fn acquire(&mut self, window: u64, id: OpId, Request { scope, tries, .. }: Request) {
        let is_nested = matches!(scope, Scope::Exclusive(_)) && self.windows.locks_held > 0;
        let manner = Manner { tries, is_nested };
        let (locks, events) = self.windows.get(window).locks();
        if locks.has_room() {
            return locks.acquire(id.to_wire(), scope, manner, events);
        }
        let why = format!(
            "this rank already waits for {MOST_REQUESTS} locks of the window, which is the limit"
        );
        self.refuse_lock(window, id, Err(Cause::Limit(why).into()));
    }

    /// Ends a request that has taken nothing.
    pub(super) fn refuse_lock(&mut self, window: u64, id: OpId, result: Result<()>) {
        self.windows.get(window).guards -= 1;
        self.complete(id, result);
    }

    /// Ends a request with `result` once what it has taken is released.
    fn withdraw_lock(&mut self, window: u64, id: OpId, result: Result<()>) {
        self.windows.get(window).guards -= 1;
        self.window_work(id).task = Task::Withdrawing(result);
    }

    pub(super) fn cancel_lock(
        &mut self,
        window: u64,
        id: OpId,
        request: Request,
        result: Result<()>,
    ) {
        let this = self.windows.get(window);
        request.target.inspect(|&target| this.directory.cancel(target, id.to_wire()));
        let (locks, events) = this.locks();
        match locks.cancel(id.to_wire(), events) {
            true => self.withdraw_lock(window, id, result),
            false => self.refuse_lock(window, id, result),
        }
    }

    pub(super) fn on_locked(&mut self, window: u64, id: OpId, hold: Result<Option<Hold>>) {
        let Ok(Some(hold)) = hold else { return self.withdraw_lock(window, id, hold.map(drop)) };
        let Task::Lock(request) = self.window_work(id).task else { unreachable!("it has asked") };
        self.windows.locks_held += 1;
        if request.scope == Scope::All {
            let epoch = self.windows.get(window).epochs.open(Guarded::Lock(hold));
            return self.award(id, Prize::Epoch(window, epoch));
        }
        match request.target.map_or(Ok(None), |target| self.new_pass(window, target, true)) {
            Ok(pass) => self.award(id, Prize::Lock(Box::new(Grant { window, hold, pass }))),
            Err(error) => {
                self.complete(id, Err(error));
                self.drop_lock(Grant { window, hold, pass: None });
            }
        }
    }

    #[inline(never)]
    pub(crate) fn unlock(
        &mut self,
        Grant { window, hold, pass }: Grant,
        ending: Ending,
    ) -> Begun<()> {
        let busy = pass.and_then(|pass| take_back(&mut self.windows.get(window).directory, pass));
        self.end_guard(window, Guarded::Lock(hold), ending, busy.into_iter().collect())
    }

    pub(in crate::engine) fn drop_lock(&mut self, grant: Grant) {
        let begun = self.unlock(grant, Ending::Dropped);
        self.let_run(begun);
    }

    /// Tells whether that needed no answer, for `id` to wait for.
    pub(super) fn release_lock(
        &mut self,
        window: u64,
        id: OpId,
        hold: Hold,
        is_clean: bool,
        mishaps: &[Mishap],
    ) -> bool {
        let (locks, events) = self.windows.get(window).locks();
        let is_forfeit = !is_clean || mishaps.iter().any(|mishap| mishap.may_yet_land);
        locks.release(id.to_wire(), hold, is_forfeit, events)
    }
}
