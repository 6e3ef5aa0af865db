//! Loom models of the ring and the doorbell.

use std::sync::Arc;

use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::mpsc;
use loom::thread;

use crate::bell;
use crate::ring::{self, Consumer, Producer};

#[derive(Default)]
struct Modelled(AtomicU64);
rma_core::impl_word!(Modelled, AtomicU64, fence, {}, 0);

type Words = Arc<[Modelled]>;

fn small_ring() -> (Producer<Words, 4>, Consumer<Words, 4>) {
    let words: Words = (0..ring::words(4, 64)).map(|_| Modelled::default()).collect();
    (Producer::new(words.clone()), Consumer::new(words))
}

fn model(run: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(run);
}

#[test]
fn frames_arrive_whole_and_in_order_around_the_ring() {
    // Five cells, so the last record reuses the first cell, and the one before clears a payload cell.
    const FRAMES: [&[u8]; 4] = [&[1; 64], &[2; 8], &[3; 3], &[4; 8]];
    model(|| {
        let (mut producer, mut consumer) = small_ring();
        let sender = thread::spawn(move || {
            for frame in FRAMES {
                while !producer.push(&[], frame) {
                    thread::yield_now();
                }
            }
        });
        for expected in FRAMES {
            let mut frame = [0; 64];
            let len = loop {
                match consumer.pop(&mut frame, None).unwrap() {
                    Some(popped) => break popped.len,
                    None => thread::yield_now(),
                }
            };
            assert_eq!(&frame[..len], expected);
        }
        sender.join().unwrap();
        assert!(consumer.pop(&mut [0; 64], None).unwrap().is_none());
    });
}

/// Waits as the engine does. Loom reports a lost wake-up as a deadlock.
fn sleep_until(bell: &Modelled, eventfd: &mpsc::Receiver<()>, mut poll: impl FnMut() -> bool) {
    while !poll() {
        bell::arm([bell].into_iter());
        if poll() {
            return;
        }
        eventfd.recv().unwrap();
    }
}

fn doorbell() -> (Arc<Modelled>, mpsc::Receiver<()>, impl Fn()) {
    let (bell, (write, read)) = (Arc::new(Modelled::default()), mpsc::channel());
    (bell.clone(), read, move || {
        if bell::must_ring(&*bell) {
            write.send(()).unwrap();
        }
    })
}

#[test]
fn a_sleeping_consumer_is_woken_for_every_frame() {
    model(|| {
        let (mut producer, mut consumer) = small_ring();
        let (bell, eventfd, ring) = doorbell();
        let sender = thread::spawn(move || {
            for _ in 0..2 {
                assert!(producer.push(&[], &[]));
                ring();
            }
            ring
        });
        for _ in 0..2 {
            sleep_until(&bell, &eventfd, || consumer.pop(&mut [0; 64], None).unwrap().is_some());
        }
        drop(sender.join().unwrap());
    });
}

#[test]
fn a_sleeping_producer_is_woken_when_there_is_room() {
    model(|| {
        let (mut producer, mut consumer) = small_ring();
        while producer.push(&[], &[]) {}
        let (bell, eventfd, ring) = doorbell();
        let receiver = thread::spawn(move || {
            assert!(consumer.pop(&mut [0; 64], None).unwrap().unwrap().made_room);
            ring();
            ring
        });
        sleep_until(&bell, &eventfd, || producer.push(&[], &[]));
        drop(receiver.join().unwrap());
    });
}
