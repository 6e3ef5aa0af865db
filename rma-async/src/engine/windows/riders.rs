//! Lets the end of an epoch ride on its small puts, which saves the round trip between the two.
//!
//! Such a put to memory that we cannot map is held back until somebody polls. If the epoch ends first,
//! and nothing else is under way to that rank, one frame has the puts and the complete or the unlock.
//! The target applies puts at once, so the epoch ends there after them or not at all.

use rma_core::Rank;
use rma_core::error::Violation;
use rma_core::wire::{self, Frame};

use super::epochs::Guarded;
use crate::engine::State;

impl State {
    /// Ends `guarded` at `peer` if that can ride, and leaves in it what is still to be released.
    #[inline(never)]
    pub(super) fn ride(&mut self, window: u64, guarded: &mut Guarded, peer: Rank) {
        match guarded {
            Guarded::Access(targets) => {
                if self.send_held_puts(peer, wire::Piggyback { window, is_lock: 0, class: 0 }) {
                    targets.retain(|target| target.rank != peer);
                }
            }
            Guarded::Lock(hold) => {
                if let Some((class, rest)) = hold.without_target()
                    && self.send_held_puts(peer, wire::Piggyback { window, is_lock: 1, class })
                {
                    *hold = rest;
                }
            }
        }
    }

    pub(in crate::engine) fn on_rider(
        &mut self,
        peer: Rank,
        rider: wire::Piggyback,
        puts: &[u8],
    ) -> Result<(), Violation> {
        let wire::Piggyback { window, is_lock, class } = rider;
        self.on_packed(peer, wire::Packed::default(), puts)?;
        if self.stalled.contains(&peer) {
            return Err(Violation("it ended an epoch ahead of its operations"));
        }
        let end: Frame = match is_lock {
            0 => wire::Complete { window, ..Default::default() }.into(),
            _ => rma_core::window::unanswered_release(window, class).into(),
        };
        self.on_window_frame(peer, window, end)
    }
}
