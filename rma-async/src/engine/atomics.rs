//! Atomics on memory that we cannot map. They travel as frames, and the owner applies them with the
//! same instructions that mapped peers use, so all are atomic against each other.

use rma_core::Rank;
use rma_core::amo::{Amo, Code, Number};
use rma_core::error::Violation;
use rma_core::ops::OpId;
use rma_core::wire::{self, status};

use super::op::{Op, Step, Work};
use super::send::refusal;
use super::{Site, State};

impl State {
    pub(crate) fn start_atomic(&mut self, site: Site<'_>, amo: Amo) -> OpId {
        let peer = site.attachment.peer;
        let op = Op::new(Work::one_sided(Step::Answer, None, amo.expected), Some(peer), None);
        let offset = match self.admit_site(&site, amo.writes()) {
            Ok(offset) if site.attachment.mapped.is_none() => offset as u64,
            // A mapped one comes here only after the region has turned it away.
            outcome => {
                let is_public = !site.attachment.is_lease;
                let error = outcome.err().unwrap_or_else(|| self.why_unreachable(peer, is_public));
                return self.fail(op, error);
            }
        };
        let id = self.enqueue_one_sided(peer, op, site.block);
        let Amo { code, number, operand, expected } = amo;
        let (region, code, number) = (site.attachment.region.id, code as u32, number as u32);
        self.request(
            peer,
            wire::Atomic { op: id.to_wire(), region, offset, code, number, operand, expected },
        );
        id
    }

    pub(super) fn on_atomic(&mut self, peer: Rank, atomic: wire::Atomic) -> Result<(), Violation> {
        const INVALID: Violation =
            Violation("it asked for an atomic that is unknown, out of bounds or not allowed");
        let wire::Atomic { op, region, offset, code, number, operand, expected } = atomic;
        let (code, number) = Code::from_wire(code).zip(Number::from_wire(number)).ok_or(INVALID)?;
        let answer = match self.regions.held_by(region, peer) {
            Some(region) => {
                let value =
                    region.memory.apply(offset as usize, Amo { code, number, operand, expected });
                wire::Answer { op, status: status::OK, value: value.ok_or(INVALID)? }
            }
            None => wire::Answer { op, status: status::REVOKED, value: 0 },
        };
        self.post(peer, answer);
        Ok(())
    }

    /// The answer to an atomic or a carried put, or the refusal of an attach.
    pub(super) fn on_answer(&mut self, peer: Rank, answer: wire::Answer) -> Result<(), Violation> {
        const UNASKED: Violation = Violation("it answered what was not asked");
        let id = self.answered_by(peer, answer.op).ok_or(UNASKED)?;
        let is_ok = answer.status == status::OK;
        match &mut self.ops[id].work {
            Work::OneSided { step: Step::Answer, value, .. } => *value = answer.value,
            Work::Attach { .. } if !is_ok => {}
            _ => return Err(UNASKED),
        }
        self.complete(id, if is_ok { Ok(()) } else { Err(refusal(peer, answer.status)) });
        Ok(())
    }
}
