//! The collectives in which each rank has one block: gathers, scatter and reduce-scatter.

use std::ops::Range;

use super::reductions::halves_of;
use super::schedule::{Area, Meet, Merge, Planner, Schedule, Span, fold, pass};
use super::walk::{Leg, Turn, Walk};
use crate::Rank;

/// An order of the places in which what a leader keeps in each round is contiguous: by the bits of their teams,
/// lowest bit first. A *seat* is a place's number in that order.
pub(super) struct Seating {
    walk: Walk,
    /// The first seat of each team in that order, and the number of seats.
    starts: Vec<usize>,
    /// The positions in `starts` of the teams that this rank still keeps.
    kept: Range<usize>,
}

impl Seating {
    pub(super) fn new(walk: Walk) -> Self {
        let mut this = Self { walk, starts: Vec::new(), kept: 0..1 << walk.dimensions };
        let ends = this.teams().scan(0, |seats, team| {
            *seats += team.len();
            Some(*seats)
        });
        this.starts = [0].into_iter().chain(ends).collect();
        this
    }

    fn reversed(walk: Walk, number: Rank) -> Rank {
        number.reverse_bits().checked_shr(Rank::BITS - walk.dimensions).unwrap_or(0)
    }

    /// The places of each team, in order.
    fn teams(&self) -> impl Iterator<Item = Range<Rank>> + use<> {
        let walk = self.walk;
        (0..1 << walk.dimensions).map(move |position| walk.team(Self::reversed(walk, position)))
    }

    /// The seats of `places`, which are of one team.
    pub(super) fn seats(&self, places: Range<Rank>) -> Range<usize> {
        let team = self.walk.team_of(places.start);
        let first = self.starts[Self::reversed(self.walk, team) as usize]
            + (places.start - self.walk.team(team).start) as usize;
        first..first + places.len()
    }

    /// The seats that we keep in the next round, and those that the partner does.
    pub(super) fn halve(&mut self, leg: &Leg) -> [Range<usize>; 2] {
        let given;
        (self.kept, given) =
            halves_of(self.kept.clone(), self.kept.start.midpoint(self.kept.end), leg);
        [&self.kept, &given].map(|teams| self.starts[teams.start]..self.starts[teams.end])
    }

    /// Has the `planner` start with one block of `len` bytes for each place, in its seat.
    pub(super) fn seat_inputs(&self, planner: &mut Planner, len: usize) {
        for (team, seat) in self.teams().zip(&self.starts) {
            planner.input(team.start as usize * len..team.end as usize * len, seat * len);
        }
    }
}

/// The blocks of `len` bytes in `seats`.
pub(super) fn blocks(seats: Range<usize>, len: usize) -> Span {
    Area::Data.at(seats.start * len..seats.end * len)
}

impl Planner {
    /// Gathers for `root`, or with `None` for every rank. The block of a place is from `at(place)` to `at(place + 1)`.
    #[inline]
    pub fn gather(mut self, root: Option<Rank>, at: impl Fn(Rank) -> usize) -> Schedule {
        let (walk, span) =
            (self.walk, |places: Range<Rank>| Area::Data.at(at(places.start)..at(places.end)));
        self.input(0..span(walk.place..walk.place + 1).len(), at(walk.place));
        for leg in walk.legs() {
            let (gives, takes) = self.toward(root, &leg);
            let [give, take] = match leg.turn {
                Turn::Down => [span(0..walk.size); 2],
                _ => [span(leg.ours.clone()), span(leg.theirs.clone())],
            };
            let (give, take) = (give.only_if(gives), take.only_if(takes));
            self.leg(&leg, Meet { give, take, ..Meet::default() });
        }
        if root.is_some_and(|root| root != walk.place) {
            self.trim();
        }
        self.finish()
    }

    /// Leaves in `Out` this rank's block of `len` bytes, of those that `root` contributes.
    pub fn scatter(mut self, root: Rank, len: usize) -> Schedule {
        let (walk, mut seating) = (self.walk, Seating::new(self.walk));
        if walk.place == root {
            seating.seat_inputs(&mut self, len);
        }
        for leg in walk.legs() {
            let (has_root, is_lower) = (leg.lower().contains(&root), leg.is_lower());
            let meet = match leg.turn {
                Turn::Up => {
                    let all = blocks(0..walk.size as usize, len).only_if(has_root);
                    pass(all, is_lower, !is_lower)
                }
                Turn::Round(_) => {
                    let [take, give] = seating.halve(&leg).map(|seats| blocks(seats, len));
                    let give = give.only_if(leg.ours.contains(&root));
                    Meet { give, take: take.only_if(leg.theirs.contains(&root)), ..Meet::default() }
                }
                Turn::Down => pass(
                    blocks(seating.seats(leg.lower()), len).only_if(!has_root),
                    !is_lower,
                    is_lower,
                ),
            };
            self.leg(&leg, meet);
        }
        self.end_with_own_block(&seating, len)
    }

    /// Leaves in `Out` the reduction of the blocks of `len` bytes that the ranks contribute for this one.
    pub fn reduce_scatter(mut self, len: usize) -> Schedule {
        if self.is_long(len * self.walk.size as usize) {
            self.flatten();
        }
        let (walk, mut seating) = (self.walk, Seating::new(self.walk));
        seating.seat_inputs(&mut self, len);
        for leg in walk.legs() {
            let is_lower = leg.is_lower();
            let meet = match leg.turn {
                Turn::Up => {
                    fold(&leg, pass(blocks(0..walk.size as usize, len), is_lower, !is_lower))
                }
                Turn::Round(_) => {
                    let [take, give] = seating.halve(&leg).map(|seats| blocks(seats, len));
                    fold(&leg, Meet { give, take, ..Meet::default() })
                }
                Turn::Down => pass(blocks(seating.seats(leg.lower()), len), !is_lower, is_lower),
            };
            self.leg(&leg, meet);
        }
        self.end_with_own_block(&seating, len)
    }

    fn end_with_own_block(mut self, seating: &Seating, len: usize) -> Schedule {
        let ours = blocks(seating.seats(self.walk.place..self.walk.place + 1), len);
        self.local(ours, Area::Out.at(0..len), Merge::Replace);
        self.trim();
        self.finish()
    }
}
