//! The walk: who meets whom in every collective, and which ranks each stands for by then.
//!
//! The walk depends on nothing but the group. So ranks that disagree on what they are doing still meet,
//! and find that out. News of a failure reaches every rank in the same way.
//!
//! The ranks are the leaves of one tree, which fixes the order of every reduction. With `2^k + r` ranks, the
//! first `2r` pair up, and that leaves `2^k` *corners*. The lowest levels of the tree are walked up and later
//! down, with the last rank of each subtree standing for it. That leaves one *leader* for each *team*, and the
//! leaders do the other levels by recursive doubling. A team is about as large as a host.

use std::ops::Range;

use crate::Rank;
use crate::group::Group;

/// One meeting of a walk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Leg {
    pub(super) turn: Turn,
    pub(super) partner: Rank,
    /// The places that we stand for, and those beside them that the partner does.
    pub(super) ours: Range<Rank>,
    pub(super) theirs: Range<Rank>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    /// The higher of the two comes to stand for both.
    Up,
    /// Two leaders meet, whose teams differ in this bit.
    Round(u32),
    /// The two that met on the way up meet again.
    Down,
}

impl Leg {
    #[inline]
    pub(super) fn is_lower(&self) -> bool {
        self.ours.start < self.theirs.start
    }

    /// The places that the lower of the two stands for.
    pub(super) fn lower(&self) -> Range<Rank> {
        if self.is_lower() { self.ours.clone() } else { self.theirs.clone() }
    }
}

/// The walk of one rank.
#[derive(Clone, Copy)]
pub(super) struct Walk {
    pub(super) place: Rank,
    pub(super) size: Rank,
    pairs: Rank,
    /// A team has `2^height` corners, and there are `2^dimensions` teams.
    pub(super) height: u32,
    pub(super) dimensions: u32,
    /// The legs on the way up, and the rounds, which only a leader has.
    ups: u32,
    rounds: u32,
}

impl Walk {
    /// The walk that every collective of `group` takes.
    #[inline]
    pub(super) fn of(group: &Group) -> Self {
        let levels = group.size.checked_ilog2().unwrap_or(0);
        let across = group.hosts.next_power_of_two().ilog2();
        let height = if group.hosts > 1 { levels.saturating_sub(across) } else { 0 };
        Self::new(group.place, group.size, height)
    }

    /// The same tree, with no team larger than a corner.
    pub(super) fn flat(self) -> Self {
        Self::new(self.place, self.size, 0)
    }

    #[inline]
    fn new(place: Rank, size: Rank, height: u32) -> Self {
        let levels = size.checked_ilog2().unwrap_or(0);
        let (pairs, dimensions) = (size.saturating_sub(1 << levels), levels - height);
        let new = Self { place, size, pairs, height, dimensions, ups: 1, rounds: 0 };
        if new.is_paired() && place.is_multiple_of(2) {
            return new;
        }
        let led = new.corner(place).trailing_ones();
        let ups = u32::from(new.is_paired()) + height.min(led + 1);
        Self { ups, rounds: if led >= height { dimensions } else { 0 }, ..new }
    }

    #[inline(always)]
    fn is_paired(self) -> bool {
        self.place < 2 * self.pairs
    }

    #[inline(always)]
    fn corner(self, place: Rank) -> Rank {
        place - place.div_ceil(2).min(self.pairs)
    }

    #[inline(always)]
    fn first_place(self, corner: Rank) -> Rank {
        corner + corner.min(self.pairs)
    }

    /// The places of the subtree with `2^level` corners that has `corner`.
    #[inline(always)]
    fn subtree(self, corner: Rank, level: u32) -> Range<Rank> {
        let first = corner >> level << level;
        self.first_place(first)..self.first_place(first + (1 << level))
    }

    #[inline]
    pub(super) fn team_of(self, place: Rank) -> Rank {
        self.corner(place) >> self.height
    }

    pub(super) fn team(self, team: Rank) -> Range<Rank> {
        self.subtree(team << self.height, self.height)
    }

    pub(super) fn is_leader(self) -> bool {
        self.team(self.team_of(self.place)).end == self.place + 1
    }

    #[inline(always)]
    pub(super) fn count(self) -> u32 {
        2 * self.ups + self.rounds
    }

    /// The leg with this `number`, which must be below the [count](Self::count).
    #[inline(always)]
    pub(super) fn leg(self, number: u32) -> Leg {
        let below = |climbed: u32| climbed.checked_sub(self.is_paired().into());
        let (turn, level) = match number.checked_sub(self.ups) {
            None => (Turn::Up, below(number)),
            Some(round) if round < self.rounds => (Turn::Round(round), Some(self.height + round)),
            Some(_) => (Turn::Down, below(self.count() - 1 - number)),
        };
        let (place, corner) = (self.place, self.corner(self.place));
        let Some(level) = level else {
            let partner = place ^ 1;
            return Leg { turn, partner, ours: place..place + 1, theirs: partner..partner + 1 };
        };
        let other = corner ^ 1 << level;
        let (ours, theirs) = (self.subtree(corner, level), self.subtree(other, level));
        Leg { turn, partner: self.first_place(other + 1) - 1, ours, theirs }
    }

    #[inline(always)]
    pub(super) fn legs(self) -> impl Iterator<Item = Leg> {
        self.some_legs(0..self.count())
    }

    #[inline(always)]
    pub(super) fn ups(self) -> impl Iterator<Item = Leg> {
        self.some_legs(0..self.ups)
    }

    #[inline(always)]
    pub(super) fn rounds(self) -> impl Iterator<Item = Leg> {
        self.some_legs(self.ups..self.ups + self.rounds)
    }

    #[inline(always)]
    pub(super) fn downs(self) -> impl Iterator<Item = Leg> {
        self.some_legs(self.ups + self.rounds..self.count())
    }

    #[inline(always)]
    fn some_legs(self, numbers: Range<u32>) -> impl Iterator<Item = Leg> {
        numbers.map(
            #[inline(always)]
            move |number| self.leg(number),
        )
    }

    pub(super) fn partners(self) -> impl Iterator<Item = Rank> {
        self.ups().chain(self.rounds()).map(|leg| leg.partner)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn partners_agree_and_every_rank_hears_of_each_other_once() {
        for (size, height) in
            (1..70u32).flat_map(|size| (0..=size.ilog2()).map(move |it| (size, it)))
        {
            let legs = |place| Walk::new(place, size, height).legs().collect();
            let mut left: Vec<VecDeque<_>> = (0..size).map(legs).collect();
            let mut heard: Vec<_> = (0..size).map(|place| place..place + 1).collect();
            let partner = |left: &[VecDeque<Leg>], place: usize| {
                left[place].front().map(|leg| leg.partner as usize)
            };
            while let Some([a, b]) = (0..size as usize).find_map(|a| {
                partner(&left, a).filter(|&b| a < b && partner(&left, b) == Some(a)).map(|b| [a, b])
            }) {
                let [low, high] = [a, b].map(|place| left[place].pop_front().unwrap());
                assert_eq!(
                    (low.turn, &low.ours, &low.theirs),
                    (high.turn, &high.theirs, &high.ours)
                );
                if low.turn != Turn::Down {
                    assert_eq!((&heard[a], &heard[b]), (&low.ours, &high.ours));
                    assert_eq!(low.ours.end, high.ours.start);
                    heard[b] = low.ours.start..high.ours.end;
                }
                if low.turn != Turn::Up {
                    heard[a] = heard[b].clone();
                }
            }
            assert!(left.iter().all(VecDeque::is_empty));
            assert!(heard.iter().all(|all| *all == (0..size)));
        }
    }
}
