//! Where the parcels of a batch go: into mapped memory, each section inside one hazard, or to the engine.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::error::{Result, invalid};
use rma_core::parcel::{Action, Item, Parcel, Part, Plain, copy_short};

use super::{Batch, LONGEST, Replies};
use crate::engine::{Found, Handle, Load};
use crate::memory::{self, Mapped, Stop, View};
use crate::operation::Entry;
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
        Self::with(handle, Box::new(Load { peer, round: next_round(u64::MAX), ..Load::default() }))
    }

    pub(super) fn with(handle: Arc<Handle>, load: Box<Load>) -> Self {
        Self { handle, load: Some(load), round: None, lane: None }
    }

    /// How many operations have yet to be sent.
    pub(super) fn held(&self) -> usize {
        self.load.as_ref().map_or(0, |load| load.count)
    }

    pub(super) fn is_for<T: Pod>(&mut self, remote: &Remote<T>) -> bool {
        remote.handle().shares_engine(&self.handle)
            && remote.attachment().peer == self.contents().peer
    }

    /// Aims the parcel at `remote`. It then has room for `len` bytes, or is empty but for its region.
    #[inline(never)]
    pub(super) fn turn_to<T: Pod>(
        &mut self,
        remote: &Remote<T>,
        len: usize,
        forced: bool,
    ) -> Result<()> {
        if !self.is_for(remote) {
            let (ours, theirs) = (self.contents().peer, remote.attachment().peer);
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
        let is_first = self.round.is_none() && self.contents().targets.is_empty();
        let attachment = remote.attachment();
        if is_first && !forced && attachment.mapped.as_ref().is_none_or(Mapped::is_backed_up) {
            self.handle.lock_lane(attachment, remote.lane()).check_room(attachment.peer)?;
        } else if len.max(1) > self.contents().parcel.room() {
            self.send(forced)?;
        }
        self.lane = remote.lane();
        let load = self.contents();
        load.parcel.region(attachment.region.id);
        load.aim = remote.identity();
        load.targets.push((attachment.clone(), remote.block().cloned()));
        Ok(())
    }

    /// Adds a transfer of any length to any region, and gives the place of what it fetches among the replies.
    #[inline(never)]
    pub(super) fn transfer_in_parts<T: Pod>(
        &mut self,
        action: Action,
        remote: &Remote<T>,
        bytes: Range<usize>,
        data: &[u8],
    ) -> Result<usize> {
        self.turn_to(remote, bytes.len(), false)?;
        let reply = self.contents().next_reply();
        for offset in bytes.clone().step_by(Parcel::ROOM) {
            let (at, len) = (offset - bytes.start, Parcel::ROOM.min(bytes.end - offset));
            if at > 0 {
                self.turn_to(remote, len, true).expect("it is forced, and for this peer");
            }
            let load = self.contents();
            let place = load.parcel.transfer(action, Part { offset, len, ..Part::default() });
            copy_short(place, data.get(at..at + len).unwrap_or_default());
            load.count_in(len);
            load.sequels += usize::from(at > 0);
        }
        Ok(reply)
    }

    /// Sends what it holds. Unless that is `forced`, a full queue is an error that changes nothing.
    pub(super) fn send(&mut self, forced: bool) -> Result<()> {
        let Some(load) = self.load.as_mut().filter(|load| !load.targets.is_empty()) else {
            return Ok(());
        };
        load.aim = 0;
        let (operations, bytes) = (load.count - load.sequels, load.bytes);
        if self.round.is_none() && apply_mapped(load, &self.handle) {
            self.handle.counters.add(operations, bytes);
            return Ok(());
        }
        let round = self.round.as_ref().map(Entry::id);
        let mut state = match round {
            Some(round) => self.handle.lane_of(round).lock(),
            None => self.handle.lock_lane(&load.targets[0].0, self.lane),
        };
        let round = state.ship(round, load, forced)?;
        self.handle.counters.add(operations, bytes);
        self.round.get_or_insert_with(|| Entry::new(&self.handle, round));
        Ok(())
    }

    pub(super) fn send_all(&mut self) {
        self.send(true).expect("it is forced");
    }

    /// Ends the round with what has been sent, if any of that has gone to the engine.
    pub(super) fn seal(&mut self, keeps_load: bool) -> Option<Entry> {
        let round = self.round.take()?;
        self.handle.lane_of(round.id()).lock().seal(round.id(), self.load.take_if(|_| !keeps_load));
        Some(round)
    }

    /// Sends the rest, and resolves when every operation is done and visible at the target.
    ///
    /// # Cancel safety
    ///
    /// The operations go on, as they do if the batch itself is dropped.
    pub fn finish(mut self) -> Operation<Replies> {
        self.send_all();
        let Some(round) = self.seal(false) else { return Operation::ready(Ok(Replies::new(self))) };
        Operation::waiting(round, |outcome, handle| {
            let Found::Load(load) = outcome.found else { unreachable!("it was sealed with it") };
            outcome.result.map(|()| Replies::new(Self::with(handle.clone(), load)))
        })
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.send_all();
        self.seal(true);
    }
}

/// Applies the parcel if its regions are mapped, and tells whether that is all done. What is not
/// stays in the parcel, for the owner to do or to refuse.
fn apply_mapped(load: &mut Load, handle: &Handle) -> bool {
    let Load { parcel, targets, replies, replied, count, sequels, bytes, .. } = load;
    if targets[0].0.mapped.is_none() {
        return false;
    }
    let end = *replied + parcel.fetched();
    replies.resize(end, 0);
    let mut progress =
        Progress { rest: parcel.bytes(), answers: &mut replies[*replied..], done: 0 };
    let stopped = targets.iter().position(|(attachment, _)| {
        Item::read(&mut progress.rest).expect(WRITTEN);
        attachment.mapped.as_ref().is_none_or(|mapped| {
            let (before, fetched) = (progress.rest, progress.answers.len());
            let section = |view: &View<'_>| progress.apply_section(view);
            let outcome = mapped.with_view(memory::Entry::New, false, section);
            // What it has read may not have been the region's, so the owner gets to refuse it.
            let is_void = progress.answers.len() < fetched && !mapped.is_live();
            if is_void {
                (progress.rest, progress.done) = (before, 0);
            }
            outcome.is_err() || is_void
        })
    });
    let (left, done) = (progress.rest.len(), progress.done);
    for (_, block) in targets.drain(..stopped.unwrap_or(targets.len())) {
        block.into_iter().for_each(|block| handle.let_go(block));
    }
    match targets.first() {
        Some((attachment, _)) => parcel.keep_last(left, done, attachment.region.id),
        None => {
            parcel.clear();
            (*count, *sequels, *bytes) = (0, 0, 0);
        }
    }
    *replied = end - parcel.fetched();
    targets.is_empty()
}

const WRITTEN: &str = "the batch has written it";

struct Progress<'a> {
    rest: &'a [u8],
    answers: &'a mut [u8],
    /// The bytes of the next item that are done.
    done: usize,
}

impl Progress<'_> {
    #[inline(always)]
    fn apply_section(&mut self, view: &View<'_>) -> std::result::Result<(), Stop> {
        let (mut rest, mut answers) = (self.rest, std::mem::take(&mut self.answers));
        view.prefetch(rest);
        let outcome = loop {
            if Plain::read(rest).is_some() {
                view.unpack_plain(&mut rest, &mut answers);
            }
            let mut after = rest;
            let Some(item) = Item::read_in_section(&mut after) else { break Ok(()) };
            if let Err(stop) = view.unpack(item, None, 0, &mut answers[..item.fetched()]) {
                break Err(stop);
            }
            (rest, answers) = (after, &mut answers[item.fetched()..]);
        };
        (self.rest, self.answers) = (rest, answers);
        if let Err(Stop::Blocked(done)) = outcome {
            self.done = done;
        }
        outcome
    }
}
