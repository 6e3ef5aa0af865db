//! The long data of collectives. A [`Loan`] is a message that is announced in a collective's header, and that
//! its receiver reads with no matching.

use rma_core::Rank;
use rma_core::element::Element;
use rma_core::error::Result;
use rma_core::matching::{Pattern, Tag, world};
use rma_core::ops::OpId;
use rma_core::wire::{self, Loan, status};

use super::inbox::{Announced, Payload};
use super::{Accepts, Messages};
use crate::memory::Raw;

const TAG: Tag = Tag { value: 0, world: world::LOANS };

impl Messages<'_> {
    /// Lets a connected `peer` read `bytes`. The send ends with the peer's answer, or with the error.
    pub(crate) fn lend(&mut self, peer: Rank, bytes: Raw) -> (OpId, Result<Loan>) {
        let id = self.add_unqueued_send(peer, TAG, bytes);
        let loan = self.export_message(id).map(|(_, source)| Loan { op: id.to_wire(), source });
        match &loan {
            Ok(loan) => self.regions.mark_announced(loan.source.id.index as usize),
            Err(error) => self.fail_send(id, error.clone()),
        }
        (id, loan)
    }

    /// Copies a short loan from a mapped peer into `room`, and answers it. Returns false if it needs a transfer.
    pub(crate) fn try_read_loan(&mut self, peer: Rank, loan: &Loan, room: &mut [u8]) -> bool {
        let is_read = self.is_short(&loan.source) && self.copy_mapped(peer, &loan.source, room);
        if is_read {
            self.base.post(peer, wire::Finished { op: loan.op, status: status::OK });
        }
        is_read
    }

    /// Takes the bytes from the send or the receive of a loan. Returns false if they are in use until that ends.
    pub(crate) fn recall_loan(&mut self, id: OpId) -> bool {
        self.abort_request(id);
        self.recall_request(id)
    }

    /// Reads a loan into `buffer`, which is as long.
    pub(crate) fn read_loan(&mut self, peer: Rank, Loan { op, source }: Loan, buffer: Raw) -> OpId {
        let (element, len) = (Element::of::<u8>(), buffer.len());
        let pattern = Pattern::new(TAG, Some(peer));
        let id = self.add_receive(pattern, element, Accepts::AtMost(len), Some(buffer));
        let envelope = self.envelope(peer, TAG, element, len);
        let body = Payload::Announced(Announced { source, op });
        let key = self.store(envelope, body, None).expect("a rank of the job keeps its link");
        self.pair(key, id);
        self.advance(key);
        id
    }
}
