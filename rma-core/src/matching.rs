//! Tag matching: who waits for what, and which messages nobody has asked for yet.

use std::collections::BTreeMap;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Rank;
use crate::element::Element;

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
    /// The data that collectives lend, which no receive asks for.
    pub const LOANS: u64 = 0;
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

    /// Whether `world` is for the library's own messages, whose failures a flush does not report.
    pub fn is_internal(world: u64) -> bool {
        matches!(world, CALLS | PIPES)
    }
}

/// In the world of calls, marks the tags with which a server receives for as long as it serves.
/// The other tags belong to single calls.
pub const SERVING: u64 = 1 << 63;
/// In the same world, marks the tags of streams of replies, which are dropped unless the stream has a reader.
pub const STREAMING: u64 = 1 << 62;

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

/// One queue for each source and tag, in ticket order.
struct Queues<V>(BTreeMap<(Rank, Tag, Ticket), V>);

impl<V: Copy> Queues<V> {
    fn first(&self, tag: Tag, source: Rank) -> Option<(Ticket, V)> {
        let (key, &value) = self.0.range((source, tag, 0)..).next()?;
        ((key.0, key.1) == (source, tag)).then_some((key.2, value))
    }

    fn of_source(&self, source: Rank) -> impl Iterator<Item = V> {
        let entries = self.0.range((source, Tag::default(), 0)..);
        entries.take_while(move |(key, _)| key.0 == source).map(|(_, &value)| value)
    }
}

/// Waiters, each known by a `V`. An arrival goes to the oldest one that accepts it.
pub struct Posted<V> {
    /// A waiter that is older than all of `rest`. Most programs have one waiter at a time, and never touch the tree.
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
    /// Returns a ticket that comes after every waiter so far.
    #[inline(always)]
    pub fn next_ticket(&mut self) -> Ticket {
        self.next += 1;
        self.next
    }

    #[inline]
    pub fn push(&mut self, pattern: Pattern, waiter: V) -> Ticket {
        let ticket = self.next_ticket();
        self.insert(pattern, ticket, waiter);
        ticket
    }

    #[inline]
    pub fn insert(&mut self, pattern: Pattern, ticket: Ticket, waiter: V) {
        if self.oldest.is_none() && self.rest.0.is_empty() {
            self.oldest = Some((pattern, ticket, waiter));
        } else {
            self.insert_among_others((pattern, ticket, waiter));
        }
    }

    #[inline(never)]
    fn insert_among_others(&mut self, mut entry: (Pattern, Ticket, V)) {
        if let Some(oldest) = self.oldest.as_mut().filter(|oldest| entry.1 < oldest.1) {
            std::mem::swap(oldest, &mut entry);
        }
        let (pattern, ticket, waiter) = entry;
        self.rest.0.insert((pattern.source, pattern.tag, ticket), (pattern, waiter));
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
        self.rest.0.remove(&(pattern.source, pattern.tag, ticket));
    }

    pub fn count(&self) -> usize {
        usize::from(self.oldest.is_some()) + self.rest.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Pattern, V)> {
        let oldest = self.oldest.map(|(pattern, _, waiter)| (pattern, waiter));
        oldest.into_iter().chain(self.rest.0.values().copied())
    }

    /// The waiters whose pattern names `source`, or with `None` those that accept any.
    pub fn naming(&self, source: Option<Rank>) -> impl Iterator<Item = (Pattern, V)> {
        let oldest = self.oldest.map(|(pattern, _, waiter)| (pattern, waiter));
        let oldest = oldest.filter(|(pattern, _)| pattern.source() == source);
        oldest.into_iter().chain(self.rest.of_source(source.unwrap_or(ANY)))
    }

    /// The waiters that accept a message with `tag` from `source`.
    pub fn accepting(&self, tag: Tag, source: Rank) -> impl Iterator<Item = V> {
        let queue = move |source| self.rest.0.range((source, tag, 0)..=(source, tag, Ticket::MAX));
        let rest = queue(source).chain(queue(ANY)).map(|(_, &(_, waiter))| waiter);
        let oldest =
            self.oldest.filter(|(pattern, ..)| pattern.tag == tag && pattern.accepts(source));
        oldest.map(|(.., waiter)| waiter).into_iter().chain(rest)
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
            self.0.0.insert((source, tag, ticket), message);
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
            self.0.0.remove(&(source, tag, ticket));
        }
    }

    pub fn of_source(&self, source: Rank) -> impl Iterator<Item = V> {
        self.0.of_source(source)
    }
}

/// A message's source and tag, and its place in the order of arrival.
pub type Arrival = (Rank, Tag, Ticket);

/// A message's length in bytes, and its type of element.
pub type Shape = (usize, Element);

/// Receives that have a message and have not returned it, each known by a `V`.
pub struct Matched<V> {
    /// Most programs have one such receive at a time, and never touch the tree.
    one: Option<(Arrival, Holder<V>)>,
    rest: BTreeMap<Arrival, Holder<V>>,
}

#[derive(Clone, Copy)]
struct Holder<V> {
    receive: V,
    shape: Shape,
    /// The latest earlier message with the same source and tag that had another shape.
    unlike: Option<Ticket>,
}

impl<V> Default for Matched<V> {
    fn default() -> Self {
        Self { one: None, rest: BTreeMap::new() }
    }
}

impl<V: Copy> Matched<V> {
    /// Returns false only if every earlier message here with the same source and tag has the same `shape`.
    #[inline]
    pub fn insert(&mut self, message: Arrival, shape: Shape, receive: V) -> bool {
        let is_alone = self.one.is_none() && self.rest.is_empty();
        let unlike = if is_alone { None } else { self.unlike_before(message, shape) };
        self.rest.extend(self.one.replace((message, Holder { receive, shape, unlike })));
        unlike.is_some()
    }

    fn unlike_before(&self, message @ (source, tag, _): Arrival, shape: Shape) -> Option<Ticket> {
        let (ticket, previous) = self.latest_up_to(message)?;
        if previous.shape != shape {
            return Some(ticket);
        }
        previous.unlike.filter(|&ticket| self.latest_up_to((source, tag, ticket)).is_some())
    }

    fn latest_up_to(&self, (source, tag, ticket): Arrival) -> Option<(Ticket, &Holder<V>)> {
        let earlier = (source, tag, 0)..=(source, tag, ticket);
        let one = self.one.as_ref().filter(|(message, _)| earlier.contains(message));
        let candidates = [one.map(|one| (&one.0, &one.1)), self.rest.range(earlier).next_back()];
        let tickets = candidates.into_iter().flatten().map(|(message, holder)| (message.2, holder));
        tickets.max_by_key(|&(ticket, _)| ticket)
    }

    #[inline]
    pub fn remove(&mut self, message: Arrival) {
        if self.one.take_if(|(one, _)| *one == message).is_none() {
            self.rest.remove(&message);
        }
    }

    /// The receives that have a later message with the same source and tag.
    pub fn after(&self, (source, tag, ticket): Arrival) -> Vec<V> {
        let later = (source, tag, ticket + 1)..=(source, tag, Ticket::MAX);
        let one = self.one.as_ref().filter(|(message, _)| later.contains(message));
        let holders = self.rest.range(later).map(|(_, holder)| holder).chain(one.map(|one| &one.1));
        holders.map(|holder| holder.receive).collect()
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
    fn a_message_is_unlike_only_while_one_of_another_shape_is_held_before_it() {
        let (mut matched, bytes) = (Matched::default(), Element::of::<u8>());
        assert!(!matched.insert((1, SEVEN, 1), (8, bytes), ()));
        assert!(!matched.insert((2, SEVEN, 2), (64, bytes), ()));
        assert!(matched.insert((1, SEVEN, 3), (64, bytes), ()));
        assert!(matched.insert((1, SEVEN, 4), (64, bytes), ()));
        matched.remove((1, SEVEN, 1));
        assert!(!matched.insert((1, SEVEN, 5), (64, bytes), ()));
        assert!(!matched.insert((2, SEVEN, 6), (64, bytes), ()));
        assert!(matched.insert((2, SEVEN, 7), (64, Element::of::<u64>()), ()));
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
