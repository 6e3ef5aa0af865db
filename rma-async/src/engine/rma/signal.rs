//! Starts a signal, and the put that it follows, where either cannot be done inline.
//!
//! Both go in packets, one after the other. Neither has a future, so their packets ask for no answer until
//! a flush or the like wants one.

use rma_core::amo::Amo;
use rma_core::error::Result;

use super::packing::Word;
use super::transfer::{Far, Plan, Purpose};
use super::{Rma, RmaRequest, Site};
use crate::engine::base::OperationKind;
use crate::memory::Raw;

impl Rma<'_> {
    /// An error means that nothing has started.
    pub(crate) fn start_signal(
        &mut self,
        put: Option<(Site<'_>, Plan, Raw)>,
        site: Site<'_>,
        amo: Amo,
    ) -> Result<()> {
        let (offset, peer) = (self.admit_word(&site, amo)?, site.attachment.peer);
        self.base.expect_no_answer(peer);
        // A box is not freed or delivered until its operations have been answered, and a further lane does not hear
        // when an owner waits for them in a revoke.
        let (mut is_quiet, mut guard, mut follows) =
            (site.block.is_none() && self.base.lane == 0, None, false);
        if let Some((site, plan, data)) = put {
            let far = site.attachment;
            let offset = self.admit_site(&site, true, false)?;
            if far.mapped().is_some() {
                return Err(self.why_unreachable(peer, !far.is_lease));
            }
            far.enter()?;
            (is_quiet, guard) = (is_quiet && site.block.is_none(), Some(far.region.id));
            let op = self.aimed(
                &site,
                RmaRequest::Moving(self.own.next_transfer(), None),
                OperationKind::Put,
            );
            let id = self.base.enqueue_one_sided(op, 1, site.block);
            self.base.abandon(id);
            let key =
                self.insert_transfer(plan, data, Far::Region(far.clone(), offset), Purpose::Op(id));
            self.own.transfers[key].is_signalled = true;
            follows = self.start_in_order(key);
        }
        let op = self.aimed(&site, RmaRequest::Signal, OperationKind::Atomic);
        let id = self.base.enqueue_one_sided(op, 1, site.block);
        self.base.abandon(id);
        let region = site.attachment.region.id;
        self.start_word(
            site.attachment,
            Word { id, region, offset, amo, is_signal: true, guard, is_quiet },
            follows,
        );
        Ok(())
    }
}
