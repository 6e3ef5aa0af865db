//! Starts the packets of a batch, and ends its rounds.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::error::{Result, invalid};
use rma_core::ops::OpId;
use rma_core::packet::{Action, Packet, Part, copy_short};

use super::{Batch, LONGEST, Replies};
use crate::engine::rma::{Finished, Load, SharedLoad};
use crate::memory::Mapped;
use crate::operation::Entry;
use crate::progress::Handle;
use crate::{Operation, Remote};

/// A number that no other round of any batch has, so that a stray [`Ticket`](super::Ticket) is noticed.
pub(super) fn next_round(last: u64) -> u64 {
    /// Rounds are taken from it this many at a time, so that threads seldom meet there.
    const STEP: u64 = 1 << 16;
    static NEXT: AtomicU64 = AtomicU64::new(0);
    if last % STEP == STEP - 1 { NEXT.fetch_add(STEP, Relaxed) } else { last + 1 }
}

impl Batch {
    pub(crate) fn new(handle: Arc<Handle>, peer: Rank) -> Self {
        let shared = SharedLoad::new(handle.batches.clone(), peer, next_round(u64::MAX));
        Self { handle, shared: Some(shared) }
    }

    pub(super) fn is_for<T: Pod>(&self, remote: &Remote<T>) -> bool {
        remote.handle().shares_engine(&self.handle)
            && remote.attachment().peer == self.shared().peer
    }

    /// Aims the packet at `remote`. It then has room for `len` bytes, or is empty but for its region.
    #[inline(never)]
    pub(super) fn turn_to<T: Pod>(
        &self,
        load: &mut Load,
        remote: &Remote<T>,
        len: usize,
        forced: bool,
    ) -> Result<()> {
        if !self.is_for(remote) {
            let (ours, theirs) = (load.peer, remote.attachment().peer);
            return Err(invalid(format!(
                "a batch for rank {ours} cannot reach memory of rank {theirs}, or of another endpoint"
            )));
        }
        if len > LONGEST {
            return Err(invalid(format!(
                "an operation in a batch has at most {LONGEST} bytes, not {len}; call it on the `Remote`, which needs no copy"
            )));
        }
        // Finishing sends whatever the queue holds, so a round needs room to begin.
        let is_first = load.op.is_none() && load.targets.is_empty();
        let attachment = remote.attachment();
        if is_first && !forced && attachment.mapped().is_none_or(Mapped::is_backed_up) {
            self.handle.check_room(attachment, remote.lane())?;
        } else if len.max(1) > load.packet.room() {
            self.handle.send_load(load, forced)?;
        }
        self.shared().list(load);
        load.lane = remote.lane();
        load.packet.region(attachment.region.id);
        load.aim = remote.identity();
        load.targets.push((attachment.clone(), remote.block().cloned()));
        Ok(())
    }

    /// Adds a transfer of any length to any region, and gives the place of what it fetches among the replies.
    #[inline(never)]
    pub(super) fn transfer_in_parts<T: Pod>(
        &self,
        load: &mut Load,
        action: Action,
        remote: &Remote<T>,
        bytes: Range<usize>,
        data: &[u8],
    ) -> Result<usize> {
        self.turn_to(load, remote, bytes.len(), false)?;
        let reply = load.next_reply();
        for offset in bytes.clone().step_by(Packet::ROOM) {
            let (at, len) = (offset - bytes.start, Packet::ROOM.min(bytes.end - offset));
            if at > 0 {
                self.turn_to(load, remote, len, true).expect("it is forced, and for this peer");
            }
            let place = load.packet.transfer(action, Part { offset, len, ..Part::default() });
            copy_short(place, data.get(at..at + len).unwrap_or_default());
            load.count_in(len);
            load.sequels += usize::from(at > 0);
        }
        Ok(reply)
    }

    /// Ends the round, if any of it has gone to the engine, and gives that and how many operations are
    /// still held. If it `sends_all`, that is none.
    pub(super) fn end_round(&self, sends_all: bool) -> (Option<Entry>, usize) {
        let (round, held) = self.take_round(sends_all);
        let seal = |round| {
            self.handle.lane_of(round).lock().rma().seal(round, None);
            Entry::new(&self.handle, round)
        };
        (round.map(seal), held)
    }

    #[inline]
    fn take_round(&self, sends_all: bool) -> (Option<OpId>, usize) {
        let load = &mut *self.shared().load.lock();
        if sends_all {
            self.handle.send_load(load, true).expect("the send is forced");
        }
        (load.op.take(), load.count)
    }

    /// Sends the rest, and resolves when every operation is done and visible at the target.
    ///
    /// # Cancel safety
    ///
    /// The operations go on, as they do if the batch itself is dropped.
    pub fn finish(mut self) -> Operation<Replies> {
        let Some(round) = self.take_round(true).0 else {
            return Operation::ready(Replies::new(self, None));
        };
        self.handle.lane_of(round).lock().rma().seal(round, self.shared.take());
        Operation::waiting(Entry::new(&self.handle, round), |wait| {
            wait.map(|Finished(shared, bytes), handle| {
                Replies::new(Self { handle: handle.clone(), shared: Some(shared) }, Some(bytes))
            })
        })
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if self.shared.is_some() {
            self.end_round(true);
        }
    }
}
