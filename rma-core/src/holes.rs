//! A set of free ranges that coalesces, and the fits that allocate from it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub struct Holes {
    /// End to start. Keyed by the end, so that taking from the front of a hole keeps its key.
    by_end: BTreeMap<u64, u64>,
    /// Length and start.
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
        self.by_end.iter().map(|(&end, &start)| start..end)
    }

    /// The holes of at least `len`.
    pub fn at_least(&self, len: u64) -> impl Iterator<Item = Range<u64>> {
        self.by_len.range((len, 0)..).map(|&(len, start)| start..start + len)
    }

    /// The holes that end after `at`, in order.
    fn after(&self, at: u64) -> impl Iterator<Item = Range<u64>> {
        self.by_end.range(at.saturating_add(1)..).map(|(&end, &start)| start..end)
    }

    fn link(&mut self, hole: Range<u64>) {
        if !hole.is_empty() {
            self.by_end.insert(hole.end, hole.start);
            self.by_len.insert((hole.end - hole.start, hole.start));
            self.total += hole.end - hole.start;
        }
    }

    fn unlink(&mut self, hole: &Range<u64>) {
        self.by_end.remove(&hole.end);
        self.by_len.remove(&(hole.end - hole.start, hole.start));
        self.total -= hole.end - hole.start;
    }

    /// Frees `range`, no part of which is free, and returns the hole that it is now part of.
    pub fn insert(&mut self, mut range: Range<u64>) -> Range<u64> {
        if let Some(&start) = self.by_end.get(&range.start) {
            self.unlink(&(start..range.start));
            range.start = start;
        }
        let next = self.after(range.start).next();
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
        self.after(range.start)
            .next()
            .filter(|hole| hole.start <= range.start && range.end <= hole.end)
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
        self.by_end.get(&range.end) == Some(&range.start) && self.take(range)
    }

    /// Whether some hole has room for `len`.
    pub fn fits(&self, len: u64) -> bool {
        self.by_len.last().is_some_and(|&(largest, _)| largest >= len)
    }

    /// Takes whatever is free within `range`, and returns how much that was.
    pub fn take_within(&mut self, range: Range<u64>) -> u64 {
        let before = self.total;
        loop {
            let Some(hole) = self.after(range.start).next().filter(|hole| hole.start < range.end)
            else {
                return before - self.total;
            };
            self.carve(hole.clone(), hole.start.max(range.start)..hole.end.min(range.end));
        }
    }

    /// Takes `len` from the first hole with room, going on from where the last search ended.
    pub fn next_fit(&mut self, len: u64) -> Option<u64> {
        self.fits(len).then_some(())?;
        let hole =
            self.after(self.rover).chain(self.iter()).find(|hole| hole.end - hole.start >= len)?;
        self.rover = hole.start + len;
        Some(self.carve(hole.clone(), hole.start..hole.start + len))
    }

    /// Takes `len` from the smallest hole with room.
    pub fn best_fit(&mut self, len: u64) -> Option<u64> {
        let hole = self.at_least(len).next()?;
        Some(self.carve(hole.clone(), hole.start..hole.start + len))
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

    proptest! {
        #[test]
        fn holes_agree_with_a_bitmap(steps in prop::collection::vec((0u8..5, 0u64..200, 1u64..40), 0..200)) {
            let mut holes = Holes::default();
            holes.insert(0..240);
            let mut free = [true; 240];
            for (action, at, len) in steps {
                let cells = |at: u64| at as usize..(at + len) as usize;
                let taken = match action {
                    0 | 1 => {
                        let found = if action == 0 { holes.next_fit(len) } else { holes.best_fit(len) };
                        prop_assert_eq!(found.is_some(), free.windows(len as usize).any(|w| !w.contains(&false)));
                        found
                    }
                    2 => {
                        prop_assert_eq!(holes.take(at..at + len), !free[cells(at)].contains(&false));
                        Some(at).filter(|_| !free[cells(at)].contains(&false))
                    }
                    _ => {
                        let count = free[cells(at)].iter().filter(|&&cell| cell).count();
                        prop_assert_eq!(holes.take_within(at..at + len), count as u64);
                        free[cells(at)].fill(action == 4);
                        if action == 4 {
                            holes.insert(at..at + len);
                        }
                        None
                    }
                };
                if let Some(at) = taken {
                    prop_assert!(!free[cells(at)].contains(&false));
                    free[cells(at)].fill(false);
                }
                let runs: Vec<u64> = free.split(|cell| !cell).map(|run| run.len() as u64).filter(|&n| n > 0).collect();
                prop_assert_eq!(holes.total(), runs.iter().sum::<u64>());
                prop_assert_eq!(holes.iter().map(|hole| hole.end - hole.start).collect::<Vec<_>>(), runs);
            }
        }
    }
}
