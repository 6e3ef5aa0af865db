//! Notifications that nobody has awaited yet. They carry nothing, so a count is all there is to keep.

use std::collections::BTreeMap;

use crate::Rank;
use crate::matching::{Pattern, Tag};

#[derive(Default)]
pub struct Tally {
    counts: BTreeMap<(Tag, Rank), Count>,
    /// Where the next search for any source starts, so that no source starves.
    turn: Rank,
}

#[derive(Default)]
struct Count {
    unseen: u64,
    holds_credit: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Taken {
    pub source: Rank,
    pub count: u64,
    /// The entry is gone, and the credit that it held is free.
    pub frees_credit: bool,
}

impl Tally {
    /// Counts an arrival. Returns whether its credit is now held, which is so for one per entry.
    pub fn arrive(&mut self, tag: Tag, source: Rank) -> bool {
        let entry = self.counts.entry((tag, source)).or_default();
        entry.unseen += 1;
        !std::mem::replace(&mut entry.holds_credit, true)
    }

    /// Takes back what a cancelled waiter had collected.
    pub fn restore(&mut self, tag: Tag, source: Rank, count: u64) {
        self.counts.entry((tag, source)).or_default().unseen += count;
    }

    /// Forgets those whose tag and source `is_stale`, and gives the source of each credit that they held.
    pub fn forget(&mut self, is_stale: impl Fn(Tag, Rank) -> bool) -> Vec<Rank> {
        let stale = self.counts.extract_if(.., |key, _| is_stale(key.0, key.1));
        stale.filter(|(_, count)| count.holds_credit).map(|(key, _)| key.1).collect()
    }

    /// Takes up to `most` from one source that `pattern` accepts.
    #[inline]
    pub fn take(&mut self, pattern: Pattern, most: u64) -> Option<Taken> {
        if self.counts.is_empty() {
            return None;
        }
        let tag = pattern.tag;
        let first_from =
            |start| self.counts.range((tag, start)..=(tag, Rank::MAX)).next().map(|(key, _)| key.1);
        let source =
            pattern.source().or_else(|| first_from(self.turn)).or_else(|| first_from(0))?;
        let entry = self.counts.get_mut(&(tag, source))?;
        let count = entry.unseen.min(most);
        entry.unseen -= count;
        let frees_credit = entry.unseen == 0 && self.counts.remove(&(tag, source))?.holds_credit;
        self.turn = source + 1;
        Some(Taken { source, count, frees_credit })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIVE: Tag = Tag { value: 5, world: 0 };

    #[test]
    fn an_entry_holds_one_credit_until_it_is_empty() {
        let mut tally = Tally::default();
        assert!(tally.arrive(FIVE, 1));
        assert!(!tally.arrive(FIVE, 1));
        let pattern = Pattern::new(FIVE, Some(1));
        assert_eq!(
            tally.take(pattern, 1),
            Some(Taken { source: 1, count: 1, frees_credit: false })
        );
        assert_eq!(tally.take(pattern, 9), Some(Taken { source: 1, count: 1, frees_credit: true }));
        assert_eq!(tally.take(pattern, 1), None);
    }

    #[test]
    fn sources_take_turns() {
        let mut tally = Tally::default();
        tally.restore(FIVE, 0, 2);
        tally.restore(FIVE, 3, 2);
        tally.restore(Tag { value: 6, ..FIVE }, 1, 2);
        let order: Vec<_> = std::iter::from_fn(|| tally.take(Pattern::new(FIVE, None), 1))
            .map(|t| t.source)
            .collect();
        assert_eq!(order, [0, 3, 0, 3]);
    }
}
