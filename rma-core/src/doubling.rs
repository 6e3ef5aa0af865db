//! Recursive doubling: who meets whom in a collective, and whose contributions each has by then.
//!
//! The meetings depend on nothing but the number of ranks. So ranks that disagree on what they are
//! doing still meet, and find that out; and so does word of a failure reach all.
//!
//! With `2^k + r` ranks, the first `2r` pair up. The odd one of each pair stands for both in the `k`
//! rounds, and then hands the result back.

use std::ops::Range;

use crate::Rank;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Meeting {
    pub partner: Rank,
    /// The ranks whose contributions we give, and those that we take. Either may be empty.
    pub given: Range<Rank>,
    pub taken: Range<Rank>,
}

/// The meetings of `rank`, in order.
pub fn meetings(rank: Rank, size: Rank) -> impl Iterator<Item = Meeting> + Send {
    let (rounds, pairs) = (size.ilog2(), size - (1 << size.ilog2()));
    let (is_paired, is_idle) = (rank < 2 * pairs, rank < 2 * pairs && rank.is_multiple_of(2));
    let place = if is_paired { rank / 2 } else { rank - pairs };
    let first_rank = move |place: Rank| place + place.min(pairs);
    let group = move |place: Rank, round: u32| {
        first_rank(place >> round << round)..first_rank(((place >> round) + 1) << round)
    };
    let in_pair = move |ranks: Range<Rank>, gives: bool| {
        let (given, taken) = if gives { (ranks, 0..0) } else { (0..0, ranks) };
        is_paired.then_some(Meeting { partner: rank ^ 1, given, taken })
    };
    let doubling = (0..if is_idle { 0 } else { rounds }).map(move |round| {
        let other = place ^ 1 << round;
        let partner = first_rank(other + 1) - 1;
        Meeting { partner, given: group(place, round), taken: group(other, round) }
    });
    let even = rank & !1;
    in_pair(even..even + 1, is_idle).into_iter().chain(doubling).chain(in_pair(0..size, !is_idle))
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn partners_agree_and_every_rank_ends_with_each_contribution_once() {
        for size in 1..70 {
            let mut left: Vec<VecDeque<_>> =
                (0..size).map(|r| meetings(r, size).collect()).collect();
            assert!(left.iter().all(|meetings| meetings.len() as u32 <= size.ilog2() + 2));
            let mut held: Vec<_> = (0..size).map(|rank| rank..rank + 1).collect();
            let partner = |left: &[VecDeque<Meeting>], rank: usize| {
                left[rank].front().map(|meeting| meeting.partner as usize)
            };
            while let Some(pair) = (0..size as usize).find_map(|a| {
                partner(&left, a).filter(|&b| partner(&left, b) == Some(a)).map(|b| [a, b])
            }) {
                let [a, b] = pair.map(|rank| left[rank].pop_front().unwrap());
                assert_eq!((&a.given, &a.taken), (&b.taken, &b.given));
                for (rank, Meeting { given, taken, .. }) in pair.into_iter().zip([a, b]) {
                    let ours = held[rank].clone();
                    assert!(given.is_empty() || given == ours);
                    held[rank] = match () {
                        _ if taken.is_empty() => ours,
                        _ if taken == (0..size) => taken,
                        _ if taken.end == ours.start => taken.start..ours.end,
                        _ if taken.start == ours.end => ours.start..taken.end,
                        _ => panic!("{taken:?} is not beside {ours:?}"),
                    };
                }
            }
            assert!(
                left.iter().all(VecDeque::is_empty) && held.iter().all(|all| *all == (0..size))
            );
        }
    }
}
