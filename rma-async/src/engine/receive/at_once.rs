//! Gives a message that has just come straight to the receive that waits for it, so that it is never in the inbox.
//!
//! Each method tells whether it did. If anything is amiss it does not, and the [general way](super::fill) finds out what.

use super::*;

impl State {
    pub(super) fn copy_at_once(&mut self, envelope: Envelope, payload: &[u8]) -> bool {
        self.fill_at_once(envelope, |_, room| {
            room.copy_from_slice(payload);
            true
        })
    }

    /// For one that has been announced, if its `source` can be mapped and is short enough to copy under the lock.
    pub(super) fn read_at_once(&mut self, envelope: Envelope, source: &Descriptor) -> bool {
        let peer = envelope.source;
        envelope.len < self.settings.offload_threshold
            && self.link(peer).neighbour.is_some()
            && self.fill_at_once(envelope, |state, room| {
                let Ok(Some(mapped)) = state.map_region(peer, source) else { return false };
                mapped.read_message(room)
            })
    }

    #[inline(always)]
    fn fill_at_once(
        &mut self,
        envelope: Envelope,
        fill: impl FnOnce(&mut Self, &mut [u8]) -> bool,
    ) -> bool {
        self.rematch();
        let Some(id) = self.inbox.posted.find(envelope.tag, envelope.source) else { return false };
        let op = &mut self.ops[id];
        let (has_buffer, receive) = (op.buffer.is_some(), receive_of(op));
        if receive.has_lent || !receive.accepts(&envelope) || receive.refusal(&envelope).is_some() {
            return false;
        }
        let Some(mut buffer) = op.buffer.take().or_else(|| envelope.allocate(&self.heap).ok())
        else {
            return false;
        };
        if fill(self, &mut buffer.bytes_mut()[..envelope.len]) {
            self.detach(id);
            self.inbox.matched.insert(envelope.arrival(), id);
            self.hand_over(id, buffer, envelope);
            return true;
        }
        match has_buffer {
            true => self.ops[id].buffer = Some(buffer),
            false => self.free(Some(buffer)),
        }
        false
    }
}
