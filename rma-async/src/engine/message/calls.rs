//! What typed calls keep for each peer. A call is otherwise made of ordinary messages.

use rma_core::Rank;
use rma_core::element::Element;
use rma_core::error::{Result, invalid};
use rma_core::matching::Tag;
use rma_core::ops::OpId;

use super::Messages;
use crate::memory::Fill;
use crate::settings::{ProgressPlace, Settings};

impl Messages<'_> {
    /// Numbers a call to `peer`, if its request can be sent with `tag`. The send must start under the same lock.
    pub(crate) fn number_call(&mut self, peer: Rank, tag: Tag) -> Result<u64> {
        self.check_can_send(peer, tag)?;
        let calls = &mut self.base.link(peer).counts.calls;
        calls.made += 1;
        Ok(calls.made)
    }

    /// Counts the error of a call to `peer`, and the call too unless it `was_numbered`.
    pub(crate) fn count_failed_call(&mut self, peer: Rank, was_numbered: bool) {
        if let Ok(link) = self.base.connect(peer) {
            link.counts.calls.made += u64::from(!was_numbered);
            link.counts.calls.made_errors += 1;
        }
    }

    /// Keeps the replies that come with `tag` until [`Self::close_stream`].
    pub(crate) fn open_stream(&mut self, peer: Rank, tag: Tag) {
        self.peer(peer).streams.insert(tag.value);
    }

    /// Drops whatever else of a stream has come or will come, unless it `has_ended`.
    pub(crate) fn close_stream(&mut self, peer: Rank, tag: Tag, has_ended: bool) {
        self.peer(peer).streams.remove(&tag.value);
        if !has_ended {
            self.review_messages(Some(peer));
        }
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

    /// Sends a copy of a few bytes. There is no operation if the transport has taken them at once. If they
    /// are `followed` by others of their kind, they may wait there to share a system call.
    pub(crate) fn send_small(
        &mut self,
        peer: Rank,
        tag: Tag,
        bytes: &[u8],
        is_followed: bool,
    ) -> Result<Option<OpId>> {
        // Only a progress thread is sure to send them if the program does not poll.
        let Settings { coalesces, place, .. } = self.base.settings;
        let may_wait = is_followed && coalesces && place == ProgressPlace::Thread;
        if self.try_send_as(peer, tag, Element::of::<u8>(), bytes, may_wait) {
            return Ok(None);
        }
        self.check_can_send(peer, tag)?;
        let copy = self.base.heap.copy_as(bytes, Fill::for_message(tag, bytes.len()));
        copy.map(|copy| Some(self.send_internal(peer, tag, copy)))
    }

    /// Sends a few bytes that a call depends on, however full the queue is.
    pub(crate) fn send_signal(&mut self, peer: Rank, tag: Tag, bytes: &[u8]) -> Option<OpId> {
        if self.try_send(peer, tag, Element::of::<u8>(), bytes) {
            return None;
        }
        self.base.reach(peer).and_then(|link| link.check_listening()).ok()?;
        let copy = self.base.heap.copy_as(bytes, Fill::Replacement).ok()?;
        Some(self.send_internal(peer, tag, copy))
    }
}
