//! Waits until nothing that went through an epoch's passes is under way.
//!
//! The passes are shut first. An operation that the engine had admitted is covered by a flush of its
//! peer in every lane, and an inline one by its thread's hazard slot.

use rma_core::Rank;
use rma_core::collective::Call;
use rma_core::error::Cause;
use rma_core::error::Error;
use rma_core::ops::OpId;

use super::Ending;
use super::epochs::Passes;
use super::{Task, WindowWork};
use crate::engine::Attachment;
use crate::engine::State;
use crate::engine::contexts::Collective;
use crate::engine::flush::FlushOf;
use crate::engine::lock::Kick;

pub(super) struct Drain {
    passes: Passes,
    flushes: usize,
}

impl Drain {
    pub(super) fn peers(&self) -> impl Iterator<Item = Rank> {
        self.passes.iter().map(|pass| pass.peer)
    }
}

/// An operation on `peer` has failed: with an error that the program has not seen, or so that it may yet land.
pub(super) struct Mishap {
    pub(super) peer: Rank,
    pub(super) error: Error,
    pub(super) may_yet_land: bool,
}

impl super::Windows {
    #[inline(always)]
    pub(in crate::engine) fn is_watching(&self) -> bool {
        !self.watched.is_empty()
    }
}

impl State {
    /// The task of `id` goes on when `passes` have drained.
    pub(super) fn drain(&mut self, id: OpId, passes: Passes) {
        if passes.is_empty() {
            return self.on_drained_epoch(id, &[]);
        }
        for pass in &passes {
            let flush = self.flush(FlushOf::Peer(pass.peer));
            self.adopt(id, flush);
        }
        let work = self.window_work(id);
        work.drain = Some(Box::new(Drain { flushes: passes.len(), passes }));
        let window = work.window;
        self.windows.get(window).drains += 1;
    }

    pub(in crate::engine) fn on_drain_flushed(&mut self, id: OpId) {
        let drain = self.window_work(id).drain.as_mut().expect("it waits for its flushes");
        drain.flushes -= 1;
        if drain.flushes == 0 && !self.finish_drain_if_free(id) {
            self.windows.watched.push(id);
            self.kick(Kick::IfAsleep);
        }
    }

    pub(in crate::engine) fn recheck_drains(&mut self) {
        for id in std::mem::take(&mut self.windows.watched) {
            if !self.finish_drain_if_free(id) {
                self.windows.watched.push(id);
            }
        }
    }

    fn finish_drain_if_free(&mut self, id: OpId) -> bool {
        // Once we are down nothing is released, and nobody would look again.
        let is_down = self.is_down();
        let WindowWork { window, drain, .. } = self.window_work(id);
        let is_free =
            |drain: &mut Box<Drain>| is_down || !drain.passes.iter().any(|pass| pass.is_entered());
        let Some(drain) = drain.take_if(is_free) else { return false };
        let window = *window;
        self.windows.get(window).drains -= 1;
        let mishaps = drain.passes.iter().filter_map(|pass| self.mishap(pass, id));
        let mishaps: Vec<Mishap> = mishaps.collect();
        self.on_drained_epoch(id, &mishaps);
        true
    }

    fn mishap(&mut self, pass: &Attachment, heir: OpId) -> Option<Mishap> {
        let (peer, failure) = (pass.peer, self.deferred.end(pass.as_owner(), Some(heir)));
        let link = self.link(peer);
        let error = failure.or(link.doubt.clone())?;
        Some(Mishap { peer, error, may_yet_land: link.doubt.is_some() && !link.is_dead })
    }

    fn on_drained_epoch(&mut self, id: OpId, mishaps: &[Mishap]) {
        let failed = mishaps.first().map(|mishap| mishap.error.clone());
        let WindowWork { window, task, failed_on, .. } = self.window_work(id);
        let window = *window;
        *failed_on = mishaps.first().map(|mishap| mishap.peer);
        match *task {
            Task::Fence(kind) => {
                self.enter_context(window, Collective::new(id, Call::sync(kind), failed));
            }
            Task::Free(ending) => {
                let unfinished =
                    Cause::Unfinished { rank: self.rank, what: "panicked while it had the window" };
                let spoilt =
                    failed.or_else(|| (ending == Ending::Panicked).then(|| unfinished.into()));
                self.windows.get(window).heir = Some((id, spoilt));
            }
            Task::End(ref mut guarded, ending) => {
                let guarded = guarded.take().expect("it is drained once");
                let result = failed.map_or(Ok(()), Err);
                match self.release_guard(window, id, guarded, ending, mishaps) {
                    Some(released) => self.complete(id, result.and(released)),
                    None => self.window_work(id).task = Task::Unlocking(result),
                }
            }
            _ => unreachable!("no other task drains"),
        }
        self.review_window(window);
    }
}
