//! The owner's side of parcels: applying them in order, and answering.
//!
//! A parcel that finds a gate closed for long is kept and tried again, with those behind it. That is
//! also how a mapped peer waits for a gate: it sends what it could not do itself.

use std::collections::VecDeque;

use rma_core::catalogue;
use rma_core::credit::PARCELS;
use rma_core::error::Violation;
use rma_core::parcel::{Item, LAST_SECTION, Plain};
use rma_core::wire::{self, MAX_PARCEL, RegionId};
use rma_core::{Rank, lane};

use super::State;
use super::lock::Kick;
use super::outbox::Busy;
use super::packing::keep_spare;
use crate::memory::Stop;

const INVALID: Violation = Violation("it sent a parcel that is out of bounds or not allowed");

#[derive(Default)]
pub(super) struct Unpacking {
    layouts: catalogue::Received,
    stalled: VecDeque<(Vec<u8>, Progress)>,
    answers: VecDeque<(wire::Unpacked, Vec<u8>)>,
    /// Parcels that the next answer covers too.
    passed: u64,
}

/// How far a parcel has been applied.
#[derive(Default)]
struct Progress {
    /// Where the current item starts, in the parcel and in the answer, and how much of it is done.
    at: usize,
    answered: usize,
    done: usize,
    region: RegionId,
    sections: u32,
    refused: u64,
    answer: Vec<u8>,
    is_followed: bool,
}

impl State {
    pub(super) fn on_packed(
        &mut self,
        peer: Rank,
        wire::Packed { fetched, followed }: wire::Packed,
        parcel: &[u8],
    ) -> Result<(), Violation> {
        let mut answer = self.spares.answers.pop().unwrap_or_default();
        let unpacking = &mut self.link(peer).unpacking;
        if unpacking.stalled.len() + unpacking.answers.len() >= PARCELS
            || fetched > MAX_PARCEL as u32
        {
            return Err(Violation("it sent more than its credit allows"));
        }
        answer.resize(fetched as usize, 0);
        let mut progress = Progress { answer, is_followed: followed != 0, ..Progress::default() };
        if !unpacking.stalled.is_empty() || !self.unpack(peer, parcel, &mut progress)? {
            self.link(peer).unpacking.stalled.push_back((parcel.into(), progress));
            if !self.stalled.contains(&peer) {
                self.stalled.push(peer);
                self.kick(Kick::IfAsleep);
            }
        }
        Ok(())
    }

    /// Goes on with a parcel, and tells whether it is done.
    fn unpack(
        &mut self,
        peer: Rank,
        parcel: &[u8],
        progress: &mut Progress,
    ) -> Result<bool, Violation> {
        let unpacking = &mut self.links.get_mut(peer).expect("the peer has a link").unpacking;
        let view_of = |region| self.regions.view(region, lane::rank_of(peer), self.rank);
        let (mut view, mut rest) = (view_of(progress.region), &parcel[progress.at..]);
        while !rest.is_empty() {
            if let (Some(view), Some(_)) = (&view, Plain::read(rest)) {
                let (total, before) = (progress.answer.len(), rest.len());
                let mut room = &mut progress.answer[progress.answered..];
                view.unpack_plain(&mut rest, &mut room);
                (progress.at, progress.answered) = (parcel.len() - rest.len(), total - room.len());
                if rest.len() < before {
                    continue;
                }
            }
            let item = Item::read(&mut rest)?;
            let answer =
                progress.answer.get_mut(progress.answered..progress.answered + item.fetched());
            let answer = answer.ok_or(INVALID)?;
            match (item, &view) {
                (Item::Region(region), _) => {
                    (view, progress.region) = (view_of(region), region);
                    progress.sections += 1;
                    view.iter().for_each(|view| view.prefetch(rest));
                }
                (Item::Define { slot, pairs, data }, _) => {
                    unpacking.layouts.define(slot, pairs, data)?
                }
                (Item::Forget { slot }, _) => unpacking.layouts.forget(slot),
                (_, None) => {
                    let section = progress.sections.checked_sub(1).ok_or(INVALID)?;
                    progress.refused |= 1 << section.min(LAST_SECTION);
                }
                (_, Some(view)) => {
                    let slot = if let Item::Transfer { part, .. } = item { part.slot } else { 0 };
                    match view.unpack(item, unpacking.layouts.get(slot)?, progress.done, answer) {
                        Ok(()) => {}
                        Err(Stop::Refused) => return Err(INVALID),
                        Err(Stop::Blocked(done)) => {
                            progress.done += done;
                            return Ok(false);
                        }
                    }
                }
            }
            progress.answered += item.fetched();
            (progress.at, progress.done) = (parcel.len() - rest.len(), 0);
        }
        let answer = std::mem::take(&mut progress.answer);
        if progress.is_followed && progress.refused == 0 && answer.is_empty() {
            unpacking.passed += 1;
            keep_spare(&mut self.spares.answers, answer);
            return Ok(true);
        }
        let (refused, passed) = (progress.refused, std::mem::take(&mut unpacking.passed));
        unpacking.answers.push_back((wire::Unpacked { refused, passed }, answer));
        self.stir(peer);
        Ok(true)
    }

    #[cold]
    pub(super) fn retry_stalled(&mut self) {
        self.evict_lost();
        for peer in std::mem::take(&mut self.stalled) {
            while let Some((parcel, mut progress)) = self.link(peer).unpacking.stalled.pop_front() {
                match self.unpack(peer, &parcel, &mut progress) {
                    Ok(true) => {}
                    Ok(false) => {
                        self.link(peer).unpacking.stalled.push_front((parcel, progress));
                        self.stalled.push(peer);
                        break;
                    }
                    Err(violation) => self.expel(peer, violation),
                }
            }
        }
    }

    fn evict_lost(&self) {
        let is_lost = |rank| {
            rank != self.rank
                && self.links.get(rank).map_or(self.is_outsider(rank), |link| link.is_lost())
        };
        self.regions.board().gates(self.rank).evict(is_lost);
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
