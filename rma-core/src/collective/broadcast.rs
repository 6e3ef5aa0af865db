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
    pub fn broadcast(mut self, root: Rank, len: usize) -> Schedule {
        let (walk, all) = (self.walk, Area::Data.at(0..len));
        for leg in walk.ups() {
            let has_root = leg.lower().contains(&root);
            self.leg(&leg, pass(all, has_root && leg.is_lower(), has_root && !leg.is_lower()));
        }
        let segments =
            if walk.dimensions > 1 { (len / SEGMENT).clamp(1, MOST_SEGMENTS) } else { 1 };
        let from_root = |place| walk.team_of(place) ^ walk.team_of(root);
        let sent = |place, round| match segment(from_root(place), walk.dimensions, round) {
            Some(number) if from_root(place) != 1 << (round % walk.dimensions) => {
                let (number, size) = (number.min(segments - 1), len / segments / 64 * 64);
                Area::Data.at(number * size..if number + 1 < segments {
                    (number + 1) * size
                } else {
                    len
                })
            }
            _ => Span::default(),
        };
        let rounds: smallvec::SmallVec<[Leg; 4]> = walk.rounds().collect();
        for (round, leg) in (0..walk.dimensions + segments as u32 - 1).zip(rounds.iter().cycle()) {
            let (give, take) = (sent(walk.place, round), sent(leg.partner, round));
            let meet = Meet { partner: leg.partner, give, take, ..Meet::default() };
            if round < walk.dimensions { self.leg(leg, meet) } else { self.meet(meet) }
        }
        for leg in walk.downs() {
            let lacks = !leg.lower().contains(&root);
            self.leg(&leg, pass(all, lacks && !leg.is_lower(), lacks && leg.is_lower()));
        }
        self.finish()
    }
}

/// The segment that `node` of the hypercube gives in `round`, where the root is node 0.
fn segment(node: Rank, dimensions: u32, round: u32) -> Option<usize> {
    let bit = round % dimensions;
    let is_set = |distance: &u32| node >> ((bit + distance) % dimensions) & 1 == 1;
    let lead = (0..dimensions).find(is_set).unwrap_or(dimensions);
    (round + lead).checked_sub(dimensions).map(|number| number as usize)
}
