//! A small notified put to memory that we cannot map. Its data travels in one frame with its
//! notification, which saves the round trip that would otherwise come between the two.

use rma_core::Rank;
use rma_core::error::Violation;
use rma_core::matching::Tag;
use rma_core::ops::OpId;
use rma_core::packet::Action;
use rma_core::wire::{self, status};

use super::link::Status;
use super::op::{Step, Work};
use super::wants::Traffic;
use super::{Site, State};
use crate::memory::{Near, Place, Raw};

impl State {
    /// Sends an admitted put now. If anything stands in the way, the buffer is given back.
    pub(super) fn try_carry(
        &mut self,
        site: &Site<'_>,
        offset: usize,
        buffer: Raw,
        tag: Tag,
    ) -> Result<OpId, Raw> {
        let (peer, region) = (site.attachment.peer, site.attachment.region.id);
        let link = self.links.get_mut(peer).expect("the peer has a link");
        let outbox = &mut link.outbox;
        let is_clear = site.attachment.mapped.is_none()
            && buffer.len() <= link.room.eager
            && matches!(link.status, Status::Open)
            && outbox.notices.is_empty()
            && outbox.requests.is_empty()
            && outbox.notice_credit.has(1)
            && outbox.request_credit.has(1);
        if !is_clear {
            return Err(buffer);
        }

        let (op, offset) = (self.ops.next_id().to_wire(), offset as u64);
        let frame = wire::InlinePut { op, region, offset, tag };
        let transport = &mut *self.transports[link.transport];
        if outbox.transmit(transport, peer, frame.into(), buffer.bytes()).is_err() {
            return Err(buffer);
        }

        outbox.notice_credit.spend(1);
        outbox.request_credit.spend(1);
        let mut op = self.aimed(site, Work::one_sided(Step::Carried, Some(tag), 0));
        op.buffer = Some(buffer);
        Ok(self.enqueue_one_sided(peer, op, site.block))
    }

    pub(super) fn on_carry(
        &mut self,
        peer: Rank,
        carry: wire::InlinePut,
        data: &[u8],
    ) -> Result<(), Violation> {
        let wire::InlinePut { op, region, offset, tag } = carry;

        let Some(view) = self.regions.view(region, peer, self.rank) else {
            self.post(peer, wire::Answer { op, status: status::REVOKED });
            self.link(peer).notices.charge(1)?;
            self.on_arrival(Traffic::Notices, peer, tag);
            self.return_credit(peer, |link| link.notices.release(1));
            return Ok(());
        };
        let place = Place { offset: offset as usize, ..Place::default() };
        let written = view.perform(Action::Put, place, Near::source(data), data.len());
        written.map_err(|_| Violation("it sent a put that is out of bounds or not allowed"))?;
        self.on_notify(peer, tag)?;
        self.post(peer, wire::Answer { op, status: status::OK });
        Ok(())
    }
}
