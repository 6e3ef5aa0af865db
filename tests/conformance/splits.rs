//! Worlds that are split off.

use futures::StreamExt;
use futures::future::{join_all, try_join_all};

use crate::support::*;

promises! {
    a_split_numbers_its_ranks_by_key_and_has_tags_of_its_own([1, 5]);
    collectives_of_different_worlds_overtake_each_other([4]);
    a_death_stops_the_worlds_of_the_victim_and_no_other([6]);
    leaving_a_world_fails_those_who_wait_there_after_its_last_words([3]);
    closing_a_split_world_leaves_the_job_running([3]);
    what_a_dropped_world_has_not_received_is_freed([2]);
}

async fn split(worlds: &[World], colour: fn(usize) -> usize) -> Result<Vec<World>> {
    try_join_all(worlds.iter().map(|world| world.split(colour(world.rank()), 0))).await
}

async fn a_split_numbers_its_ranks_by_key_and_has_tags_of_its_own(
    worlds: Vec<World>,
) -> Result<()> {
    let ranks = worlds.iter().map(async |world| {
        let half = world.split(world.rank() % 2, usize::MAX - world.rank()).await?;
        let members: Vec<_> =
            (0..world.size()).rev().filter(|rank| rank % 2 == world.rank() % 2).collect();
        assert_eq!((members[half.rank()], half.size()), (world.rank(), members.len()));
        assert_eq!(*half.allgather(&[world.rank()]).await?, members);
        let twin = half.split(0, 0).await?;
        let [next, previous] = [1, half.size() - 1].map(|by| (half.rank() + by) % half.size());
        let peer = half.peer(next)?;
        assert_eq!((peer.rank(), peer.rank_in_job()), (next, members[next]));
        fails(half.peer(half.size()), ErrorKind::OutOfBounds);

        world.peer(members[next])?.send_value(1, 10u8).await?;
        twin.peer(next)?.send_value(1, 11u8).await?;
        let (large, block) =
            (peer.send(1, patterned(world, LARGE, 1)?), peer.alloc::<u8>(1).await?);
        assert_eq!(block.rank(), next);
        block.put_notify(0, world.buf_from(&[12])?, 1).await?;
        block.deliver(1).await?;
        let message = half.recv::<u8>(1).await?;
        assert_eq!((message.source(), message.tag(), message.len()), (previous, 1, LARGE));
        assert_eq!(half.peer(previous)?.recv_value::<u8>(1).await?, 12);
        assert_eq!((twin.recv::<u8>(1).await?[0], world.recv::<u8>(1).await?[0]), (11, 10));
        assert!(poll_times(&mut twin.notified(1), 5).await.is_none());
        let notification = half.notified(1).await?;
        assert_eq!((notification.source(), notification.tag()), (previous, 1));
        large.await?;
        world.barrier().await
    });
    try_join_all(ranks).await?;
    close(worlds).await
}

async fn collectives_of_different_worlds_overtake_each_other(worlds: Vec<World>) -> Result<()> {
    let (rows, columns) =
        (split(&worlds, |rank| rank / 2).await?, split(&worlds, |rank| rank % 2).await?);
    let sum = |world: &World, of: usize| {
        world.allreduce(world.buf_from(&[of as u64; 1000]).unwrap(), Reduction::SUM)
    };
    // Each rank starts them in an order of its own.
    let mut sums = Vec::new();
    for rank in 0..4 {
        let mut order = [
            (&worlds[rank], 6),
            (&rows[rank], rank / 2 * 4 + 1),
            (&columns[rank], rank % 2 * 2 + 2),
        ];
        order.rotate_left(rank % 3);
        sums.extend(order.map(|(world, expected)| (sum(world, rank), expected)));
    }
    let mut stuck = worlds[0].barrier();
    try_join_all(rows.iter().map(World::barrier)).await?;
    for (sum, expected) in sums {
        assert!(*sum.await? == [expected as u64; 1000]);
    }
    assert_pending(&mut stuck).await;
    close(worlds).await
}

async fn a_death_stops_the_worlds_of_the_victim_and_no_other(worlds: Vec<World>) -> Result<()> {
    let halves = split(&worlds, |rank| rank % 2).await?;
    let (spared, any) = (halves[0].recv::<u8>(1), halves[1].recv::<u8>(1));
    let mut barrier = halves[1].barrier();
    assert_pending(&mut barrier).await;
    worlds[5].clone().abort();
    blames(barrier.await, ErrorKind::PeerLost, 5);
    blames(any.await, ErrorKind::PeerLost, 5);
    blames(halves[3].allreduce_value(1, Reduction::SUM).await, ErrorKind::PeerLost, 5);
    blames(worlds[0].split(0, 0).await, ErrorKind::PeerLost, 5);
    let sums = halves.iter().step_by(2).map(|half| half.allreduce_value(1, Reduction::SUM));
    assert_eq!(try_join_all(sums).await?, [3; 3]);
    halves[2].peer(0)?.send_value(1, 0u8).await?;
    spared.await.map(drop)
}

async fn leaving_a_world_fails_those_who_wait_there_after_its_last_words(
    worlds: Vec<World>,
) -> Result<()> {
    let [zero, one, two]: [World; 3] = split(&worlds, |_| 0).await?.try_into().unwrap();
    let (peer, mut notifications) = (zero.peer(1)?, zero.notifications(1));
    let (unsent, unreceived) = (peer.recv::<u8>(2), peer.send(1, patterned(&zero, LARGE, 0)?));
    let (barrier, block) = (zero.barrier(), one.peer(0)?.alloc::<u8>(LARGE).await?);
    drop(block.put_notify(0, one.buf(LARGE)?, 1));
    drop(one.peer(0)?.send_slice(1, &pattern(LARGE, 1)));
    drop((block, one));
    blames(unsent.await, ErrorKind::Closed, 1);
    blames(unreceived.await, ErrorKind::Closed, 1);
    assert_pattern(&peer.recv(1).await?, LARGE, 1);
    assert_eq!(notifications.next().await.unwrap()?.source(), 1);
    blames(peer.send_slice(1, &pattern(LARGE, 0)).await, ErrorKind::Closed, 1);
    blames(barrier.await, ErrorKind::Closed, 1);
    blames(two.barrier().await, ErrorKind::Closed, 1);
    blames(two.peer(1)?.notified(1).await, ErrorKind::Closed, 1);
    let any = zero.recv::<u8>(1);
    drop(two);
    blames(any.await, ErrorKind::Closed, 2);
    assert!(notifications.next().await.is_none());
    // A split that nobody awaits is left at once.
    drop(worlds[0].split(0, 0));
    let others = try_join_all(worlds[1..].iter().map(|world| world.split(0, 0))).await?;
    join_all(others.iter().map(World::barrier))
        .await
        .into_iter()
        .for_each(|it| blames(it, ErrorKind::Closed, 0));
    close(worlds).await
}

async fn closing_a_split_world_leaves_the_job_running(worlds: Vec<World>) -> Result<()> {
    let twins = split(&worlds, |_| 0).await?;
    let (region, remote) = share_zeros::<u8>(&twins, LARGE).await?;
    drop(remote.put(0, patterned(&twins[0], LARGE, 1)?));
    drop(remote.put_value(LARGE, 0));
    let (waiting, mut closing) = (twins[2].recv::<u8>(1), twins[2].clone().close());
    fails(waiting.await, ErrorKind::Closed);
    fails(twins[2].peer(0)?.send_value(1, 0u8).await, ErrorKind::Closed);
    assert_pending(&mut closing).await;
    let (first, second) = futures::join!(twins[0].clone().close(), twins[1].clone().close());
    fails(first, ErrorKind::OutOfBounds);
    second.and(closing.await)?;
    assert_pattern(&region.revoke().await?, LARGE, 1);
    fails(twins[0].barrier().await, ErrorKind::Closed);
    close(twins).await?;
    barrier(&worlds).await?;
    close(worlds).await
}

async fn what_a_dropped_world_has_not_received_is_freed(worlds: Vec<World>) -> Result<()> {
    for _ in 0..3 {
        let twins = split(&worlds, |_| 0).await?;
        let (receiver, sender) = ends(&twins)?;
        let unclaimed = sender.recv::<u8>(1);
        receiver.send_slice(1, &pattern(LARGE, 0)).await?;
        drop((unclaimed, sender, twins));
        until(&worlds, || used(&worlds[1]) == 0).await;
    }
    close(worlds).await
}
