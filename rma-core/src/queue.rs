//! A queue that any member can leave cheaply, so that cancelling many waits takes no more than starting them.

use std::collections::BTreeMap;

pub struct Queue<T> {
    by_place: BTreeMap<i64, T>,
    places: BTreeMap<T, i64>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { by_place: BTreeMap::new(), places: BTreeMap::new() }
    }
}

/// A value must not be in the queue twice.
impl<T: Copy + Ord> Queue<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn contains(&self, value: T) -> bool {
        self.places.contains_key(&value)
    }

    #[inline]
    pub fn front(&self) -> Option<T> {
        self.by_place.first_key_value().map(|(_, &value)| value)
    }

    pub fn push_back(&mut self, value: T) {
        self.insert(self.by_place.last_key_value().map_or(0, |(last, _)| last + 1), value);
    }

    pub fn push_front(&mut self, value: T) {
        self.insert(self.by_place.first_key_value().map_or(0, |(first, _)| first - 1), value);
    }

    fn insert(&mut self, place: i64, value: T) {
        self.by_place.insert(place, value);
        self.places.insert(value, place);
    }

    pub fn pop_front(&mut self) -> Option<T> {
        self.front().inspect(|&value| _ = self.remove(value))
    }

    /// Removes `value`. Returns true if it was in the queue.
    pub fn remove(&mut self, value: T) -> bool {
        self.places.remove(&value).and_then(|place| self.by_place.remove(&place)).is_some()
    }

    /// Takes every value, and leaves the queue empty.
    pub fn take_all(&mut self) -> impl Iterator<Item = T> + use<T> {
        std::mem::take(self).by_place.into_values()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_is_kept_whoever_leaves() {
        let mut queue = Queue::default();
        [5, 3, 9, 1].into_iter().for_each(|value| queue.push_back(value));
        queue.push_front(7);
        assert!(queue.remove(9) && !queue.remove(9) && queue.contains(1));
        assert_eq!(queue.pop_front(), Some(7));
        assert_eq!(queue.take_all().collect::<Vec<_>>(), [5, 3, 1]);
        assert!(queue.is_empty());
    }
}
