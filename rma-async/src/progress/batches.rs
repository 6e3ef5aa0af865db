//! Sends what batches hold: into mapped memory, or to the engine.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::sync::Weak;

use rma_core::Rank;
use rma_core::error::Result;

use super::handle::Handle;
use crate::engine::region::Attachment;
use crate::engine::rma::Load;

thread_local! {
    /// This thread holds a batch's lock and is using the engine, which may run a waker of the program's.
    static IS_SENDING: Cell<bool> = const { Cell::new(false) };
}

fn while_sending<R>(work: impl FnOnce() -> R) -> R {
    let was_sending = IS_SENDING.replace(true);
    let result = work();
    IS_SENDING.set(was_sending);
    result
}

impl Handle {
    /// Starts the operations that batches and aggregators hold for `peers`. No lock may be held.
    #[inline(always)]
    pub(crate) fn send_held(&self, peers: RangeInclusive<Rank>) {
        if !self.batches.is_empty() {
            self.send_listed(peers);
        }
    }

    #[inline(always)]
    pub(crate) fn send_held_in_job(&self) {
        self.send_held(0..=self.size - 1);
    }

    #[inline(never)]
    fn send_listed(&self, peers: RangeInclusive<Rank>) {
        if IS_SENDING.get() {
            return;
        }
        let _no_fork = self.batches.flushing.read();
        for shared in self.batches.of(peers).iter().filter_map(Weak::upgrade) {
            let load = &mut *shared.load.lock();
            self.send_load(load, true).expect("the send is forced");
            shared.unlist(load);
        }
    }

    /// Sends what a batch holds. Unless this is `forced`, a full queue is an error that changes nothing.
    pub(crate) fn send_load(&self, load: &mut Load, forced: bool) -> Result<()> {
        if load.targets.is_empty() {
            return Ok(());
        }
        load.aim = 0;
        let (peer, operations, bytes) =
            (load.targets[0].0.peer, load.count - load.sequels, load.bytes);
        while_sending(|| match load.op {
            Some(round) => self.lane_of(round).lock().rma().ship(load, forced),
            None => match load.apply_mapped(|block| self.let_go(block), || self.poke(peer)) {
                true => Ok(()),
                // A task may move between threads, and its atomics must keep their order.
                false if load.lane.is_none() && load.packet.has_atomics() => {
                    self.lock().rma().ship(load, forced)
                }
                false => self.lock_lane(&load.targets[0].0, load.lane).rma().ship(load, forced),
            },
        })?;
        self.count(peer, operations, bytes);
        Ok(())
    }

    /// Fails if the queue that a batch on `attachment` would use is full.
    pub(crate) fn check_room(&self, attachment: &Attachment, lane: Option<u8>) -> Result<()> {
        while_sending(|| self.lock_lane(attachment, lane).rma().check_room(attachment.peer))
    }
}
