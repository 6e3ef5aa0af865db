//! Recursive doubling: who meets whom in a collective, and whose contributions each has by then.
//!
//! The meetings depend on nothing but the number of ranks. So ranks that disagree on what they are
//! doing still meet, and find that out. News of a failure reaches every rank in the same way.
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

/// The meetings of one rank.
#[derive(Clone, Copy)]
pub struct Doubling {
    rank: Rank,
    size: Rank,
    pairs: Rank,
    count: u32,
}

enum Leg {
    Pairing,
    Round(u32),
    Return,
}

impl Doubling {
    #[inline]
    pub fn new(rank: Rank, size: Rank) -> Self {
        let rounds = size.checked_ilog2().unwrap_or(0);
        let new = Self { rank, size, pairs: size.saturating_sub(1 << rounds), count: 0 };
        Self {
            count: 2 * u32::from(new.is_paired()) + if new.is_idle() { 0 } else { rounds },
            ..new
        }
    }

    fn is_paired(self) -> bool {
        self.rank < 2 * self.pairs
    }

    fn is_idle(self) -> bool {
        self.is_paired() && self.rank.is_multiple_of(2)
    }

    /// The number that stands for `rank` in the rounds.
    fn corner(self, rank: Rank) -> Rank {
        rank - rank.div_ceil(2).min(self.pairs)
    }

    #[inline]
    pub fn count(self) -> u32 {
        self.count
    }

    fn leg(self, step: u32) -> Leg {
        match (self.is_paired(), step) {
            (false, round) => Leg::Round(round),
            (true, 0) => Leg::Pairing,
            (true, _) if step + 1 == self.count() => Leg::Return,
            (true, _) => Leg::Round(step - 1),
        }
    }

    #[inline(always)]
    fn first_rank(self, corner: Rank) -> Rank {
        corner + corner.min(self.pairs)
    }

    /// The partner at `step`, which must be below the [count](Self::count).
    #[inline(always)]
    pub fn partner(self, step: u32) -> Rank {
        match self.leg(step) {
            Leg::Round(round) => self.first_rank((self.corner(self.rank) ^ 1 << round) + 1) - 1,
            Leg::Pairing | Leg::Return => self.rank ^ 1,
        }
    }

    #[inline]
    pub fn meeting(self, step: u32) -> Meeting {
        let in_pair = |ranks: Range<Rank>, gives: bool| {
            let (given, taken) = if gives { (ranks, 0..0) } else { (0..0, ranks) };
            Meeting { partner: self.partner(step), given, taken }
        };
        match self.leg(step) {
            Leg::Pairing => in_pair(self.rank & !1..self.rank | 1, self.is_idle()),
            Leg::Return => in_pair(0..self.size, !self.is_idle()),
            Leg::Round(round) => {
                let side = |corner: Rank| {
                    self.first_rank(corner >> round << round)
                        ..self.first_rank(((corner >> round) + 1) << round)
                };
                let (ours, other) = (self.corner(self.rank), self.corner(self.rank) ^ 1 << round);
                Meeting { partner: self.partner(step), given: side(ours), taken: side(other) }
            }
        }
    }

    /// The same meeting, with only those contributions that are on their way to `root`.
    pub fn toward(self, root: Rank, step: u32) -> Meeting {
        let (gives, takes) = match self.leg(step) {
            Leg::Pairing => (true, true),
            Leg::Return => (root == self.rank & !1, root == self.rank & !1),
            Leg::Round(round) => {
                let distance = (self.corner(self.rank) ^ self.corner(root)).trailing_zeros();
                (distance == round, distance > round)
            }
        };
        let Meeting { partner, given, taken } = self.meeting(step);
        let only_if = |holds: bool, ranks: Range<Rank>| if holds { ranks } else { 0..0 };
        Meeting { partner, given: only_if(gives, given), taken: only_if(takes, taken) }
    }

    /// The ranks whose contributions pass through this one on their way to `root`.
    pub fn gathered(self, root: Rank) -> Range<Rank> {
        let taken = (0..self.count()).map(|step| self.toward(root, step).taken);
        taken.filter(|ranks| !ranks.is_empty()).fold(self.rank..self.rank + 1, |all, ranks| {
            all.start.min(ranks.start)..all.end.max(ranks.end)
        })
    }

    pub fn partners(self) -> impl Iterator<Item = Rank> {
        let distinct = self.count() - u32::from(self.is_paired());
        (0..distinct).map(move |step| self.partner(step))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Holds every meeting, and gives whose contributions each rank ends with.
    fn play(size: Rank, meeting: impl Fn(Doubling, u32) -> Meeting) -> Vec<Range<Rank>> {
        let meetings = |ours: Doubling| (0..ours.count()).map(|step| meeting(ours, step)).collect();
        let mut left: Vec<VecDeque<_>> =
            (0..size).map(|rank| meetings(Doubling::new(rank, size))).collect();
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
        assert!(left.iter().all(VecDeque::is_empty));
        held
    }

    #[test]
    fn partners_agree_and_every_rank_ends_with_each_contribution_once() {
        for size in 1..70 {
            assert!(play(size, Doubling::meeting).iter().all(|all| *all == (0..size)));
        }
    }

    #[test]
    fn any_root_gets_each_contribution_once_through_ranks_that_have_room_for_it() {
        for (size, root) in (1..30).flat_map(|size| (0..size).map(move |root| (size, root))) {
            let held = play(size, |ours, step| ours.toward(root, step));
            assert_eq!(held[root as usize], 0..size);
            assert!((0..size).map(|rank| Doubling::new(rank, size).gathered(root)).eq(held));
        }
    }
}
