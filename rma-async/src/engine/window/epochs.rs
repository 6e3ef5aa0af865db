//! Epochs, and the handles through which they reach a rank's part.
//!
//! An *epoch handle* is the attachment that all of one epoch's `Remote`s for one rank share. If no `Remote`
//! is left when the epoch ends, and nothing has entered the engine, the handle is kept for the next epoch.
//! Otherwise it is shut for good and [drained](super::drains).

use std::mem::take;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::collective::SyncKind;
use rma_core::error::{Cause, Error, Result};
use rma_core::ops::OpId;
use rma_core::window::{Directory, Hold, Target, Terms};
use rma_core::wire::Descriptor;
use slab::Slab;

use super::drains::Mishap;
use super::locks::Grant;
use super::{Begun, Ending, Granted, Protocol, Task, WindowRequest, Windows};
use crate::engine::base::Service;
use crate::engine::region::Attachment;

pub(super) type Handles = Vec<Arc<Attachment>>;

/// The number of the epoch that needs no guard: between two fences, or all of a window's life.
pub(crate) const OWN_EPOCH: u32 = 0;

/// How many handles, and how many guards, are kept for each part.
pub(super) const MOST_SPARES: usize = 8;

/// One rank's part of a window.
pub(super) struct RankPart {
    pub(super) region: Descriptor,
    /// Handles that the program has no `Remote` for, kept for later epochs.
    pub(super) spares: Handles,
}

pub(super) struct Epochs {
    table: Slab<Epoch>,
    /// The last guard's list of handles, so that the next guard allocates nothing.
    spare: Handles,
    /// Whether the own epoch may write. Nobody can name that epoch while it is not open.
    is_own_writable: bool,
}

struct Epoch {
    guarded: Option<Guarded>,
    /// In the order of their ranks.
    handles: Handles,
}

/// What the guard of an epoch must release.
pub(super) enum Guarded {
    Access(Vec<Target>),
    Lock(Hold),
}

impl Guarded {
    /// Only `complete` vouches for an access epoch's data. A lock may be dropped, as a mutex may, but not by a panic.
    #[inline]
    fn ends_cleanly(&self, ending: Ending) -> bool {
        match self {
            Self::Access(_) => ending == Ending::Explicit,
            Self::Lock(_) => ending != Ending::Panicked,
        }
    }
}

impl Epochs {
    pub(super) fn new() -> Self {
        let mut table = Slab::new();
        table.insert(Epoch { guarded: None, handles: Vec::new() });
        Self { table, spare: Vec::new(), is_own_writable: false }
    }

    #[inline]
    pub(super) fn open_own(&mut self, after: SyncKind) {
        self.is_own_writable = after != SyncKind::ReadOnlyFence;
    }

    #[inline]
    pub(super) fn open(&mut self, guarded: Guarded) -> u32 {
        self.table.insert(Epoch { guarded: Some(guarded), handles: take(&mut self.spare) }) as u32
    }

    /// Removes an epoch that has no handles.
    #[inline]
    fn remove(&mut self, epoch: u32) -> Guarded {
        let Epoch { guarded, handles } = self.table.remove(epoch as usize);
        self.spare = handles;
        guarded.expect("the own epoch stays")
    }

    /// What an epoch may do to the part of `peer`.
    #[inline]
    fn terms(&self, epoch: u32, peer: Rank) -> Result<Terms> {
        let whole = |is_writable| Ok(Terms { is_writable, interior: None });
        match &self.table[epoch as usize].guarded {
            None => whole(self.is_own_writable),
            Some(Guarded::Lock(_)) => whole(true),
            Some(Guarded::Access(targets)) => {
                let at = targets.binary_search_by_key(&peer, |target| target.rank).ok();
                at.and_then(|at| targets[at].terms)
                    .ok_or_else(|| Cause::NotInGroup { rank: peer }.into())
            }
        }
    }
}

/// Keeps a handle as a spare, or shuts it and returns it to be drained.
#[inline(always)]
pub(super) fn take_back(
    directory: &mut Directory<RankPart>,
    handle: Arc<Attachment>,
) -> Option<Arc<Attachment>> {
    if !Attachment::is_untouched(&handle) {
        handle.shut();
        return Some(handle);
    }
    if let Some(part) = directory.get(handle.peer).filter(|part| part.spares.len() < MOST_SPARES) {
        part.spares.push(handle);
    }
    None
}

impl Windows<'_> {
    /// A handle to the part of `peer`. `None` if its address has to be looked up first.
    #[inline(always)]
    pub(super) fn new_handle(
        &mut self,
        window: u64,
        peer: Rank,
        is_writable: bool,
    ) -> Result<Option<Arc<Attachment>>> {
        let this = self.own.get(window);
        let Some(part) = this.directory.get(peer) else { return Ok(None) };
        let writable = is_writable.into();
        if let Some(spare) = part.spares.pop().filter(|spare| spare.region.writable == writable) {
            return Ok(Some(spare));
        }
        let (region, may_piggyback) =
            (Descriptor { writable, ..part.region }, !matches!(this.protocol, Protocol::None));
        let mut handle = self.regions().attach_again(peer, region)?;
        handle.is_epoch = true;
        handle.holds_puts =
            may_piggyback && handle.mapped().is_none() && self.base.settings.coalesces;
        Ok(Some(handle.into()))
    }

    /// The same, shared by the whole `epoch`.
    #[inline(always)]
    pub(super) fn handle_of(
        &mut self,
        window: u64,
        epoch: u32,
        peer: Rank,
    ) -> Result<Option<Arc<Attachment>>> {
        self.base.reach(peer)?;
        let epochs = &self.own.get(window).epochs;
        let handles = &epochs.table[epoch as usize].handles;
        let at = match handles.binary_search_by_key(&peer, |handle| handle.peer) {
            Ok(at) => return Ok(Some(handles[at].clone())),
            Err(at) => at,
        };
        let Terms { is_writable, interior } = epochs.terms(epoch, peer)?;
        let handle = self.new_handle(window, peer, is_writable)?;
        handle.iter().for_each(|handle| handle.set_interior(interior));
        let handles = &mut self.own.get(window).epochs.table[epoch as usize].handles;
        Ok(handle.inspect(|handle| handles.insert(at, handle.clone())))
    }

    #[inline(always)]
    pub(crate) fn start_target(&mut self, window: u64, epoch: u32, peer: Rank) -> Begun<Granted> {
        match self.handle_of(window, epoch, peer).transpose() {
            Some(handle) => Begun::Done(handle.map(Granted::Target)),
            None => Begun::Waiting(self.look_up(window, epoch, peer)),
        }
    }

    #[cold]
    fn look_up(&mut self, window: u64, epoch: u32, peer: Rank) -> OpId {
        let id = self.start(window, Task::Target { epoch, peer }, None);
        let this = self.own.get(window);
        this.lookups += 1;
        this.directory.seek(peer, Some(id.to_wire()), &mut this.events);
        self.review(window);
        id
    }

    /// Lets nothing more start in an epoch, and gives the handles that have to be drained.
    #[inline(always)]
    pub(super) fn close_epoch(&mut self, window: u64, number: u32) -> Handles {
        let (this, mut busy) = (self.own.get(window), Vec::new());
        while let Some(handle) = this.epochs.table[number as usize].handles.pop() {
            busy.extend(take_back(&mut this.directory, handle));
        }
        if this.lookups > 0 {
            let is_hit = |it: &WindowRequest| {
                it.window == window
                    && matches!(it.task, Task::Target { epoch, .. } if epoch == number)
            };
            self.cancel_waits(&Cause::EpochEnded.into(), is_hit);
        }
        busy
    }

    /// Ends an access epoch or a lock-all.
    #[inline(always)]
    pub(crate) fn end_epoch(&mut self, window: u64, number: u32, ending: Ending) -> Begun<()> {
        let busy = self.close_epoch(window, number);
        let guarded = self.own.get(window).epochs.remove(number);
        self.end_guard(window, guarded, ending, busy)
    }

    #[inline(always)]
    pub(super) fn end_guard(
        &mut self,
        window: u64,
        guarded: Guarded,
        ending: Ending,
        busy: Handles,
    ) -> Begun<()> {
        self.own.get(window).guards -= 1;
        if !busy.is_empty() && !self.base.has_flushed() {
            return Begun::Waiting(self.start_end(window, guarded, ending, busy));
        }
        let begun = match self.release_guard(window, self.base.ops.next_id(), guarded, ending, &[])
        {
            Some(result) => Begun::Done(result),
            None => Begun::Waiting(self.start(window, Task::Unlocking(Ok(())), None)),
        };
        self.review(window);
        begun
    }

    fn start_end(
        &mut self,
        window: u64,
        mut guarded: Guarded,
        ending: Ending,
        busy: Handles,
    ) -> OpId {
        for handle in busy.iter().filter(|handle| handle.holds_puts) {
            if guarded.ends_cleanly(ending)
                && self.base.deferred.error_of(handle.as_owner()).is_none()
            {
                self.piggyback(window, &mut guarded, handle.peer);
            }
        }
        let id = self.start(window, Task::End(Some(guarded), ending), None);
        self.drain(id, busy);
        id
    }

    /// Lets the next rank in, after a drain. `None` if `id` has to wait for an answer.
    #[inline(always)]
    pub(super) fn release_guard(
        &mut self,
        window: u64,
        id: OpId,
        guarded: Guarded,
        ending: Ending,
        mishaps: &[Mishap],
    ) -> Option<Result<()>> {
        let is_clean = guarded.ends_cleanly(ending);
        self.own.locks_held -= usize::from(matches!(guarded, Guarded::Lock(_)));
        match guarded {
            // Peers have been told that we release nothing more, and may have reused their lock words.
            _ if self.base.has_flushed() => return Some(self.base.check_running()),
            Guarded::Access(targets) => self.complete_access(window, targets, is_clean, mishaps),
            Guarded::Lock(hold) => {
                let is_forfeit = !is_clean || mishaps.iter().any(|mishap| mishap.may_yet_land);
                let (locks, events) = self.own.get(window).locks();
                locks.release(id.to_wire(), hold, is_forfeit, events).then_some(())?
            }
        }
        Some(Ok(()))
    }

    /// Undoes the start of an epoch that the program has never seen.
    pub(crate) fn give_back_epoch(&mut self, window: u64, number: u32) {
        match self.own.get(window).epochs.remove(number) {
            Guarded::Access(targets) => self.give_back_posts(window, targets),
            Guarded::Lock(hold) => self.drop_lock(Grant { window, hold, handle: None }),
        }
    }

    /// Ends a start or a request for a lock that has taken nothing.
    pub(super) fn refuse_guard(&mut self, window: u64, id: OpId, result: Result<()>) {
        self.own.get(window).guards -= 1;
        self.base.complete(id, result);
    }

    #[cold]
    pub(super) fn cancel_waits(&mut self, error: &Error, is_hit: impl Fn(&WindowRequest) -> bool) {
        let waits = self.base.ops.iter_unfinished().filter(|(_, op)| {
            op.service == Service::Window && is_hit(&self.own.requests[op.key()])
        });
        for id in waits.map(|(id, _)| id).collect::<Vec<_>>() {
            if self.base.ops.is_unfinished(id) && self.base.ops[id].service == Service::Window {
                self.cancel_wait(id, Err(error.clone()));
            }
        }
    }

    /// Ends `id` if it only waits, and leaves nothing taken.
    pub(super) fn cancel_wait(&mut self, id: OpId, result: Result<()>) {
        let WindowRequest { window, ref task, .. } = self.own.requests[self.base.key(id)];
        match *task {
            Task::Target { peer, .. } => {
                let this = self.own.get(window);
                this.lookups -= 1;
                this.directory.cancel(peer, id.to_wire());
                self.base.complete(id, result);
            }
            Task::Start => {
                let (pscw, events) = self.own.get(window).pscw();
                pscw.cancel(id.to_wire(), events);
                self.refuse_guard(window, id, result);
            }
            Task::Lock(request) => self.cancel_lock(window, id, request, result),
            _ => return,
        }
        self.review(window);
    }
}
