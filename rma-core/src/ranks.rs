//! A map from ranks that grows with its entries, not with the job, and is looked up on every frame.

use crate::Rank;

/// Uses open addressing. The iteration order is the same on every run, which replaying a seed needs.
pub struct RankMap<V> {
    /// A power of two long, and at most half full.
    slots: Vec<Option<(Rank, V)>>,
    len: usize,
}

impl<V> Default for RankMap<V> {
    fn default() -> Self {
        Self::with_slots(8)
    }
}

impl<V> RankMap<V> {
    fn with_slots(slots: usize) -> Self {
        Self { slots: std::iter::repeat_with(|| None).take(slots).collect(), len: 0 }
    }

    /// Where the search for `rank` starts, and mostly ends.
    #[inline(always)]
    fn home(&self, rank: Rank) -> usize {
        // Barrier partners lie powers of two apart, so the low bits alone would collide.
        let hash = u64::from(rank).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        hash as usize & self.slots.len().wrapping_sub(1)
    }

    #[inline(always)]
    fn is_at(&self, slot: usize, rank: Rank) -> bool {
        matches!(self.slots.get(slot), Some(Some((found, _))) if *found == rank)
    }

    /// Where `rank` is, or else where it would go.
    fn slot(&self, rank: Rank) -> usize {
        let mut slot = self.home(rank);
        loop {
            slot &= self.slots.len() - 1;
            match self.slots[slot] {
                Some((other, _)) if other != rank => slot += 1,
                _ => return slot,
            }
        }
    }

    #[inline(always)]
    pub fn get(&self, rank: Rank) -> Option<&V> {
        let home = self.home(rank);
        if self.is_at(home, rank) { self.at(home) } else { self.search(rank) }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, rank: Rank) -> Option<&mut V> {
        let home = self.home(rank);
        if self.is_at(home, rank) { self.at_mut(home) } else { self.search_mut(rank) }
    }

    #[inline(always)]
    fn at(&self, slot: usize) -> Option<&V> {
        self.slots[slot].as_ref().map(|entry| &entry.1)
    }

    #[inline(always)]
    fn at_mut(&mut self, slot: usize) -> Option<&mut V> {
        self.slots[slot].as_mut().map(|entry| &mut entry.1)
    }

    #[cold]
    fn search(&self, rank: Rank) -> Option<&V> {
        self.at(self.slot(rank))
    }

    #[cold]
    fn search_mut(&mut self, rank: Rank) -> Option<&mut V> {
        self.at_mut(self.slot(rank))
    }

    #[inline(always)]
    pub fn contains(&self, rank: Rank) -> bool {
        self.get(rank).is_some()
    }

    #[inline(always)]
    pub fn get_or_insert_with(&mut self, rank: Rank, new: impl FnOnce() -> V) -> &mut V {
        let home = self.home(rank);
        match self.is_at(home, rank) {
            true => self.at_mut(home).expect("it is there"),
            false => self.search_or_insert_with(rank, new),
        }
    }

    #[cold]
    fn search_or_insert_with(&mut self, rank: Rank, new: impl FnOnce() -> V) -> &mut V {
        let mut slot = self.slot(rank);
        if self.slots[slot].is_none() {
            slot = self.make_room(rank);
        }
        &mut self.slots[slot].get_or_insert_with(|| (rank, new())).1
    }

    fn make_room(&mut self, rank: Rank) -> usize {
        let len = self.len + 1;
        if len * 2 > self.slots.len() {
            let old = std::mem::replace(self, Self::with_slots(self.slots.len() * 2));
            for entry in old.slots.into_iter().flatten() {
                let slot = self.slot(entry.0);
                self.slots[slot] = Some(entry);
            }
        }
        self.len = len;
        self.slot(rank)
    }

    pub fn remove(&mut self, rank: Rank) -> Option<V> {
        let mut slot = self.slot(rank);
        let (_, value) = self.slots[slot].take()?;
        self.len -= 1;
        // A search for any later entry would now stop at the gap.
        loop {
            slot = (slot + 1) & (self.slots.len() - 1);
            let Some(entry) = self.slots[slot].take() else { return Some(value) };
            let place = self.slot(entry.0);
            self.slots[place] = Some(entry);
        }
    }

    pub fn count(&self) -> usize {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = (Rank, &V)> {
        self.slots.iter().flatten().map(|(rank, value)| (*rank, value))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Rank, &mut V)> {
        self.slots.iter_mut().flatten().map(|(rank, value)| (*rank, value))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_agrees_with_a_tree(ranks in prop::collection::vec((0u32..40, 0u32..27), 0..300)) {
            let (mut map, mut model) = (RankMap::default(), BTreeMap::new());
            for rank in ranks.into_iter().map(|(odd, shift)| odd << shift) {
                prop_assert_eq!(map.get(rank), model.get(&rank));
                *map.get_or_insert_with(rank, || 0) += 1;
                *model.entry(rank).or_insert(0) += 1;
                if model[&rank] == 2 {
                    prop_assert_eq!(map.remove(rank), model.remove(&rank));
                }
                prop_assert_eq!(map.count(), model.len());
            }
            prop_assert_eq!(map.iter().map(|(rank, &n)| (rank, n)).collect::<BTreeMap<_, _>>(), model);
        }
    }
}
