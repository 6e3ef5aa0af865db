//! What a batch holds before it goes to the engine.
//!
//! Those operations must start when a flush, a barrier, a delivery or the end of an epoch covers them. So
//! each batch has a lock of its own, and the endpoint lists the batches that may hold something.

use std::collections::BTreeMap;
use std::mem::{replace, take};
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, PoisonError, Weak};

use rma_core::Rank;
use rma_core::error::Result;
use rma_core::ops::OpId;
use rma_core::packet::{Item, Packet, Plain};
use rma_fork::PerProcess;
use rma_os::mutex::Mutex;
use smallvec::SmallVec;

use crate::engine::base::BlockUse;
use crate::engine::region::Attachment;
use crate::memory::{self, Stop, View};

type List = BTreeMap<(Rank, usize), Weak<SharedLoad>>;

/// The batches that may hold operations, by their peer and their address.
#[derive(Default)]
pub(crate) struct HoldingBatches {
    /// The length of `list`, so that a program with no batches takes no lock.
    len: AtomicUsize,
    list: PerProcess<std::sync::Mutex<List>>,
    /// A flush shares this while it locks the loads of other threads. A fork takes it to keep flushes out.
    pub(crate) flushing: std::sync::RwLock<()>,
}

impl HoldingBatches {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.len.load(Acquire) == 0 // pairs with the store in `change`
    }

    fn change<R>(&self, change: impl FnOnce(&mut List) -> R) -> R {
        let mut list = self.list.get().lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut list);
        self.len.store(list.len(), Release);
        result
    }

    pub(crate) fn of(&self, peers: RangeInclusive<Rank>) -> SmallVec<[Weak<SharedLoad>; 4]> {
        let keys = (*peers.start(), 0)..=(*peers.end(), usize::MAX);
        self.change(|list| list.range(keys).map(|(_, load)| load.clone()).collect())
    }
}

/// A batch's load, as its owner and the flushes share it. Its lock is taken before the engine's.
pub(crate) struct SharedLoad {
    pub(crate) peer: Rank,
    pub(crate) load: Mutex<Load>,
    holding: Arc<HoldingBatches>,
}

impl SharedLoad {
    pub(crate) fn new(holding: Arc<HoldingBatches>, peer: Rank, round: u64) -> Arc<Self> {
        Arc::new(Self { peer, load: Mutex::new(Load { peer, round, ..Load::default() }), holding })
    }

    fn key(&self) -> (Rank, usize) {
        (self.peer, std::ptr::from_ref(self).addr())
    }

    /// `load` is the locked load of this batch.
    pub(crate) fn list(self: &Arc<Self>, load: &mut Load) {
        if !replace(&mut load.is_listed, true) {
            self.holding.change(|list| list.insert(self.key(), Arc::downgrade(self)));
        }
    }

    pub(crate) fn unlist(&self, load: &mut Load) {
        if take(&mut load.is_listed) {
            self.holding.change(|list| list.remove(&self.key()));
        }
    }
}

impl Drop for SharedLoad {
    fn drop(&mut self) {
        self.unlist(&mut self.load.lock());
    }
}

/// All that a batch reuses from one round to the next.
#[derive(Default)]
pub(crate) struct Load {
    pub(crate) peer: Rank,
    pub(crate) round: u64,
    /// The engine's operation for this round, once any packet has gone there.
    pub(crate) op: Option<OpId>,
    /// The lane of the latest `Remote` that was aimed at.
    pub(crate) lane: Option<u8>,
    is_listed: bool,
    /// The batch belongs to an aggregator.
    pub(crate) is_aggregated: bool,
    pub(crate) packet: Packet,
    /// The items in `packet`, those of them that continue an operation, and their bytes.
    pub(crate) count: usize,
    pub(crate) sequels: usize,
    pub(crate) bytes: usize,
    /// What each section of `packet` is aimed at.
    pub(crate) targets: Vec<(Arc<Attachment>, Option<BlockUse>)>,
    /// The identity of the last of `targets`, or zero, so that a call need not read that list.
    pub(crate) aim: usize,
    /// What the earlier packets of this round fetch, and its length, which stays here while the engine has the bytes.
    pub(crate) replies: Vec<u8>,
    pub(crate) replied: usize,
}

impl Load {
    /// Whether the packet, as it is, takes an item of `len` bytes for the target with this identity.
    #[inline(always)]
    pub(crate) fn takes(&self, identity: usize, len: usize) -> bool {
        self.aim == identity && self.packet.has_plenty(len)
    }

    #[inline(always)]
    pub(crate) fn count_in(&mut self, bytes: usize) {
        (self.count, self.bytes) = (self.count + 1, self.bytes + bytes);
    }

    /// The place among the replies of what the next item fetches.
    #[inline(always)]
    pub(crate) fn next_reply(&self) -> usize {
        self.replied + self.packet.fetched()
    }

    /// Applies the packet if its regions are mapped, with no lock of the engine's. Returns true if it is all
    /// done. The rest stays in the packet, for the owner to do or to refuse. It calls `poke` if the owner
    /// may be waiting for a word that has been updated.
    pub(crate) fn apply_mapped(&mut self, let_go: impl Fn(BlockUse), poke: impl Fn()) -> bool {
        let Self { packet, targets, replies, replied, count, sequels, bytes, .. } = self;
        if targets[0].0.mapped().is_none() {
            return false;
        }
        let (end, has_atomics) = (*replied + packet.fetched(), packet.has_atomics());
        replies.resize(end, 0);
        let mut cursor =
            Cursor { rest: packet.bytes(), answers: &mut replies[*replied..], done: 0 };
        let stopped = targets.iter().position(|(attachment, _)| {
            Item::read(&mut cursor.rest).expect("the batch has written a region");
            attachment.mapped().filter(|it| !has_atomics || it.is_in_order()).is_none_or(|mapped| {
                let before = cursor.rest;
                let outcome =
                    mapped.with_view(memory::Entry::New, |view| cursor.apply_section(view));
                // If the owner has cut us off meanwhile, what has been done counts for nothing.
                if outcome == Err(Stop::Refused) && !mapped.is_within_reach() {
                    (cursor.rest, cursor.done) = (before, 0);
                }
                if has_atomics && mapped.must_poke_after_stores() {
                    poke();
                }
                outcome.is_err()
            })
        });
        let (left, done) = (cursor.rest.len(), cursor.done);
        targets
            .drain(..stopped.unwrap_or(targets.len()))
            .filter_map(|(_, block)| block)
            .for_each(let_go);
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
}

struct Cursor<'a> {
    rest: &'a [u8],
    answers: &'a mut [u8],
    /// The bytes of the next item that are done.
    done: usize,
}

impl Cursor<'_> {
    #[inline(always)]
    fn apply_section(&mut self, view: &View<'_>) -> Result<(), Stop> {
        let (mut rest, mut answers) = (self.rest, take(&mut self.answers));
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
