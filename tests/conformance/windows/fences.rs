//! Fence epochs.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures::executor::block_on;
use futures::future::{join_all, try_join_all};
use rma_async::window::{Fence, Window};

use super::{parts, windows};
use crate::support::*;

promises! {
    a_fence_waits_for_every_rank_and_for_dropped_operations([1, 2, 3, 6]);
    a_read_only_epoch_keeps_the_slice_and_refuses_every_write([2]);
    a_handle_fails_once_its_epoch_has_ended([1, 2]);
    a_thread_that_puts_across_the_end_of_an_epoch_never_touches_the_slice([2]);
    ranks_that_disagree_on_a_fence_all_fail_and_get_their_buffers([2, 5]);
    a_dropped_operation_that_fails_fails_the_fence_on_every_rank([3]);
    a_death_fails_the_fence_of_every_survivor([2, 7]);
    a_rank_that_is_cut_off_with_a_put_in_flight_lets_nobody_pass([4]);
}

async fn a_fence_waits_for_every_rank_and_for_dropped_operations(worlds: Vec<World>) -> Result<()> {
    let ranks = worlds.iter().map(async |world| {
        let [next, previous] = [1, world.size() - 1].map(|by| (world.rank() + by) % world.size());
        let mut window = Window::<u8, Fence>::allocate(world, 2 * LARGE).await?;
        for len in KINDS {
            window.fill(0);
            let epoch = window.fence().await?;
            drop(epoch.target(next).await?.put(0, patterned(world, len, world.rank())?));
            let epoch = epoch.next().await?;
            let seen = epoch.target(world.rank()).await?.get(0, world.buf(len)?).await?;
            drop(epoch.target(previous).await?.put(LARGE, seen));
            window = epoch.end().await?;
            assert_pattern(&window[..len], len, previous);
            assert_pattern(&window[LARGE..][..len], len, world.rank());
        }
        Ok::<_, Error>(window)
    });
    let mut windows = try_join_all(ranks).await?;
    let late = windows.pop().unwrap();
    let mut fences: Vec<_> = windows.into_iter().map(Window::fence).collect();
    for fence in &mut fences {
        assert_pending(fence).await;
    }
    fences.push(late.fence());
    try_join_all(fences).await?;
    close(worlds).await
}

async fn a_read_only_epoch_keeps_the_slice_and_refuses_every_write(
    worlds: Vec<World>,
) -> Result<()> {
    let ranks = worlds.iter().map(async |world| {
        let (other, ours) = (1 - world.rank(), world.rank() as u64);
        let mut window = Window::<u64, Fence>::allocate(world, 1).await?;
        window[0] = ours;
        let epoch = window.fence_read_only().await?;
        let part = epoch.target(other).await?;
        assert_eq!(
            (epoch[0], part.get_value(0).await?, part.load(0).await?),
            (ours, 1 - ours, 1 - ours)
        );
        blames(part.put_value(0, 9).await, ErrorKind::ReadOnly, other);
        blames(part.fetch_add(0, 9).await, ErrorKind::ReadOnly, other);
        blames(part.accumulate_slice(0, &[9], Reduction::SUM).await, ErrorKind::ReadOnly, other);
        blames(world.peer(other)?.batch().put(&part, 0, &[9]), ErrorKind::ReadOnly, other);
        let epoch = epoch.next().await?;
        epoch.target(other).await?.fetch_add(0, 5).await?;
        let epoch = epoch.next_read_only().await?;
        assert!(!epoch.target(other).await?.is_writable() && epoch[0] == ours + 5);
        Ok::<_, Error>(())
    });
    try_join_all(ranks).await?;
    close(worlds).await
}

async fn a_handle_fails_once_its_epoch_has_ended(worlds: Vec<World>) -> Result<()> {
    let ranks = worlds.iter().map(async |world| {
        let other = world.size() - 1 - world.rank();
        let epoch = Window::<u64, Fence>::allocate(world, LARGE).await?.fence().await?;
        let early = epoch.target(other);
        let mut epoch = epoch.next().await?;
        let mut stale = Vec::from_iter(early.await.ok());
        let mut batches = Vec::new();
        for _ in 0..2 {
            let (part, mut batch) = (epoch.target(other).await?, world.peer(other)?.batch());
            stale.extend([part.slice(..)?, part.on(&world.endpoint().lane()?)?]);
            epoch = epoch.next().await?;
            batch.put(&part, 0, &[1])?;
            batches.push(batch);
            stale.push(part);
        }
        let attempts = stale.iter().flat_map(|part| {
            [
                erased(part.put_value(0, 1)),
                erased(part.get_value(0)),
                erased(part.fetch_add(0, 1)),
                erased(part.accumulate_slice(0, &[1], Reduction::SUM)),
                erased(part.put_notify(0, world.buf(1).unwrap(), 1)),
                erased(part.put(0, world.buf_from(&vec![1; LARGE / 8]).unwrap())),
            ]
        });
        let batches = batches.into_iter().map(|batch| erased(batch.finish()));
        for outcome in join_all(attempts.chain(batches)).await {
            fails(outcome, ErrorKind::OutsideEpoch);
        }
        epoch.target(other).await?.put_value(1, 2).await?;
        assert_eq!(epoch.end().await?[..3], [0, 2, 0]);
        Ok::<_, Error>(())
    });
    try_join_all(ranks).await?;
    close(worlds).await
}

async fn a_thread_that_puts_across_the_end_of_an_epoch_never_touches_the_slice(
    worlds: Vec<World>,
) -> Result<()> {
    const LEN: usize = 100_000;
    let [mut origin, mut target] = parts::<2, Fence>(&worlds, LEN).await?;
    for _ in 0..5 {
        let (ours, theirs) = futures::try_join!(origin.fence(), target.fence())?;
        let (part, has_begun) = (ours.target(1).await?, AtomicBool::new(false));
        (origin, target) = std::thread::scope(|scope| {
            let putter = scope.spawn(|| {
                loop {
                    block_on(part.put_slice(0, &[1; LEN]))?;
                    has_begun.store(true, Relaxed);
                }
            });
            while !has_begun.load(Relaxed) {
                std::thread::yield_now();
            }
            let ends = async { futures::try_join!(ours.end(), theirs.end()) };
            // This thread is inside an executor already.
            let (origin, mut target) = scope.spawn(|| block_on(ends)).join().unwrap()?;
            // From the end, where a put that is still under way has not been.
            target.iter_mut().rev().for_each(|word| *word = 2);
            fails::<(), Error>(putter.join().unwrap(), ErrorKind::OutsideEpoch);
            Ok::<_, Error>((origin, target))
        })?;
        assert!(*target == [2; LEN]);
    }
    close(worlds).await
}

async fn ranks_that_disagree_on_a_fence_all_fail_and_get_their_buffers(
    worlds: Vec<World>,
) -> Result<()> {
    for case in 0..4 {
        let mut windows = windows::<u8, Fence>(&worlds, 1).await?;
        windows.iter_mut().for_each(|window| window[0] = 7);
        let mut epochs = try_join_all(windows.into_iter().map(Window::fence)).await?;
        let odd = epochs.remove(case % worlds.len());
        let usual = join_all(epochs.into_iter().map(|epoch| epoch.next()));
        match case {
            0 => _ = fails(odd.end().await, ErrorKind::Mismatch),
            1 => _ = fails(odd.next_read_only().await, ErrorKind::Mismatch),
            2 => drop(odd),
            _ => {
                drop(worlds[case % worlds.len()].clone().close());
                std::mem::forget(odd);
            }
        }
        for failed in usual.await.into_iter().map(Result::unwrap_err) {
            assert_eq!(failed.error().kind(), ErrorKind::Mismatch, "{failed}");
            assert_eq!(*failed.into_buffer().expect("it comes back"), [7]);
        }
    }
    close(worlds).await
}

async fn a_dropped_operation_that_fails_fails_the_fence_on_every_rank(
    worlds: Vec<World>,
) -> Result<()> {
    let epochs =
        try_join_all(windows::<u8, Fence>(&worlds, 1).await?.into_iter().map(Window::fence))
            .await?;
    drop(epochs[1].target(2).await?.put_value(1, 0));
    let mut outcomes = join_all(epochs.into_iter().map(|epoch| epoch.end())).await;
    fails(outcomes.remove(1), ErrorKind::OutOfBounds);
    outcomes.into_iter().for_each(|outcome| blames(outcome, ErrorKind::PeerFailed, 1));
    close(worlds).await
}

async fn a_death_fails_the_fence_of_every_survivor(mut worlds: Vec<World>) -> Result<()> {
    let mut windows = windows::<u8, Fence>(&worlds, 1).await?;
    windows.iter_mut().for_each(|window| window[0] = 7);
    let mut epochs = try_join_all(windows.into_iter().map(Window::fence)).await?;
    let victims = epochs.remove(1);
    victims.target(0).await?.get_value(0).await?;
    let mut ends = join_all(epochs.into_iter().map(|epoch| epoch.end()));
    assert_pending(&mut ends).await;
    worlds.remove(1).abort();
    for failed in ends.await.into_iter().map(Result::unwrap_err) {
        blames(Err::<(), _>(failed.error().clone()), ErrorKind::PeerLost, 1);
        assert_eq!(*failed.into_buffer().expect("it comes back"), [7]);
    }
    blames(victims.end().await, ErrorKind::PeerLost, 1);
    Ok(())
}

/// Ranks 0 and 3 are no partners, so the fence could go round the cut.
async fn a_rank_that_is_cut_off_with_a_put_in_flight_lets_nobody_pass(
    worlds: Vec<World>,
) -> Result<()> {
    let epochs =
        try_join_all(windows::<u8, Fence>(&worlds, LARGE).await?.into_iter().map(Window::fence))
            .await?;
    drop(epochs[0].target(3).await?.put(0, patterned(&worlds[0], LARGE, 0)?));
    worlds[0].peer(3)?.disconnect();
    for outcome in join_all(epochs.into_iter().map(|epoch| epoch.end())).await {
        fails(outcome, ErrorKind::PeerLost);
    }
    Ok(())
}
