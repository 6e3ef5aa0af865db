//! Broadcast: a binomial tree for short data, and for long data a pipeline over the leaders' hypercube.
//!
//! The pipeline is that of Bin Jia, "Process cooperation in multiple message broadcast" (2009). With `k` dimensions
//! and `s` segments it takes `s + k - 1` rounds, in each of which a leader gives and takes one segment at most.

use super::schedule::{Area, Meet, Planner, Schedule, Span, pass};
use super::walk::Leg;
use crate::Rank;

/// A shorter segment would spend more time on its header than the pipeline saves.
const SEGMENT: usize = 128 << 10;
const MOST_SEGMENTS: usize = 64;

impl Planner {
    #[inline]
    pub fn broadcast(mut self, root: Rank, len: usize) -> Schedule {
        let (walk, all) = (self.walk, Area::Data.at(0..len));
        for leg in walk.ups() {
            let has_root = leg.lower().contains(&root);
            self.leg(&leg, pass(all, has_root && leg.is_lower(), has_root && !leg.is_lower()));
        }
        if walk.dimensions > 1 && len >= 2 * SEGMENT {
            self.pipeline(root, len);
        } else {
            for leg in walk.rounds() {
                self.leg(&leg, pass(all, leg.ours.contains(&root), leg.theirs.contains(&root)));
            }
        }
        for leg in walk.downs() {
            let lacks = !leg.lower().contains(&root);
            self.leg(&leg, pass(all, lacks && !leg.is_lower(), lacks && leg.is_lower()));
        }
        self.finish()
    }

    fn pipeline(&mut self, root: Rank, len: usize) {
        let (walk, segments) = (self.walk, (len / SEGMENT).min(MOST_SEGMENTS));
        let start =
            |number| if number < segments { len / segments / 64 * 64 * number } else { len };
        let given = |place, round| {
            let node = walk.team_of(place) ^ walk.team_of(root);
            let number = segment(node, walk.dimensions, round).map(|it| it.min(segments - 1));
            let is_for_root = node == 1 << (round % walk.dimensions);
            number
                .map_or(Span::default(), |it| Area::Data.at(start(it)..start(it + 1)))
                .only_if(!is_for_root)
        };
        let legs: Vec<Leg> = walk.rounds().collect();
        for (round, leg) in (0..walk.dimensions + segments as u32 - 1).zip(legs.iter().cycle()) {
            let (give, take) = (given(walk.place, round), given(leg.partner, round));
            let meet = Meet { partner: leg.partner, give, take, ..Meet::default() };
            if round < walk.dimensions { self.leg(leg, meet) } else { self.meet(meet) }
        }
    }
}

/// The segment that `node` of the hypercube gives in `round`, where the root is node 0.
fn segment(node: Rank, dimensions: u32, round: u32) -> Option<usize> {
    let bit = round % dimensions;
    let is_set = |distance: &u32| node >> ((bit + distance) % dimensions) & 1 == 1;
    let lead = (0..dimensions).find(is_set).unwrap_or(dimensions);
    (round + lead).checked_sub(dimensions).map(|number| number as usize)
}
