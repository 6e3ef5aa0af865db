//! The origin's side of packets: what is packed, when it goes, and taking the answers.
//!
//! A small operation that finds others in flight to its peer is held back, to share a packet with
//! those that follow. They go when that is full, when an answer comes, or when somebody polls and
//! only one message is in flight. Anything larger goes at once, as a stream of packets.

use std::collections::VecDeque;
use std::ops::Range;

use rma_core::Rank;
use rma_core::amo::Amo;
use rma_core::catalogue;
use rma_core::credit::PACKETS;
use rma_core::deferred::Owner;
use rma_core::error::Error;
use rma_core::error::{Cause, Violation};
use rma_core::ops::OpId;
use rma_core::packet::{LAST_SECTION, Packet};
use rma_core::wire::{self, RegionId};

use super::State;
use super::lessee::BlockUse;
use super::op::Work;
use super::outbox::{Busy, try_transmit};

/// Operations of up to this many bytes are coalesced.
pub(super) const SMALL: usize = 1024;
/// What an item takes beside its data, roughly.
const ITEM: usize = 16;
/// Sending in software takes time, so after this many the rest wait for the next thread to poll.
const PACKETS_PER_PUMP: usize = 16;
/// One answer covers up to this many packets of a stream.
const PACKETS_PER_ANSWER: usize = PACKETS / 4;
const MOST_SPARES: usize = 16;

pub(super) enum Job {
    /// It counts as one outstanding piece of its move.
    Part {
        key: usize,
        range: Range<usize>,
    },
    Atomic {
        id: OpId,
        region: RegionId,
        offset: usize,
        amo: Amo,
    },
    Batch(Packet, Receipt),
}

#[derive(Default)]
pub(super) struct Packing {
    small: VecDeque<Job>,
    small_bytes: usize,
    /// How many of `small` are held back no longer.
    due: usize,
    /// The first few take turns.
    streams: VecDeque<Job>,
    /// Small operations and streams take turns to start a packet.
    small_went_first: bool,
    /// One that the transport had no room for. It goes first, since it may describe a layout.
    stuck: Option<(Packet, Receipt)>,
    sent: VecDeque<Receipt>,
    /// How many of the latest were promised a follower, and wait for its answer.
    followed: usize,
    /// Small transfers that went alone, by the transport's own means, and have not ended.
    pub(super) lone: usize,
    pub(super) layouts: catalogue::Sent,
}

/// What the answer to a packet is for.
#[derive(Default)]
pub(super) struct Receipt {
    fetched: usize,
    /// It has nothing but a part of a transfer, the rest of which is yet to be packed.
    is_midstream: bool,
    pub(super) claims: Vec<Claim>,
    /// The remote allocations that a batch's packet is aimed at.
    pub(super) blocks: Vec<BlockUse>,
    /// The epoch or box of each of its sections.
    pub(super) owners: Vec<Option<Owner>>,
}

pub(super) struct Claim {
    pub(super) by: Claimant,
    /// The bits of the sections that it has items in, and where its part of the answer starts.
    pub(super) sections: u64,
    pub(super) at: usize,
}

pub(super) enum Claimant {
    Part {
        key: usize,
        range: Range<usize>,
    },
    Atomic(OpId),
    /// What it fetches goes to this place among the replies of its batch.
    Batch {
        id: OpId,
        place: usize,
    },
}

/// Kept so that steady traffic allocates nothing.
#[derive(Default)]
pub(super) struct Spares {
    pub(super) packets: Vec<Packet>,
    pub(super) receipts: Vec<Receipt>,
    pub(super) answers: Vec<Vec<u8>>,
}

pub(super) fn keep_spare<T>(spares: &mut Vec<T>, spare: T) {
    if spares.len() < MOST_SPARES {
        spares.push(spare);
    }
}

fn seal(packet: Packet, receipt: Receipt) -> (Packet, Receipt) {
    let fetched = packet.fetched();
    (packet, Receipt { fetched, ..receipt })
}

/// A packet that the engine is filling.
pub(super) struct Packer {
    pub(super) packet: Packet,
    receipt: Receipt,
    region: Option<RegionId>,
}

impl Packer {
    /// Aims the items that follow at `region`, and returns a claim on them.
    pub(super) fn aim(&mut self, region: RegionId, by: Claimant) -> usize {
        if self.region.replace(region) != Some(region) {
            self.packet.region(region);
        }
        let (sections, at) = (1 << (self.packet.sections() - 1), self.packet.fetched());
        self.receipt.claims.push(Claim { by, sections, at });
        self.receipt.claims.len() - 1
    }

    pub(super) fn claimant(&mut self, claim: usize) -> &mut Claimant {
        &mut self.receipt.claims[claim].by
    }
}

impl Packing {
    fn in_flight(&self) -> usize {
        self.sent.len() + self.lone
    }

    pub(super) fn is_idle(&self) -> bool {
        self.in_flight() == 0 && self.small.is_empty()
    }

    pub(super) fn is_starved(&self) -> bool {
        self.sent.len() >= PACKETS && (self.due > 0 || !self.streams.is_empty())
    }

    /// Holds nothing back any longer, and tells whether there was anything.
    pub(super) fn release(&mut self) -> bool {
        (self.due, self.small_bytes) = (self.small.len(), 0);
        self.due > 0
    }

    /// Somebody is polling, and so may be waiting for what is held back.
    pub(super) fn on_poll(&mut self) {
        if self.in_flight() < 2 {
            self.release();
        }
    }
}

impl State {
    pub(super) fn packing(&mut self, peer: Rank) -> &mut Packing {
        &mut self.link(peer).outbox.packing
    }

    /// Queues an operation of `len` bytes that fits any packet.
    pub(super) fn pack_small(&mut self, peer: Rank, job: Job, len: usize) {
        let coalesces = self.settings.coalesces;
        let packing = self.packing(peer);
        packing.small.push_back(job);
        packing.small_bytes += ITEM + len;
        if !coalesces
            || packing.small.len() + packing.in_flight() == 1
            || packing.small_bytes + SMALL > Packet::ROOM
        {
            packing.release();
            self.stir(peer);
        } else {
            self.hold_back(peer);
        }
    }

    /// Queues a small put while nothing else is under way, for the next thread that polls.
    pub(super) fn hold_put(&mut self, peer: Rank, job: Job, len: usize) {
        let packing = self.packing(peer);
        packing.small.push_back(job);
        packing.small_bytes += ITEM + len;
        self.put_off(peer);
    }

    /// If all that is under way to `peer` is puts that are held back, sends those behind `rider`. Tells whether it did.
    pub(super) fn send_held_puts(&mut self, peer: Rank, rider: wire::Piggyback) -> bool {
        let link = self.links.get(peer).expect("the peer has a link");
        let Packing { small, stuck, .. } = &link.outbox.packing;
        let is_put = |job: &Job| matches!(*job, Job::Part { key, .. } if self.is_put(key));
        let is_clear = self.other_lanes == 0 && stuck.is_none();
        if !is_clear || small.is_empty() || small.len() != link.queued || !small.iter().all(is_put)
        {
            return false;
        }
        self.packing(peer).release();
        let (mut packet, receipt) = self.pack(peer);
        let is_sent = self.packing(peer).small.is_empty()
            && try_transmit(
                &mut self.links,
                &mut self.transports,
                peer,
                rider.into(),
                packet.bytes(),
            );
        if is_sent {
            self.packing(peer).sent.push_back(receipt);
            packet.clear();
            keep_spare(&mut self.spares.packets, packet);
        } else {
            self.packing(peer).stuck = Some((packet, receipt));
            self.stir(peer);
        }
        is_sent
    }

    pub(super) fn pack_stream(&mut self, peer: Rank, job: Job) {
        self.packing(peer).streams.push_back(job);
        self.stir(peer);
    }

    pub(super) fn pump_packets(&mut self, peer: Rank) -> Result<(), Busy> {
        for _ in 0..PACKETS_PER_PUMP {
            let packing = self.packing(peer);
            let has_work = packing.due > 0
                || packing.followed > 0
                || !packing.streams.is_empty()
                || packing.stuck.is_some();
            if !has_work || packing.sent.len() >= PACKETS {
                return Ok(());
            }
            let (mut packet, mut receipt) = packing.stuck.take().unwrap_or_else(|| self.pack(peer));
            let link = self.links.get_mut(peer).expect("the peer has a link");
            let (via, followed) =
                (&mut *self.transports[link.transport], link.outbox.packing.followed);
            let is_followed = receipt.is_midstream && followed + 1 < PACKETS_PER_ANSWER;
            let frame =
                wire::Packed { fetched: receipt.fetched as u32, followed: is_followed.into() }
                    .into();
            if packet.bytes().is_empty() && followed == 0 {
                keep_spare(&mut self.spares.receipts, receipt);
            } else if link.outbox.transmit(via, peer, frame, packet.bytes()).is_ok() {
                receipt.is_midstream = false;
                link.outbox.packing.sent.push_back(receipt);
                link.outbox.packing.followed = if is_followed { followed + 1 } else { 0 };
            } else {
                link.outbox.packing.stuck = Some((packet, receipt));
                return Err(Busy);
            }
            packet.clear();
            keep_spare(&mut self.spares.packets, packet);
        }
        Err(Busy)
    }

    /// Fills the next packet. It is empty if all that was due has failed meanwhile.
    fn pack(&mut self, peer: Rank) -> (Packet, Receipt) {
        let packing = self.packing(peer);
        let streams_first =
            !packing.streams.is_empty() && (packing.due == 0 || packing.small_went_first);
        packing.small_went_first = !streams_first;
        let is_batch = |job: &mut Job| streams_first && matches!(job, Job::Batch(..));
        if let Some(Job::Batch(packet, receipt)) = packing.streams.pop_front_if(is_batch) {
            return seal(packet, receipt);
        }
        let (packet, receipt) = (self.spares.packets.pop(), self.spares.receipts.pop());
        let (mut packet, receipt) = (packet.unwrap_or_default(), receipt.unwrap_or_default());
        if streams_first {
            packet.widen(self.link(peer).room.packet);
        }
        let mut packer = Packer { packet, receipt, region: None };
        while packer.packet.room() > 0 && packer.packet.sections() <= LAST_SECTION {
            let packing = self.packing(peer);
            let yields = streams_first && matches!(packing.streams.front(), Some(Job::Part { .. }));
            let is_small = !packing.small.is_empty() && !yields;
            let queue = if is_small { &mut packing.small } else { &mut packing.streams };
            let fits = |job: &mut Job| match job {
                Job::Part { range, .. } => !is_small || range.len() <= packer.packet.room(),
                Job::Atomic { .. } => true,
                Job::Batch(..) => false,
            };
            let Some(job) = queue.pop_front_if(fits) else { break };
            packing.due = packing.due.saturating_sub(is_small.into());
            if let Some(rest) = self.pack_job(peer, job, &mut packer) {
                packer.receipt.is_midstream = packer.receipt.claims.len() == 1;
                let streams = &mut self.packing(peer).streams;
                streams.insert(streams.len().min(catalogue::AT_ONCE - 1), rest);
                break;
            }
            if !self.settings.coalesces && !packer.packet.bytes().is_empty() {
                break;
            }
        }
        seal(packer.packet, packer.receipt)
    }

    /// Returns what is left of the job.
    fn pack_job(&mut self, peer: Rank, job: Job, packer: &mut Packer) -> Option<Job> {
        match job {
            Job::Part { key, range } => {
                self.pack_part(peer, key, range, packer).map(|range| Job::Part { key, range })
            }
            Job::Atomic { id, region, offset, amo } => {
                packer.aim(region, Claimant::Atomic(id));
                packer.packet.atomic(offset, amo);
                None
            }
            Job::Batch(..) => unreachable!("a batch is packed already"),
        }
    }

    pub(super) fn on_unpacked(
        &mut self,
        peer: Rank,
        unpacked: wire::Unpacked,
        answer: &[u8],
    ) -> Result<(), Violation> {
        (0..unpacked.passed).try_for_each(|_| self.redeem_oldest(peer, Default::default(), &[]))?;
        self.redeem_oldest(peer, unpacked, answer)
    }

    fn redeem_oldest(
        &mut self,
        peer: Rank,
        unpacked: wire::Unpacked,
        answer: &[u8],
    ) -> Result<(), Violation> {
        let refused = unpacked.refused;
        let refusal = || -> Error {
            match unpacked.is_poisoned {
                0 => Cause::Revoked { rank: peer }.into(),
                _ => Cause::StripePoisoned { rank: peer }.into(),
            }
        };
        let packing = self.packing(peer);
        let receipt = packing.sent.pop_front_if(|receipt| receipt.fetched == answer.len());
        let mut receipt = receipt.ok_or(Violation("it answered a packet that was not sent"))?;
        if packing.release() || !packing.streams.is_empty() {
            self.stir(peer);
        }
        for (section, owner) in (0..).zip(receipt.owners.drain(..)) {
            if let Some(owner) = owner.filter(|_| refused >> section.min(LAST_SECTION) & 1 != 0) {
                self.deferred.update(|table| table.spoil(owner, &refusal()));
            }
        }
        receipt.blocks.drain(..).for_each(|block| self.let_go(block));
        for Claim { by, sections, at } in receipt.claims.drain(..) {
            let is_done = refused & sections == 0;
            let result = is_done.then_some(()).ok_or_else(refusal);
            match by {
                Claimant::Part { key, range } => {
                    self.on_part_answered(key, range, &answer[at..], result)
                }
                Claimant::Atomic(id) => {
                    if let (Work::OneSided { value, .. }, Some(old)) =
                        (&mut self.ops[id].work, answer[at..].first_chunk())
                    {
                        *value = u64::from_le_bytes(*old);
                    }
                    self.complete(id, result);
                }
                Claimant::Batch { id, place } => {
                    self.keep_replies(id, place, answer);
                    self.complete(id, result);
                }
            }
        }
        keep_spare(&mut self.spares.receipts, receipt);
        Ok(())
    }

    /// Lets go of all that was on its way to a lost peer. The operations are failed afterwards.
    pub(super) fn drop_packing(&mut self, packing: Packing) {
        let Packing { small, streams, stuck, mut sent, .. } = packing;
        sent.extend(stuck.map(|(_, receipt)| receipt));
        for job in small.into_iter().chain(streams) {
            match job {
                Job::Part { key, .. } => self.forget_piece(key),
                Job::Batch(_, receipt) => sent.push_back(receipt),
                Job::Atomic { .. } => {}
            }
        }
        for Receipt { claims, blocks, .. } in sent {
            blocks.into_iter().for_each(|block| self.let_go(block));
            for claim in claims {
                if let Claimant::Part { key, .. } = claim.by {
                    self.forget_piece(key);
                }
            }
        }
    }
}
