//! Cuts the reads of a link into rounds.
//!
//! The tcp providers answer every read that they have before they send any message. A reader that
//! always has one under way would never hear from the owner. So after a round it lets all its reads end.
//! A NIC takes turns between the two, and there a round would only empty the pipeline.

use super::LARGEST_PIECE;

const BYTES_PER_ROUND: usize = 4 * LARGEST_PIECE;

#[derive(Default)]
pub(crate) struct Round {
    unfinished: usize,
    /// What has been asked for since no read was unfinished.
    bytes: usize,
}

impl Round {
    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.bytes >= BYTES_PER_ROUND
    }

    #[inline]
    pub(super) fn on_posted(&mut self, len: usize) {
        (self.unfinished, self.bytes) = (self.unfinished + 1, self.bytes + len);
    }

    #[inline]
    pub(super) fn on_ended(&mut self) {
        self.unfinished -= 1;
        if self.unfinished == 0 {
            self.bytes = 0;
        }
    }
}
