//! A batch is a series of packets that the program has filled. Each packet is an operation of its own,
//! and the batch's future waits for them all.

use std::mem::{replace, take};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rma_core::Rank;
use rma_core::deferred::Owner;
use rma_core::error::{Error, ErrorKind, Result};
use rma_core::ops::OpId;

use super::load::{Load, SharedLoad};
use super::packing::Job;
use super::receipts::{Claim, Claimant};
use super::{Rma, RmaRequest};
use crate::engine::base::ANSWER;
use crate::engine::base::{Composite, Errors, Op, OperationKind, Part, Pending};

/// A packet holds much memory however little is in it, so it counts as at least this many operations.
const LEAST_WEIGHT: usize = 16;

/// The request for one round of a batch: from its first packet to its `finish`.
pub(super) struct Round {
    packets: Composite,
    bytes: usize,
    is_sealed: bool,
    replies: Vec<u8>,
    /// The load of a batch that the program has finished. The future gives it back.
    finished: Option<Arc<SharedLoad>>,
}

/// The result of a batch: its load, to be used again, and what it has fetched.
pub(crate) struct Finished(pub(crate) Arc<SharedLoad>, pub(crate) Vec<u8>);

impl Round {
    pub(super) fn inspect(&self, pending: &mut Pending) -> &'static str {
        pending.size = self.bytes;
        if self.is_sealed { ANSWER } else { "the program to finish it" }
    }
}

impl Rma<'_> {
    fn round(&mut self, id: OpId) -> &mut Round {
        let RmaRequest::Batch(round) = self.request(id) else {
            unreachable!("the operation is a batch")
        };
        round
    }

    /// Fails for a full queue, and for nothing else.
    pub(crate) fn check_room(&mut self, peer: Rank) -> Result<()> {
        let error =
            self.base.admit(peer).err().filter(|error| error.kind() == ErrorKind::QueueFull);
        self.note_backlog(peer, error.is_some());
        error.map_or(Ok(()), Err)
    }

    /// Batches for a mapped peer take no lock, and so ask for room only when told that it may be short.
    fn note_backlog(&self, peer: Rank, is_backed_up: bool) {
        if let Some(neighbour) = self.base.links.get(peer).and_then(|link| link.neighbour.as_ref())
        {
            neighbour.is_backed_up.store(is_backed_up, Relaxed);
        }
    }

    /// Sends the packet of `load` as a part of its round, which starts if need be. Unless this is `forced`,
    /// a full queue is an error that changes nothing. Any other error goes to the round.
    pub(crate) fn ship(&mut self, load: &mut Load, forced: bool) -> Result<()> {
        let peer = load.peer;
        if !forced {
            self.check_room(peer)?;
        }
        let mut receipt = self.own.spares.receipts.pop().unwrap_or_default();
        receipt.owners.extend(
            load.targets.iter().map(|(attachment, block)| attachment.owner(block.as_ref())),
        );
        let admitted = self.base.reach(peer).and_then(|_| {
            load.targets.iter().try_for_each(|(attachment, _)| attachment.check_open())
        });
        let round = *load.op.get_or_insert_with(|| {
            let round = Round {
                packets: Composite::new(1),
                bytes: 0,
                is_sealed: false,
                replies: take(&mut load.replies),
                finished: None,
            };
            let errors = if load.is_aggregated { Errors::Aggregated } else { Errors::Covered };
            let op = Op { errors, ..self.op(RmaRequest::Batch(round), OperationKind::Batch, peer) };
            self.base.ops.insert(op)
        });
        receipt.blocks.extend(load.targets.iter_mut().filter_map(|(_, block)| block.take()));
        let (packet, place) = (
            replace(&mut load.packet, self.own.spares.packets.pop().unwrap_or_default()),
            load.replied,
        );
        load.replied += packet.fetched();
        load.sequels = 0;
        let (weight, this) = (take(&mut load.count).max(LEAST_WEIGHT), self.round(round));
        this.bytes += take(&mut load.bytes);
        this.packets.parts += 1;
        let op = self.op(RmaRequest::BatchPacket, OperationKind::Batch, peer);
        let id = match admitted {
            Ok(()) => {
                let id = self.base.enqueue_one_sided(op, weight, None);
                receipt.claims.push(Claim {
                    by: Claimant::Batch { id, place },
                    sections: !0,
                    at: 0,
                });
                let targets = load.targets.iter().map(|(attachment, _)| &**attachment);
                match packet.has_atomics() {
                    true => {
                        self.start_batch_in_order(peer, id, Job::Batch(packet, receipt), targets)
                    }
                    false => self.pack_stream(peer, Job::Batch(packet, receipt)),
                }
                self.note_backlog(peer, true);
                id
            }
            Err(error) => {
                for owner in receipt.owners.into_iter().flatten() {
                    self.base.deferred.update(|table| table.spoil(owner, &error));
                }
                receipt.blocks.into_iter().for_each(|block| self.base.let_go(block));
                self.base.fail(op, error)
            }
        };
        load.targets.clear();
        self.base.adopt(round, id);
        Ok(())
    }

    /// Says that no more packets follow. The round's future gives back a load that is `finished`.
    pub(crate) fn seal(&mut self, id: OpId, finished: Option<Arc<SharedLoad>>) {
        let round = self.round(id);
        (round.finished, round.is_sealed) = (finished, true);
        self.end_batch_part(id, None);
    }

    pub(super) fn on_batch_packet_done(&mut self, id: OpId, part: &Part) {
        // Until the program has finished the batch, there is no future that could hold the error.
        if let (Err(error), None) = (&part.result, &self.round(id).finished) {
            self.base.defer(
                self.base.peer_of(id),
                Some(Owner::Operation(id)),
                part.op.flushes,
                error,
            );
        }
        self.end_batch_part(id, part.result.clone().err());
    }

    fn end_batch_part(&mut self, id: OpId, error: Option<Error>) {
        if let Some(result) = self.round(id).packets.end_part(error) {
            self.base.complete(id, result);
        }
    }

    pub(super) fn keep_replies(&mut self, part: OpId, place: usize, answer: &[u8]) {
        let round = self.base.ops[part].parent.expect("a packet of a batch is a part of it");
        let replies = &mut self.round(round).replies;
        replies.resize(replies.len().max(place + answer.len()), 0);
        replies[place..][..answer.len()].copy_from_slice(answer);
    }

    pub(crate) fn take_finished(&mut self, id: OpId) -> Option<Finished> {
        let round = self.round(id);
        Some(Finished(round.finished.take()?, take(&mut round.replies)))
    }
}
