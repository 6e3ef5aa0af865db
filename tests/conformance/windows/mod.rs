//! What holds for a window of any mode.

mod fences;
mod in_place;
mod locks;
mod pscw;
mod schedules;

use futures::future::{join_all, try_join_all};
use rma_async::Pod;
use rma_async::window::{Fence, Locks, Mode, NoEpochs, Pscw, Window};

use crate::support::*;

promises! {
    an_empty_window_has_epochs_locks_and_notifications([1, 2]);
    parts_have_their_own_lengths_and_come_back_as_their_buffers([1, 2, 5]);
    every_operation_and_layout_works_on_a_window([1, 3]);
    ranks_that_disagree_on_a_window_all_fail_and_keep_their_buffers([2, 3], |b| b.heap_limit(4 * MIB));
    a_part_stays_in_reach_until_all_have_let_go([3]);
    a_window_of_a_split_world_has_that_worlds_ranks_and_tags([4]);
    a_window_that_is_dropped_at_any_point_leaks_nothing([2]);
}

/// Each rank's part of a new window.
async fn windows<T: Pod, M: Mode>(worlds: &[World], len: usize) -> Result<Vec<Window<T, M>>> {
    try_join_all(worlds.iter().map(|world| Window::allocate(world, len))).await
}

/// The same for a world of `N`.
async fn parts<const N: usize, M: Mode>(
    worlds: &[World],
    len: usize,
) -> Result<[Window<u64, M>; N]> {
    Ok(windows(worlds, len).await?.try_into().unwrap())
}

async fn parts_have_their_own_lengths_and_come_back_as_their_buffers(
    worlds: Vec<World>,
) -> Result<()> {
    let ranks = worlds.iter().map(async |world| {
        let mut buffer = patterned(world, 10 * world.rank() + 3, world.rank())?;
        let _rest = buffer.split_off(10 * world.rank())?;
        let address = buffer.as_ptr();
        let window = Window::<u8, NoEpochs>::from_buf(world, buffer).await?;
        assert_eq!((window.len(), window.is_empty()), (10 * world.rank(), world.rank() == 0));
        for rank in 0..world.size() {
            let part = window.target(rank).await?;
            assert_eq!((part.rank(), part.len()), (rank, 10 * rank));
            assert_pattern(&part.get_vec(0, part.len()).await?, 10 * rank, rank);
            fails(part.put_value(part.len(), 0).await, ErrorKind::OutOfBounds);
        }
        fails(window.target(world.size()).await, ErrorKind::OutOfBounds);
        let kept = window.target(0).await?;
        assert_eq!(window.free().await?.as_ptr(), address);
        fails(kept.put_slice(0, &[]).await, ErrorKind::OutsideEpoch);
        Ok::<_, Error>(())
    });
    try_join_all(ranks).await?;
    close(worlds).await
}

async fn every_operation_and_layout_works_on_a_window(worlds: Vec<World>) -> Result<()> {
    const LONG: usize = 40_000;
    let ranks = worlds.iter().map(async |world| {
        let [next, previous] = [1, world.size() - 1].map(|by| (world.rank() + by) % world.size());
        let epoch = Window::<u64, Fence>::allocate(world, 20 + LONG).await?.fence().await?;
        let (part, every_other) = (epoch.target(next).await?, Layout::strided(1, &[(3, 2)])?);
        drop(part.select(&every_other).put(0, world.buf_from(&[1, 2, 3])?));
        drop(part.accumulate_slice(6, &[4, 5], Reduction::SUM));
        drop(part.slice(8..)?.fetch_add(0, 6));
        drop(part.on(&world.endpoint().lane()?)?.compare_exchange(9, 0, 7));
        drop(part.put_notify(10, world.buf_from(&[8])?, 1));
        world.peer(next)?.batch().put(&part, 11, &[9])?;
        drop(world.aggregator(10)?.accumulate(&part, 12, &[10], Reduction::MAX));
        drop(part.put(20, world.buf_from(&[11; LONG])?));
        let window = epoch.end().await?;
        assert_eq!(window[..13], [1, 0, 2, 0, 3, 0, 4, 5, 6, 7, 8, 9, 10]);
        assert!(window[20..] == [11; LONG]);
        world.peer(previous)?.notified(1).await.map(drop)
    });
    try_join_all(ranks).await?;
    close(worlds).await
}

async fn ranks_that_disagree_on_a_window_all_fail_and_keep_their_buffers(
    worlds: Vec<World>,
) -> Result<()> {
    for case in 0..4 {
        let odd = match case {
            0 => erased(Window::<u8, Pscw>::allocate(&worlds[0], 1)),
            1 => erased(Window::<i8, Locks>::allocate(&worlds[0], 1)),
            2 => erased(worlds[0].barrier()),
            _ => erased(Window::<u8, Locks>::allocate(&worlds[0], 5 * MIB)),
        };
        let usual = worlds[1..]
            .iter()
            .map(|world| Window::<u8, Locks>::from_buf(world, patterned(world, 99, 1).unwrap()));
        let (odd, usual) = futures::join!(odd, join_all(usual));
        fails(odd, if case == 3 { ErrorKind::OutOfMemory } else { ErrorKind::Mismatch });
        for failed in usual.into_iter().map(Result::unwrap_err) {
            let error = failed.error();
            assert!(
                if case == 3 {
                    error.rank() == Some(0)
                } else {
                    error.kind() == ErrorKind::Mismatch
                },
                "{error}"
            );
            assert_pattern(&failed.into_buffer().expect("it comes back"), 99, 1);
        }
    }
    windows::<u8, Locks>(&worlds, 1).await?;
    close(worlds).await
}

async fn a_part_stays_in_reach_until_all_have_let_go(worlds: Vec<World>) -> Result<()> {
    let [user, freed, closed] = parts::<3, Locks>(&worlds, 1).await?;
    let (mut freeing, closing) = (freed.free(), worlds[2].clone().close());
    worlds[0].peer(2)?.closed().await?;
    for rank in [1, 2] {
        let part = user.lock(rank).await?;
        drop(part.put_value(0, 7));
    }
    assert_pending(&mut freeing).await;
    drop(user);
    assert_eq!(*freeing.await?, [7]);
    futures::try_join!(close(worlds), closing)?;
    assert_eq!(*closed.free().await?, [7]);
    Ok(())
}

async fn a_window_of_a_split_world_has_that_worlds_ranks_and_tags(
    worlds: Vec<World>,
) -> Result<()> {
    let ranks = worlds.iter().map(async |world| {
        let pair = world.split(world.rank() % 2, 9 - world.rank()).await?;
        let window = Window::<usize, Locks>::allocate(&pair, 1).await?;
        let other = window.lock(1 - pair.rank()).await?;
        assert_eq!(other.rank(), 1 - pair.rank());
        drop(other.put_notify(0, pair.buf_from(&[world.rank()])?, 1));
        other.unlock().await?;
        assert_eq!(pair.notified(1).await?.source(), 1 - pair.rank());
        assert_pending(&mut world.notified(1)).await;
        fails(window.lock(2).await, ErrorKind::OutOfBounds);
        assert_eq!(*window.free().await?, [world.rank() ^ 2]);
        Ok::<_, Error>(())
    });
    try_join_all(ranks).await?;
    close(worlds).await
}

async fn a_window_that_is_dropped_at_any_point_leaks_nothing(worlds: Vec<World>) -> Result<()> {
    async fn life(world: &World, other: usize) -> Result<()> {
        let (fences, pscw, locks) = futures::try_join!(
            Window::<u8, Fence>::allocate(world, 1000),
            Window::<u8, Pscw>::allocate(world, 1000),
            Window::<u8, Locks>::allocate(world, 1000),
        )?;
        let epoch = fences.fence().await?;
        drop(epoch.target(other).await?.put_value(0, 1));
        let (fences, exposure) = (epoch.end().await?, pscw.post([other]).await?);
        drop(exposure.start([other]).await?.target(other).await?.put_value(0, 1));
        let pscw = exposure.wait().await?;
        drop(locks.lock(other).await?.put_value(0, 1));
        futures::try_join!(fences.free(), pscw.free(), locks.free())?;
        Ok(())
    }
    for polls in (0..8).map(|step| step * step).map(|square| 1 + square * square) {
        let cut_short = async { poll_times(&mut Box::pin(life(&worlds[0], 1)), polls).await };
        // Whichever way the other's life ends, it does end.
        let _ = futures::join!(cut_short, life(&worlds[1], 0));
        until(&worlds, || worlds.iter().all(|world| used(world) == 0)).await;
    }
    close_each(worlds).await;
    Ok(())
}

async fn an_empty_window_has_epochs_locks_and_notifications(worlds: Vec<World>) -> Result<()> {
    let rank = async |world: &World| {
        let next = (world.rank() + 1) % world.size();
        let epoch = Window::<u8, Fence>::allocate(world, 0).await?.fence().await?;
        epoch.target(next).await?.put_notify(0, world.buf(0)?, 1).await?;
        assert!(epoch.end().await?.is_empty());

        let exposure = Window::<u8, Pscw>::allocate(world, 0).await?.post([next]).await?;
        let access = exposure.start([next]).await?;
        access.target(next).await?.put_notify(0, world.buf(0)?, 1).await?;
        access.complete().await?;
        assert!(exposure.wait().await?.is_empty());

        let window = Window::<u8, Locks>::allocate(world, 0).await?;
        window.lock(next).await?.get_notify(0, world.buf(0)?, 1).await?;
        assert!(window.lock_local().await?.is_empty());
        world.notified_many(1, 3).await
    };
    try_join_all(worlds.iter().map(rank)).await?;
    close(worlds).await
}
