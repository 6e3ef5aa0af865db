//! How many receives to keep posted.
//!
//! A provider fills them in turn, so with many, each long message lands in memory that has left the
//! cache. With few, a burst makes it stop and start.
//!
//! A peer that stalls in the middle of a message holds one, perhaps for good, and nothing says which.
//! So there is one for each peer, and a receive stops counting once a later one has completed.

use std::collections::VecDeque;

use rma_core::transport::SHORT_FRAME;

/// Those beyond one for each peer.
const SPARE: usize = 1;
/// Enough for a burst of short messages.
const BURST: usize = 64;

pub(super) struct Quota {
    /// What the provider can take, and what it has.
    most: usize,
    held: usize,
    /// Receives are numbered as they are posted. Those from `fresh` to `next` have not been overtaken.
    fresh: u64,
    next: u64,
    /// How many the traffic calls for.
    wanted: usize,
    peers: usize,
    /// For each lost peer that may hold a receive that still counts: `next`, as it was at the loss.
    lost: VecDeque<u64>,
    /// Messages since the queue was last found empty.
    streak: usize,
}

impl Quota {
    pub(super) fn new(most: usize) -> Self {
        let (wanted, lost) = (BURST.min(most), VecDeque::new());
        Self { most, held: 0, fresh: 0, next: 0, wanted, peers: 0, lost, streak: 0 }
    }

    /// How many should be posted and not overtaken.
    #[inline]
    pub(super) fn target(&self) -> usize {
        self.wanted.max(self.peers + SPARE) + self.lost.len()
    }

    #[inline]
    pub(super) fn is_short(&self) -> bool {
        self.next - self.fresh < self.target() as u64 && self.held < self.most
    }

    /// Gives the number of a receive that the provider has taken.
    #[inline]
    pub(super) fn on_posted(&mut self) -> u64 {
        self.held += 1;
        self.next += 1;
        self.next - 1
    }

    #[inline]
    pub(super) fn on_returned(&mut self, number: u64) {
        self.held -= 1;
        self.fresh = self.fresh.max(number + 1);
        while self.lost.pop_front_if(|next| *next <= self.fresh).is_some() {}
    }

    pub(super) fn on_joined(&mut self) {
        self.peers += 1;
    }

    pub(super) fn on_parted(&mut self, may_hold_one: bool) {
        self.peers -= 1;
        self.lost.extend(may_hold_one.then_some(self.next));
    }

    #[inline]
    pub(super) fn on_message(&mut self, len: usize) {
        self.streak += 1;
        if len > super::STAMP + SHORT_FRAME {
            self.wanted = self.wanted.saturating_sub(1);
        } else if self.streak > self.target() {
            self.wanted = BURST;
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

    /// A provider that gives each message the oldest receive.
    struct Provider(Quota, VecDeque<u64>);

    impl Provider {
        fn new() -> Self {
            Self(Quota::new(usize::MAX), VecDeque::new())
        }

        fn start_message(&mut self) -> u64 {
            while self.0.is_short() {
                self.1.push_back(self.0.on_posted());
            }
            self.1.pop_front().expect("the endpoint is deaf")
        }

        fn deliver(&mut self, len: usize) {
            let number = self.start_message();
            self.0.on_returned(number);
            self.0.on_message(len);
        }
    }

    #[test]
    fn long_messages_leave_one_for_each_peer_and_a_spare_until_a_burst_of_short_ones() {
        let mut quota = Quota::new(64);
        (0..3).for_each(|_| quota.on_joined());
        (0..100).for_each(|_| quota.on_message(100_000));
        quota.on_empty();
        assert_eq!(quota.target(), 4);
        quota.on_joined();
        (0..5).for_each(|_| quota.on_message(8));
        assert_eq!(quota.target(), 5);
        quota.on_message(8);
        assert_eq!(quota.target(), 64);
    }

    #[test]
    fn a_receive_is_left_however_many_peers_stall_in_a_message_or_are_lost_in_one() {
        for (at_once, len) in [(1, 8), (1, 100_000), (300, 8), (300, 100_000)] {
            let mut provider = Provider::new();
            provider.0.on_joined();
            for _ in 0..100 {
                (0..at_once).for_each(|_| provider.0.on_joined());
                let slow = provider.start_message();
                (0..at_once).for_each(|_| _ = provider.start_message());
                (0..at_once).for_each(|_| provider.0.on_parted(true));
                provider.0.on_returned(slow);
                provider.deliver(len);
            }
        }
    }

    #[test]
    fn peers_that_have_gone_leave_no_more_receives_than_they_hold() {
        let mut provider = Provider::new();
        for _ in 0..10_000 {
            provider.0.on_joined();
            (0..2).for_each(|_| provider.deliver(8));
            provider.0.on_parted(true);
            assert!(provider.0.held <= 2 * BURST + 2);
        }
        (0..4 * BURST).for_each(|_| provider.deliver(8));
        assert!(provider.0.held <= BURST);
    }
}
