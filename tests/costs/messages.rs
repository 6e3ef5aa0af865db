//! How many packets and answers cross the fabric, or TCP in the tests of that name. Both ranks are driven by hand, so the counts are exact.

use std::cell::Cell;
use std::fmt::Debug;

use rma_async::window::{Locks, Window};
use rma_async::{
    Buf, Condition, Layout, ProgressPlace, Reduction, Region, Remote, Signal, Transport, World,
};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::allocator::allocations;
use crate::support::processes::alone;
use crate::support::{ON_TCP, cases, drive, other, pair};

const LEN: usize = 1 << 16;

thread_local! {
    static PACKETS: Cell<usize> = const { Cell::new(0) };
    static ANSWERS: Cell<usize> = const { Cell::new(0) };
    static PIGGYBACKS: Cell<usize> = const { Cell::new(0) };
    static UNLOCKS: Cell<usize> = const { Cell::new(0) };
    static STREAMS: Cell<usize> = const { Cell::new(0) };
    static FRAMES: Cell<usize> = const { Cell::new(0) };
}

struct Counter;

impl Subscriber for Counter {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |field: &tracing::field::Field, value: &dyn Debug| {
            let kinds = [
                (&PACKETS, "Packed"),
                (&ANSWERS, "Unpacked"),
                (&PIGGYBACKS, "Piggyback"),
                (&UNLOCKS, "Unlock"),
                (&STREAMS, "Stream"),
            ];
            FRAMES.set(FRAMES.get() + usize::from(field.name() == "kind"));
            for (count, kind) in kinds {
                let is_one = field.name() == "kind" && format!("{value:?}") == format!("{kind:?}");
                count.set(count.get() + usize::from(is_one));
            }
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

struct Rig {
    worlds: [World; 2],
    region: Region<Buf<u64>>,
    remote: Remote<u64>,
}

impl Rig {
    fn new(coalesces: bool) -> Self {
        let transport = if ON_TCP { Transport::Tcp } else { Transport::Fabric };
        let builder = World::builder().transport(transport).provider("tcp");
        let worlds = pair(builder.progress_place(ProgressPlace::Manual).coalescing(coalesces));
        let region = worlds[1].expose(worlds[1].buf(LEN).unwrap()).unwrap();
        let remote = drive(&worlds[1], other(&worlds[0]).attach(region.token()));
        Self { worlds, region, remote }
    }

    fn wait<T, E: Debug>(&self, future: impl Future<Output = Result<T, E>>) -> T {
        drive(&self.worlds[1], future)
    }

    fn buf(&self, len: usize) -> Buf<u64> {
        self.worlds[0].buf(len).unwrap()
    }

    /// Drives only the target, until the element at `offset` has `value`.
    fn arrives(&self, offset: usize, value: u64) {
        while self.wait(self.region.get_value(offset)) != value {
            self.worlds[1].endpoint().progress();
        }
    }

    /// The packets that the target gets for all that `start` starts.
    fn packets(&self, start: impl FnOnce()) -> usize {
        tracing::subscriber::with_default(Counter, || {
            start();
            self.wait(self.worlds[0].flush());
        });
        PACKETS.take()
    }
}

fn small_operations_take(coalesces: bool, packets: [usize; 2]) {
    alone(|| {
        let rig = Rig::new(coalesces);
        let puts = || (0..200).for_each(|at| drop(rig.remote.put_value(at, 1)));
        let atomics = || (0..200).for_each(|at| drop(rig.remote.fetch_add(at, 1)));
        assert_eq!([rig.packets(puts), rig.packets(atomics)], packets);
        assert_eq!(rig.wait(rig.remote.get_vec(0, 200)), [2; 200]);
    });
}

// The first goes alone. Over the fabric, a put that does so is no packet.
cases! { small_operations_take:
    operations_that_queue_behind_another_share_a_message(true, [if ON_TCP { 2 } else { 1 }, 2]);
    with_coalescing_off_each_operation_goes_by_itself(false, [if ON_TCP { 200 } else { 0 }, 200]);
}

#[test]
fn a_put_with_a_signal_is_one_frame_and_gets_no_answer_until_a_flush() {
    alone(|| {
        let rig = Rig::new(true);
        let flags = rig.worlds[1].expose(rig.worlds[1].buf::<u32>(1).unwrap()).unwrap();
        let flag = rig.wait(other(&rig.worlds[0]).attach(flags.token()));
        tracing::subscriber::with_default(Counter, || {
            for (count, len) in [(1, 1), (2, 1500), (3, 0)] {
                rig.remote.put_signal(0, &vec![7; len], Signal::add(&flag, 0, 1)).unwrap();
                rig.wait(other(&rig.worlds[1]).wait_until(&flags, 0, Condition::Equal(count)));
                (0..100).for_each(|_| _ = rig.worlds[0].endpoint().progress());
            }
            assert_eq!((FRAMES.take(), PACKETS.take()), (3, 3));
            assert!(rig.worlds[0].endpoint().pending().is_empty());
            rig.wait(rig.worlds[0].flush());
            assert_eq!((FRAMES.take(), ANSWERS.take()), (2, 1));
        });
    });
}

#[test]
fn a_lone_operation_and_a_full_batch_go_with_no_further_call() {
    alone(|| {
        let rig = Rig::new(true);
        for at in 0..3 {
            let lone = match at {
                0 => rig.remote.put_value(at, 7),
                1 => rig.remote.store(at, 7),
                _ => rig.remote.accumulate_slice(at, &[7], Reduction::SUM),
            };
            rig.arrives(at, 7);
            rig.wait(lone);
        }
        let mut batch = other(&rig.worlds[0]).batch();
        (0..800).for_each(|at| batch.put(&rig.remote, at, &[9]).unwrap());
        rig.arrives(0, 9);
        assert_eq!(rig.wait(rig.region.get_value(799)), 0);
    });
}

#[test]
fn a_batch_and_an_aggregator_send_as_few_messages_as_their_bounds_allow() {
    alone(|| {
        let rig = Rig::new(false);
        let batched = rig.packets(|| {
            let mut batch = other(&rig.worlds[0]).batch();
            (0..2000).for_each(|at| batch.put(&rig.remote, at, &[1]).unwrap());
        });
        let aggregated = rig.packets(|| {
            let mut updates = rig.worlds[0].aggregator(100).unwrap();
            (0..1000).for_each(|at| rig.wait(updates.put(&rig.remote, at, &[1])));
        });
        assert_eq!((batched, aggregated), (3, 10));
    });
}

#[test]
fn a_reused_batch_allocates_nothing_over_a_network() {
    alone(|| {
        let rig = Rig::new(true);
        let (mut batch, mut before) = (other(&rig.worlds[0]).batch(), 0);
        for round in 0..200 {
            if round == 100 {
                before = allocations();
            }
            (1..300).for_each(|at| batch.put(&rig.remote, at, &[round]).unwrap());
            let ticket = batch.fetch_add(&rig.remote, 0, 1).unwrap();
            let replies = rig.wait(batch.finish());
            assert_eq!(replies.value(ticket).unwrap(), round);
            batch = replies.into_batch();
        }
        // rustls allocates three times for each record, and a round is two of those.
        let of_rustls =
            if rig.worlds[0].endpoint().transport_name() == "tcp:tls" { 600 } else { 0 };
        assert!(allocations() - before <= of_rustls, "{}", allocations() - before);
    });
}

#[test]
fn a_layout_is_sent_once_and_only_its_small_blocks_are_packed() {
    alone(|| {
        let rig = Rig::new(true);
        let get = |layout: &Layout<u64>| {
            rig.packets(|| drop(rig.remote.select(layout).get(0, rig.buf(layout.len()))))
        };
        // Over the fabric its elements fill four packets, and its description eight.
        let packets = if ON_TCP { 1 } else { 4 };
        let scattered = Layout::elements((0..8000).map(|index| index * 7 % LEN)).unwrap();
        let [first, second, third] = [get(&scattered), get(&scattered), get(&scattered.clone())];
        assert!(
            first >= 2 * packets && (second, third) == (packets, packets),
            "{first}, {second}, {third}"
        );
        assert_eq!(get(&Layout::strided(2048, &[(10, 4096)]).unwrap()), 0);
        assert_eq!(get(&Layout::indexed([0..20_000, 30_000..30_002, 40_000..60_000]).unwrap()), 1);
    });
}

#[test]
fn large_transfers_go_in_place_and_a_large_message_takes_two_frames() {
    alone(|| {
        let rig = Rig::new(true);
        rig.packets(|| {
            rig.wait(rig.remote.get(0, rig.wait(rig.remote.put(0, rig.buf(LEN)))));
            let _receive =
                other(&rig.worlds[1]).recv_into(1, rig.worlds[1].buf::<u64>(LEN).unwrap());
            rig.wait(other(&rig.worlds[0]).send(1, rig.buf(LEN)));
        });
        assert_eq!(FRAMES.take(), 2);
    });
}

#[test]
fn a_stream_that_fetches_nothing_has_one_answer_for_sixteen_packets() {
    alone(|| {
        let rig = Rig::new(true);
        let packets = rig.packets(|| drop(rig.remote.accumulate(0, rig.buf(LEN), Reduction::SUM)));
        assert_eq!((packets, ANSWERS.take()), if ON_TCP { (8, 1) } else { (33, 3) });
    });
}

#[test]
fn a_small_operation_does_not_wait_for_the_end_of_a_stream() {
    alone(|| {
        let rig = Rig::new(true);
        let ones = || rig.worlds[0].buf_from(&[1; LEN - 1]).unwrap();
        (0..40).for_each(|_| drop(rig.remote.accumulate(1, ones(), Reduction::SUM)));
        // An atomic waits only for the accumulates on its own element, and a get for none.
        assert_eq!(rig.wait(rig.remote.fetch_add(0, 1)), 0);
        let seen = rig.wait(rig.remote.get_value(LEN - 1));
        assert!(seen < 20, "it came after {seen} of 40");
    });
}

fn a_put_and_its_unlock_take(coalesces: bool, piggybacks_and_unlocks: (usize, usize)) {
    alone(|| {
        let rig = Rig::new(coalesces);
        let [ours, theirs] = rig.worlds.each_ref().map(|it| Window::<u64, Locks>::allocate(it, 1));
        let (ours, theirs) = rig.wait(futures::future::try_join(ours, theirs));
        let part = rig.wait(ours.lock_shared(1));
        rig.packets(|| {
            drop(part.put_value(0, 7));
            rig.wait(part.unlock());
        });
        assert_eq!((PIGGYBACKS.take(), UNLOCKS.take()), piggybacks_and_unlocks);
        assert_eq!(*drive(&rig.worlds[0], theirs.lock_local()), [7]);
    });
}

cases! { a_put_and_its_unlock_take:
    an_unlock_rides_on_a_small_put(true, (1, 0));
    with_coalescing_off_an_unlock_goes_by_itself(false, (0, 1));
}

#[test]
fn allocating_from_a_held_lease_and_freeing_send_nothing() {
    alone(|| {
        let rig = Rig::new(true);
        let owner = other(&rig.worlds[0]);
        drop(rig.wait(owner.alloc::<u8>(1 << 20)));
        let _first = rig.wait(owner.alloc::<u8>(1));
        rig.packets(|| {
            (0..1000).for_each(|len| drop(rig.wait(owner.alloc::<u8>(len))));
            // Whatever was sent comes before this and its answer.
            rig.wait(rig.remote.load(0));
        });
        assert_eq!(FRAMES.take(), 2);
    });
}

fn the_messages_of_a_pipe_take(coalesces: bool, frames: usize) {
    alone(|| {
        let rig = Rig::new(coalesces);
        let mut reader = other(&rig.worlds[1]).pipe_reader::<u8>("p", 1 << 20).unwrap();
        let mut writer = rig.wait(other(&rig.worlds[0]).pipe_writer::<u8>("p"));
        rig.packets(|| {
            (0..500).for_each(|_| rig.wait(writer.send([1; 64])));
            (0..500).for_each(|_| drop(drive(&rig.worlds[0], reader.recv())));
        });
        assert_eq!(STREAMS.take(), frames);
    });
}

// The first goes alone, and 227 fill a frame of the fabric.
cases! { the_messages_of_a_pipe_take:
    messages_that_follow_each_other_through_a_pipe_share_frames(true, if ON_TCP { 2 } else { 4 });
    with_coalescing_off_each_message_of_a_pipe_goes_by_itself(false, 500);
}
