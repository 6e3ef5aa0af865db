//! Alltoall. Short blocks follow the walk, and are passed on in each round. Others go straight to their rank,
//! several at once.

use std::ops::Range;

use super::blocks::{Seating, blocks};
use super::schedule::{Area, INLINE, Local, Meet, Merge, Planner, Schedule, Span, Step};
use super::walk::{Leg, Turn, Walk};
use crate::Rank;

/// Above this, passing a block on costs more than the messages that it saves.
const LONGEST_RELAYED: usize = 256;
/// A leader holds the blocks of its whole team, unless they are more than this.
const MOST_FOR_A_TEAM: usize = 256 << 10;
/// How many partners a rank meets at once, as far as their blocks fit into so much scratch.
const MOST_AT_ONCE: usize = 8;
const MOST_SCRATCH: usize = 8 << 20;

/// Whether an alltoall of blocks of `len` bytes among so many `ranks` is [relayed](Planner::relayed_alltoall).
#[inline]
pub fn is_relayed(len: usize, ranks: usize) -> bool {
    len <= LONGEST_RELAYED && ranks > 3
}

impl Planner {
    /// Leaves the result in `Out`. `Data` has a row for each seat that this rank still keeps, and in each
    /// row a block from each place that it stands for.
    pub fn relayed_alltoall(mut self, len: usize) -> Schedule {
        if (len * self.walk.size as usize) << self.walk.height > MOST_FOR_A_TEAM {
            self.flatten();
        }
        let (walk, mut seating) = (self.walk, Seating::new(self.walk));
        let (mut held, full_row) = (0..walk.size as usize, len * walk.size as usize);
        seating.seat_inputs(&mut self, len);
        for leg in walk.legs() {
            let rows = |seats: Range<usize>, row| {
                blocks(seats.start - held.start..seats.end - held.start, row)
            };
            let row = leg.ours.len() * len;
            match (leg.turn, leg.is_lower()) {
                (Turn::Up, true) => {
                    self.leg(&leg, Meet { give: rows(held.clone(), row), ..Meet::default() })
                }
                (Turn::Up, false) => {
                    self.relay(&leg, Span::default(), rows(held.clone(), row), row)
                }
                (Turn::Round(_), _) => {
                    let [kept, given] = seating.halve(&leg);
                    self.relay(&leg, rows(given, row), rows(kept.clone(), row), row);
                    held = kept;
                }
                (Turn::Down, true) => {
                    held = seating.seats(leg.lower());
                    self.leg(
                        &leg,
                        Meet { take: blocks(0..held.len(), full_row), ..Meet::default() },
                    );
                }
                (Turn::Down, false) => {
                    let give = rows(seating.seats(leg.lower()), full_row);
                    self.leg(&leg, Meet { give, ..Meet::default() });
                }
            }
        }
        let own = seating.seats(walk.place..walk.place + 1).start - held.start;
        self.local(blocks(own..own + 1, full_row), Area::Out.at(0..full_row), Merge::Replace);
        self.finish()
    }

    /// Takes the partner's rows for the seats of the rows that we have `kept`, and joins each to ours of `row` bytes.
    fn relay(&mut self, leg: &Leg, give: Span, kept: Span, row: usize) {
        let (rows, other_row) = (kept.len() / row.max(1), row / leg.ours.len() * leg.theirs.len());
        let take = Area::Scratch.at(0..rows * other_row);
        let ours = Area::Scratch.at(take.end..take.end + kept.len());
        self.leg(leg, Meet { give, take, ..Meet::default() });
        self.local(kept, ours, Merge::Replace);
        let mut halves = [(ours, row), (take, other_row)];
        halves.rotate_left(usize::from(!leg.is_lower()));
        for ((from, row), start) in halves.into_iter().zip([0, halves[0].1]) {
            let (to, stride) = (Area::Data.at(start..ours.end), halves[0].1 + halves[1].1);
            self.spread(Local { from, to, row, stride, merge: Merge::Replace });
        }
    }

    /// Swaps blocks of `len` bytes within `Data`.
    #[inline]
    pub fn alltoall(self, len: usize) -> Schedule {
        let block = |place| blocks(place as usize..place as usize + 1, len);
        self.exchange_directly(|place| [block(place); 2], Some(len))
    }

    /// Sends from `Data`, and receives into `Out`. Each side's block for a place runs from its entry to the next.
    pub fn uneven_alltoall(mut self, sent: &[usize], expected: &[usize]) -> Schedule {
        let spans = |place: Rank| {
            let block = |starts: &[usize]| starts[place as usize]..starts[place as usize + 1];
            [Area::Data.at(block(sent)), Area::Out.at(block(expected))]
        };
        self.input(0..sent[self.walk.size as usize], 0);
        self.exchange_directly(spans, None)
    }

    /// `spans` gives what goes to a place and what comes from it. The partners of the walk are served there.
    /// The blocks of an even alltoall have the length `in_place`.
    #[inline]
    fn exchange_directly(
        mut self,
        spans: impl Fn(Rank) -> [Span; 2],
        in_place: Option<usize>,
    ) -> Schedule {
        let walk = self.walk;
        let meet = |partner| {
            let [give, take] = spans(partner);
            Meet { partner, give, take, ..Meet::default() }
        };
        walk.ups().for_each(|leg| self.leg(&leg, meet(leg.partner)));
        walk.rounds().for_each(|leg| self.leg(&leg, meet(leg.partner)));
        if in_place.is_none() && walk.is_leader() {
            self.push(Step::Audit);
        }
        walk.downs().for_each(|leg| self.leg(&leg, Meet::default()));
        if in_place.is_none() {
            let Meet { give, take, .. } = meet(walk.place);
            self.local(give, take, Merge::Replace);
        }
        if walk.size > 2 {
            let at_once = in_place.map_or(MOST_AT_ONCE, |len| MOST_SCRATCH / len.max(1));
            self.meet_the_rest(meet, at_once.clamp(1, MOST_AT_ONCE));
        }
        self.finish()
    }

    fn meet_the_rest(&mut self, meet: impl Fn(Rank) -> Meet, at_once: usize) {
        let (Walk { place, size, .. }, met) = (self.walk, Vec::from_iter(self.walk.partners()));
        for first in (0..size).step_by(at_once) {
            // In each turn, the places of every pair have the same sum.
            let turns = first..size.min(first + at_once as Rank);
            let partners = turns.map(|turn| (turn + size - place) % size);
            let meets = partners.filter(|other| *other != place && !met.contains(other)).map(&meet);
            self.meet_at_once(meets.filter(|meet| !(meet.give.is_empty() && meet.take.is_empty())));
        }
    }

    fn meet_at_once(&mut self, meets: impl Iterator<Item = Meet>) {
        let (mut meets, mut landed) = (meets.peekable(), Vec::<(Span, Span)>::new());
        while let Some(mut meet) = meets.next() {
            if meet.give == meet.take && meet.take.len() > INLINE {
                let start = landed.last().map_or(0, |(landing, _)| landing.end);
                meet.take = Area::Scratch.at(start..start + meet.give.len());
                landed.push((meet.take, meet.give));
            }
            self.push(Step::Meet(Meet { joins_next: meets.peek().is_some(), ..meet }));
        }
        landed.into_iter().for_each(|(landing, block)| self.local(landing, block, Merge::Replace));
    }
}
