//! Where the packets of a batch go: into mapped memory, each section inside one hazard, or to the engine.

use std::cell::Cell;
use std::ops::{Range, RangeInclusive};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::error::{Result, invalid};
use rma_core::ops::OpId;
use rma_core::packet::{Action, Item, Packet, Part, Plain, copy_short};

use super::{Batch, LONGEST, Replies};
use crate::engine::{Found, Handle, Load, SharedLoad};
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

/// Starts the operations that batches and aggregators hold for `peers`. No lock may be held.
#[inline(always)]
pub(crate) fn send_held(handle: &Handle, peers: RangeInclusive<Rank>) {
    if !handle.batches.is_empty() {
        send_listed(handle, peers);
    }
}

#[inline(always)]
pub(crate) fn send_held_in_job(handle: &Handle) {
    send_held(handle, 0..=handle.size - 1);
}

#[inline(never)]
fn send_listed(handle: &Handle, peers: RangeInclusive<Rank>) {
    if IS_SENDING.get() {
        return;
    }
    let _no_fork = handle.batches.flushing.read();
    for shared in handle.batches.of(peers).iter().filter_map(Weak::upgrade) {
        let load = &mut *shared.load.lock();
        send_all(handle, load);
        shared.unlist(load);
    }
}

/// Sends what a batch holds. Unless that is `forced`, a full queue is an error that changes nothing.
fn send(handle: &Handle, load: &mut Load, forced: bool) -> Result<()> {
    if load.targets.is_empty() {
        return Ok(());
    }
    load.aim = 0;
    let (operations, bytes) = (load.count - load.sequels, load.bytes);
    while_sending(|| match load.op {
        Some(round) => handle.lane_of(round).lock().ship(load, forced),
        None => match apply_mapped(load, handle) {
            true => Ok(()),
            false => handle.lock_lane(&load.targets[0].0, load.lane).ship(load, forced),
        },
    })?;
    handle.counters.add(operations, bytes);
    Ok(())
}

fn send_all(handle: &Handle, load: &mut Load) {
    send(handle, load, true).expect("it is forced");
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
        if is_first && !forced && attachment.mapped.as_ref().is_none_or(Mapped::is_backed_up) {
            while_sending(|| {
                self.handle.lock_lane(attachment, remote.lane()).check_room(attachment.peer)
            })?;
        } else if len.max(1) > load.packet.room() {
            send(&self.handle, load, forced)?;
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
            self.handle.lane_of(round).lock().seal(round, None);
            Entry::new(&self.handle, round)
        };
        (round.map(seal), held)
    }

    #[inline]
    fn take_round(&self, sends_all: bool) -> (Option<OpId>, usize) {
        let load = &mut *self.shared().load.lock();
        if sends_all {
            send_all(&self.handle, load);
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
        self.handle.lane_of(round).lock().seal(round, self.shared.take());
        Operation::waiting(Entry::new(&self.handle, round), |outcome, handle| {
            let Found::Batch(shared, bytes) = outcome.found else {
                unreachable!("it was sealed with it")
            };
            let batch = Self { handle: handle.clone(), shared: Some(shared) };
            outcome.result.map(|()| Replies::new(batch, Some(bytes)))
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

/// Applies the packet if its regions are mapped, and tells whether that is all done. What is not
/// stays in the packet, for the owner to do or to refuse.
fn apply_mapped(load: &mut Load, handle: &Handle) -> bool {
    let Load { packet, targets, replies, replied, count, sequels, bytes, .. } = load;
    if targets[0].0.mapped.is_none() {
        return false;
    }
    let end = *replied + packet.fetched();
    replies.resize(end, 0);
    let mut progress =
        Progress { rest: packet.bytes(), answers: &mut replies[*replied..], done: 0 };
    let stopped = targets.iter().position(|(attachment, _)| {
        Item::read(&mut progress.rest).expect(WRITTEN);
        attachment.mapped.as_ref().is_none_or(|mapped| {
            let before = progress.rest;
            let outcome = mapped.with_view(memory::Entry::New, |view| progress.apply_section(view));
            // If the owner has cut us off meanwhile, what has been done counts for nothing.
            if outcome == Err(Stop::Refused) && !mapped.is_within_reach() {
                (progress.rest, progress.done) = (before, 0);
            }
            outcome.is_err()
        })
    });
    let (left, done) = (progress.rest.len(), progress.done);
    for (_, block) in targets.drain(..stopped.unwrap_or(targets.len())) {
        block.into_iter().for_each(|block| handle.let_go(block));
    }
    match targets.first() {
        Some((attachment, _)) => packet.keep_last(left, done, attachment.region.id),
        None => {
            packet.clear();
            (*count, *sequels, *bytes) = (0, 0, 0);
        }
    }
    *replied = end - packet.fetched();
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
        if let Err(Stop::Blocked(done, _)) = outcome {
            self.done = done;
        }
        outcome
    }
}
