//! Loom models of the hazard slots, the stripe locks, the locks of windows, the operation table and the queues of a pipe.

use std::sync::Arc;
use std::task::{Poll, Waker};

use loom::sync::Mutex;
use loom::sync::atomic::{AtomicU64, Ordering::Relaxed, fence};
use loom::thread;
use rma_core::control::{ControlSegment, Hazard, Slot};
use rma_core::ops::{Completed, OpId, Ops};
use rma_core::pipe::{Bell, Entry, Kind, Queues};
use rma_core::stripe::{StripeId, StripeLocks};
use rma_core::window::{LOCK_WORDS, LockWords, Locks, Scope};

#[derive(Default)]
struct Modelled(AtomicU64);
rma_core::impl_word!(Modelled, AtomicU64, fence, {}, 0);

type Small = ControlSegment<Arc<[Modelled]>, 1, 0>;

fn control() -> Small {
    ControlSegment::new((0..10).map(|_| Modelled::default()).collect())
}

fn enter<'a>(
    ours: &'a Small,
    owner: &Small,
    region: usize,
    generation: u64,
) -> Option<Hazard<'a, Modelled>> {
    Slot(&ours.slots()[0]).enter(owner.generation(region)?, generation)
}

/// Loom's cell fails the model if two accesses to it are not ordered.
fn region() -> Arc<loom::cell::Cell<u64>> {
    #[allow(clippy::arc_with_non_send_sync)]
    Arc::new(loom::cell::Cell::new(0))
}

#[test]
fn the_owner_reuses_a_region_only_after_the_last_access_to_it() {
    loom::model(|| {
        let (owner, peer, data) = (control(), control(), region());
        owner.publish(0, 7);
        owner.publish(1, 8);
        let putter = thread::spawn({
            let (owner, peer, data) = (owner.clone(), peer.clone(), data.clone());
            move || {
                let landed = enter(&peer, &owner, 0, 7).map(|_hazard| data.set(1)).is_some();
                // The slot moves on to another region, which must also release the first.
                assert!(enter(&peer, &owner, 1, 8).is_some());
                landed
            }
        });
        owner.withdraw(0);
        while peer.is_using(7) {
            thread::yield_now();
        }
        let seen = data.replace(2);
        assert_eq!(putter.join().unwrap(), seen == 1);
        assert_eq!(data.get(), 2);
    });
}

#[test]
fn an_epoch_ends_only_after_the_last_access_through_its_pass() {
    loom::model(|| {
        let (owner, origin, data) = (control(), control(), region());
        let is_shut = Arc::new(AtomicU64::new(0));
        owner.publish(0, 7);
        let putter = thread::spawn({
            let (origin, data, is_shut) = (origin.clone(), data.clone(), is_shut.clone());
            move || {
                Slot(&origin.slots()[0]).name_handle(1);
                let hazard = enter(&origin, &owner, 0, 7).filter(|_| is_shut.load(Relaxed) == 0);
                let landed = hazard.map(|_hazard| data.set(1)).is_some();
                // The slot moves on to another pass, which must also release the first.
                Slot(&origin.slots()[0]).name_handle(2);
                assert!(enter(&origin, &owner, 0, 7).is_some());
                landed
            }
        });
        is_shut.store(1, Relaxed);
        while origin.is_using_handle(1, || 1) {
            thread::yield_now();
        }
        let seen = data.replace(2);
        assert_eq!(putter.join().unwrap(), seen == 1);
    });
}

#[test]
fn whoever_enters_a_region_sees_what_it_held_when_it_was_published() {
    loom::model(|| {
        let (owner, peer, data) = (control(), control(), Arc::new(AtomicU64::new(0)));
        let getter = thread::spawn({
            let (owner, data) = (owner.clone(), data.clone());
            move || enter(&peer, &owner, 0, 7).map(|_hazard| data.load(Relaxed))
        });
        data.store(5, Relaxed);
        owner.publish(0, 7);
        assert!(matches!(getter.join().unwrap(), None | Some(5)));
    });
}

type Table = Arc<Mutex<Ops<Arc<()>>>>;

/// Frees an orphan's buffer, as the engine does.
fn release(completed: Completed<'_, Arc<()>>) -> Option<Waker> {
    match completed {
        Completed::Awaited(waker) => return waker,
        Completed::Orphaned(buffer, _) => *buffer = Arc::default(),
    }
    None
}

/// Starts an operation that owns `buffer`, and an engine thread that uses and completes it.
fn start(buffer: &Arc<()>) -> (Table, OpId, thread::JoinHandle<()>) {
    let table = Table::default();
    let id = table.lock().unwrap().insert(buffer.clone());
    let engine = thread::spawn({
        let table = table.clone();
        move || {
            assert_eq!(
                Arc::strong_count(&table.lock().unwrap()[id]),
                2,
                "the buffer outlives the work"
            );
            let waker = release(table.lock().unwrap().complete(id, Ok(())));
            waker.into_iter().for_each(Waker::wake);
        }
    });
    (table, id, engine)
}

#[test]
fn a_future_that_parks_while_its_operation_completes_is_woken() {
    loom::model(|| {
        let buffer = Arc::new(());
        let (table, id, engine) = start(&buffer);
        let (returned, result) = loom::future::block_on(std::future::poll_fn(|cx| {
            let mut table = table.lock().unwrap();
            if table.is_done(id) {
                let (op, result) = table.claim(id);
                return Poll::Ready((std::mem::take(op), result));
            }
            table.park(id, cx.waker());
            Poll::Pending
        }));
        engine.join().unwrap();
        assert!(
            result.is_ok() && Arc::ptr_eq(&returned, &buffer) && table.lock().unwrap().is_empty()
        );
    });
}

#[test]
fn a_future_dropped_while_its_operation_completes_frees_the_buffer_once_and_last() {
    loom::model(|| {
        let buffer = Arc::new(());
        let (table, id, engine) = start(&buffer);
        release(table.lock().unwrap().abandon(id));
        engine.join().unwrap();
        assert!(table.lock().unwrap().is_empty());
        assert_eq!(Arc::strong_count(&buffer), 1);
    });
}

#[test]
fn an_accumulate_shares_its_stripe_with_no_atomic_and_no_other_accumulate() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let words: Arc<[Modelled]> = (0..9).map(|_| Modelled::default()).collect();
        let (data, stripe) = (region(), StripeId::of(0, 0));
        let add = move |rank| {
            let (locks, add) =
                (StripeLocks::<_, 1, 2>::new(&words, rank), |_| data.set(data.get() + 1));
            match rank {
                0 => locks.enter(stripe, 0).map(|_slot| add(())).is_some(),
                _ => locks.lock(stripe).map(|_closed| add(())).is_ok(),
            }
        };
        let others = [1, 2]
            .map(|rank| (rank, add.clone()))
            .map(|(rank, add)| thread::spawn(move || add(rank)));
        add(0);
        others.into_iter().for_each(|other| _ = other.join().unwrap());
        assert!(add(0) && add(1), "a stripe lock or a slot was left taken");
    });
}

#[test]
fn ranks_that_take_a_lock_word_by_themselves_keep_apart() {
    loom::model(|| {
        let words: Arc<[Modelled]> = (0..LOCK_WORDS).map(|_| Modelled::default()).collect();
        let (words, data) = (LockWords::new(words, 0).unwrap(), region());
        let ranks = [(0, Scope::Exclusive(0)), (1, Scope::Shared(0))].map(|(slot, scope)| {
            let mut locks = Locks::new(7, 0, words.clone());
            locks.on_slot(0, Some(words.clone()), slot).unwrap();
            (locks, scope, data.clone())
        });
        let threads = ranks.map(|(mut locks, scope, data)| {
            thread::spawn(move || {
                let events = &mut Default::default();
                if let Some(hold) = locks.take_at_once(scope, events) {
                    data.set(data.get() + 1);
                    locks.release_at_once(hold, events);
                }
            })
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert!(data.get() > 0);
    });
}

fn pipe() -> Queues<Arc<[Modelled]>> {
    Queues::new((0..Queues::words(1)).map(|_| Modelled::default()).collect(), 1)
}

#[test]
fn a_reader_that_arms_its_bell_sees_the_message_or_is_woken() {
    loom::model(|| {
        let (queues, data) = (pipe(), region());
        let writer = thread::spawn({
            let (queues, data) = (queues.clone(), data.clone());
            move || {
                data.set(5);
                queues.send(0, Entry::new(Kind::InRing, 0, 8))
            }
        });
        queues.arm(Bell::Reader);
        let seen = queues.sent(0).map(|_| data.get());
        let is_woken = writer.join().unwrap();
        assert!(seen == Some(5) || (seen.is_none() && is_woken));
    });
}

#[test]
fn a_writer_reuses_a_cell_only_after_its_last_read_and_is_woken_for_it() {
    loom::model(|| {
        let (queues, data) = (pipe(), region());
        let reader = thread::spawn({
            let (queues, data) = (queues.clone(), data.clone());
            move || (data.get(), queues.free(0, Entry::new(Kind::InRing, 0, 8)))
        });
        queues.arm(Bell::Writer);
        let is_reused = queues.freed(0).map(|_| data.set(5)).is_some();
        let (read, is_woken) = reader.join().unwrap();
        assert!(read == 0 && (is_reused || is_woken));
    });
}
