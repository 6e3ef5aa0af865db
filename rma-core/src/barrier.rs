//! The dissemination barrier: in round `k` a rank signals the one `2^k` above it, and waits for
//! the one `2^k` below.

use crate::Rank;

#[derive(Clone, Copy)]
pub struct Barrier {
    rank: Rank,
    size: Rank,
    /// Rounds whose signal has been given out.
    sent: u32,
    /// A bit for each round whose signal has come.
    heard: u64,
}

impl Barrier {
    pub fn new(rank: Rank, size: Rank) -> Self {
        Self { rank, size, sent: 0, heard: 0 }
    }

    pub fn rounds(&self) -> u32 {
        u64::from(self.size).next_power_of_two().trailing_zeros()
    }

    /// The rank that we signal in `round`.
    pub fn target(&self, round: u32) -> Rank {
        ((u64::from(self.rank) + (1 << round)) % u64::from(self.size)) as Rank
    }

    /// The rank that signals us in `round`.
    pub fn source(&self, round: u32) -> Rank {
        ((u64::from(self.rank) + u64::from(self.size) - (1 << round)) % u64::from(self.size))
            as Rank
    }

    /// The next signal that may go out, once this rank has entered.
    pub fn next_signal(&mut self) -> Option<(Rank, u32)> {
        let round = self.sent;
        (round < self.rounds() && self.heard.trailing_ones() >= round).then(|| {
            self.sent += 1;
            (self.target(round), round)
        })
    }

    /// Records a signal. Returns false if `from` had no business sending it.
    pub fn on_signal(&mut self, from: Rank, round: u64) -> bool {
        let expected = round < self.rounds().into() && self.source(round as u32) == from;
        if expected {
            self.heard |= 1 << round;
        }
        expected
    }

    pub fn is_done(&self) -> bool {
        self.sent == self.rounds() && self.heard.trailing_ones() == self.rounds()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(ranks: &mut [Barrier], entered: usize) -> usize {
        let mut signals = 0;
        while let Some((from, (to, round))) =
            (0..entered).find_map(|r| Some((r, ranks[r].next_signal()?)))
        {
            assert!(ranks[to as usize].on_signal(from as Rank, round.into()));
            signals += 1;
        }
        signals
    }

    #[test]
    fn nobody_passes_until_the_last_rank_enters_and_then_all_do() {
        for size in 1..40 {
            let mut ranks: Vec<_> = (0..size).map(|rank| Barrier::new(rank, size)).collect();
            let early = run(&mut ranks, size as usize - 1);
            assert!(size == 1 || !ranks.iter().any(Barrier::is_done));
            let late = run(&mut ranks, size as usize);
            assert!(ranks.iter().all(Barrier::is_done));
            assert_eq!(early + late, (size * ranks[0].rounds()) as usize);
        }
    }

    #[test]
    fn a_signal_from_the_wrong_rank_or_round_is_refused() {
        let mut barrier = Barrier::new(0, 4);
        assert!(!barrier.on_signal(1, 0));
        assert!(!barrier.on_signal(3, 64));
        assert!(barrier.on_signal(3, 0));
    }
}
