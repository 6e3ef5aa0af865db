//! The origin's side of packets: what is packed, and when it goes.
//!
//! A small operation that finds others in flight to its peer is held back, to share a packet with those
//! that follow. They go when the packet is full, when an answer comes, or when somebody polls and only
//! one message is in flight. Anything larger goes at once, as a stream of packets.
//!
//! A packet that has nothing but signals and their puts is *quiet*: it goes at once, and asks for no answer.

use std::collections::VecDeque;
use std::ops::Range;

use rma_core::amo::Amo;
use rma_core::error::Result;
use rma_core::ops::OpId;
use rma_core::packet::{self, Action, LAST_SECTION, Packet};
use rma_core::wire::{self, RegionId};
use rma_core::{Rank, catalogue, credit};

use super::order::Holder;
use super::receipts::{Claim, Claimant, Receipt};
use super::transfer::Purpose;
use super::{Rma, RmaState};
use crate::engine::base::{Busy, LinkId};
use crate::memory::Near;

/// Operations of up to this many bytes are coalesced.
pub(super) const SMALL: usize = 1024;
/// Roughly what an item takes beside its data.
const ITEM: usize = 16;
/// Sending in software takes time, so after this many packets the rest wait for the next poll.
const PACKETS_AT_ONCE: usize = 16;
/// One answer covers up to this many packets of a stream.
const PACKETS_PER_ANSWER: usize = credit::PACKETS / 4;
const QUIET_PER_ANSWER: usize = credit::PACKETS * 3 / 4;
const MOST_SPARES: usize = 16;
pub(super) const CHECKED: &str = "the plan was checked against the buffer";

/// Something that waits to be packed.
pub(super) enum Job {
    /// One outstanding piece of the transfer with this key.
    Part {
        key: usize,
        range: Range<usize>,
    },
    Word(Word),
    Batch(Packet, Receipt),
    /// Waits among the small operations, and then joins the streams.
    Behind(Box<Job>),
}

/// An atomic or a signal.
#[derive(Clone, Copy)]
pub(super) struct Word {
    pub(super) id: OpId,
    pub(super) region: RegionId,
    pub(super) offset: usize,
    pub(super) amo: Amo,
    pub(super) is_signal: bool,
    /// The region of the packed put that a signal follows. The signal is refused if that put may have been.
    pub(super) guard: Option<RegionId>,
    pub(super) is_quiet: bool,
}

#[derive(Default)]
pub(super) struct Packing {
    pub(super) small: VecDeque<Job>,
    small_bytes: usize,
    /// How many of `small` are no longer held back.
    due: usize,
    /// The first few streams take turns.
    pub(super) streams: VecDeque<Job>,
    /// Small operations and streams take turns to start a packet.
    small_went_first: bool,
    /// A packet that the transport had no room for. It goes first, since it may describe a layout.
    pub(super) stuck: Option<(Packet, Receipt)>,
    /// The receipts of the packets that have not been answered.
    pub(super) sent: VecDeque<Receipt>,
    /// How many of the latest packets wait for the answer to a later one, and whether all of those are quiet.
    followed: usize,
    is_quiet: bool,
    /// Small transfers that were posted by themselves, and have not ended.
    pub(super) lone: usize,
    layouts: catalogue::Sent,
}

/// Buffers that are kept so that steady traffic allocates nothing.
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

/// A packet that is being filled.
struct Packer {
    packet: Packet,
    receipt: Receipt,
    region: Option<RegionId>,
}

impl Packer {
    /// Aims the next items at `region`, and returns the index of a new claim on them.
    fn aim(&mut self, region: RegionId, by: Claimant) -> usize {
        if self.region.replace(region) != Some(region) {
            self.packet.region(region);
        }
        let (sections, at) = (1 << (self.packet.sections() - 1), self.packet.fetched());
        self.receipt.claims.push(Claim { by, sections, at });
        self.receipt.claims.len() - 1
    }

    fn add_word(&mut self, Word { id, region, offset, amo, is_signal, guard, is_quiet }: Word) {
        self.receipt.is_urgent |= !is_quiet;
        let guard = guard.filter(|&guard| guard != region);
        // A guard refuses its whole section.
        self.region.take_if(|_| guard.is_some());
        self.aim(region, Claimant::Word(id));
        self.region.take_if(|_| guard.is_some());
        if is_signal {
            self.packet.signal(guard, offset, amo)
        } else {
            self.packet.atomic(offset, amo)
        }
    }
}

impl Packing {
    fn in_flight(&self) -> usize {
        self.sent.len().saturating_sub(if self.is_quiet { self.followed } else { 0 }) + self.lone
    }

    pub(super) fn is_idle(&self) -> bool {
        self.in_flight() == 0 && self.small.is_empty()
    }

    pub(super) fn is_starved(&self) -> bool {
        self.sent.len() >= credit::PACKETS && (self.due > 0 || !self.streams.is_empty())
    }

    /// Stops holding small operations back. Returns true if there are any.
    pub(super) fn release(&mut self) -> bool {
        (self.due, self.small_bytes) = (self.small.len(), 0);
        self.due > 0
    }

    fn push_small(&mut self, job: Job, len: usize) {
        self.small.push_back(job);
        self.small_bytes += ITEM + len;
    }

    /// Whether another packet must follow, if only an empty one, for the sake of its answer.
    fn owes_follower(&self, wants_answers: bool) -> bool {
        self.followed > 0 && (wants_answers || !self.is_quiet)
    }

    fn has_jobs(&self) -> bool {
        self.due > 0 || !self.streams.is_empty() || self.stuck.is_some()
    }
}

impl RmaState {
    /// Somebody is polling, and so may be waiting for what is held back.
    pub(crate) fn on_poll(&mut self, link: LinkId) {
        let packing = &mut self.peers[link].packing;
        if packing.in_flight() < 2 {
            packing.release();
        }
    }
}

impl Rma<'_> {
    pub(super) fn packing(&mut self, peer: Rank) -> &mut Packing {
        &mut self.peer(peer).packing
    }

    /// Queues an operation of `len` bytes that fits any packet.
    pub(super) fn pack_small(&mut self, peer: Rank, job: Job, len: usize) {
        let (coalesces, packing) = (self.base.settings.coalesces, self.packing(peer));
        packing.push_small(job, len);
        if !coalesces
            || packing.small.len() + packing.in_flight() == 1
            || packing.small_bytes + SMALL > Packet::ROOM
        {
            packing.release();
            self.base.mark_dirty(peer);
        } else {
            self.base.hold_back(peer);
        }
    }

    pub(super) fn pack_word(&mut self, peer: Rank, word: Word) {
        self.pack_small(peer, Job::Word(word), 16);
        if word.is_signal {
            self.packing(peer).release();
            self.base.mark_dirty(peer);
        }
    }

    /// As `pack_stream`, and none of `job` is packed before the small operations that wait now.
    pub(super) fn pack_behind_small(&mut self, peer: Rank, job: Job) {
        let packing = self.packing(peer);
        if packing.small.is_empty() {
            return self.pack_stream(peer, job);
        }
        packing.small.push_back(Job::Behind(Box::new(job)));
        packing.release();
        self.base.mark_dirty(peer);
    }

    /// Holds a small put of an epoch until the next poll, while nothing else is under way.
    pub(super) fn hold_put(&mut self, peer: Rank, job: Job, len: usize) {
        self.packing(peer).push_small(job, len);
        self.base.put_off(peer);
    }

    pub(super) fn pack_stream(&mut self, peer: Rank, job: Job) {
        self.packing(peer).streams.push_back(job);
        self.base.mark_dirty(peer);
    }

    pub(super) fn on_lone_ended(&mut self, peer: Rank) {
        let packing = self.packing(peer);
        // Losing the peer has reset the count.
        packing.lone = packing.lone.saturating_sub(1);
        if packing.release() {
            self.base.mark_dirty(peer);
        }
    }

    /// Sends the held puts as the payload of `frame`, if nothing else is under way to `peer`. Returns true if it did.
    pub(crate) fn send_held_puts(&mut self, peer: Rank, frame: wire::Piggyback) -> bool {
        let link = self.base.id(peer);
        let Packing { small, stuck, streams, sent, .. } = &self.own.peers[link].packing;
        let writes = |key: usize| self.own.transfers[key].plan.action == Action::Put;
        let is_put = |job: &Job| matches!(*job, Job::Part { key, .. } if writes(key));
        let is_all = !small.is_empty()
            && small.len() == self.base.links[link].queued
            && small.iter().all(is_put);
        // The read of a message is packed too, and does not count as queued.
        let has_others = stuck.is_some() || !streams.is_empty() || !sent.is_empty();
        if !is_all || has_others || self.base.other_lanes > 0 {
            return false;
        }
        self.packing(peer).release();
        let (packet, receipt) = self.pack(peer);
        let is_sent = self.packing(peer).small.is_empty()
            && self.base.send_now(link, frame.into(), packet.bytes());
        if is_sent {
            self.packing(peer).sent.push_back(receipt);
            self.recycle(packet);
        } else {
            self.packing(peer).stuck = Some((packet, receipt));
            self.base.mark_dirty(peer);
        }
        is_sent
    }

    fn recycle(&mut self, mut packet: Packet) {
        packet.clear();
        keep_spare(&mut self.own.spares.packets, packet);
    }

    pub(crate) fn transmit_packets(&mut self, link: LinkId) -> Result<(), Busy> {
        for _ in 0..PACKETS_AT_ONCE {
            let packing = &self.own.peers[link].packing;
            let wants_answers =
                self.base.links[link].wants_answers || self.base.links[link].shut.is_some();
            let owes_follower = packing.owes_follower(wants_answers);
            if !(packing.has_jobs() || owes_follower) || packing.sent.len() >= credit::PACKETS {
                return Ok(());
            }
            let stuck = self.own.peers[link].packing.stuck.take();
            let (packet, mut receipt) =
                stuck.unwrap_or_else(|| self.pack(self.base.links[link].peer));
            let packing = &mut self.own.peers[link].packing;
            let is_quiet =
                !(receipt.is_urgent || receipt.claims.is_empty() || wants_answers || owes_follower);
            let is_followed = (receipt.is_midstream || is_quiet)
                && packing.followed + 1
                    < if is_quiet { QUIET_PER_ANSWER } else { PACKETS_PER_ANSWER };
            let frame =
                wire::Packed { fetched: receipt.fetched as u32, followed: is_followed.into() };
            if packet.bytes().is_empty() && !owes_follower {
                keep_spare(&mut self.own.spares.receipts, receipt);
            } else if self.base.links.transmit(link, frame.into(), packet.bytes()).is_ok() {
                (receipt.is_midstream, receipt.is_urgent, packing.is_quiet) =
                    (false, false, is_quiet);
                packing.sent.push_back(receipt);
                packing.followed = if is_followed { packing.followed + 1 } else { 0 };
            } else {
                packing.stuck = Some((packet, receipt));
                return Err(Busy);
            }
            self.recycle(packet);
        }
        Err(Busy)
    }

    /// Fills the next packet. The packet is empty if all that was due has failed meanwhile.
    fn pack(&mut self, peer: Rank) -> (Packet, Receipt) {
        let packing = self.packing(peer);
        let streams_first =
            !packing.streams.is_empty() && (packing.due == 0 || packing.small_went_first);
        packing.small_went_first = !streams_first;
        let (packet, receipt) = match packing
            .streams
            .pop_front_if(|job| streams_first && matches!(job, Job::Batch(..)))
        {
            Some(Job::Batch(packet, receipt)) => {
                if let Claimant::Batch { id, .. } = receipt.claims[0].by {
                    self.end_turn(peer, Holder::UntilPacked(id));
                }
                (packet, Receipt { is_urgent: true, ..receipt })
            }
            _ => self.pack_jobs(peer, streams_first),
        };
        let fetched = packet.fetched();
        (packet, Receipt { fetched, ..receipt })
    }

    fn pack_jobs(&mut self, peer: Rank, streams_first: bool) -> (Packet, Receipt) {
        let Spares { packets, receipts, .. } = &mut self.own.spares;
        let mut packer = Packer {
            packet: packets.pop().unwrap_or_default(),
            receipt: receipts.pop().unwrap_or_default(),
            region: None,
        };
        if streams_first {
            packer.packet.widen(self.base.link(peer).room.packet);
        }
        while packer.packet.room() > 0 && packer.packet.sections() <= LAST_SECTION {
            let packing = self.packing(peer);
            let yields = streams_first && matches!(packing.streams.front(), Some(Job::Part { .. }));
            let is_small = !packing.small.is_empty() && !yields;
            let queue = if is_small { &mut packing.small } else { &mut packing.streams };
            let fits = |job: &mut Job| match job {
                Job::Part { range, .. } => !is_small || range.len() <= packer.packet.room(),
                Job::Word(word) => !word.is_signal || packer.packet.room() >= Packet::SIGNAL,
                Job::Behind(_) => true,
                Job::Batch(..) => false,
            };
            let Some(job) = queue.pop_front_if(fits) else { break };
            packing.due = packing.due.saturating_sub(is_small.into());
            match job {
                Job::Part { key, range } => {
                    let purpose = self.own.transfers[key].purpose;
                    if let Some(range) = self.pack_part(peer, key, range, &mut packer) {
                        packer.receipt.is_midstream = packer.receipt.claims.len() == 1;
                        let streams = &mut self.packing(peer).streams;
                        streams.insert(
                            streams.len().min(catalogue::AT_ONCE - 1),
                            Job::Part { key, range },
                        );
                        break;
                    } else if let Purpose::Op(id) = purpose {
                        self.end_turn(peer, Holder::UntilPacked(id));
                    }
                }
                Job::Word(word) => packer.add_word(word),
                Job::Behind(job) => packing.streams.push_back(*job),
                Job::Batch(..) => unreachable!("a batch is packed already"),
            }
            if !self.base.settings.coalesces && !packer.packet.bytes().is_empty() {
                break;
            }
        }
        (packer.packet, packer.receipt)
    }

    /// Packs as much of a transfer's `range` as there is room for, and returns the rest.
    fn pack_part(
        &mut self,
        peer: Rank,
        key: usize,
        range: Range<usize>,
        packer: &mut Packer,
    ) -> Option<Range<usize>> {
        let this = &mut self.own.transfers[key];
        if this.error.is_some() {
            self.on_piece_done(key, Ok(()));
            return None;
        }
        let (plan, (attachment, offset)) = (&this.plan, this.region());
        let layouts = &mut self.own.peers[self.base.id(peer)].packing.layouts;
        let slot = match plan.far.as_ref().filter(|shape| shape.pairs() <= catalogue::LONGEST) {
            Some(shape) => layouts.describe(shape, &mut packer.packet),
            None => Some(0),
        };
        let mut room = packer.packet.room();
        let Some(slot) = slot.filter(|_| room > 0) else { return Some(range) };
        packer.receipt.is_urgent |= !this.is_signalled;
        let claim = packer.aim(attachment.region.id, Claimant::Part { key, range: 0..0 });
        // Without a slot for its layout, each run is an item of its own.
        let mut runs = (slot == 0).then(|| plan.far_at(offset, range.start).cursor());
        let mut at = range.start;
        loop {
            let len = room.min(range.end - at);
            let part =
                runs.as_mut().map_or(packet::Part { offset, slot, position: at, len }, |runs| {
                    let len = len.min(runs.run());
                    packet::Part { offset: runs.take(len), slot, position: 0, len }
                });
            let data = packer.packet.transfer(plan.action, part);
            let (len, data) = (data.len(), Near::destination(data));
            this.local.view(None).perform(Action::Get, plan.near_at(at), data, len).expect(CHECKED);
            (at, room) = (at + part.len, packer.packet.room());
            if at == range.end || room == 0 {
                break;
            }
        }
        packer.receipt.claims[claim].by = Claimant::Part { key, range: range.start..at };
        this.outstanding += usize::from(at < range.end);
        (at < range.end).then_some(at..range.end)
    }
}
