//! Takes the answers to our packets, and ends the operations that were in them.

use std::mem::take;
use std::ops::Range;

use rma_core::deferred::Owner;
use rma_core::error::{Cause, Checked, Error, Violation};
use rma_core::ops::OpId;
use rma_core::packet::{Action, LAST_SECTION};
use rma_core::{Rank, wire};

use super::order::Holder;
use super::packing::{CHECKED, Job, Packing, keep_spare};
use super::transfer::Transfer;
use super::{Rma, RmaRequest};
use crate::engine::base::BlockUse;
use crate::memory::Near;

/// Says what the answer to one packet is for.
#[derive(Default)]
pub(super) struct Receipt {
    pub(super) fetched: usize,
    /// The packet holds only a part of one transfer, whose rest is still to be packed.
    pub(super) is_midstream: bool,
    /// The packet is not quiet.
    pub(super) is_urgent: bool,
    pub(super) claims: Vec<Claim>,
    /// The remote allocations that a batch's packet is aimed at.
    pub(super) blocks: Vec<BlockUse>,
    /// The epoch or box of each section of a batch's packet.
    pub(super) owners: Vec<Option<Owner>>,
}

pub(super) struct Claim {
    pub(super) by: Claimant,
    /// A bit for each section that has items of the claimant, and where its part of the answer starts.
    pub(super) sections: u64,
    pub(super) at: usize,
}

pub(super) enum Claimant {
    Part {
        key: usize,
        range: Range<usize>,
    },
    Word(OpId),
    /// What the packet fetches goes to this place among the replies of its batch.
    Batch {
        id: OpId,
        place: usize,
    },
}

impl Rma<'_> {
    pub(crate) fn on_unpacked(
        &mut self,
        peer: Rank,
        unpacked: wire::Unpacked,
        answer: &[u8],
    ) -> Checked {
        (0..unpacked.passed).try_for_each(|_| self.redeem_oldest(peer, Default::default(), &[]))?;
        self.redeem_oldest(peer, unpacked, answer)
    }

    fn redeem_oldest(&mut self, peer: Rank, unpacked: wire::Unpacked, answer: &[u8]) -> Checked {
        let wire::Unpacked { refused, is_poisoned, .. } = unpacked;
        let why = || {
            Error::from(match is_poisoned {
                0 => Cause::Revoked { rank: peer },
                _ => Cause::StripePoisoned { rank: peer },
            })
        };
        let packing = self.packing(peer);
        let receipt = packing.sent.pop_front_if(|receipt| receipt.fetched == answer.len());
        let mut receipt = receipt.ok_or(Violation("it answered a packet that was not sent"))?;
        if packing.release() || !packing.streams.is_empty() {
            self.base.mark_dirty(peer);
        }
        for (section, owner) in (0..).zip(receipt.owners.drain(..)) {
            if let Some(owner) = owner.filter(|_| refused >> section.min(LAST_SECTION) & 1 != 0) {
                self.base.deferred.update(|table| table.spoil(owner, &why()));
            }
        }
        receipt.blocks.drain(..).for_each(|block| self.base.let_go(block));
        for Claim { by, sections, at } in receipt.claims.drain(..) {
            let result = (refused & sections == 0).then_some(()).ok_or_else(why);
            match by {
                Claimant::Part { key, range } => {
                    let Transfer { plan, local, error, .. } = &self.own.transfers[key];
                    if plan.action.fetches() && result.is_ok() && error.is_none() {
                        let (place, data) =
                            (plan.near_at(range.start), Near::source(&answer[at..]));
                        local
                            .view(None)
                            .perform(Action::Put, place, data, range.len())
                            .expect(CHECKED);
                    }
                    self.on_piece_done(key, result);
                }
                Claimant::Word(id) => {
                    if let (RmaRequest::Atomic { result, .. }, Some(old)) =
                        (self.request(id), answer[at..].first_chunk())
                    {
                        result.old = u64::from_le_bytes(*old);
                    }
                    self.base.complete(id, result);
                    self.end_turn(peer, Holder::UntilEnded(id));
                }
                Claimant::Batch { id, place } => {
                    self.keep_replies(id, place, answer);
                    self.base.complete(id, result);
                    self.end_turn(peer, Holder::UntilEnded(id));
                }
            }
        }
        keep_spare(&mut self.own.spares.receipts, receipt);
        Ok(())
    }

    /// Drops the jobs and the receipts for a lost peer. Their pieces will never be answered.
    pub(super) fn drop_packing(&mut self, peer: Rank) {
        let Packing { small, streams, stuck, mut sent, .. } = take(self.packing(peer));
        sent.extend(stuck.map(|(_, receipt)| receipt));
        for job in small.into_iter().chain(streams).chain(self.drop_order(peer)) {
            match if let Job::Behind(job) = job { *job } else { job } {
                Job::Part { key, .. } => self.own.transfers[key].outstanding -= 1,
                Job::Batch(_, receipt) => sent.push_back(receipt),
                Job::Word(_) | Job::Behind(_) => {}
            }
        }
        for Receipt { claims, blocks, .. } in sent {
            blocks.into_iter().for_each(|block| self.base.let_go(block));
            for claim in claims {
                if let Claimant::Part { key, .. } = claim.by {
                    self.own.transfers[key].outstanding -= 1;
                }
            }
        }
    }
}
