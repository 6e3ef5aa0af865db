//! Lets an awaited message or notification past a flood that has used up its sender's credit.
//!
//! The receiver names the tags that it waits for, and for each the sender may overdraw by one
//! message. Messages with one tag still keep their order, since the oldest goes first.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::error::Violation;
use crate::matching::Tag;

/// How many tags a receiver may name before it tells the sender to forget them.
pub const MOST_WANTS: usize = 1 << 21;

/// The messages that wait to go to one peer, each known by a `V`.
pub struct Backlog<V> {
    /// The messages that the receiver has asked for, which need no credit and go first.
    wanted: VecDeque<V>,
    /// The other messages. Moving one to `wanted` leaves a gap, but never at the front.
    rest: VecDeque<Option<(Option<Tag>, V)>>,
    /// The position of the first of `rest`.
    first: u64,
    /// Finds the messages of `rest` before `indexed` by their tag. It is built only when a tag is asked for.
    index: BTreeSet<(Tag, u64)>,
    indexed: u64,
    /// Tags that have been asked for, and that none of `rest` has.
    wishes: BTreeSet<Tag>,
}

impl<V> Default for Backlog<V> {
    fn default() -> Self {
        let (wanted, rest, first, index, indexed, wishes) = Default::default();
        Self { wanted, rest, first, index, indexed, wishes }
    }
}

impl<V: Copy> Backlog<V> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.rest.is_empty() && self.wanted.is_empty()
    }

    /// Queues a message. A message with no tag cannot be asked for.
    #[inline]
    pub fn push(&mut self, tag: Option<Tag>, message: V) {
        if tag.is_some_and(|tag| self.wishes.remove(&tag)) {
            self.wanted.push_back(message);
        } else {
            self.rest.push_back(Some((tag, message)));
        }
    }

    /// The next message to send, and whether the receiver has asked for it.
    #[inline]
    pub fn front(&self) -> Option<(V, bool)> {
        let wanted = self.wanted.front().map(|&message| (message, true));
        wanted.or_else(|| self.rest.front()?.map(|(_, message)| (message, false)))
    }

    #[inline]
    pub fn pop(&mut self) {
        if self.wanted.pop_front().is_none() {
            self.take(self.first);
        }
    }

    /// Takes `message` out of its turn. Returns false if it is not waiting.
    pub fn remove(&mut self, tag: Tag, message: V) -> bool
    where
        V: PartialEq,
    {
        if let Some(index) = self.wanted.iter().position(|&it| it == message) {
            self.wanted.remove(index);
            // The receiver still waits for the tag. It has been within the limit on wishes with this one.
            _ = self.on_want(tag);
            return true;
        }
        let index = self.rest.iter().position(|place| place.is_some_and(|(_, it)| it == message));
        index.and_then(|index| self.take(self.first + index as u64)).is_some()
    }

    fn take(&mut self, position: u64) -> Option<V> {
        let (tag, message) = self.rest.get_mut((position - self.first) as usize)?.take()?;
        if let Some(tag) = tag.filter(|_| position < self.indexed) {
            self.index.remove(&(tag, position));
        }
        while self.rest.pop_front_if(|place| place.is_none()).is_some() {
            self.first += 1;
        }
        Some(message)
    }

    pub fn on_want(&mut self, tag: Tag) -> Result<(), Violation> {
        let start = self.indexed.max(self.first);
        let fresh = self.rest.range((start - self.first) as usize..).zip(start..);
        self.index.extend(fresh.filter_map(|(place, position)| Some(((*place)?.0?, position))));
        self.indexed = self.first + self.rest.len() as u64;
        let oldest = self.index.range((tag, 0)..=(tag, u64::MAX)).next().copied();
        match oldest.and_then(|(_, position)| self.take(position)) {
            Some(message) => self.wanted.push_back(message),
            None => wish(&mut self.wishes, tag)?,
        }
        Ok(())
    }

    pub fn forget_wants(&mut self) {
        self.wishes.clear();
    }
}

fn wish(wishes: &mut BTreeSet<Tag>, tag: Tag) -> Result<(), Violation> {
    if wishes.len() >= MOST_WANTS {
        return Err(Violation("it asked for too many tags"));
    }
    wishes.insert(tag);
    Ok(())
}

/// How many tags may have notifications that wait at their sender.
pub const MOST_HELD_TAGS: usize = 1 << 20;

/// The notifications that wait for credit to go to one peer. They carry nothing, so each tag has a count.
#[derive(Default)]
pub struct HeldNotices {
    /// The tags that the receiver has asked for, which need no credit and go first.
    wanted: VecDeque<Tag>,
    counts: BTreeMap<Tag, u64>,
    /// Tags that have been asked for, and that have no count.
    wishes: BTreeSet<Tag>,
}

impl HeldNotices {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.counts.is_empty() && self.wanted.is_empty()
    }

    /// Returns false if there is no room for the tag.
    #[must_use]
    pub fn push(&mut self, tag: Tag) -> bool {
        if self.wishes.remove(&tag) {
            self.wanted.push_back(tag);
        } else if self.counts.len() < MOST_HELD_TAGS || self.counts.contains_key(&tag) {
            *self.counts.entry(tag).or_default() += 1;
        } else {
            return false;
        }
        true
    }

    /// The tag of the next notification that may be sent.
    pub fn front(&self, has_credit: bool) -> Option<Tag> {
        self.wanted.front().or(self.counts.keys().next().filter(|_| has_credit)).copied()
    }

    /// Takes off the `tag` that [`Self::front`] has given.
    pub fn pop(&mut self, tag: Tag) {
        if self.wanted.pop_front().is_none() {
            self.take(tag);
        }
    }

    fn take(&mut self, tag: Tag) -> bool {
        let Some(count) = self.counts.get_mut(&tag) else { return false };
        *count -= 1;
        if *count == 0 {
            self.counts.remove(&tag);
        }
        true
    }

    pub fn on_want(&mut self, tag: Tag) -> Result<(), Violation> {
        if !self.take(tag) {
            return wish(&mut self.wishes, tag);
        }
        self.wanted.push_back(tag);
        Ok(())
    }

    pub fn forget_wants(&mut self) {
        self.wishes.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tag(value: u64) -> Tag {
        Tag { value, world: 9 }
    }

    #[test]
    fn the_oldest_with_a_wanted_tag_goes_first_and_the_rest_keep_their_order() {
        let mut backlog = Backlog::default();
        [1, 2, 1, 2]
            .into_iter()
            .zip(0..)
            .for_each(|(value, id)| backlog.push(Some(tag(value)), id));
        [2, 3, 4].into_iter().for_each(|value| backlog.on_want(tag(value)).unwrap());
        backlog.push(Some(tag(3)), 4);
        backlog.forget_wants();
        backlog.push(Some(tag(4)), 5);
        backlog.push(None, 6);
        backlog.on_want(tag(1)).unwrap();
        let order = std::iter::from_fn(|| backlog.front().inspect(|_| backlog.pop()));
        let (order, are_wanted): (Vec<_>, Vec<_>) = order.unzip();
        assert_eq!(order, [1, 4, 0, 2, 3, 5, 6]);
        assert_eq!(are_wanted.iter().position(|is_wanted| !is_wanted), Some(3));
        assert!(backlog.is_empty() && backlog.index.is_empty());
    }

    #[test]
    fn a_peer_cannot_ask_for_tags_without_end() {
        let wishes = (0..MOST_WANTS as u64).map(tag).collect();
        assert!(Backlog::<u8> { wishes, ..Backlog::default() }.on_want(tag(u64::MAX)).is_err());
    }
}
