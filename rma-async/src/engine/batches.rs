//! A batch is packets that the program has filled. Each is an operation of its own, and the batch's
//! future waits for them all.
//!
//! What a batch still holds must start when a flush, a barrier, a delivery or the end of an epoch covers
//! it. So its packet is behind a lock of its own, and the endpoint lists the batches that may hold something.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError, Weak};

use rma_core::Rank;
use rma_core::error::{Error, ErrorKind, Result};
use rma_core::ops::OpId;
use rma_core::packet::Packet;
use rma_fork::PerProcess;
use smallvec::SmallVec;

use super::Found;
use super::joints::Joint;
use super::lessee::BlockUse;
use super::mutex::Mutex;
use super::op::{Op, Step, Work};
use super::packing::{Claim, Claimant, Job};
use super::{Attachment, State};

/// A packet holds much memory however little is in it, so it counts as this many operations at least.
const LEAST_WEIGHT: usize = 16;

type List = BTreeMap<(Rank, usize), Weak<SharedLoad>>;

/// The batches that may hold operations, by their peer and their address.
#[derive(Default)]
pub(crate) struct HoldingBatches {
    /// The length of `list`, so that a program with no batches takes no lock.
    len: AtomicUsize,
    list: PerProcess<std::sync::Mutex<List>>,
    /// Shared by the flushes that lock the loads of other threads. A fork keeps those out.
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

    /// Those that are for one of `peers`.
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

    /// `load` is its own, and is locked.
    pub(crate) fn list(self: &Arc<Self>, load: &mut Load) {
        if !std::mem::replace(&mut load.is_listed, true) {
            self.holding.change(|list| list.insert(self.key(), Arc::downgrade(self)));
        }
    }

    pub(crate) fn unlist(&self, load: &mut Load) {
        if std::mem::take(&mut load.is_listed) {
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
    /// The engine's operation for this round, once any of it has gone there.
    pub(crate) op: Option<OpId>,
    /// The lane of the latest `Remote` that was aimed at.
    pub(crate) lane: Option<u8>,
    is_listed: bool,
    /// It belongs to an aggregator.
    pub(crate) is_aggregated: bool,
    pub(crate) packet: Packet,
    /// The items in `packet`, those of them that go on with an operation, and their bytes.
    pub(crate) count: usize,
    pub(crate) sequels: usize,
    pub(crate) bytes: usize,
    /// What each of its sections is aimed at.
    pub(crate) targets: Vec<(Arc<Attachment>, Option<BlockUse>)>,
    /// The identity of the last of `targets`, or zero, so that a call need not look there.
    pub(crate) aim: usize,
    /// What the earlier packets of this round fetch, and its length, which stays here while the engine has it.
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
}

/// The engine's part of a batch.
pub(crate) struct Round {
    pub(super) peer: Rank,
    pub(super) bytes: usize,
    pub(super) is_sealed: bool,
    pub(super) is_aggregated: bool,
    pub(super) replies: Vec<u8>,
    /// A batch that the program has finished waits here to be given back.
    pub(super) finished: Option<Arc<SharedLoad>>,
}

impl Round {
    pub(super) fn found(&mut self) -> Found {
        let replies = std::mem::take(&mut self.replies);
        self.finished.take().map_or(Found::Nothing, |load| Found::Batch(load, replies))
    }
}

impl State {
    /// Fails for a full queue, and for nothing else.
    pub(crate) fn check_room(&mut self, peer: Rank) -> Result<()> {
        let refusal = self.admit(peer).err().filter(|error| error.kind() == ErrorKind::QueueFull);
        self.note_backlog(peer, refusal.is_some());
        refusal.map_or(Ok(()), Err)
    }

    /// Batches for a mapped peer take no lock, and so ask for room only when told that it may be short.
    fn note_backlog(&self, peer: Rank, is_backed_up: bool) {
        if let Some(neighbour) = self.links.get(peer).and_then(|link| link.neighbour.as_ref()) {
            neighbour.is_backed_up.store(is_backed_up, Relaxed);
        }
    }

    /// Sends the packet of `load` as a part of its round, which is started if need be. Unless that is
    /// `forced`, a full queue is an error that changes nothing. Any other error is the round's.
    pub(crate) fn ship(&mut self, load: &mut Load, forced: bool) -> Result<()> {
        let (peer, flushes) = (load.peer, self.deferred.flushes());
        if !forced {
            self.check_room(peer)?;
        }
        let mut receipt = self.spares.receipts.pop().unwrap_or_default();
        receipt.owners.extend(
            load.targets.iter().map(|(attachment, block)| attachment.owner(block.as_ref())),
        );
        let admitted = self.reach(peer).and_then(|_| {
            load.targets.iter().try_for_each(|(attachment, _)| attachment.check_open())
        });
        let round = *load.op.get_or_insert_with(|| {
            let replies = std::mem::take(&mut load.replies);
            let is_aggregated = load.is_aggregated;
            let round =
                Round { peer, bytes: 0, is_sealed: false, is_aggregated, replies, finished: None };
            let id = self.start_joint(Joint::batch(round));
            self.ops[id].flushes = flushes;
            id
        });
        receipt.blocks.extend(load.targets.drain(..).filter_map(|(_, block)| block));
        let spare = self.spares.packets.pop().unwrap_or_default();
        let (packet, place) = (std::mem::replace(&mut load.packet, spare), load.replied);
        load.replied += packet.fetched();
        let weight = std::mem::take(&mut load.count).max(LEAST_WEIGHT);
        let (bytes, _) = (std::mem::take(&mut load.bytes), std::mem::take(&mut load.sequels));
        self.joint(round).round().bytes += bytes;
        let mut op = Op::new(Work::one_sided(Step::Answer(bytes), None, 0), Some(peer), None);
        op.flushes = flushes;
        let id = match admitted {
            Ok(()) => {
                op.weight = weight as u32;
                let id = self.enqueue_one_sided(peer, op, None);
                receipt.claims.push(Claim {
                    by: Claimant::Batch { id, place },
                    sections: !0,
                    at: 0,
                });
                self.count_as_dropped(id);
                self.pack_stream(peer, Job::Batch(packet, receipt));
                self.note_backlog(peer, true);
                id
            }
            Err(error) => {
                for owner in receipt.owners.into_iter().flatten() {
                    self.deferred.update(|table| table.spoil(owner, &error));
                }
                receipt.blocks.into_iter().for_each(|block| self.let_go(block));
                self.fail(op, error)
            }
        };
        self.add_part(round, id);
        Ok(())
    }

    /// No more packets follow. The round's future gives a batch that is `finished` back, with the replies.
    pub(crate) fn seal(&mut self, round: OpId, finished: Option<Arc<SharedLoad>>) {
        let sealed = self.joint(round).round();
        (sealed.finished, sealed.is_sealed) = (finished, true);
        self.end_part(round, None::<Error>);
    }

    /// Packets are answered in order, but for those that fail, and then nobody reads the replies.
    pub(super) fn keep_replies(&mut self, part: OpId, place: usize, answer: &[u8]) {
        let round = self.ops[part].parent.expect("a packet of a batch is a part of it");
        let replies = &mut self.joint(round).round().replies;
        replies.resize(place, 0);
        replies.extend_from_slice(answer);
    }
}
