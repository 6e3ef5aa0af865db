//! No wake-up is lost, whoever sleeps and however many do.

use std::time::{Duration, Instant};

use futures::executor::block_on;
use rma_async::{Peer, ProgressMode, ProgressPlace, Result, World};

use crate::support::processes::{Processes, alone};
use crate::support::{MIB, cases, other, pair};

/// Passes up to 400 µs, which is on both sides of the time that a waiter spins.
fn random_gap(state: &mut u64) {
    *state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
    let (start, gap) = (Instant::now(), Duration::from_nanos((*state >> 33) % 400_000));
    match *state >> 62 {
        0 => {}
        1 => std::thread::sleep(gap),
        _ => while start.elapsed() < gap / 16 {},
    }
}

fn never_stalls(mode: &str, place: &str) {
    const ROUNDS: u64 = 1_500;
    let len_of = |round| if round % 150 == 7 { 16 * MIB / 8 } else { 1 };
    let ranks = Processes::ranks(2).env("RMA_PROGRESS_MODE", mode).env("RMA_PROGRESS_PLACE", place);
    let outcome = ranks.join(async |world| {
        // One thread posts and never polls, while this one sleeps until the peer's message comes.
        let (next, rounds) = std::sync::mpsc::channel();
        let poster = world.clone();
        let poster = std::thread::spawn(move || {
            let mut random = poster.rank() as u64;
            for round in rounds {
                random_gap(&mut random);
                drop(other(&poster).send_slice(1, &vec![round; len_of(round)]));
            }
        });
        for round in 0..ROUNDS {
            next.send(round).unwrap();
            assert!(*other(&world).recv::<u64>(1).await? == *vec![round; len_of(round)]);
        }
        drop(next);
        poster.join().unwrap();
        world.close().await
    });
    outcome.succeeds();
}

cases! { never_stalls:
    interrupts_on_a_thread_lose_no_wake_up("interrupt", "thread");
    interrupts_on_the_runtime_lose_no_wake_up("interrupt", "runtime");
    adaptive_progress_on_a_thread_loses_no_wake_up("adaptive", "thread");
    adaptive_progress_on_the_runtime_loses_no_wake_up("adaptive", "runtime");
}

async fn converse(peer: Peer, tag: u64, rounds: u64) -> Result<()> {
    for round in 0..rounds {
        peer.send_value(tag, [tag, round]).await?;
        assert_eq!(peer.recv_value::<[u64; 2]>(tag).await?, [tag, round]);
    }
    Ok(())
}

fn many_wait_at_once(mode: ProgressMode, place: ProgressPlace) {
    const TASKS: u64 = 1_500;
    const THREADS: u64 = 6;
    alone(|| {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(4).enable_all().build().unwrap();
        let _context = runtime.enter();
        let worlds = pair(World::builder().progress_mode(mode).progress_place(place));
        let (mut tasks, mut threads) = (Vec::new(), Vec::new());
        for world in &worlds {
            tasks.extend((0..TASKS).map(|tag| runtime.spawn(converse(other(world), tag, 10))));
            for tag in TASKS..TASKS + THREADS {
                let conversation = converse(other(world), tag, 200);
                threads.push(std::thread::spawn(|| block_on(conversation)));
            }
        }
        tasks.into_iter().for_each(|task| block_on(task).unwrap().unwrap());
        threads.into_iter().for_each(|thread| thread.join().unwrap().unwrap());
        block_on(futures::future::try_join_all(worlds.map(World::close))).unwrap();
    });
}

cases! { many_wait_at_once:
    many_tasks_and_threads_wait_at_once(ProgressMode::Adaptive, ProgressPlace::Thread);
    many_wait_at_once_on_interrupts(ProgressMode::Interrupt, ProgressPlace::Thread);
    many_wait_at_once_while_progress_polls(ProgressMode::Poll, ProgressPlace::Thread);
    many_wait_at_once_with_progress_on_the_runtime(ProgressMode::Adaptive, ProgressPlace::Runtime);
}
