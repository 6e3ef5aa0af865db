use std::sync::Arc;

use crate::memory::Memory;
use proptest::prelude::*;
use zerocopy::IntoBytes;

use super::*;
use crate::stream::fuzz::{contents, extent, memory};

const LEN: usize = 2 * CHUNK + 1000;
const DONE: &str = "0 done";
const REVOKED: &str = "0 revoked";

struct Side {
    channel: Channel,
    memory: Arc<dyn Memory>,
    unread: Vec<u8>,
    arrivals: Vec<String>,
}

fn pattern() -> Vec<u8> {
    (1..=251).cycle().take(LEN).collect()
}

fn fill(memory: &Arc<dyn Memory>, bytes: &[u8]) {
    Source::from(bytes).scatter(Span::new(extent(memory, 0, LEN), true).sinks(0, LEN).unwrap());
}

impl Side {
    fn new(bytes: &[u8]) -> Self {
        let memory = memory(LEN);
        fill(&memory, bytes);
        Self { channel: Channel::default(), memory, unread: Vec::new(), arrivals: Vec::new() }
    }

    fn contents(&self) -> Vec<u8> {
        contents(extent(&self.memory, 0, LEN))
    }

    fn register(&mut self, is_writable: bool) -> Locator {
        self.channel.register(Span::new(extent(&self.memory, 0, LEN), is_writable))
    }

    fn start(&mut self, direction: Direction, remote: Locator) {
        self.channel.start(Transfer {
            id: 0,
            direction,
            local: extent(&self.memory, 0, LEN),
            remote,
        });
    }

    fn receive(&mut self, bytes: &[u8]) -> Checked {
        self.unread.extend(bytes);
        let mut rest = &self.unread[..];
        while let Some(arrival) = self.channel.take(&mut rest)? {
            self.arrivals.push(match arrival {
                Arrival::Frame(bytes) => String::from_utf8_lossy(bytes).into(),
                Arrival::Rail(number, door) => format!("rail {number} at {door}"),
                Arrival::Completed { id, is_revoked } => {
                    format!("{id} {}", if is_revoked { "revoked" } else { "done" })
                }
            });
        }
        self.unread = rest.to_vec();
        Ok(())
    }

    /// Does one write of at most `most` bytes, and returns their number.
    fn write_to(&mut self, other: &mut Self, most: usize) -> usize {
        let mut wire = vec![0; most];
        let copy = |at, source: &Source<'_>| at + { *source }.drain_into(&mut wire[at..]);
        let len = self
            .channel
            .outbox
            .write_with(most, |sources| Ok::<_, ()>(sources.iter().fold(0, copy)))
            .unwrap();
        other.receive(&wire[..len]).unwrap();
        len
    }

    fn converse(&mut self, other: &mut Self, most: usize) {
        while self.write_to(other, most) + other.write_to(self, most) > 0 {}
    }
}

/// An origin and an owner, of which the source of `direction` has the pattern, and the transfer's key.
fn started(direction: Direction) -> (Side, Side, u64) {
    let (full, empty) = (Side::new(&pattern()), Side::new(&[]));
    let (mut origin, mut owner) =
        if direction == Direction::Write { (full, empty) } else { (empty, full) };
    let locator = owner.register(true);
    origin.start(direction, locator);
    (origin, owner, locator.key)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn a_transfer_arrives_whole_however_the_socket_cuts_it(
        is_write: bool, cuts in prop::collection::vec(prop_oneof![1usize..40, CHUNK - 40..CHUNK + 80], 0..8),
    ) {
        let (mut origin, mut owner, _) = started(if is_write { Direction::Write } else { Direction::Read });
        for most in cuts {
            origin.write_to(&mut owner, most);
            owner.write_to(&mut origin, most);
        }
        origin.converse(&mut owner, 100_000);
        prop_assert!(origin.contents() == pattern() && owner.contents() == pattern());
        prop_assert_eq!(origin.arrivals, [DONE]);
    }
}

#[test]
fn a_frame_waits_only_for_the_chunk_that_has_started() {
    let (mut origin, mut owner, _) = started(Direction::Write);
    origin.write_to(&mut owner, 100);
    origin.channel.outbox.push(&[Head::frame(2).as_bytes(), b"hi"], 0);
    origin.write_to(&mut owner, CHUNK + 2 * HEAD + 2 - 100);
    assert_eq!(owner.arrivals, ["hi"]);
}

#[test]
fn a_short_transfer_takes_turns_with_a_long_one() {
    let (mut origin, mut owner, key) = started(Direction::Write);
    let (local, remote) = (extent(&origin.memory, 0, 10), Locator::new(key, 0));
    origin.channel.start(Transfer { id: 1, direction: Direction::Write, local, remote });
    origin.converse(&mut owner, LEN);
    assert_eq!(origin.arrivals, ["1 done", DONE]);
}

#[test]
fn no_byte_of_a_write_lands_after_a_revoke() {
    let (mut origin, mut owner, key) = started(Direction::Write);
    origin.write_to(&mut owner, HEAD + 100);
    owner.channel.deregister(key);
    origin.converse(&mut owner, LEN);
    assert_eq!(owner.contents().iter().filter(|&&byte| byte != 0).count(), 100);
    assert_eq!(origin.arrivals, [REVOKED]);
}

#[test]
fn a_read_sees_nothing_that_is_written_after_a_revoke() {
    for written in [0, 5, HEAD + 100] {
        let (mut origin, mut owner, key) = started(Direction::Read);
        origin.write_to(&mut owner, HEAD);
        owner.write_to(&mut origin, written);
        owner.channel.deregister(key);
        assert_eq!(Arc::strong_count(&owner.memory), 1, "the channel has let go of the memory");
        fill(&owner.memory, &[255; LEN]);
        origin.converse(&mut owner, LEN);
        assert!(!origin.contents().contains(&255));
        assert_eq!(origin.arrivals, [REVOKED]);
    }
}

#[test]
fn a_cancelled_transfer_sends_no_chunk_that_has_not_started() {
    for direction in [Direction::Read, Direction::Write] {
        let (mut origin, mut owner, _) = started(direction);
        origin.write_to(&mut owner, HEAD + 100);
        owner.write_to(&mut origin, HEAD + 100);
        origin.channel.cancel(0);
        assert_eq!(Arc::strong_count(&origin.memory), 1, "the channel has let go of the memory");
        origin.converse(&mut owner, LEN);
        let is_write = direction == Direction::Write;
        let (target, landed) = if is_write { (&mut owner, CHUNK) } else { (&mut origin, 100) };
        assert_eq!(target.contents().iter().filter(|&&byte| byte != 0).count(), landed);
        assert_eq!(target.channel.take_moved().received, CHUNK as u64);
        assert_eq!(origin.arrivals, [REVOKED]);
    }
}

#[test]
fn a_write_stops_when_its_origin_hears_of_the_revoke() {
    let (mut origin, mut owner, key) = started(Direction::Write);
    origin.write_to(&mut owner, HEAD + 100);
    owner.channel.deregister(key);
    origin.channel.on_revoked(key);
    origin.converse(&mut owner, LEN);
    assert_eq!(owner.channel.take_moved().received, CHUNK as u64);
    assert_eq!(origin.arrivals, [REVOKED]);
}

#[test]
fn a_record_that_no_correct_peer_sends_is_a_violation() {
    let head = |kind, ticket, len, key, offset| Head { kind, ticket, len, key, offset };
    for (bad, what) in [
        (head(0, 0, 0, 0, 0), "an unknown kind"),
        (Head::frame(MAX_FRAME + 1), "an overlong frame"),
        (head(kind::WRITE, 0, CHUNK + 1, 9, 0), "an overlong chunk"),
        (head(kind::WRITE, 0, 2, 1, LEN - 1), "a write past the end"),
        (head(kind::WRITE, 0, 2, 1, usize::MAX), "a write that wraps"),
        (head(kind::LAST_WRITE, 0, 1, 2, 0), "a write to read-only memory"),
        (head(kind::READ, 0, usize::MAX, 2, 1), "a read that wraps"),
        (head(kind::READ, 0, 0, 2, 0), "an empty read"),
        (head(kind::DATA, 0, 1, 0, 0), "data for a write"),
        (head(kind::DATA, 2, 1, 0, 0), "data for nothing"),
        (Head::answer(kind::WRITTEN, 0), "the end of a write that has not gone"),
        (Head::answer(kind::WRITTEN, 1), "the end of a read without its data"),
        (Head::answer(kind::REFUSED, 2), "the end of nothing"),
    ] {
        let mut side = Side::new(&[]);
        let [writable, _] = [true, false].map(|is_writable| side.register(is_writable));
        side.start(Direction::Write, writable);
        side.start(Direction::Read, writable);
        assert!(side.receive(bad.as_bytes()).is_err(), "{what}");
    }
}

#[test]
fn a_peer_that_asks_and_never_reads_is_cut_off() {
    for key in [1, 9] {
        let mut side = Side::new(&[]);
        side.register(false);
        let read = Head { kind: kind::READ, len: 1, key, ..Head::default() };
        let taken = (0..100_000).take_while(|_| side.receive(read.as_bytes()).is_ok()).count();
        assert!((MOST_TRANSFERS..=MOST_QUEUED / HEAD + 1).contains(&taken), "{taken}");
    }
}

#[test]
fn a_peer_that_never_reads_cannot_pile_up_refusals_by_having_its_reads_revoked() {
    let (memory, mut channel) = (memory(64), Channel::default());
    let rounds = (0..10_000).take_while(|_| {
        let key = channel.register(Span::new(extent(&memory, 0, 64), false)).key;
        let reads =
            Head { kind: kind::READ, len: 1, key, ..Head::default() }.as_bytes().repeat(100);
        let is_taken = channel.take(&mut &reads[..]).is_ok();
        channel.deregister(key);
        is_taken
    });
    assert_eq!(rounds.count(), MOST_QUEUED / (100 * HEAD) + 1);
}
