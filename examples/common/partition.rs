//! Splits an array among ranks.

use std::ops::Range;

/// Gives each rank in turn a run of equal length, so the last runs may be short or empty.
#[derive(Clone, Copy)]
pub struct Partition {
    len: usize,
    per_rank: usize,
}

impl Partition {
    pub fn new(len: usize, ranks: usize) -> Self {
        Self { len, per_rank: len.div_ceil(ranks) }
    }

    /// The indices that `rank` owns.
    pub fn range(self, rank: usize) -> Range<usize> {
        let start = |rank: usize| (rank * self.per_rank).min(self.len);
        start(rank)..start(rank + 1)
    }

    /// The rank that owns `index`, and its offset there.
    pub fn locate(self, index: usize) -> (usize, usize) {
        (index / self.per_rank, index % self.per_rank)
    }
}
