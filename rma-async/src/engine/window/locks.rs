//! Takes and releases a window's [locks](rma_core::window::Locks).

use std::any::Any;
use std::mem::replace;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::control::{self, LOCK_WINDOWS};
use rma_core::error::{Cause, Result};
use rma_core::memory::Words;
use rma_core::ops::OpId;
use rma_core::window::MOST_REQUESTS;
use rma_core::window::{Events, Hold, Locks, Manner, Scope};
use smallvec::SmallVec;

use super::epochs::MOST_SPARES;
use super::epochs::{Guarded, take_back};
use super::{Begun, Ending, Granted, Protocol, Task, Window, WindowState, Windows};
use crate::engine::region::Attachment;

#[derive(Clone, Copy)]
pub(crate) struct LockRequest {
    pub(crate) scope: Scope,
    pub(crate) tries: bool,
    /// The rank that the lock needs a handle to. A lock that gives a slice has none, nor has lock-all.
    pub(crate) target: Option<Rank>,
}

/// The program's guard of a lock that has been released, with its epoch handle. It is kept for the next
/// lock on the same part, and dropped when the program lets go of the window.
pub(crate) type KeptGuard = Box<dyn Any + Send>;

/// A lock that this rank holds.
pub(crate) struct Grant {
    pub(crate) window: u64,
    pub(crate) hold: Hold,
    pub(crate) handle: Option<Arc<Attachment>>,
}

impl Window {
    #[inline(always)]
    pub(super) fn locks(&mut self) -> (&mut Locks<Words>, &mut Events) {
        let Protocol::Locks { locks, .. } = &mut self.protocol else {
            unreachable!("the window's type has this mode")
        };
        (locks, &mut self.events)
    }
}

impl Windows<'_> {
    pub(super) fn take_lock_set(&mut self) -> Result<usize> {
        let WindowState { lock_sets, free_lock_sets, .. } = self.own;
        if let Some(set) = free_lock_sets.pop() {
            return Ok(set);
        } else if *lock_sets == LOCK_WINDOWS {
            let why = format!(
                "this rank already has {LOCK_WINDOWS} windows with locks, which is the limit"
            );
            return Err(Cause::Limit(why).into());
        }
        self.regions.back(control::locks_end(*lock_sets)..control::locks_end(*lock_sets + 1))?;
        Ok(replace(lock_sets, *lock_sets + 1))
    }

    /// Takes a lock on `target` if that needs no message and a guard has been kept, and so no operation.
    #[inline(always)]
    pub(crate) fn lock_at_once<G: Any + Send>(
        &mut self,
        window: u64,
        scope: Scope,
        target: Rank,
    ) -> Option<(Hold, Box<G>)> {
        self.base.refusal.is_none().then_some(())?;
        let Window { kept, protocol: Protocol::Locks { locks, .. }, events, guards, .. } =
            self.own.get(window)
        else {
            return None;
        };
        let kept = kept.get_mut(target)?;
        let guard: Box<G> = kept.pop()?.downcast().expect("a window has one type of guard");
        let Some(hold) = locks.take_at_once(scope, events) else {
            kept.push(guard);
            return None;
        };
        *guards += 1;
        self.own.locks_held += 1;
        Some((hold, guard))
    }

    /// Releases a lock whose handle [is untouched](Attachment::is_untouched), and keeps its `guard`, if that
    /// needs no message. Otherwise it gives the guard back.
    #[inline(always)]
    pub(crate) fn unlock_at_once<G: Any + Send>(
        &mut self,
        window: u64,
        hold: Hold,
        target: Rank,
        guard: Box<G>,
    ) -> Option<Box<G>> {
        let this = self.own.get(window);
        let kept = this.kept.get_or_insert_with(target, SmallVec::new);
        if self.base.refusal.is_some()
            || this.heir.is_some()
            || !hold.is_by_slot()
            || kept.len() == MOST_SPARES
        {
            return Some(guard);
        }
        kept.push(guard);
        this.guards -= 1;
        let (locks, events) = this.locks();
        locks.release_at_once(hold, events);
        let has_waiters = !events.is_empty();
        self.own.locks_held -= 1;
        if has_waiters {
            self.review(window);
        }
        None
    }

    #[inline(never)]
    pub(crate) fn start_lock(&mut self, window: u64, request: LockRequest) -> Result<OpId> {
        self.base.check_running()?;
        let id = self.start(window, Task::Lock(request), None);
        let this = self.own.get(window);
        this.guards += 1;
        match request.target {
            Some(target) => this.directory.seek(target, Some(id.to_wire()), &mut this.events),
            None => self.acquire(window, id, request),
        }
        self.review(window);
        Ok(id)
    }

    /// Asks for a lock once the address of its target is known.
    pub(super) fn acquire(
        &mut self,
        window: u64,
        id: OpId,
        LockRequest { scope, tries, .. }: LockRequest,
    ) {
        let is_nested = matches!(scope, Scope::Exclusive(_)) && self.own.locks_held > 0;
        let (locks, events) = self.own.get(window).locks();
        if locks.has_room() {
            return locks.acquire(id.to_wire(), scope, Manner { tries, is_nested }, events);
        }
        let why = format!(
            "this rank already waits for {MOST_REQUESTS} locks of the window, which is the limit"
        );
        self.refuse_guard(window, id, Err(Cause::Limit(why).into()));
    }

    /// Ends a request with `result` once the words that it has taken are released.
    fn withdraw(&mut self, window: u64, id: OpId, result: Result<()>) {
        self.own.get(window).guards -= 1;
        self.request(id).task = Task::Unlocking(result);
    }

    pub(super) fn cancel_lock(
        &mut self,
        window: u64,
        id: OpId,
        request: LockRequest,
        result: Result<()>,
    ) {
        let this = self.own.get(window);
        request.target.inspect(|&target| this.directory.cancel(target, id.to_wire()));
        let (locks, events) = this.locks();
        match locks.cancel(id.to_wire(), events) {
            true => self.withdraw(window, id, result),
            false => self.refuse_guard(window, id, result),
        }
    }

    pub(super) fn on_locked(&mut self, window: u64, id: OpId, hold: Result<Option<Hold>>) {
        let Ok(Some(hold)) = hold else { return self.withdraw(window, id, hold.map(drop)) };
        let Task::Lock(request) = self.request(id).task else {
            unreachable!("only a request is granted a lock")
        };
        self.own.locks_held += 1;
        if request.scope == Scope::All {
            let epoch = self.own.get(window).epochs.open(Guarded::Lock(hold));
            return self.grant(id, Granted::Epoch(window, epoch));
        }
        match request.target.map_or(Ok(None), |target| self.new_handle(window, target, true)) {
            Ok(handle) => self.grant(id, Granted::Lock(Grant { window, hold, handle })),
            Err(error) => {
                self.base.complete(id, Err(error));
                self.drop_lock(Grant { window, hold, handle: None });
            }
        }
    }

    pub(super) fn on_unlocked(&mut self, id: OpId) {
        let Task::Unlocking(result) = &self.request(id).task else {
            unreachable!("only a release is answered")
        };
        let result = result.clone();
        self.base.complete(id, result);
    }

    #[inline(never)]
    pub(crate) fn unlock(
        &mut self,
        Grant { window, hold, handle }: Grant,
        ending: Ending,
    ) -> Begun<()> {
        let busy = handle.and_then(|handle| take_back(&mut self.own.get(window).directory, handle));
        self.end_guard(window, Guarded::Lock(hold), ending, busy.into_iter().collect())
    }

    pub(super) fn drop_lock(&mut self, grant: Grant) {
        if let Begun::Waiting(id) = self.unlock(grant, Ending::Dropped) {
            self.base.abandon(id);
        }
    }
}
