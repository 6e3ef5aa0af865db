//! A set of free ranges that coalesces, and the fits that allocate from it.

mod tree;

use std::collections::BTreeSet;
use std::ops::Range;

use tree::Tree;

/// The free ranges, or *holes*. Every method except the iterators takes time logarithmic in their number.
#[derive(Clone, Default)]
pub struct Holes {
    by_place: Tree,
    /// The length and the start of each hole.
    by_len: BTreeSet<(u64, u64)>,
    total: u64,
    /// Where the last next-fit ended.
    rover: u64,
}

impl Holes {
    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        std::iter::successors(self.after(0), |hole| self.after(hole.end))
    }

    /// The holes of at least `len`.
    pub fn at_least(&self, len: u64) -> impl Iterator<Item = Range<u64>> {
        self.by_len.range((len, 0)..).map(|&(len, start)| start..start + len)
    }

    /// The first hole that ends after `at`.
    fn after(&self, at: u64) -> Option<Range<u64>> {
        self.by_place.first(at, 1)
    }

    /// The length of the largest hole.
    pub fn largest(&self) -> u64 {
        self.by_len.last().map_or(0, |&(len, _)| len)
    }

    /// Whether any part of `range` is free.
    pub fn overlaps(&self, range: Range<u64>) -> bool {
        self.after(range.start).is_some_and(|hole| hole.start < range.end)
    }

    fn link(&mut self, hole: Range<u64>) {
        if !hole.is_empty() {
            self.by_place.insert(hole.clone());
            self.by_len.insert((hole.end - hole.start, hole.start));
            self.total += hole.end - hole.start;
        }
    }

    fn unlink(&mut self, hole: &Range<u64>) {
        self.by_place.remove(hole.start);
        self.by_len.remove(&(hole.end - hole.start, hole.start));
        self.total -= hole.end - hole.start;
    }

    /// Frees `range`, which must not overlap a hole. Returns the hole that now contains it.
    pub fn insert(&mut self, mut range: Range<u64>) -> Range<u64> {
        let mut next = self.after(range.start.saturating_sub(1));
        if let Some(before) = next.take_if(|hole| hole.end == range.start) {
            self.unlink(&before);
            (range.start, next) = (before.start, self.after(before.end));
        }
        debug_assert!(next.as_ref().is_none_or(|next| next.start >= range.end), "freed twice");
        if let Some(next) = next.filter(|next| next.start == range.end) {
            self.unlink(&next);
            range.end = next.end;
        }
        self.link(range.clone());
        range
    }

    fn carve(&mut self, hole: Range<u64>, part: Range<u64>) -> u64 {
        self.unlink(&hole);
        self.link(hole.start..part.start);
        self.link(part.end..hole.end);
        part.start
    }

    fn around(&self, range: &Range<u64>) -> Option<Range<u64>> {
        self.after(range.start).filter(|hole| hole.start <= range.start && range.end <= hole.end)
    }

    pub fn contains(&self, range: Range<u64>) -> bool {
        self.around(&range).is_some()
    }

    /// Takes exactly `range`, if all of it is free.
    pub fn take(&mut self, range: Range<u64>) -> bool {
        self.around(&range).map(|hole| self.carve(hole, range)).is_some()
    }

    /// Takes `range`, if it is one whole hole.
    pub fn take_hole(&mut self, range: Range<u64>) -> bool {
        self.after(range.start).as_ref() == Some(&range) && self.take(range)
    }

    /// Whether some hole has room for `len`.
    pub fn fits(&self, len: u64) -> bool {
        self.largest() >= len
    }

    /// Takes whatever is free within `range`, and returns how much that was.
    pub fn take_within(&mut self, range: Range<u64>) -> u64 {
        let before = self.total;
        loop {
            let Some(hole) = self.after(range.start).filter(|hole| hole.start < range.end) else {
                return before - self.total;
            };
            self.carve(hole.clone(), hole.start.max(range.start)..hole.end.min(range.end));
        }
    }

    /// The first hole with room for `len`, going on from where the last search ended.
    fn next_hole(&self, len: u64) -> Option<Range<u64>> {
        self.by_place.first(self.rover, len).or_else(|| self.by_place.first(0, len))
    }

    fn take_front(&mut self, hole: Option<Range<u64>>, len: u64) -> Option<u64> {
        hole.map(|hole| self.carve(hole.clone(), hole.start..hole.start + len))
    }

    /// Takes `len`, which is not zero, from the next hole with room.
    pub fn next_fit(&mut self, len: u64) -> Option<u64> {
        self.take_front(self.next_hole(len), len).inspect(|start| self.rover = start + len)
    }

    /// Takes the whole of the hole that a next-fit would take `len` from.
    pub fn next_run(&mut self, len: u64) -> Option<Range<u64>> {
        self.next_hole(len).inspect(|hole| {
            self.unlink(hole);
            self.rover = hole.start;
        })
    }

    /// Takes `len` from the smallest hole with room.
    pub fn best_fit(&mut self, len: u64) -> Option<u64> {
        let smallest = self.at_least(len).next();
        self.take_front(smallest, len)
    }

    /// Takes `len` from the largest hole.
    pub fn worst_fit(&mut self, len: u64) -> Option<u64> {
        let largest = self.at_least(len.max(self.largest())).next();
        self.take_front(largest, len)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn next_fit_goes_on_from_the_last_allocation_and_wraps() {
        let mut holes = Holes::default();
        holes.insert(0..40);
        let [a, _, _] = [10, 10, 10].map(|len| holes.next_fit(len).unwrap());
        holes.insert(a..a + 10);
        assert_eq!(holes.next_fit(10), Some(30));
        assert_eq!(holes.next_fit(10), Some(0));
        assert_eq!(holes.next_fit(1), None);
    }

    #[test]
    fn a_search_passes_over_100_000_holes_that_are_too_small_in_a_few_steps() {
        let mut holes = Holes::default();
        (0..100_000).for_each(|at| _ = holes.insert(2 * at..2 * at + 1));
        holes.insert(300_000..300_002);
        for fit in [Holes::next_fit, Holes::best_fit, Holes::worst_fit, Holes::next_fit] {
            holes.by_place.visits.set(0);
            assert_eq!(fit(&mut holes, 2), Some(300_000));
            holes.insert(300_000..300_002);
            assert!(holes.by_place.visits.get() < 500, "{}", holes.by_place.visits.get());
        }
    }

    /// The holes of a bitmap.
    fn runs(free: &[bool]) -> Vec<Range<u64>> {
        let mut end = 0;
        let all = free.chunk_by(|a, b| a == b).map(|run| {
            end += run.len() as u64;
            (run[0], end - run.len() as u64..end)
        });
        all.filter_map(|(is_free, run)| is_free.then_some(run)).collect()
    }

    proptest! {
        #[test]
        fn holes_agree_with_a_bitmap(steps in prop::collection::vec((0u8..7, 0u64..200, 1u64..40), 0..200)) {
            let mut holes = Holes::default();
            holes.insert(0..240);
            let (mut free, mut rover) = ([true; 240], 0);
            for (action, at, len) in steps {
                let cells = |at: u64| at as usize..(at + len) as usize;
                let taken = match action {
                    0 | 1 | 5 => {
                        let roomy: Vec<_> = runs(&free).into_iter().filter(|run| run.end - run.start >= len).collect();
                        let (found, expected) = match action {
                            0 => (holes.next_fit(len), roomy.iter().find(|run| run.end > rover).or(roomy.first())),
                            1 => (holes.best_fit(len), roomy.iter().min_by_key(|run| run.end - run.start)),
                            _ => (holes.worst_fit(len), roomy.iter().rev().max_by_key(|run| run.end - run.start)),
                        };
                        prop_assert_eq!(found, expected.map(|run| run.start));
                        rover = found.filter(|_| action == 0).map_or(rover, |start| start + len);
                        found
                    }
                    2 => {
                        prop_assert_eq!(holes.take(at..at + len), !free[cells(at)].contains(&false));
                        Some(at).filter(|_| !free[cells(at)].contains(&false))
                    }
                    _ => {
                        let count = free[cells(at)].iter().filter(|&&cell| cell).count();
                        prop_assert_eq!(holes.take_within(at..at + len), count as u64);
                        free[cells(at)].fill(action > 3);
                        if action > 3 {
                            holes.insert(at..at + len);
                        }
                        None
                    }
                };
                if let Some(at) = taken {
                    prop_assert!(!free[cells(at)].contains(&false));
                    free[cells(at)].fill(false);
                }
                prop_assert_eq!(holes.total(), free.iter().filter(|&&cell| cell).count() as u64);
                prop_assert_eq!(holes.iter().collect::<Vec<_>>(), runs(&free));
            }
        }
    }
}
