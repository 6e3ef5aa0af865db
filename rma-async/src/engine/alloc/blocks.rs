//! The end of an allocated block: it is freed, or delivered to the peer as a message.
//!
//! A delivery is announced in its turn among the messages, and sealed once the last operation on the block has ended.

use rma_core::Rank;
use rma_core::deferred::Owner;
use rma_core::element::Element;
use rma_core::error::Result;
use rma_core::matching::Tag;
use rma_core::ops::OpId;
use rma_core::wire::{self, status};

use super::client::{addresses, size_for};
use super::{Alloc, AllocRequest};
use crate::engine::base::{BlockUse, Errors, Op, OperationKind, Service};

pub(super) struct Block {
    pub(super) peer: Rank,
    pub(super) lease: usize,
    pub(super) offset: usize,
    pub(super) len: usize,
    /// One for the block's [`BlockUse`], and one for a delivery that has not been announced.
    pub(super) users: usize,
    /// The delivery that has been announced for the block.
    pub(super) delivery: Option<OpId>,
}

impl Alloc<'_> {
    /// Drops one use of a block. After the last, the block is freed, or sealed if it is being delivered.
    pub(crate) fn release_block(&mut self, block: usize) {
        self.own.blocks[block].users -= 1;
        if self.own.blocks[block].users > 0 {
            return;
        }
        let Block { peer, lease: key, offset, len, delivery, .. } = self.own.blocks.remove(block);
        // A delivery to a lost peer has failed already.
        let delivery = delivery.filter(|&id| self.base.ops.is_unfinished(id));
        let failure = self.base.deferred.end(Owner::Block(block), delivery);
        let Some(link) =
            self.base.links.find(peer).filter(|&link| !self.base.links[link].is_lost())
        else {
            return;
        };
        let client = &mut self.own.clients[link];
        let lease = &mut client.leases[key];
        client.blocks -= 1;
        match delivery {
            Some(id) => {
                lease.delivered.insert(addresses(0, offset, size_for(len)));
                let status = if failure.is_none() { status::OK } else { status::FAILED };
                self.base.post_for(
                    peer,
                    wire::Sealed { op: id.to_wire(), status }.into(),
                    failure.is_none().then_some(id),
                );
                if let Some(error) = failure {
                    self.base.complete(id, Err(error));
                }
            }
            None if lease.attachment.mapped().is_some() => {
                _ = client.free.insert(addresses(key, offset, size_for(len)))
            }
            None => _ = lease.dirty.insert(addresses(0, offset, size_for(len))),
        }
        self.leave_lease(peer, key);
    }

    /// Takes over the program's share of a block, after [`Messages::check_can_send`].
    pub(crate) fn start_delivery(&mut self, share: BlockUse, tag: Tag, element: Element) -> OpId {
        let block = share.block();
        self.own.blocks[block].users += 1;
        self.base.let_go(share);
        let Block { peer, lease, offset, len, .. } = self.own.blocks[block];
        let key = self.own.requests.insert(AllocRequest::Deliver { tag, len, block: Some(block) });
        let id = self.base.enqueue(Op {
            errors: Errors::Deferred,
            ..Op::new(Service::Alloc, key, OperationKind::Deliver, Some(peer))
        });
        let lease = self.client(peer).leases[lease].attachment.region.id;
        let deliver = wire::Deliver {
            tag,
            op: id.to_wire(),
            lease,
            offset: offset as u64,
            len: len as u64,
            element,
        };
        self.messages().send_ordered(id, peer, Some(tag), deliver.into());
        id
    }

    pub(super) fn on_announced(&mut self, id: OpId, result: Result<()>) {
        let AllocRequest::Deliver { block, .. } = self.request(id) else {
            unreachable!("only a delivery has a part")
        };
        let block = block.take().expect("a delivery is announced once");
        self.own.blocks[block].delivery = result.is_ok().then_some(id);
        self.release_block(block);
        if result.is_err() {
            self.base.complete(id, result);
        }
    }
}
