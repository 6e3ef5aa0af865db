//! Waits until no access through the handles of an ended epoch is under way.
//!
//! The handles are shut first. A flush of each peer then covers the operations that the engine has
//! admitted, and the hazard slots cover those that threads do inline.

use std::mem::take;

use rma_core::Rank;
use rma_core::collective::Intent;
use rma_core::error::{Cause, Error};
use rma_core::ops::OpId;

use super::epochs::Handles;
use super::{Ending, Task, WindowRequest, WindowState, Windows};
use crate::engine::base::{FlushOf, Kick, Link};
use crate::engine::collective::Collective;
use crate::engine::region::Attachment;

pub(super) struct Drain {
    handles: Handles,
    flushes: usize,
}

impl Drain {
    pub(super) fn peers(&self) -> impl Iterator<Item = Rank> {
        self.handles.iter().map(|handle| handle.peer)
    }
}

/// An operation on `peer` has failed, with an error that the program has not seen or so that it may still land.
pub(super) struct Mishap {
    pub(super) peer: Rank,
    pub(super) error: Error,
    pub(super) may_yet_land: bool,
}

impl WindowState {
    /// Whether a drain waits for a hazard slot to clear, which raises no event.
    #[inline]
    pub(crate) fn is_watching(&self) -> bool {
        !self.watched.is_empty()
    }
}

impl Windows<'_> {
    /// The task of `id` goes on when `handles` have drained.
    pub(super) fn drain(&mut self, id: OpId, handles: Handles) {
        if handles.is_empty() {
            return self.on_drained(id, &[]);
        }
        for handle in &handles {
            let flush = self.base.flush(FlushOf::Peer(handle.peer));
            self.base.adopt(id, flush);
        }
        let request = self.request(id);
        request.drain = Some(Box::new(Drain { flushes: handles.len(), handles }));
        let window = request.window;
        self.own.get(window).drains += 1;
    }

    pub(super) fn on_drain_flushed(&mut self, id: OpId) {
        let drain = self.request(id).drain.as_mut().expect("the operation waits for its flushes");
        drain.flushes -= 1;
        if drain.flushes == 0 && !self.finish_drain_if_free(id) {
            self.own.watched.push(id);
            self.base.kick(Kick::IfAsleep);
        }
    }

    pub(crate) fn recheck_drains(&mut self) {
        for id in take(&mut self.own.watched) {
            if !self.finish_drain_if_free(id) {
                self.own.watched.push(id);
            }
        }
    }

    fn finish_drain_if_free(&mut self, id: OpId) -> bool {
        // Once we are down nothing is released, and nobody would check again.
        let (is_down, &mut WindowRequest { window, ref mut drain, .. }) =
            (self.base.is_down(), self.request(id));
        let Some(drain) =
            drain.take_if(|drain| is_down || !drain.handles.iter().any(|it| it.is_entered()))
        else {
            return false;
        };
        self.own.get(window).drains -= 1;
        let mishaps: Vec<Mishap> =
            drain.handles.iter().filter_map(|handle| self.mishap(handle, id)).collect();
        self.on_drained(id, &mishaps);
        true
    }

    fn mishap(&mut self, handle: &Attachment, heir: OpId) -> Option<Mishap> {
        let (peer, failure) = (handle.peer, self.base.deferred.end(handle.as_owner(), Some(heir)));
        let Link { in_doubt, is_dead, .. } = self.base.link(peer);
        Some(Mishap {
            peer,
            error: failure.or(in_doubt.clone())?,
            may_yet_land: in_doubt.is_some() && !*is_dead,
        })
    }

    fn on_drained(&mut self, id: OpId, mishaps: &[Mishap]) {
        let (failed, rank) = (mishaps.first().map(|mishap| mishap.error.clone()), self.base.rank);
        self.base.ops[id].peer = mishaps.first().map(|mishap| mishap.peer);
        let &mut WindowRequest { window, ref mut task, .. } = self.request(id);
        match *task {
            Task::Fence(kind) => {
                self.collectives().enter(window, Collective::new(id, Intent::sync(kind), failed))
            }
            Task::Free(ending) => {
                let unfinished =
                    Cause::Unfinished { rank, what: "panicked while it had the window" };
                let spoilt =
                    failed.or_else(|| (ending == Ending::Panicked).then(|| unfinished.into()));
                self.own.get(window).heir = Some((id, spoilt));
            }
            Task::End(ref mut guarded, ending) => {
                let (guarded, result) =
                    (guarded.take().expect("an epoch is drained once"), failed.map_or(Ok(()), Err));
                match self.release_guard(window, id, guarded, ending, mishaps) {
                    Some(released) => self.base.complete(id, result.and(released)),
                    None => self.request(id).task = Task::Unlocking(result),
                }
            }
            _ => unreachable!("no other task drains"),
        }
        self.review(window);
    }
}
