//! Every mode in every place, and runtimes that are unfit or that go away.

use futures::executor::block_on;
use rma_async::ProgressMode::{self, Adaptive, Interrupt, Poll};
use rma_async::ProgressPlace::{self, Manual, Runtime, Thread};
use rma_async::{ErrorKind, World};
use tokio::runtime::Builder;

use crate::support::processes::{Processes, alone, job};
use crate::support::{MIB, assert_fails, cases, one_thread_runtime, other, pair};
use crate::tour::{tour, tour_both};

fn works(mode: ProgressMode, place: ProgressPlace) {
    let outcome = Processes::ranks(2).run(|| {
        let world = World::builder().progress_mode(mode).progress_place(place).init();
        one_thread_runtime().block_on(async { tour(world.await?).await }).unwrap();
    });
    outcome.succeeds();
}

cases! { works:
    adaptive_progress_works_on_a_thread(Adaptive, Thread);
    adaptive_progress_works_on_the_runtime(Adaptive, Runtime);
    adaptive_progress_works_by_hand(Adaptive, Manual);
    polling_progress_works_on_a_thread(Poll, Thread);
    polling_progress_works_on_the_runtime(Poll, Runtime);
    polling_progress_works_by_hand(Poll, Manual);
    interrupt_progress_works_on_a_thread(Interrupt, Thread);
    interrupt_progress_works_on_the_runtime(Interrupt, Runtime);
    interrupt_progress_works_by_hand(Interrupt, Manual);
}

#[test]
fn calling_progress_by_hand_serves_peers() {
    let outcome = Processes::ranks(2).env("RMA_PROGRESS_PLACE", "manual").join(async |world| {
        if world.rank() == 0 {
            while world.endpoint().stats().heap_used() == 0 {
                world.endpoint().progress();
            }
        } else {
            assert_eq!(other(&world).alloc::<u8>(MIB).await?.len(), MIB);
        }
        world.close().await
    });
    outcome.succeeds();
}

#[test]
fn calling_progress_by_hand_does_not_deafen_the_progress_task() {
    alone(|| {
        one_thread_runtime().block_on(async {
            let [owner, caller] = pair(World::builder().progress_place(Runtime));
            let region = owner.expose(owner.buf::<u8>(1).unwrap()).unwrap();
            // The tasks go to sleep here, and cannot run while the connection is made by hand.
            tokio::task::yield_now().await;
            let mut attach = tokio::task::unconstrained(other(&caller).attach(region.token()));
            while futures::poll!(&mut attach).is_pending() {
                owner.endpoint().progress();
                caller.endpoint().progress();
            }
            assert_eq!(other(&caller).alloc::<u8>(1).await.unwrap().len(), 1);
        });
    });
}

fn is_refused(runtime: fn() -> Option<tokio::runtime::Runtime>) {
    alone(|| {
        let runtime = runtime();
        let _context = runtime.as_ref().map(|runtime| runtime.enter());
        let worlds = World::builder().progress_place(Runtime).local(2);
        assert_fails(worlds, ErrorKind::InvalidInput, "a tokio runtime with I/O and time enabled");
    });
}

cases! { is_refused:
    progress_on_no_runtime_is_an_error(|| None);
    progress_on_a_runtime_without_io_is_an_error(|| Builder::new_current_thread().enable_time().build().ok());
    progress_on_a_runtime_without_time_is_an_error(|| Builder::new_current_thread().enable_io().build().ok());
}

fn outlives_its_runtime(place: ProgressPlace) {
    alone(|| {
        let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let worlds = runtime.block_on(async { pair(World::builder().progress_place(place)) });
        let [zero, one] = &worlds;
        runtime.spawn(other(one).recv::<u8>(10));
        runtime.spawn(other(zero).send(11, zero.buf_from(&vec![3u8; 8 * MIB]).unwrap()));
        let waiting = other(zero).recv_value::<u8>(12);
        let waiting = std::thread::spawn(|| block_on(waiting));
        runtime.block_on(async { futures::try_join!(zero.barrier(), one.barrier()) }).unwrap();
        drop(runtime);

        assert!(*block_on(other(one).recv::<u8>(11)).unwrap() == *vec![3; 8 * MIB]);
        block_on(other(one).send_value(12, 4u8)).unwrap();
        assert_eq!(waiting.join().unwrap().unwrap(), 4);
        block_on(tour_both(worlds));
    });
}

cases! { outlives_its_runtime:
    work_goes_on_when_the_runtime_is_dropped(Thread);
    work_goes_on_when_the_runtime_that_ran_progress_is_dropped(Runtime);
}

#[test]
fn messages_sent_just_before_closing_arrive() {
    job(2, async |world| {
        let peer = other(&world);
        for len in [8, 8 * MIB] {
            if world.rank() == 0 {
                drop(peer.send_slice(1, &vec![6u8; len]));
            } else {
                assert!(*peer.recv::<u8>(1).await? == *vec![6; len]);
            }
        }
        world.close().await
    });
}
