//! Epochs, and the passes through which they reach a rank's part.
//!
//! A *pass* is an attachment that all handles of one epoch to one rank share. If none is left when the
//! epoch ends, and nothing went through the engine, it is kept for the next. Otherwise it is shut for
//! good and [drained](super::drains).

use std::sync::Arc;

use rma_core::Rank;
use rma_core::collective::SyncKind;
use rma_core::error::{Cause, Error, Result};
use rma_core::ops::OpId;
use rma_core::window::{Directory, Hold, Target};
use rma_core::wire::Descriptor;
use slab::Slab;

use super::Ending;
use super::drains::Mishap;
use super::{Begun, Protocol, Task, WindowWork};
use crate::engine::op::{Prize, Work};
use crate::engine::{Attachment, State};

pub(super) type Passes = Vec<Arc<Attachment>>;

/// The number of the epoch that needs no guard: between two fences, or all of a window's life.
pub(crate) const OWN_EPOCH: u32 = 0;

/// Another rank's part, or our own.
pub(super) struct Part {
    pub(super) region: Descriptor,
    /// A pass that the program has no handle to, for the next epoch.
    pub(super) spare: Option<Arc<Attachment>>,
}

pub(super) struct Epochs {
    table: Slab<Epoch>,
    /// The last guard's list, so that the next allocates nothing.
    spare: Passes,
    /// Whether the own epoch may write. Nobody can name it while it is not open.
    is_own_writable: bool,
}

struct Epoch {
    guarded: Option<Guarded>,
    /// In the order of their ranks.
    passes: Passes,
}

pub(super) enum Guarded {
    Access(Vec<Target>),
    Lock(Hold),
}

impl Guarded {
    /// Only `complete` vouches for an access epoch's data. A lock may be dropped, as a mutex may, but not by a panic.
    #[inline(always)]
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
        table.insert(Epoch { guarded: None, passes: Vec::new() });
        Self { table, spare: Vec::new(), is_own_writable: false }
    }

    #[inline(always)]
    pub(super) fn open_own(&mut self, after: SyncKind) {
        self.is_own_writable = after != SyncKind::ReadOnlyFence;
    }

    #[inline]
    pub(super) fn open(&mut self, guarded: Guarded) -> u32 {
        self.table.insert(Epoch { guarded: Some(guarded), passes: std::mem::take(&mut self.spare) })
            as u32
    }

    /// It has no passes.
    #[inline]
    pub(super) fn remove(&mut self, epoch: u32) -> Guarded {
        let Epoch { guarded, passes } = self.table.remove(epoch as usize);
        self.spare = passes;
        guarded.expect("the own epoch stays")
    }

    /// Whether it may write the part of `peer`.
    #[inline]
    fn rights(&self, epoch: u32, peer: Rank) -> Result<bool> {
        match &self.table[epoch as usize].guarded {
            None => Ok(self.is_own_writable),
            Some(Guarded::Lock(_)) => Ok(true),
            Some(Guarded::Access(targets)) => {
                let at = targets.binary_search_by_key(&peer, |target| target.rank).ok();
                at.and_then(|at| targets[at].is_writable)
                    .ok_or_else(|| Cause::NotInGroup { rank: peer }.into())
            }
        }
    }
}

/// Gives the pass back if it has to be drained.
#[inline(always)]
pub(super) fn take_back(
    directory: &mut Directory<Part>,
    pass: Arc<Attachment>,
) -> Option<Arc<Attachment>> {
    if !Attachment::is_untouched(&pass) {
        pass.shut();
        return Some(pass);
    }
    if let Some(part) = directory.get(pass.peer) {
        part.spare = Some(pass);
    }
    None
}

impl State {
    /// A pass to the part of `peer`, if its address is known.
    #[inline(always)]
    pub(super) fn new_pass(
        &mut self,
        window: u64,
        peer: Rank,
        is_writable: bool,
    ) -> Result<Option<Arc<Attachment>>> {
        let Some(part) = self.windows.get(window).directory.get(peer) else { return Ok(None) };
        let writable = is_writable.into();
        if let Some(spare) = part.spare.take().filter(|spare| spare.region.writable == writable) {
            return Ok(Some(spare));
        }
        let region = Descriptor { writable, ..part.region };
        let has_riders = !matches!(self.windows.get(window).protocol, Protocol::None);
        self.attach_again(peer, region, has_riders).map(Some)
    }

    /// `None` if the address has to be looked up first.
    #[inline]
    pub(super) fn pass_of(
        &mut self,
        window: u64,
        epoch: u32,
        peer: Rank,
    ) -> Result<Option<Arc<Attachment>>> {
        self.reach(peer)?;
        let epochs = &mut self.windows.get(window).epochs;
        let passes = &epochs.table[epoch as usize].passes;
        let at = match passes.binary_search_by_key(&peer, |pass| pass.peer) {
            Ok(at) => return Ok(Some(passes[at].clone())),
            Err(at) => at,
        };
        let is_writable = epochs.rights(epoch, peer)?;
        let pass = self.new_pass(window, peer, is_writable)?;
        let passes = &mut self.windows.get(window).epochs.table[epoch as usize].passes;
        Ok(pass.inspect(|pass| passes.insert(at, pass.clone())))
    }

    #[inline(always)]
    pub(crate) fn start_target(&mut self, window: u64, epoch: u32, peer: Rank) -> Begun<Prize> {
        match self.pass_of(window, epoch, peer).transpose() {
            Some(pass) => Begun::Done(pass.map(Prize::Pass)),
            None => Begun::Waiting(self.look_up(window, epoch, peer)),
        }
    }

    #[cold]
    fn look_up(&mut self, window: u64, epoch: u32, peer: Rank) -> OpId {
        let id = self.window_op(window, Task::Target { epoch, peer }, None);
        let this = self.windows.get(window);
        this.lookups += 1;
        this.directory.seek(peer, Some(id.to_wire()), &mut this.events);
        self.review_window(window);
        id
    }

    /// Lets nothing more start in an epoch, and gives the passes that have to be drained.
    #[inline(always)]
    pub(super) fn close_epoch(&mut self, window: u64, number: u32) -> Passes {
        let (this, mut busy) = (self.windows.get(window), Vec::new());
        while let Some(pass) = this.epochs.table[number as usize].passes.pop() {
            busy.extend(take_back(&mut this.directory, pass));
        }
        if this.lookups > 0 {
            self.cancel_window_waits(&Cause::EpochEnded.into(), |work| {
                work.window == window
                    && matches!(work.task, Task::Target { epoch, .. } if epoch == number)
            });
        }
        busy
    }

    /// Ends an access epoch or a lock-all.
    #[inline]
    pub(crate) fn end_epoch(&mut self, window: u64, number: u32, ending: Ending) -> Begun<()> {
        let busy = self.close_epoch(window, number);
        let guarded = self.windows.get(window).epochs.remove(number);
        self.end_guard(window, guarded, ending, busy)
    }

    #[inline(always)]
    pub(super) fn end_guard(
        &mut self,
        window: u64,
        mut guarded: Guarded,
        ending: Ending,
        busy: Passes,
    ) -> Begun<()> {
        self.windows.get(window).guards -= 1;
        if !busy.is_empty() && !self.has_flushed() {
            // Only a clean end rides.
            for pass in busy.iter().filter(|pass| pass.holds_puts) {
                if guarded.ends_cleanly(ending) && self.deferred.error_of(pass.as_owner()).is_none()
                {
                    self.ride(window, &mut guarded, pass.peer);
                }
            }
            let id = self.window_op(window, Task::End(Some(guarded), ending), None);
            self.drain(id, busy);
            return Begun::Waiting(id);
        }
        let begun = match self.release_guard(window, self.ops.next_id(), guarded, ending, &[]) {
            Some(result) => Begun::Done(result),
            None => Begun::Waiting(self.window_op(window, Task::Unlocking(Ok(())), None)),
        };
        self.review_window(window);
        begun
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
        self.windows.locks_held -= usize::from(matches!(guarded, Guarded::Lock(_)));
        match guarded {
            // Peers have been told that we release nothing more, and may have reused their lock words.
            _ if self.has_flushed() => return Some(self.check_running()),
            Guarded::Access(targets) => self.complete_access(window, targets, is_clean, mishaps),
            Guarded::Lock(hold) => {
                self.release_lock(window, id, hold, is_clean, mishaps).then_some(())?
            }
        }
        Some(Ok(()))
    }

    /// Undoes the start of an epoch that the program has never seen.
    pub(crate) fn give_back_epoch(&mut self, window: u64, number: u32) {
        match self.windows.get(window).epochs.remove(number) {
            Guarded::Access(targets) => self.give_back_posts(window, targets),
            lock => {
                let begun = self.end_guard(window, lock, Ending::Dropped, Vec::new());
                self.let_run(begun);
            }
        }
    }

    #[cold]
    pub(super) fn cancel_window_waits(
        &mut self,
        error: &Error,
        is_hit: impl Fn(&WindowWork) -> bool,
    ) {
        let waits = self
            .ops
            .iter_unfinished()
            .filter(|(_, op)| matches!(&op.work, Work::Window(work) if is_hit(work)));
        for id in waits.map(|(id, _)| id).collect::<Vec<_>>() {
            if self.ops.is_unfinished(id) {
                self.cancel_window_wait(id, Err(error.clone()));
            }
        }
    }

    /// Ends an operation that only waits, if `id` is one, and leaves nothing taken.
    pub(in crate::engine) fn cancel_window_wait(&mut self, id: OpId, result: Result<()>) {
        let Work::Window(WindowWork { window, task, .. }) = &self.ops[id].work else { return };
        let window = *window;
        match *task {
            Task::Target { peer, .. } => {
                let this = self.windows.get(window);
                this.lookups -= 1;
                this.directory.cancel(peer, id.to_wire());
                self.complete(id, result);
            }
            Task::Start => self.cancel_start(window, id, result),
            Task::Lock(request) => self.cancel_lock(window, id, request, result),
            _ => return,
        }
        self.review_window(window);
    }

    /// Nobody will await it.
    pub(super) fn let_run(&mut self, begun: Begun<()>) {
        if let Begun::Waiting(id) = begun {
            self.abandon(id);
        }
    }
}
