//! Locks.

use std::cell::Cell;

use futures::executor::block_on;
use futures::future::{join_all, try_join_all};
use rma_async::Pod;
use rma_async::window::{Locks, Window};

use super::{parts, windows};
use crate::support::*;

promises! {
    tasks_of_every_rank_exclude_each_other([1, 2, 4]);
    threads_of_every_rank_exclude_each_other([2]);
    each_kind_of_lock_keeps_out_just_those_that_conflict([3]);
    a_writer_that_waits_keeps_out_later_readers([3]);
    a_writer_gets_past_a_lock_all_that_others_keep_passing([3]);
    locks_taken_in_order_do_not_deadlock_with_a_lock_all([3]);
    a_cancelled_request_leaves_the_lock_free([3]);
    an_unlock_waits_for_dropped_operations_and_shuts_kept_handles([2]);
    an_unlock_rides_on_its_put_after_a_fetch([2]);
    a_lost_holder_poisons_what_it_held_and_nothing_else([4]);
    a_holder_that_closes_poisons_its_lock([3]);
    a_lock_whose_put_is_cut_off_is_never_free_again([3]);
    the_death_of_an_owner_fails_those_who_wait([3]);
    a_window_cannot_be_freed_under_its_own_lock([2]);
    a_lock_that_is_taken_often_outlives_its_window([2]);
    a_rank_holds_a_shared_lock_until_its_last_holder_lets_go([2]);
}

/// Where there is a mapping, the first request brings a slot, and later ones use that.
async fn warm_up<T: Pod>(windows: &[Window<T, Locks>]) -> Result<()> {
    for (window, rank) in windows.iter().flat_map(|it| (0..windows.len()).map(move |r| (it, r))) {
        for lock in [Window::lock, Window::lock, Window::lock_shared] {
            lock(window, rank).await?.unlock().await?;
        }
    }
    Ok(())
}

/// Waits until a request that `window` cannot pass has reached `rank`, which shared locks hold.
async fn until_a_writer_waits(window: &Window<u64, Locks>, rank: usize) -> Result<()> {
    while let Some(reader) = window.try_lock_shared(rank).await? {
        reader.unlock().await?;
        tokio::task::yield_now().await;
    }
    Ok(())
}

/// Adds to both words of rank 0's part, with no atomic.
async fn count(window: &Window<u64, Locks>, is_owner: bool, turns: usize) -> Result<()> {
    for turn in 0..turns {
        if is_owner && turn % 2 == 0 {
            let mut part = window.lock_local().await?;
            assert_eq!(part[0], part[1]);
            part[0] += 1;
            tokio::task::yield_now().await;
            part[1] += 1;
        } else if turn % 3 == 0 {
            let all = window.lock_all().await?;
            let part = all.target(0).await?;
            assert_eq!(part.get_value(0).await?, part.get_value(1).await?);
            drop(all);
            let part = window.lock(0).await?;
            drop(part.accumulate_slice(0, &[1, 1], Reduction::SUM));
        } else {
            let part = window.lock(0).await?;
            let next = part.get_value(0).await? + 1;
            part.put_value(0, next).await?;
            tokio::task::yield_now().await;
            drop(part.put_value(1, next));
            part.unlock().await?;
        }
    }
    Ok(())
}

async fn tasks_of_every_rank_exclude_each_other(worlds: Vec<World>) -> Result<()> {
    let windows = windows(&worlds, 2).await?;
    try_join_all((0..3 * worlds.len()).map(|task| count(&windows[task / 3], task < 3, 12))).await?;
    assert_eq!(*windows[0].lock_local().await?, [36 * worlds.len() as u64; 2]);
    close(worlds).await
}

async fn threads_of_every_rank_exclude_each_other(worlds: Vec<World>) -> Result<()> {
    let windows = &windows(&worlds, 2).await?;
    std::thread::scope(|scope| {
        for task in 0..4 {
            scope.spawn(move || block_on(count(&windows[task / 2], task < 2, 50)).unwrap());
        }
    });
    assert_eq!(*windows[0].lock_local().await?, [200; 2]);
    close(worlds).await
}

async fn each_kind_of_lock_keeps_out_just_those_that_conflict(worlds: Vec<World>) -> Result<()> {
    let [zero, one, two] = parts::<3, Locks>(&worlds, 1).await?;
    // Whether an exclusive and a shared lock can be had on rank 1, and an exclusive one on rank 2.
    let free = async |window: &Window<u64, Locks>| {
        let mut free = Vec::new();
        for (rank, is_shared) in [(1, false), (1, true), (2, false)] {
            let lock = if is_shared { window.try_lock_shared(rank) } else { window.try_lock(rank) };
            let lock = lock.await?;
            free.push(lock.is_some());
            try_join_all(lock.map(|lock| lock.unlock())).await?;
        }
        Ok::<_, Error>(free)
    };
    for other in [&zero, &two, &one, &two] {
        let held = two.lock_shared(1).await?;
        assert_eq!(free(other).await?, [false, true, true]);
        futures::try_join!(other.lock_all().await?.unlock(), held.unlock())?;
        let held = two.lock(1).await?;
        assert_eq!(free(other).await?, [false, false, true]);
        let mut all = other.lock_all();
        assert_pending(&mut all).await;
        held.unlock().await?;
        let all = all.await?;
        two.lock_all().await?.unlock().await?;
        assert_eq!(free(&two).await?, [false, true, false]);
        let mut local = one.lock_local();
        assert_pending(&mut local).await;
        all.unlock().await?;
        local.await?.unlock().await?;
        assert_eq!(free(other).await?, [true; 3]);
    }
    close(worlds).await
}

async fn a_writer_that_waits_keeps_out_later_readers(worlds: Vec<World>) -> Result<()> {
    let all = parts::<3, Locks>(&worlds, 1).await?;
    warm_up(&all).await?;
    let [reader, _, writer] = &all;
    let (first, mut writing) = (reader.lock_shared(1).await?, writer.lock(1));
    assert_pending(&mut writing).await;
    until_a_writer_waits(reader, 1).await?;
    let mut second = reader.lock_shared(1);
    assert_pending(&mut second).await;
    drop(first);
    let written = writing.await?;
    assert_pending(&mut second).await;
    drop(written.put_value(0, 4));
    drop(written);
    assert_eq!(second.await?.get_value(0).await?, 4);
    close(worlds).await
}

async fn a_writer_gets_past_a_lock_all_that_others_keep_passing(worlds: Vec<World>) -> Result<()> {
    let [zero, one, two] = parts::<3, Locks>(&worlds, 1).await?;
    let (mut held, mut all) = (zero.lock(0).await?, one.lock_all());
    while let Some(lock) = two.try_lock(2).await? {
        lock.unlock().await?;
        step(&worlds).await;
    }
    let has_written = Cell::new(false);
    let passing = async {
        while !has_written.get() {
            let next = zero.lock(1 - held.rank()).await?;
            std::mem::replace(&mut held, next).unlock().await?;
            step(&worlds).await;
        }
        Ok(())
    };
    futures::try_join!(passing, async { two.lock(2).await.map(|_| has_written.set(true)) })?;
    assert_pending(&mut all).await;
    drop(held);
    all.await?.unlock().await?;
    close(worlds).await
}

async fn locks_taken_in_order_do_not_deadlock_with_a_lock_all(worlds: Vec<World>) -> Result<()> {
    let (a, b) =
        (windows::<u64, Locks>(&worlds, 1).await?, windows::<u64, Locks>(&worlds, 1).await?);
    warm_up(&a).await.and(warm_up(&b).await)?;
    let firsts = (a[0].lock(0).await?, b[1].lock(0).await?);
    let mut all = try_join_all([a[2].lock_all(), b[2].lock_all()]);
    assert_pending(&mut all).await;
    for rank in [0, 1] {
        worlds[2].peer(rank)?.alloc::<u8>(1).await?;
    }
    let seconds = futures::try_join!(b[0].lock(1), a[1].lock(1), a[0].lock(2))?;
    drop((firsts, seconds));
    all.await?;
    close(worlds).await
}

async fn a_cancelled_request_leaves_the_lock_free(worlds: Vec<World>) -> Result<()> {
    let [zero, one, two] = parts::<3, Locks>(&worlds, 1).await?;
    for (is_held, polls) in [false, true].into_iter().flat_map(|it| [0, 1, 3, 20].map(|n| (it, n)))
    {
        let held = try_join_all(is_held.then(|| zero.lock(1))).await?;
        let requests = [
            erased(two.lock(1)),
            erased(two.lock_shared(1)),
            erased(two.try_lock(1)),
            erased(two.lock_all()),
            erased(one.lock_local()),
        ];
        for mut request in requests {
            poll_times(&mut request, polls).await.transpose()?;
        }
        drop(held);
        zero.lock_all().await?.unlock().await?;
        zero.lock(1).await?.unlock().await?;
    }
    futures::try_join!(zero.free(), one.free(), two.free())?;
    close(worlds).await
}

async fn an_unlock_waits_for_dropped_operations_and_shuts_kept_handles(
    worlds: Vec<World>,
) -> Result<()> {
    for len in KINDS {
        let both = windows::<u8, Locks>(&worlds, LARGE).await?;
        warm_up(&both).await?;
        let (origin, owner) = (&both[0], &both[1]);
        let lock = origin.lock(1).await?;
        let (kept, local) = (Remote::clone(&lock), owner.lock_local());
        drop(lock.put(0, patterned(&worlds[0], len, len)?));
        drop(lock);
        assert_pattern(&local.await?[..len], len, len);
        let again = origin.lock(1).await?;
        fails(kept.put_value(0, 0).await, ErrorKind::OutsideEpoch);
        drop(again.put_value(LARGE, 0));
        fails(again.flush().await, ErrorKind::OutOfBounds);
        drop(again.put_value(LARGE, 0));
        fails(again.unlock().await, ErrorKind::OutOfBounds);
    }
    close(worlds).await
}

async fn an_unlock_rides_on_its_put_after_a_fetch(worlds: Vec<World>) -> Result<()> {
    let windows = windows::<u64, Locks>(&worlds, 1).await?;
    for turn in 0..10 {
        let part = windows[0].lock(1).await?;
        assert_eq!(part.load(0).await?, turn);
        let put = part.put_value(0, turn + 1);
        part.unlock().await?;
        put.await?;
    }
    close(worlds).await
}

async fn a_lost_holder_poisons_what_it_held_and_nothing_else(worlds: Vec<World>) -> Result<()> {
    let (exclusive, shared, all) = (
        parts::<4, Locks>(&worlds, 1).await?,
        parts::<4, Locks>(&worlds, 1).await?,
        parts::<4, Locks>(&worlds, 1).await?,
    );
    warm_up(&exclusive).await.and(warm_up(&shared).await)?;
    let _held =
        (exclusive[3].lock(1).await?, shared[3].lock_shared(1).await?, all[3].lock_all().await?);
    let blocked = || {
        join_all([
            erased(exclusive[0].lock_shared(1)),
            erased(exclusive[1].lock_local()),
            erased(exclusive[2].lock_all()),
            erased(shared[2].lock(1)),
            erased(all[1].lock_local()),
        ])
    };
    let mut waiting = blocked();
    assert_pending(&mut waiting).await;
    worlds[3].clone().abort();
    let outcomes = waiting.await.into_iter().chain(blocked().await);
    outcomes.for_each(|outcome| blames(outcome, ErrorKind::Poisoned, 3));
    blames(exclusive[2].try_lock(1).await, ErrorKind::Poisoned, 3);
    exclusive[1].lock(2).await?.unlock().await?;
    shared[0].lock_shared(1).await?.unlock().await?;
    shared[0].lock(2).await?.unlock().await?;
    shared[1].lock_all().await?.unlock().await?;
    all[2].lock_all().await?.unlock().await
}

async fn a_holder_that_closes_poisons_its_lock(worlds: Vec<World>) -> Result<()> {
    let all = parts::<3, Locks>(&worlds, 1).await?;
    warm_up(&all).await?;
    let (held, released) = (all[2].lock(1).await?, all[2].lock(0).await?);
    let (waiting, own) = (all[0].lock(1), all[2].lock(1));
    drop(released.put_value(0, 1));
    drop(released);
    drop(worlds[2].clone().close());
    blames(waiting.await, ErrorKind::Poisoned, 2);
    fails(own.await, ErrorKind::Closed);
    assert_eq!(*all[0].lock_local().await?, [1]);
    close(worlds).await?;
    fails(held.unlock().await, ErrorKind::Closed);
    Ok(())
}

/// The first rank, which keeps lock-all apart from exclusive locks, sees nothing of the cut.
async fn a_lock_whose_put_is_cut_off_is_never_free_again(worlds: Vec<World>) -> Result<()> {
    let windows = windows::<u8, Locks>(&worlds, 16 * MIB).await?;
    let all = windows[1].lock_all().await?;
    let put = all.target(2).await?.put(0, worlds[1].buf(16 * MIB)?);
    worlds[1].peer(2)?.disconnect();
    let (is_whole, unlocked) = (put.await.is_ok(), all.unlock().await);
    match windows[2].lock_local().await {
        Ok(_) => assert!(is_whole && unlocked.is_ok()),
        poisoned => {
            blames(poisoned, ErrorKind::Poisoned, 1);
            blames(unlocked, ErrorKind::PeerLost, 2);
        }
    }
    Ok(())
}

async fn the_death_of_an_owner_fails_those_who_wait(worlds: Vec<World>) -> Result<()> {
    let all = parts::<3, Locks>(&worlds, 1).await?;
    warm_up(&all).await?;
    let [zero, one, two] = all;
    let (held, mut waiting) = (zero.lock(1).await?, two.lock(1));
    assert_pending(&mut waiting).await;
    worlds[1].clone().abort();
    blames(waiting.await, ErrorKind::PeerLost, 1);
    blames(two.lock_shared(1).await, ErrorKind::PeerLost, 1);
    blames(one.lock(0).await, ErrorKind::PeerLost, 1);
    held.unlock().await?;
    two.lock_all().await?.unlock().await?;
    let failed = zero.free().await.unwrap_err();
    blames(Err::<(), _>(failed.error().clone()), ErrorKind::PeerLost, 1);
    assert_eq!(*failed.into_buffer().expect("it comes back"), [0]);
    Ok(())
}

async fn a_window_cannot_be_freed_under_its_own_lock(worlds: Vec<World>) -> Result<()> {
    let [zero, one] = parts::<2, Locks>(&worlds, 1).await?;
    let mut part = zero.lock_local().await?;
    let failed = zero.free().await.unwrap_err();
    assert!(failed.error().kind() == ErrorKind::InvalidInput && failed.into_buffer().is_none());
    let reading = one.lock_shared(0);
    part[0] = 6;
    drop(part);
    assert_eq!(reading.await?.get_value(0).await?, 6);
    one.free().await?;
    close(worlds).await
}

async fn a_lock_that_is_taken_often_outlives_its_window(worlds: Vec<World>) -> Result<()> {
    let both = parts::<2, Locks>(&worlds, 1).await?;
    warm_up(&both).await?;
    let [zero, one] = both;
    let held = zero.lock(1).await?;
    assert_eq!(zero.free().await.unwrap_err().error().kind(), ErrorKind::InvalidInput);
    let mut freed = one.free();
    assert_pending(&mut freed).await;
    held.put_value(0, 6).await?;
    held.unlock().await?;
    assert_eq!(*freed.await?, [6]);
    close(worlds).await
}

async fn a_rank_holds_a_shared_lock_until_its_last_holder_lets_go(
    worlds: Vec<World>,
) -> Result<()> {
    let both = parts::<2, Locks>(&worlds, 1).await?;
    warm_up(&both).await?;
    for last in 0..3 {
        let mut held = try_join_all([(); 3].map(|()| both[0].lock_shared(1))).await?;
        let last = held.remove(last);
        try_join_all(held.into_iter().map(|lock| lock.unlock())).await?;
        assert!(both[1].try_lock(1).await?.is_none() && both[0].try_lock(1).await?.is_none());
        last.put_value(0, 1).await?;
        last.unlock().await?;
        both[1].lock(1).await?.unlock().await?;
    }
    close(worlds).await
}
