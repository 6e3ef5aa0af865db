//! The owner's side of packets: applying them in order, and answering.
//!
//! A packet that finds a stripe lock closed for long is kept and tried again, with those behind it. That is
//! also how a mapped peer waits for a stripe lock: it sends what it could not do itself.

use std::collections::VecDeque;

use rma_core::catalogue;
use rma_core::credit::PACKETS;
use rma_core::error::Violation;
use rma_core::wire;
use rma_core::{Rank, lane};

use super::State;
use super::link::Link;
use super::lock::Kick;
use super::outbox::Busy;
use super::packing::keep_spare;
use super::unpacker::Unpacker;

#[derive(Default)]
pub(super) struct Unpacking {
    layouts: catalogue::Received,
    stalled: VecDeque<(Vec<u8>, Unpacker)>,
    answers: VecDeque<(wire::Unpacked, Vec<u8>)>,
    /// Packets that the next answer covers too.
    passed: u32,
}

impl State {
    pub(super) fn on_packed(
        &mut self,
        peer: Rank,
        packed: wire::Packed,
        packet: &[u8],
    ) -> Result<(), Violation> {
        let answer = self.spares.answers.pop().unwrap_or_default();
        let Link { unpacking, room, .. } = self.link(peer);
        if unpacking.stalled.len() + unpacking.answers.len() >= PACKETS
            || packed.fetched > room.packet as u32
        {
            return Err(Violation("it sent more than its credit allows"));
        }
        let mut unpacker = Unpacker::new(packed, answer);
        if !unpacking.stalled.is_empty() || !self.unpack(peer, packet, &mut unpacker)? {
            self.link(peer).unpacking.stalled.push_back((packet.into(), unpacker));
            if !self.stalled.contains(&peer) {
                self.stalled.push(peer);
                self.kick(Kick::IfAsleep);
            }
        }
        Ok(())
    }

    /// Goes on with a packet, and tells whether it is done.
    fn unpack(
        &mut self,
        peer: Rank,
        packet: &[u8],
        unpacker: &mut Unpacker,
    ) -> Result<bool, Violation> {
        let unpacking = &mut self.links.get_mut(peer).expect("the peer has a link").unpacking;
        let view_of = |region| self.regions.view(region, lane::rank_of(peer), self.rank);
        if !unpacker.apply(packet, &mut unpacking.layouts, view_of)? {
            return Ok(false);
        }
        let answer = std::mem::take(&mut unpacker.answer);
        if unpacker.is_followed && unpacker.refused == 0 && answer.is_empty() {
            unpacking.passed = unpacking.passed.wrapping_add(1);
            keep_spare(&mut self.spares.answers, answer);
            return Ok(true);
        }
        let (refused, passed) = (unpacker.refused, std::mem::take(&mut unpacking.passed));
        unpacking.answers.push_back((
            wire::Unpacked { refused, passed, is_poisoned: unpacker.is_poisoned.into() },
            answer,
        ));
        self.stir(peer);
        Ok(true)
    }

    #[cold]
    pub(super) fn retry_stalled(&mut self) {
        self.evict_lost();
        for peer in std::mem::take(&mut self.stalled) {
            while let Some((packet, mut unpacker)) = self.link(peer).unpacking.stalled.pop_front() {
                match self.unpack(peer, &packet, &mut unpacker) {
                    Ok(true) => {}
                    Ok(false) => {
                        self.link(peer).unpacking.stalled.push_front((packet, unpacker));
                        self.stalled.push(peer);
                        break;
                    }
                    Err(violation) => self.expel(peer, violation),
                }
            }
        }
    }

    pub(super) fn evict_lost(&self) {
        let is_lost = |rank| {
            rank != self.rank
                && self.links.get(rank).map_or(self.is_outsider(rank), |link| link.is_lost())
        };
        self.regions
            .control()
            .locks(self.rank)
            .evict(is_lost, |rank| self.is_inside_a_region(rank));
    }

    pub(super) fn pump_answers(&mut self, peer: Rank) -> Result<(), Busy> {
        let link = self.links.get_mut(peer).expect("the peer has a link");
        while let Some((frame, answer)) = link.unpacking.answers.front() {
            link.outbox.transmit(
                &mut *self.transports[link.transport],
                peer,
                (*frame).into(),
                answer,
            )?;
            if let Some((_, mut answer)) = link.unpacking.answers.pop_front() {
                answer.clear();
                keep_spare(&mut self.spares.answers, answer);
            }
        }
        Ok(())
    }
}
