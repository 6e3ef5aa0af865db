//! Whether a pipe has room for a message, and where.

use std::ops::Range;

use super::{Entry, Kind, MOST_MESSAGES, cells_for};
use crate::error::Violation;
use crate::holes::Holes;

const UNSENT: Violation = Violation("it freed a message of a pipe that was never sent");

/// Counts what has been sent and not freed. Only the budget decides when the writer waits, so fragmentation
/// of the ring never makes it wait.
#[derive(Clone, Copy)]
pub struct Budget {
    cells: usize,
    used: usize,
    messages: usize,
}

impl Budget {
    pub fn new(cells: usize) -> Self {
        Self { cells, used: 0, messages: 0 }
    }

    pub fn cells(&self) -> usize {
        self.cells
    }

    /// The cells and messages that have been sent and not freed.
    pub fn spent(&self) -> (usize, usize) {
        (self.used, self.messages)
    }

    /// The cells that `len` bytes count as. A message larger than the ring counts as half the ring, so that
    /// one can travel while the reader holds another.
    #[inline(always)]
    pub fn cost(&self, len: usize) -> usize {
        if cells_for(len) <= self.cells { cells_for(len) } else { (self.cells / 2).max(1) }
    }

    #[inline(always)]
    pub fn has(&self, cells: usize) -> bool {
        self.used + cells <= self.cells && self.messages < MOST_MESSAGES
    }

    #[inline(always)]
    pub fn spend(&mut self, cells: usize) {
        (self.used, self.messages) = (self.used + cells, self.messages + 1);
    }

    #[inline(always)]
    pub fn refund(&mut self, cells: usize, messages: usize) -> Result<(), Violation> {
        let left = self.used.checked_sub(cells).zip(self.messages.checked_sub(messages));
        (self.used, self.messages) = left.ok_or(UNSENT)?;
        Ok(())
    }
}

/// The free cells of a ring, allocated by next-fit. While messages are freed in order, `holes` is never searched.
pub struct Space {
    pub budget: Budget,
    /// The hole that is being filled.
    run: Range<usize>,
    /// The latest cells to be freed, unless they have joined the run.
    freed: Range<usize>,
    holes: Holes,
}

impl Space {
    pub fn new(cells: usize) -> Self {
        Self { budget: Budget::new(cells), run: 0..cells, freed: 0..0, holes: Holes::default() }
    }

    /// Where `cells` go, if that needs no search.
    #[inline(always)]
    pub fn at_hand(&self, cells: usize) -> Option<usize> {
        (self.run.len() >= cells).then_some(self.run.start)
    }

    /// How many cells can be taken without a search.
    #[inline]
    pub fn room(&self) -> usize {
        self.run.len()
    }

    /// Where `cells` go, if any hole has room. They stay free until they are [taken](Self::take).
    pub fn find(&mut self, cells: usize) -> Result<Option<usize>, Violation> {
        if self.run.is_empty() {
            self.run = std::mem::take(&mut self.freed);
        }
        if self.run.len() < cells {
            let ranges = [std::mem::take(&mut self.run), std::mem::take(&mut self.freed)];
            ranges.into_iter().try_for_each(|range| self.shelve(range))?;
            let run = self.holes.next_run(cells as u64).unwrap_or_default();
            self.run = run.start as usize..run.end as usize;
        }
        Ok(self.at_hand(cells))
    }

    fn shelve(&mut self, range: Range<usize>) -> Result<(), Violation> {
        let range = range.start as u64..range.end as u64;
        if !range.is_empty() {
            (!self.holes.overlaps(range.clone()))
                .then(|| self.holes.insert(range))
                .ok_or(UNSENT)?;
        }
        Ok(())
    }

    /// Takes cells that are [at hand](Self::at_hand), and that the budget has.
    #[inline(always)]
    pub fn take(&mut self, cells: usize) {
        self.run.start += cells;
        self.budget.spend(cells);
    }

    /// Frees the cells of `entry`. This never moves or shortens the run that is [at hand](Self::at_hand).
    #[inline(always)]
    pub fn free(&mut self, entry: Entry) -> Result<(), Violation> {
        let range = entry.cell()..entry.cell() + cells_for(entry.bytes());
        self.budget.refund(range.len(), 1)?;
        match entry.kind() {
            Kind::Spilled => {}
            _ if range.end > self.budget.cells => return Err(UNSENT),
            _ if range.start == self.run.end => self.run.end = range.end,
            _ if range.start == self.freed.end => self.freed.end = range.end,
            _ => {
                let earlier = std::mem::replace(&mut self.freed, range);
                self.shelve(earlier)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::pipe::CELL;

    proptest! {
        #[test]
        fn space_agrees_with_a_bitmap(
            cells in 1usize..40,
            steps in prop::collection::vec((any::<bool>(), 0usize..20 * CELL), 0..400),
        ) {
            let (mut space, mut taken, mut out) = (Space::new(cells), vec![false; cells], Vec::<Entry>::new());
            for (sends, number) in steps {
                if !sends && !out.is_empty() {
                    // Half of the time in order.
                    let entry = out.remove(number % 2 * (number / 2 % out.len()));
                    space.free(entry).unwrap();
                    if entry.kind() == Kind::InRing {
                        taken[entry.cell()..][..cells_for(entry.bytes())].fill(false);
                    }
                    continue;
                }
                let (need, cost) = (cells_for(number), space.budget.cost(number));
                let used: usize = out.iter().map(|entry| cells_for(entry.bytes())).sum();
                prop_assert_eq!(space.budget.has(cost), used + cost <= cells);
                prop_assert!(space.budget.has(cost) || !out.is_empty(), "an empty pipe takes any message");
                if space.budget.has(cost) {
                    let found = space.find(need).unwrap();
                    prop_assert_eq!(found.is_some(), taken.windows(need).any(|run| !run.contains(&true)));
                    if let Some(cell) = found {
                        prop_assert!(!taken[cell..cell + need].contains(&true));
                        taken[cell..cell + need].fill(true);
                        space.take(need);
                        out.push(Entry::new(Kind::InRing, cell, number));
                    } else {
                        space.budget.spend(cost);
                        out.push(Entry::new(Kind::Spilled, 0, cost * CELL));
                    }
                }
            }
        }
    }

    #[test]
    fn freeing_what_was_never_sent_is_a_violation() {
        assert!(Space::new(4).free(Entry::new(Kind::InRing, 0, 1)).is_err());
        let mut space = Space::new(4);
        space.take(1);
        assert!(space.free(Entry::new(Kind::InRing, 4, 1)).is_err());
    }
}
