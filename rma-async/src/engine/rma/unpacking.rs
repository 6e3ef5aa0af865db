//! The owner's side of packets: applying them in order, and answering.
//!
//! If a stripe stays locked, the packet is kept and tried again, with those behind it. A mapped peer
//! waits for a stripe in the same way: it sends what it could not do itself.

use std::collections::VecDeque;
use std::mem::take;

use rma_core::error::{Checked, Result, Violation};
use rma_core::{Rank, catalogue, credit, lane, wire};

use super::packing::keep_spare;
use super::unpacker::Unpacker;
use super::{Rma, RmaState};
use crate::engine::base::{Busy, Kick, LinkId};

#[derive(Default)]
pub(super) struct Unpacking {
    layouts: catalogue::Received,
    stalled: VecDeque<(Vec<u8>, Unpacker)>,
    answers: VecDeque<(wire::Unpacked, Vec<u8>)>,
    /// How many earlier packets the next answer also covers.
    passed: u32,
}

impl RmaState {
    /// Whether a packet waits for a stripe lock, whose release raises no event.
    #[inline]
    pub(crate) fn is_watching(&self) -> bool {
        !self.stalled.is_empty()
    }
}

impl Rma<'_> {
    /// Applies a packet. Returns false if it has to wait for a stripe lock.
    pub(crate) fn on_packed(
        &mut self,
        peer: Rank,
        packed: wire::Packed,
        packet: &[u8],
    ) -> Checked<bool> {
        let (answer, room) =
            (self.own.spares.answers.pop().unwrap_or_default(), self.base.link(peer).room.packet);
        let Unpacking { stalled, answers, .. } = &self.peer(peer).unpacking;
        if stalled.len() + answers.len() >= credit::PACKETS || packed.fetched > room as u32 {
            return Err(Violation("it sent more than its credit allows"));
        }
        let mut unpacker = Unpacker::new(packed, answer);
        if stalled.is_empty() && self.unpack(peer, packet, &mut unpacker)? {
            return Ok(true);
        }
        self.peer(peer).unpacking.stalled.push_back((packet.into(), unpacker));
        if !self.own.stalled.contains(&peer) {
            self.own.stalled.push(peer);
            self.base.kick(Kick::IfAsleep);
        }
        Ok(false)
    }

    /// Goes on with a packet. Returns true if it is done.
    fn unpack(&mut self, peer: Rank, packet: &[u8], unpacker: &mut Unpacker) -> Checked<bool> {
        let unpacking = &mut self.own.peers[self.base.id(peer)].unpacking;
        let view_of = |region| self.regions.view(region, lane::rank_of(peer), self.base);
        if !unpacker.apply(packet, &mut unpacking.layouts, view_of)? {
            return Ok(false);
        }
        let answer = take(&mut unpacker.answer);
        if unpacker.is_followed && unpacker.refused == 0 && answer.is_empty() {
            unpacking.passed = unpacking.passed.wrapping_add(1);
            keep_spare(&mut self.own.spares.answers, answer);
        } else {
            let (refused, passed, is_poisoned) =
                (unpacker.refused, take(&mut unpacking.passed), unpacker.is_poisoned.into());
            unpacking.answers.push_back((wire::Unpacked { refused, passed, is_poisoned }, answer));
            self.base.mark_dirty(peer);
        }
        Ok(true)
    }

    #[cold]
    pub(crate) fn retry_stalled(&mut self) {
        self.regions().evict_lost();
        for peer in take(&mut self.own.stalled) {
            while let Some((packet, mut unpacker)) = self.peer(peer).unpacking.stalled.pop_front() {
                match self.unpack(peer, &packet, &mut unpacker) {
                    Ok(true) => continue,
                    Ok(false) => {
                        self.peer(peer).unpacking.stalled.push_front((packet, unpacker));
                        self.own.stalled.push(peer);
                    }
                    Err(violation) => self.base.expel(peer, violation),
                }
                break;
            }
        }
    }

    #[inline]
    pub(crate) fn transmit_answers(&mut self, link: LinkId) -> Result<(), Busy> {
        while let Some((frame, answer)) = self.own.peers[link].unpacking.answers.front() {
            self.base.links.transmit(link, (*frame).into(), answer)?;
            if let Some((_, mut answer)) = self.own.peers[link].unpacking.answers.pop_front() {
                answer.clear();
                keep_spare(&mut self.own.spares.answers, answer);
            }
        }
        Ok(())
    }
}
