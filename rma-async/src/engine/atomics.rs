//! Atomics that could not be done inline. They travel in packets, and the owner applies them in the
//! same way as mapped peers do, so all are atomic against each other.

use rma_core::amo::Amo;
use rma_core::ops::OpId;

use super::op::{Step, Work};
use super::packing::Job;
use super::{Site, State};

impl State {
    pub(crate) fn start_atomic(&mut self, site: Site<'_>, amo: Amo) -> OpId {
        let (peer, region) = (site.attachment.peer, site.attachment.region.id);
        let work = Work::one_sided(Step::Answer(amo.number.size()), None, amo.expected);
        let op = self.aimed(&site, work);
        let offset = match self.admit_site(&site, amo.writes(), false) {
            // A mapped one has either found a stripe lock closed, or been turned away.
            Ok(offset)
                if site.attachment.mapped.as_ref().is_none_or(|far| far.is_within_reach()) =>
            {
                offset
            }
            outcome => {
                let is_public = !site.attachment.is_lease;
                let error = outcome.err().unwrap_or_else(|| self.why_unreachable(peer, is_public));
                return self.fail(op, error);
            }
        };
        let id = self.enqueue_one_sided(peer, op, site.block);
        self.pack_small(peer, Job::Atomic { id, region, offset, amo }, 16);
        id
    }
}
