//! Tag matching: who waits for what, and which messages nobody has asked for yet.

use std::collections::BTreeMap;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Rank;

/// Stands for any source. No job is large enough to have this rank.
const ANY: Rank = Rank::MAX;

/// The program's tag, and the world that it is in.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
)]
#[repr(C)]
pub struct Tag {
    pub value: u64,
    pub world: u64,
}

/// Worlds that every endpoint has. The others have random numbers.
pub mod world {
    /// The program's messages on a connection from outside the job.
    pub const CONNECTION: u64 = 1;
    /// Requests and replies.
    pub const CALLS: u64 = 2;
    /// Messages of pipes that do not go through their ring.
    pub const PIPES: u64 = 3;

    #[inline(always)]
    pub fn is_fixed(world: u64) -> bool {
        world <= PIPES
    }

    /// Whether the library sends in it for its own ends, and so a flush has nothing to say of a failure.
    pub fn is_internal(world: u64) -> bool {
        matches!(world, CALLS | PIPES)
    }
}

/// The tags with which a server receives for as long as it serves. The others of their world are of single calls.
pub const REQUESTS: Tag = Tag { value: 0, world: world::CALLS };
pub const CANCELS: Tag = Tag { value: 1, world: world::CALLS };

/// What a waiter accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub tag: Tag,
    source: Rank,
}

impl Pattern {
    #[inline]
    pub fn new(tag: Tag, source: Option<Rank>) -> Self {
        Self { tag, source: source.unwrap_or(ANY) }
    }

    #[inline]
    pub fn source(self) -> Option<Rank> {
        (self.source != ANY).then_some(self.source)
    }

    #[inline(always)]
    pub fn accepts(self, source: Rank) -> bool {
        self.source == source || self.source == ANY
    }
}

/// A place in a queue. Lower tickets are older.
pub type Ticket = u64;

/// One queue for each tag and source, in ticket order.
struct Queues<V>(BTreeMap<(Tag, Rank, Ticket), V>);

impl<V: Copy> Queues<V> {
    fn first(&self, tag: Tag, source: Rank) -> Option<(Ticket, V)> {
        let (key, &value) = self.0.range((tag, source, 0)..).next()?;
        ((key.0, key.1) == (tag, source)).then_some((key.2, value))
    }
}

/// Waiters, each known by a `V`. An arrival goes to the oldest one that accepts it.
pub struct Posted<V> {
    /// A waiter that is older than all of `rest`. Most programs have one at a time, and this spares them the tree.
    oldest: Option<(Pattern, Ticket, V)>,
    rest: Queues<(Pattern, V)>,
    next: Ticket,
}

impl<V> Default for Posted<V> {
    fn default() -> Self {
        Self { oldest: None, rest: Queues(BTreeMap::new()), next: 0 }
    }
}

impl<V: Copy> Posted<V> {
    #[inline]
    pub fn push(&mut self, pattern: Pattern, waiter: V) -> Ticket {
        self.next += 1;
        if self.oldest.is_none() && self.rest.0.is_empty() {
            self.oldest = Some((pattern, self.next, waiter));
        } else {
            self.rest.0.insert((pattern.tag, pattern.source, self.next), (pattern, waiter));
        }
        self.next
    }

    #[inline(always)]
    pub fn find(&self, tag: Tag, source: Rank) -> Option<V> {
        match self.oldest {
            Some((pattern, _, waiter)) if pattern.tag == tag && pattern.accepts(source) => {
                Some(waiter)
            }
            _ if self.rest.0.is_empty() => None,
            _ => self.find_in_rest(tag, source),
        }
    }

    #[inline(never)]
    fn find_in_rest(&self, tag: Tag, source: Rank) -> Option<V> {
        let firsts = [source, ANY].into_iter().filter_map(|source| self.rest.first(tag, source));
        firsts.min_by_key(|&(ticket, _)| ticket).map(|(_, (_, waiter))| waiter)
    }

    #[inline(always)]
    pub fn remove(&mut self, pattern: Pattern, ticket: Ticket) {
        match self.oldest {
            Some((_, oldest, _)) if oldest == ticket => self.oldest = None,
            _ => self.remove_from_rest(pattern, ticket),
        }
    }

    #[inline(never)]
    fn remove_from_rest(&mut self, pattern: Pattern, ticket: Ticket) {
        self.rest.0.remove(&(pattern.tag, pattern.source, ticket));
    }

    pub fn count(&self) -> usize {
        usize::from(self.oldest.is_some()) + self.rest.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Pattern, V)> {
        let oldest = self.oldest.map(|(pattern, _, waiter)| (pattern, waiter));
        oldest.into_iter().chain(self.rest.0.values().copied())
    }
}

/// Messages without a receiver, each known by a `V`. The ticket is the order of arrival, so a
/// message that a cancelled receive gives back returns to its old place.
pub struct Unexpected<V>(Queues<V>);

impl<V> Default for Unexpected<V> {
    fn default() -> Self {
        Self(Queues(BTreeMap::new()))
    }
}

impl<V: Copy> Unexpected<V> {
    pub fn insert(&mut self, tag: Tag, source: Rank, ticket: Ticket, message: V) {
        for source in [source, ANY] {
            self.0.0.insert((tag, source, ticket), message);
        }
    }

    #[inline]
    pub fn find(&self, pattern: Pattern) -> Option<V> {
        if self.0.0.is_empty() {
            None
        } else {
            self.0.first(pattern.tag, pattern.source).map(|(_, message)| message)
        }
    }

    pub fn remove(&mut self, tag: Tag, source: Rank, ticket: Ticket) {
        for source in [source, ANY] {
            self.0.0.remove(&(tag, source, ticket));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SEVEN: Tag = Tag { value: 7, world: 0 };

    proptest! {
        #[test]
        fn an_arrival_finds_the_oldest_waiter_that_accepts_it(
            steps in prop::collection::vec((any::<bool>(), 0u64..3, prop::option::of(0u32..3)), 0..200),
        ) {
            let mut posted = Posted::default();
            let mut model: Vec<(Pattern, Ticket, usize)> = Vec::new();
            for (waiter, (post, tag, source)) in steps.into_iter().enumerate() {
                let tag = Tag { value: tag % 2, world: tag / 2 };
                if post {
                    let pattern = Pattern::new(tag, source);
                    model.push((pattern, posted.push(pattern, waiter), waiter));
                    continue;
                }
                let source = source.unwrap_or(0);
                let at = model.iter().position(|(p, ..)| p.tag == tag && p.source().is_none_or(|s| s == source));
                prop_assert_eq!(posted.find(tag, source), at.map(|at| model[at].2));
                if let Some((pattern, ticket, _)) = at.map(|at| model.remove(at)) {
                    posted.remove(pattern, ticket);
                }
                prop_assert_eq!(posted.iter().count(), model.len());
            }
        }
    }

    #[test]
    fn a_message_given_back_regains_its_place() {
        let mut queue = Unexpected::default();
        queue.insert(SEVEN, 2, 11, 'b');
        queue.insert(SEVEN, 1, 12, 'c');
        queue.insert(SEVEN, 2, 10, 'a');
        assert_eq!(queue.find(Pattern::new(SEVEN, None)), Some('a'));
        assert_eq!(queue.find(Pattern::new(SEVEN, Some(1))), Some('c'));
        queue.remove(SEVEN, 2, 10);
        assert_eq!(queue.find(Pattern::new(SEVEN, Some(2))), Some('b'));
        assert_eq!(queue.find(Pattern::new(Tag { world: 1, ..SEVEN }, None)), None);
    }
}
