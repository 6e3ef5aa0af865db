//! Reductions and scans. Short data goes whole along the walk. Long data is halved in each round, and then
//! gathered again, as in Rolf Rabenseifner's "Optimization of collective reduction operations" (2004).
//! Both ways fold in the order of the walk's tree, so they give the same bits.

use std::ops::Range;

use super::schedule::{Area, Meet, Merge, Planner, Schedule, fold, pass};
use super::walk::{Leg, Turn};
use crate::Rank;

/// Halving pays once doubling would move more than this.
const MOST_DOUBLED: usize = 64 << 10;

impl Planner {
    pub(super) fn is_long(&self, len: usize) -> bool {
        len.saturating_mul((self.walk.height + self.walk.dimensions) as usize) > MOST_DOUBLED
    }

    /// Reduces `len` bytes in elements of `size`, for `root` or with `None` for every rank.
    #[inline]
    pub fn reduce(mut self, root: Option<Rank>, len: usize, size: usize) -> Schedule {
        let (all, is_long) = (Area::Data.at(0..len), self.is_long(len));
        if is_long {
            self.flatten();
        }
        let walk = self.walk;
        for leg in walk.ups() {
            self.leg(&leg, fold(&leg, pass(all, leg.is_lower(), !leg.is_lower())));
        }
        if is_long {
            self.halve_and_gather(root, len, size);
        } else {
            for leg in walk.rounds() {
                let (gives, takes) = self.toward(root, &leg);
                self.leg(&leg, fold(&leg, pass(all, gives, takes)));
            }
        }
        for leg in walk.downs() {
            let (gives, takes) = self.toward(root, &leg);
            self.leg(&leg, pass(all, gives, takes));
        }
        self.finish()
    }

    /// Whether we give and whether we take in `leg`, for data that is on its way to `root`, or to every rank.
    #[inline]
    pub(super) fn toward(&self, root: Option<Rank>, leg: &Leg) -> (bool, bool) {
        match (leg.turn, root) {
            (Turn::Up, _) => (leg.is_lower(), !leg.is_lower()),
            (Turn::Round(_), None) => (true, true),
            (Turn::Round(round), Some(root)) => {
                let first =
                    (self.walk.team_of(self.walk.place) ^ self.walk.team_of(root)).trailing_zeros();
                (first == round, first > round)
            }
            (Turn::Down, Some(root)) if !leg.lower().contains(&root) => (false, false),
            (Turn::Down, _) => (!leg.is_lower(), leg.is_lower()),
        }
    }

    fn halve_and_gather(&mut self, root: Option<Rank>, len: usize, size: usize) {
        let (walk, mut kept, mut halves) = (self.walk, 0..len, Vec::new());
        for leg in walk.rounds() {
            let middle = kept.start + kept.len() / size / 2 * size;
            let given;
            (kept, given) = halves_of(kept, middle, &leg);
            let (ours, theirs) = (Area::Data.at(kept.clone()), Area::Data.at(given));
            self.leg(&leg, fold(&leg, Meet { give: theirs, take: ours, ..Meet::default() }));
            halves.push((leg.partner, ours, theirs));
        }
        let from_root = root.map(|root| walk.team_of(walk.place) ^ walk.team_of(root));
        for (round, (partner, ours, theirs)) in halves.into_iter().enumerate().rev() {
            let [gives, takes] = [1, 0].map(|it| from_root.is_none_or(|bits| bits >> round == it));
            let (give, take) = (ours.only_if(gives), theirs.only_if(takes));
            self.meet(Meet { partner, give, take, ..Meet::default() });
        }
    }

    /// Leaves in `Out` the reduction of the ranks below this one, and of its own contribution if the scan `is_inclusive`.
    /// `Out` starts with that contribution, and the first rank of an exclusive scan does not touch it.
    pub fn scan(mut self, len: usize, is_inclusive: bool) -> Schedule {
        // With teams, the order of the folds would depend on where the ranks run.
        self.flatten();
        let (walk, out, landing) = (self.walk, Area::Out.at(0..len), Area::Scratch.at(0..len));
        let (total, before) = (Area::Data.at(0..len), Area::Data.at(len..2 * len));
        let below =
            |has_any| if has_any { Merge::Fold { is_ours_first: false } } else { Merge::Replace };
        let (mut has_out, mut has_before) = (is_inclusive, false);
        self.input(0..len, 0);
        for leg in walk.ups().chain(walk.rounds()) {
            // Only the higher partner needs the other's total in the last round.
            let is_last = leg.ours.len() + leg.theirs.len() == walk.size as usize;
            let is_mutual = leg.turn != Turn::Up && !is_last;
            let give = total.only_if(is_mutual || leg.is_lower());
            let take = landing.only_if(is_mutual || !leg.is_lower());
            self.leg(&leg, Meet { give, take, ..Meet::default() });
            if !leg.is_lower() {
                let (prefix, has_any) = match leg.turn {
                    Turn::Up => (out, &mut has_out),
                    _ => (before, &mut has_before),
                };
                self.local(landing, prefix, below(std::mem::replace(has_any, true)));
            }
            let merge = Merge::Fold { is_ours_first: leg.is_lower() };
            self.local(take.only_if(!is_last), total, merge);
        }
        for leg in walk.downs() {
            has_before = leg.lower().start > 0;
            self.leg(
                &leg,
                pass(before, has_before && !leg.is_lower(), has_before && leg.is_lower()),
            );
        }
        self.local(before.only_if(has_before), out, below(has_out));
        self.finish()
    }
}

/// The half of `whole` that we keep in `leg`, and the one that the partner does.
pub(super) fn halves_of(
    whole: Range<usize>,
    middle: usize,
    leg: &Leg,
) -> (Range<usize>, Range<usize>) {
    let (low, high) = (whole.start..middle, middle..whole.end);
    if leg.is_lower() { (low, high) } else { (high, low) }
}
