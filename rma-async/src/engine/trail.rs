//! What the sender of an announced message does while a neighbour copies it.
//!
//! That copy leaves each cache line of the buffer shared, so whoever writes the buffer next must first take it back.
//! The sender has nothing else to do, and so does that now, just behind the reader.

use super::{NETWORK, State};

/// A longer buffer does not stay in a core's own cache.
const LONGEST: usize = 256 << 10;
/// Looks that it is given whenever the reader has got further.
const LOOKS: usize = 48;

impl State {
    /// Follows the reader of `region` until an event comes, which is handled, or the `looks` run out.
    #[inline(never)]
    pub(super) fn trail(&mut self, region: usize, looks: &mut usize, give_way: impl Fn() -> bool) {
        let message = self.regions.mapped_message(region);
        let message =
            message.filter(|(memory, ..)| memory.is_writable() && memory.len() <= LONGEST);
        let Some(((memory, generation, reader), transport)) =
            message.zip(self.transports.get_mut(NETWORK))
        else {
            return;
        };
        let mut taken = 0;
        let event = loop {
            if *looks == 0 || give_way() {
                return;
            }
            *looks -= 1;
            if let Some(event) = transport.poll(&mut self.frame) {
                break event;
            }
            let read = reader.read_so_far(generation).min(memory.len());
            if read > taken {
                memory.prefetch_to_write(taken..read);
                (taken, *looks) = (read, LOOKS.max(*looks));
            }
            std::hint::spin_loop();
        };
        self.handle(event);
    }
}
