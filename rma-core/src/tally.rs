//! Notifications that nobody has awaited yet. They carry nothing, so a count is all there is to keep.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use crate::Rank;
use crate::matching::{Pattern, Tag};

#[derive(Default)]
pub struct Tally {
    counts: BTreeMap<(Rank, Tag), Count>,
    /// The same keys, in the order in which a wait for any source searches them.
    by_tag: BTreeSet<(Tag, Rank)>,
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
    fn count(&mut self, tag: Tag, source: Rank) -> &mut Count {
        self.counts.entry((source, tag)).or_insert_with(|| {
            self.by_tag.insert((tag, source));
            Count::default()
        })
    }

    fn remove(&mut self, tag: Tag, source: Rank) -> Option<Count> {
        self.by_tag.remove(&(tag, source));
        self.counts.remove(&(source, tag))
    }

    /// Counts an arrival. Returns true if its credit stays held; each entry holds the credit of one arrival.
    pub fn arrive(&mut self, tag: Tag, source: Rank) -> bool {
        let entry = self.count(tag, source);
        entry.unseen += 1;
        !std::mem::replace(&mut entry.holds_credit, true)
    }

    /// Takes back what a cancelled waiter had collected.
    pub fn restore(&mut self, tag: Tag, source: Rank, count: u64) {
        self.count(tag, source).unseen += count;
    }

    /// Forgets the notifications with these tag `values` in `world`, from `source`. `None` means any world or source.
    pub fn forget(
        &mut self,
        source: Option<Rank>,
        world: Option<u64>,
        values: RangeInclusive<u64>,
    ) -> Vec<Taken> {
        let (first, last) = (
            Tag { value: *values.start(), world: 0 },
            Tag { value: *values.end(), world: u64::MAX },
        );
        let keys: Vec<(Tag, Rank)> = match source {
            Some(source) => self
                .counts
                .range((source, first)..=(source, last))
                .map(|(key, _)| (key.1, source))
                .collect(),
            None => self.by_tag.range((first, 0)..=(last, Rank::MAX)).copied().collect(),
        };
        let stale =
            keys.into_iter().filter(|(tag, _)| world.is_none_or(|world| tag.world == world));
        let forget = |(tag, source)| {
            let Count { unseen, holds_credit } = self.remove(tag, source)?;
            Some(Taken { source, count: unseen, frees_credit: holds_credit })
        };
        stale.filter_map(forget).collect()
    }

    /// Takes up to `most` from one source that `pattern` accepts.
    #[inline]
    pub fn take(&mut self, pattern: Pattern, most: u64) -> Option<Taken> {
        if self.counts.is_empty() {
            return None;
        }
        let tag = pattern.tag;
        let first_from =
            |start| self.by_tag.range((tag, start)..=(tag, Rank::MAX)).next().map(|key| key.1);
        let source =
            pattern.source().or_else(|| first_from(self.turn)).or_else(|| first_from(0))?;
        let entry = self.counts.get_mut(&(source, tag))?;
        let count = entry.unseen.min(most);
        entry.unseen -= count;
        let frees_credit = entry.unseen == 0 && self.remove(tag, source)?.holds_credit;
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
