//! A lane is a further set of queues, from which a rank starts one-sided operations.
//!
//! Its targets see it as a *remote lane*: a separate peer, whose number has the lane in the bits above the rank.

use crate::Rank;

/// Lane zero is the endpoint itself.
pub const MOST_LANES: usize = 128;
const RANK_BITS: u32 = 24;
pub const MOST_RANKS: Rank = 1 << RANK_BITS;

pub fn remote_lane(rank: Rank, lane: usize) -> Rank {
    (lane as Rank) << RANK_BITS | rank
}

#[inline(always)]
pub fn is_remote_lane(peer: Rank) -> bool {
    peer >= MOST_RANKS
}

#[inline(always)]
pub fn rank_of(peer: Rank) -> Rank {
    peer % MOST_RANKS
}

pub fn number_of(peer: Rank) -> usize {
    (peer >> RANK_BITS) as usize
}

/// Whether `peer` is a rank of a job of `size`, or a lane of one.
pub fn is_member(peer: Rank, size: Rank) -> bool {
    rank_of(peer) < size && number_of(peer) < MOST_LANES
}
