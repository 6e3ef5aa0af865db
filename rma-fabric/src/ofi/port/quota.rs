//! How many receives to keep posted.
//!
//! A provider fills them in turn, so with many, each long message lands in memory that has left the
//! cache. With few, a burst makes it stop and start. And a peer that stalls in the middle of a message holds one.

use rma_core::transport::SHORT_FRAME;

/// Those beyond one for each peer.
const SPARE: usize = 1;

pub(super) struct Quota {
    wanted: usize,
    least: usize,
    most: usize,
    /// Messages since the queue was last found empty.
    streak: usize,
}

impl Quota {
    pub(super) fn new(most: usize) -> Self {
        Self { wanted: most, least: SPARE.min(most), most, streak: 0 }
    }

    pub(super) fn most(&self) -> usize {
        self.most
    }

    /// How many of the most to keep back.
    #[inline]
    pub(super) fn withheld(&self) -> usize {
        self.most - self.wanted
    }

    pub(super) fn on_new_peer(&mut self) {
        self.least = (self.least + 1).min(self.most);
        self.wanted = self.wanted.max(self.least);
    }

    #[inline]
    pub(super) fn on_message(&mut self, len: usize) {
        self.streak += 1;
        if len > super::STAMP + SHORT_FRAME {
            self.wanted = (self.wanted - 1).max(self.least);
        } else if self.streak > self.wanted {
            self.wanted = self.most;
        }
    }

    #[inline]
    pub(super) fn on_empty(&mut self) {
        self.streak = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_messages_leave_one_for_each_peer_and_a_spare_until_a_burst_of_short_ones() {
        let mut quota = Quota::new(64);
        (0..3).for_each(|_| quota.on_new_peer());
        (0..100).for_each(|_| quota.on_message(100_000));
        quota.on_empty();
        assert_eq!(quota.withheld(), 60);
        quota.on_new_peer();
        (0..5).for_each(|_| quota.on_message(8));
        assert_eq!(quota.withheld(), 59);
        quota.on_message(8);
        assert_eq!(quota.withheld(), 0);
    }
}
