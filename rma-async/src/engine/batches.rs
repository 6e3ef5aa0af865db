//! A batch is parcels that the program has filled. Each is an operation of its own, and the batch's
//! future waits for them all.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rma_core::Rank;
use rma_core::error::{Error, ErrorKind, Result};
use rma_core::ops::OpId;
use rma_core::parcel::Parcel;

use super::joints::Joint;
use super::lessee::BlockUse;
use super::op::{Op, Step, Work};
use super::packing::{Claim, Claimant, Job};
use super::{Attachment, State};

/// A parcel holds much memory however little is in it, so it counts as this many operations at least.
const LEAST_WEIGHT: usize = 16;

/// All that a batch reuses from one round to the next.
#[derive(Default)]
pub(crate) struct Load {
    pub(crate) peer: Rank,
    pub(crate) round: u64,
    pub(crate) parcel: Parcel,
    /// The items in `parcel`, those of them that go on with an operation, and their bytes.
    pub(crate) count: usize,
    pub(crate) sequels: usize,
    pub(crate) bytes: usize,
    /// What each of its sections is aimed at.
    pub(crate) targets: Vec<(Arc<Attachment>, Option<BlockUse>)>,
    /// The identity of the last of `targets`, or zero, so that a call need not look there.
    pub(crate) aim: usize,
    /// What the earlier parcels of this round fetch, and its length, which stays here while the engine has it.
    pub(crate) replies: Vec<u8>,
    pub(crate) replied: usize,
}

impl Load {
    /// Whether the parcel, as it is, takes an item of `len` bytes for the target with this identity.
    #[inline(always)]
    pub(crate) fn takes(&self, identity: usize, len: usize) -> bool {
        self.aim == identity && self.parcel.has_plenty(len)
    }

    #[inline(always)]
    pub(crate) fn count_in(&mut self, bytes: usize) {
        (self.count, self.bytes) = (self.count + 1, self.bytes + bytes);
    }

    /// The place among the replies of what the next item fetches.
    #[inline(always)]
    pub(crate) fn next_reply(&self) -> usize {
        self.replied + self.parcel.fetched()
    }
}

/// The engine's part of a batch.
pub(crate) struct Round {
    pub(super) peer: Rank,
    pub(super) bytes: usize,
    pub(super) is_sealed: bool,
    pub(super) replies: Vec<u8>,
    /// It waits here from `seal` on, to be given back.
    pub(super) load: Option<Box<Load>>,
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

    /// Sends the parcel of `load` as a part of `round`, which is started if need be. Unless that is
    /// `forced`, a full queue is an error that changes nothing. Any other error is the round's.
    pub(crate) fn ship(
        &mut self,
        round: Option<OpId>,
        load: &mut Load,
        forced: bool,
    ) -> Result<OpId> {
        let peer = load.peer;
        if !forced {
            self.check_room(peer)?;
        }
        // Each is checked, since that also tells its epoch to wait.
        let open = load.targets.iter().map(|(attachment, _)| attachment.check_open());
        let admitted = open.fold(self.reach(peer).map(drop), Result::and);
        let round = round.unwrap_or_else(|| {
            let replies = std::mem::take(&mut load.replies);
            self.start_joint(Joint::batch(Round {
                peer,
                bytes: 0,
                is_sealed: false,
                replies,
                load: None,
            }))
        });
        let mut receipt = self.spares.receipts.pop().unwrap_or_default();
        receipt.blocks.extend(load.targets.drain(..).filter_map(|(_, block)| block));
        let spare = self.spares.parcels.pop().unwrap_or_default();
        let (parcel, place) = (std::mem::replace(&mut load.parcel, spare), load.replied);
        load.replied += parcel.fetched();
        let weight = std::mem::take(&mut load.count).max(LEAST_WEIGHT);
        let (bytes, _) = (std::mem::take(&mut load.bytes), std::mem::take(&mut load.sequels));
        self.joint(round).round().bytes += bytes;
        let mut op = Op::new(Work::one_sided(Step::Answer(bytes), None, 0), Some(peer), None);
        let id = match admitted {
            Ok(()) => {
                op.weight = weight as u32;
                let id = self.enqueue_one_sided(peer, op, None);
                receipt.claims.push(Claim {
                    by: Claimant::Batch { id, place },
                    sections: !0,
                    at: 0,
                });
                self.pack_stream(peer, Job::Batch(parcel, receipt));
                self.note_backlog(peer, true);
                id
            }
            Err(error) => {
                receipt.blocks.into_iter().for_each(|block| self.let_go(block));
                self.fail(op, error)
            }
        };
        self.add_part(round, id);
        Ok(round)
    }

    /// No more parcels follow. The round's future gives `load` back, with the replies.
    pub(crate) fn seal(&mut self, round: OpId, load: Option<Box<Load>>) {
        let sealed = self.joint(round).round();
        (sealed.load, sealed.is_sealed) = (load, true);
        self.end_part(round, None::<Error>);
    }

    /// Parcels are answered in order, but for those that fail, and then nobody reads the replies.
    pub(super) fn keep_replies(&mut self, part: OpId, place: usize, answer: &[u8]) {
        let round = self.ops[part].parent.expect("a parcel of a batch is a part of it");
        let replies = &mut self.joint(round).round().replies;
        replies.resize(place, 0);
        replies.extend_from_slice(answer);
    }
}
