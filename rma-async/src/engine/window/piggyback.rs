//! Lets the end of an epoch piggyback on its small puts, which saves the round trip between the two.
//!
//! A small put to unmapped memory is held back until somebody polls. If the epoch ends first, and nothing
//! else is under way to that rank, one frame has the puts and the complete or the unlock. The target
//! applies the puts at once, so the epoch ends there after them or not at all.

use rma_core::error::{Checked, Violation};
use rma_core::{Rank, window, wire};

use super::Windows;
use super::epochs::Guarded;

impl Windows<'_> {
    /// Ends `guarded` at `peer` if that can piggyback, and leaves in it what is still to be released.
    pub(super) fn piggyback(&mut self, window: u64, guarded: &mut Guarded, peer: Rank) {
        match guarded {
            Guarded::Access(targets) => {
                if self.rma().send_held_puts(peer, wire::Piggyback { window, is_lock: 0, class: 0 })
                {
                    targets.retain(|target| target.rank != peer);
                }
            }
            Guarded::Lock(hold) => {
                if let Some((class, rest)) = hold.without_target()
                    && self
                        .rma()
                        .send_held_puts(peer, wire::Piggyback { window, is_lock: 1, class })
                {
                    *hold = rest;
                }
            }
        }
    }

    pub(crate) fn on_piggyback(
        &mut self,
        peer: Rank,
        frame: wire::Piggyback,
        puts: &[u8],
    ) -> Checked {
        let wire::Piggyback { window, is_lock, class } = frame;
        if !self.rma().on_packed(peer, wire::Packed::default(), puts)? {
            return Err(Violation("it ended an epoch ahead of its operations"));
        }
        let end = match is_lock {
            0 => wire::Complete { window, ..Default::default() }.into(),
            _ => window::unanswered_release(window, class).into(),
        };
        self.on_frame(peer, window, end)
    }
}
