//! Futures that are dropped or forgotten part of the way.

use futures::executor::block_on;
use futures::future::{FutureExt, LocalBoxFuture};
use rma_async::window::{Locks, Window};

use crate::support::*;

promises! {
    a_receive_cancelled_after_any_number_of_polls_loses_nothing([1, 2]);
    a_dropped_future_leaks_nothing_and_spares_its_neighbours([2]);
    a_forgotten_future_spares_its_neighbours([2]);
    threads_that_cancel_receives_get_each_message_once([2]);
    every_future_resolves_when_another_thread_closes([2]);
    dropping_a_runtime_with_work_pending_loses_no_message([2]);
}

async fn a_receive_cancelled_after_any_number_of_polls_loses_nothing(
    worlds: Vec<World>,
) -> Result<()> {
    let ((receiver, sender), home) = (ends(&worlds)?, last(&worlds));
    for (len, form) in KINDS.into_iter().flat_map(|len| (0..4).map(move |form| (len, form))) {
        let receive = |has_buffer: bool| match has_buffer {
            true => sender.recv_into(1, home.buf(len + 1).unwrap()).map(|r| Ok(r?)).boxed(),
            false => sender.recv::<u8>(1).boxed(),
        };
        for polls in 0.. {
            let mut first = receive(form & 1 == 0);
            drop(receiver.send_slice(1, &pattern(len, polls)));
            drop(receiver.send_value(1, 42u8));
            // Past this many, the receive is waiting for a thread and is in no new state.
            let early = match polls {
                ..24 => poll_times(&mut first, polls).await,
                _ => Some((&mut first).await),
            };
            drop(first);
            let has_finished = early.is_some();
            let message = match early {
                Some(message) => message?,
                None => receive(form & 2 == 0).await?,
            };
            assert_pattern(&message, len, polls);
            assert_eq!(sender.recv_value::<u8>(1).await?, 42);
            if has_finished {
                break;
            }
        }
    }
    close(worlds).await
}

type Erased = LocalBoxFuture<'static, ()>;

/// A barrier. If a collective `may_be_cancelled`, one may fail for that first.
async fn fall_in_step(worlds: &[World], may_be_cancelled: bool) -> Result<()> {
    let first = futures::future::join_all(worlds.iter().map(World::barrier)).await;
    match first.into_iter().collect() {
        Err(error) if may_be_cancelled && error.kind() == ErrorKind::Mismatch => {
            barrier(worlds).await
        }
        met => met,
    }
}

/// Starts each kind of operation on a buffer between guards, and gives it to `abandon` part of the way.
async fn abandon_each_kind(worlds: &[World], abandon: fn(Erased)) -> Result<()> {
    let (receiver, sender) = ends(worlds)?;
    let (_region, remote) = share_zeros::<u8>(worlds, 2 * LARGE).await?;
    let (_counter, word) = share_zeros::<u64>(worlds, 1).await?;
    for (len, polls) in KINDS.into_iter().flat_map(|len| (0..4).map(move |polls| (len, polls))) {
        for kind in 0..11 {
            let mut front = patterned(&worlds[0], len + 128, 0)?;
            let mut buffer = front.split_off(64)?;
            let back = buffer.split_off(len)?;
            let tag = (len + polls) as u64;
            let mut future = match kind {
                0 => remote.put(0, buffer).map(drop).boxed_local(),
                1 => remote.get(0, buffer).map(drop).boxed_local(),
                2 => remote.get_notify(0, buffer, 0).map(drop).boxed_local(),
                3 => receiver.send(tag, buffer).map(drop).boxed_local(),
                4 => {
                    drop(sender.send_slice(tag, &pattern(len, 9)));
                    receiver.recv_into(tag, buffer).map(drop).boxed_local()
                }
                5 => worlds[0].expose(buffer)?.revoke().map(drop).boxed_local(),
                6 => remote.get_vec(0, len).map(drop).boxed_local(),
                7 => remote.put_notify(0, buffer, 0).map(drop).boxed_local(),
                8 => remote
                    .select(&Layout::strided(1, &[(len, 2)])?)
                    .get(0, buffer)
                    .map(drop)
                    .boxed_local(),
                9 => {
                    drop(worlds[1].broadcast(1, worlds[1].buf::<u8>(len)?));
                    worlds[0].broadcast(1, buffer).map(drop).boxed_local()
                }
                _ => word.fetch_add(0, 1).map(drop).boxed_local(),
            };
            poll_times(&mut future, polls).await;
            abandon(future);
            let bystander = patterned(&worlds[0], len, 3)?;
            if kind == 3 {
                assert_pattern(&sender.recv(tag).await?, len, 64);
            }
            worlds[0].flush().await?;
            fall_in_step(worlds, kind == 9).await?;
            assert_pattern(&front, 64, 0);
            assert_pattern(&back, 64, 64 + len);
            assert_pattern(&bystander, len, 3);
        }
    }
    assert_eq!(word.load(0).await?, 12);
    // This follows the messages that forgotten receives are still waiting for.
    sender.send_value(0, 0u8).await?;
    receiver.recv_value::<u8>(0).await?;
    Ok(())
}

/// The same for the futures that have no buffer. Rank 1 does its part of those that need that.
async fn abandon_the_rest(worlds: &[World], abandon: fn(Erased)) -> Result<()> {
    let ((peer, back), [zero, one]) = (ends(worlds)?, [&worlds[0], &worlds[1]]);
    let (guard, (region, words)) =
        (patterned(one, 1000, 5)?, share_zeros::<u64>(worlds, 100).await?);
    for (polls, kind) in
        [0, 1, 2, 3, 8, 30].into_iter().flat_map(|polls| (0..11).map(move |kind| (polls, kind)))
    {
        let both = |start: fn(&World) -> LocalBoxFuture<'static, Result<()>>| {
            (drop(start(one)), start(zero)).1
        };
        let future = match kind {
            0 => erased(peer.alloc::<u8>(LARGE)),
            1 => erased(peer.alloc::<u8>(100).await?.deliver(1)),
            2 => erased(peer.attach(region.token())),
            3 => erased(words.accumulate_slice(0, &[1; 100], Reduction::SUM)),
            4 => {
                let mut aggregator = zero.aggregator(10)?;
                aggregator.accumulate(&words, 0, &[1; 100], Reduction::SUM).await?;
                erased(aggregator.flush())
            }
            5 => erased(peer.notified(7)),
            6 => (back.pipe_reader::<u8>("pipe", 64)?, erased(peer.pipe_writer::<u8>("pipe"))).1,
            7 => erased(peer.flush()),
            8 => both(|world| erased(world.allreduce_value(1u32, Reduction::SUM))),
            9 => both(|world| erased(world.split(0, 0))),
            _ => both(|world| erased(Window::<u8, Locks>::allocate(world, 100))),
        };
        let mut future = future.map(drop).boxed_local();
        poll_times(&mut future, polls).await;
        abandon(future);
        fall_in_step(worlds, kind >= 8).await?;
    }
    zero.flush().await?;
    assert_eq!(*region.revoke().await?, [12; 100]);
    assert_pattern(&guard, 1000, 5);
    Ok(())
}

async fn a_dropped_future_leaks_nothing_and_spares_its_neighbours(
    worlds: Vec<World>,
) -> Result<()> {
    abandon_each_kind(&worlds, drop).await?;
    abandon_the_rest(&worlds, drop).await?;
    // Messages that were given back are held until they are received or refused.
    close_each(worlds.clone()).await;
    until(&worlds, || worlds.iter().all(|world| used(world) == 0)).await;
    Ok(())
}

async fn a_forgotten_future_spares_its_neighbours(worlds: Vec<World>) -> Result<()> {
    abandon_each_kind(&worlds, std::mem::forget).await?;
    abandon_the_rest(&worlds, std::mem::forget).await?;
    close(worlds).await
}

async fn threads_that_cancel_receives_get_each_message_once(worlds: Vec<World>) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    let threads = [(); 3].map(|()| {
        let sender = sender.clone();
        std::thread::spawn(move || {
            let tries = (0..4).cycle().map(|n| block_on(poll_times(&mut sender.recv::<u32>(1), n)));
            tries.flatten().take(40).map(|message| message.unwrap()[0]).collect::<Vec<_>>()
        })
    });
    for number in 0..120u32 {
        drop(receiver.send_slice(1, &vec![number; [1, 5000][number as usize % 2]]));
    }
    until(&worlds, || threads.iter().all(|thread| thread.is_finished())).await;
    let mut numbers: Vec<_> = threads.into_iter().flat_map(|t| t.join().unwrap()).collect();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..120u32));
    close(worlds).await
}

async fn every_future_resolves_when_another_thread_closes(worlds: Vec<World>) -> Result<()> {
    let (_region, remote) = share_zeros::<u8>(&worlds, LARGE).await?;
    let threads = KINDS.map(|len| {
        let (world, remote) = (worlds[0].clone(), remote.clone());
        std::thread::spawn(move || -> Result<()> {
            loop {
                drop(world.recv::<u8>(1));
                block_on(remote.put_notify(0, world.buf(len)?, 1))?;
            }
        })
    });
    worlds[1].notified_many(1, 10).await?;
    close(worlds).await?;
    for thread in threads {
        fails(thread.join().unwrap(), ErrorKind::Closed);
    }
    Ok(())
}

async fn dropping_a_runtime_with_work_pending_loses_no_message(worlds: Vec<World>) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
    runtime.spawn(receiver.send(1, patterned(&worlds[0], LARGE, 1)?));
    runtime.spawn(sender.recv::<u8>(2));
    drop(runtime);
    receiver.send_value(2, 42u8).await?;
    assert_pattern(&sender.recv(1).await?, LARGE, 1);
    assert_eq!(sender.recv_value::<u8>(2).await?, 42);
    close(worlds).await
}
