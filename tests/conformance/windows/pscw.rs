//! Post, start, complete and wait.

use futures::future::try_join_all;
use rma_async::window::{Pscw, Window};

use super::parts;
use crate::support::*;

promises! {
    neighbours_exchange_in_epochs_that_the_other_ranks_take_no_part_in([2, 3, 5]);
    a_start_waits_for_the_post_and_a_wait_for_the_complete([3]);
    an_access_outside_the_group_or_the_epoch_is_an_error([3]);
    a_read_only_post_keeps_the_slice_and_refuses_writes([2]);
    a_cancelled_start_leaves_its_posts_to_the_next([3]);
    a_dropped_operation_that_fails_fails_both_ends([2]);
    a_neighbour_that_drops_its_window_fails_those_who_wait_for_it([3]);
    a_neighbour_that_closes_fails_those_who_wait_for_it([3]);
    a_death_fails_neighbours_and_then_theirs_with_the_same_blame([3]);
    a_ruined_window_can_complete_its_epoch_and_holds_up_no_close([3]);
}

async fn neighbours_exchange_in_epochs_that_the_other_ranks_take_no_part_in(
    worlds: Vec<World>,
) -> Result<()> {
    let ring = worlds.len() - 1;
    let ranks = worlds.iter().map(async |world| {
        let (rank, mut window) =
            (world.rank(), Window::<u8, Pscw>::allocate(world, 2 * LARGE).await?);
        let (left, right) = ((rank + ring - 1) % ring, (rank + 1) % ring);
        for len in KINDS.into_iter().filter(|_| rank < ring) {
            window.fill(0);
            let exposure = window.post([left, right]).await?;
            let access = exposure.start([right, left, right]).await?;
            drop(access.target(right).await?.put(0, patterned(world, len, rank)?));
            drop(access.target(left).await?.put(LARGE, patterned(world, len, rank)?));
            drop(access.complete());
            window = exposure.wait().await?;
            assert_pattern(&window[..len], len, left);
            assert_pattern(&window[LARGE..][..len], len, right);
        }
        let exposure = window.post([]).await?;
        exposure.start([]).await?.complete().await?;
        exposure.wait().await?.free().await?;
        Ok::<_, Error>(())
    });
    try_join_all(ranks).await?;
    close(worlds).await
}

async fn a_start_waits_for_the_post_and_a_wait_for_the_complete(worlds: Vec<World>) -> Result<()> {
    let [zero, one, two] = parts::<3, Pscw>(&worlds, 1).await?;
    let (mut first, mut second) = (zero.start([1, 2]), zero.start([1]));
    let mut waiting = one.post([0]).await?.wait();
    assert_pending(&mut first).await;
    let two = two.post([0, 1]).await?;
    let access = first.await?;
    access.target(1).await?.put_value(0, 5).await?;
    assert_pending(&mut waiting).await;
    access.complete().await?;
    let one = waiting.await?;
    assert_eq!(*one, [5]);
    assert_pending(&mut second).await;
    let (exposure, mut two) = (one.post([0]).await?, two.wait());
    second.await?.complete().await?;
    assert_pending(&mut two).await;
    exposure.start([2]).await?.complete().await?;
    futures::try_join!(exposure.wait(), two)?;
    close(worlds).await
}

async fn an_access_outside_the_group_or_the_epoch_is_an_error(worlds: Vec<World>) -> Result<()> {
    let [zero, one, _two] = parts::<3, Pscw>(&worlds, 1).await?;
    let failed = one.post([0, 3]).await.unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::OutOfBounds);
    let exposure = failed.into_buffer().expect("it comes back").post([0]).await?;
    fails(zero.start([1, 3]).await, ErrorKind::OutOfBounds);
    let access = zero.start([1]).await?;
    blames(access.target(2).await, ErrorKind::OutsideEpoch, 2);
    blames(access.target(0).await, ErrorKind::OutsideEpoch, 0);
    let part = access.target(1).await?;
    access.complete().await?;
    fails(part.put_value(0, 1).await, ErrorKind::OutsideEpoch);
    assert_eq!(*exposure.wait().await?, [0]);
    close(worlds).await
}

async fn a_read_only_post_keeps_the_slice_and_refuses_writes(worlds: Vec<World>) -> Result<()> {
    let [origin, mut target] = parts::<2, Pscw>(&worlds, 1).await?;
    for round in 1..3 {
        target[0] += 1;
        let exposure = target.post_read_only([0]).await?;
        let access = origin.start([1]).await?;
        let seen = access.target(1).await?.get_value(0).await?;
        assert_eq!((seen, exposure[0]), (11 * round - 10, seen));
        blames(access.target(1).await?.put_value(0, 9).await, ErrorKind::ReadOnly, 1);
        drop(access.complete());
        let exposure = exposure.wait().await?.post([0]).await?;
        let access = origin.start([1]).await?;
        drop(access.target(1).await?.fetch_add(0, 10));
        drop(access.complete());
        target = exposure.wait().await?;
    }
    close(worlds).await
}

async fn a_cancelled_start_leaves_its_posts_to_the_next(worlds: Vec<World>) -> Result<()> {
    let [zero, one, two] = parts::<3, Pscw>(&worlds, 1).await?;
    let mut waiting = one.post([0]).await?.wait();
    assert_pending(&mut zero.start([1, 2])).await;
    let two = two.post([0]).await?;
    for _ in 0..2 {
        // It is granted, and never polled.
        let unseen = zero.start([1, 2]);
        worlds[2].peer(0)?.send_value(1, 0u8).await?;
        worlds[0].peer(2)?.recv_value::<u8>(1).await?;
        drop(unseen);
    }
    assert_pending(&mut waiting).await;
    let access = zero.start([1, 2]).await?;
    drop(access.target(1).await?.put_value(0, 3));
    drop(access.complete());
    assert_eq!((waiting.await?[0], two.wait().await?[0]), (3, 0));
    close(worlds).await
}

async fn a_dropped_operation_that_fails_fails_both_ends(worlds: Vec<World>) -> Result<()> {
    for is_awaited in [true, false] {
        let [origin, target] = parts::<2, Pscw>(&worlds, 1).await?;
        let exposure = target.post([0]).await?;
        let access = origin.start([1]).await?;
        drop(access.target(1).await?.put_value(1, 0));
        let complete = Some(access.complete()).filter(|_| is_awaited);
        blames(exposure.wait().await, ErrorKind::PeerFailed, 0);
        fails(
            complete.unwrap_or_else(|| worlds[0].peer(1).unwrap().flush()).await,
            ErrorKind::OutOfBounds,
        );
    }
    close(worlds).await
}

/// Rank 0 waits for rank 1 from before `leave`, and rank 2, which has never talked to it, from after.
async fn waits_fail(
    worlds: &[World],
    kind: ErrorKind,
    leave: impl FnOnce(Window<u64, Pscw>),
) -> Result<()> {
    let [zero, one, two] = parts::<3, Pscw>(worlds, 1).await?;
    let (mut start, wait) = (zero.start([1]), zero.post([1]).await?.wait());
    assert_pending(&mut start).await;
    leave(one);
    blames(start.await, kind, 1);
    let failed = wait.await.unwrap_err();
    blames(Err::<(), _>(failed.error().clone()), kind, 1);
    assert_eq!(failed.into_buffer().expect("it comes back").len(), 1);
    blames(two.start([1]).await, kind, 1);
    let second_hand = fails(two.start([0]).await, kind);
    assert!(kind == ErrorKind::Closed || second_hand.rank() == Some(1), "{second_hand}");
    blames(two.post([1]).await?.wait().await, kind, 1);
    Ok(())
}

async fn a_neighbour_that_drops_its_window_fails_those_who_wait_for_it(
    worlds: Vec<World>,
) -> Result<()> {
    waits_fail(&worlds, ErrorKind::Closed, drop).await?;
    close(worlds).await
}

async fn a_neighbour_that_closes_fails_those_who_wait_for_it(worlds: Vec<World>) -> Result<()> {
    let mut kept = None;
    waits_fail(&worlds, ErrorKind::Closed, |window| {
        kept = Some((window, worlds[1].clone().close()))
    })
    .await?;
    close(worlds).await
}

async fn a_death_fails_neighbours_and_then_theirs_with_the_same_blame(
    worlds: Vec<World>,
) -> Result<()> {
    waits_fail(&worlds, ErrorKind::PeerLost, |_window| worlds[1].clone().abort()).await
}

async fn a_ruined_window_can_complete_its_epoch_and_holds_up_no_close(
    worlds: Vec<World>,
) -> Result<()> {
    for completes in [true, false] {
        let [zero, one, two] = parts::<3, Pscw>(&worlds, 1).await?;
        let (zero, one) = (zero.post([1]).await?, one.post([2]).await?);
        let access = one.start([0]).await?;
        drop(two);
        blames(one.wait().await, ErrorKind::Closed, 2);
        if completes {
            blames(zero.start([1]).await, ErrorKind::Closed, 2);
            access.complete().await?;
            barrier(&worlds).await?;
        } else {
            drop(worlds[1].clone().close());
            fails(zero.wait().await, ErrorKind::Closed);
        }
    }
    close(worlds).await
}
