//! What typed calls keep for each peer. A call is otherwise made of ordinary messages.

use rma_core::Rank;
use rma_core::element::Element;
use rma_core::error::{Result, invalid};
use rma_core::matching::Tag;
use rma_core::ops::OpId;

use super::Messages;

impl Messages<'_> {
    /// Numbers a call to `peer`, if its request can be sent with `tag`. The send must start under the same lock.
    pub(crate) fn number_call(&mut self, peer: Rank, tag: Tag) -> Result<u64> {
        self.check_can_send(peer, tag)?;
        let calls = &mut self.peer(peer).calls;
        *calls += 1;
        Ok(*calls)
    }

    /// Records that a server takes the calls that `peer` makes in `world`, unless one already does.
    pub(crate) fn begin_serving(&mut self, peer: Rank, world: u64) -> Result<()> {
        self.base.connect(peer)?;
        let served = &mut self.peer(peer).served;
        if served.contains(&world) {
            let why = "is being served already, and can have one server at a time in each world";
            return Err(invalid(format!("rank {peer} {why}")));
        }
        served.push(world);
        Ok(())
    }

    pub(crate) fn end_serving(&mut self, peer: Rank, world: u64) {
        self.peer(peer).served.retain(|&served| served != world);
    }

    /// Sends a copy of a few bytes, after `check_can_send`. There is no operation if they have gone at once.
    pub(crate) fn send_internal_copy(
        &mut self,
        peer: Rank,
        tag: Tag,
        bytes: &[u8],
    ) -> Result<Option<OpId>> {
        if self.try_send(peer, tag, Element::of::<u8>(), bytes) {
            return Ok(None);
        }
        self.base.heap.copy_of(bytes).map(|copy| Some(self.send_internal(peer, tag, copy)))
    }
}
