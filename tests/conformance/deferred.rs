//! The error of a dropped operation reaches the flushes, the epoch and the box that cover it, and nothing else.

use futures::future::try_join_all;
use futures::{join, try_join};
use rma_async::window::{Fence, Locks, Mode, NoEpochs, Pscw, Window};

use crate::support::*;

promises! {
    no_error_of_a_dropped_call_is_lost([2]);
    a_flood_of_dropped_updates_arrives_or_fails([2], |b| b.queue_limit(64));
    flushes_report_what_they_cover_and_nothing_later([2]);
    a_close_reports_an_error_that_is_still_in_its_future([2]);
    an_error_belongs_to_its_own_epoch([2]);
    an_epoch_fails_for_an_error_that_the_program_has_not_seen([2]);
    a_box_with_a_failed_put_fails_on_both_sides([1, 2]);
}

async fn windows<M: Mode>(worlds: &[World]) -> Result<[Window<u8, M>; 2]> {
    let all = try_join_all(worlds.iter().map(|world| Window::allocate(world, 1))).await?;
    Ok(all.try_into().unwrap())
}

/// The error is reported once.
async fn flush_fails(world: &World, kind: ErrorKind) -> Result<()> {
    fails(world.flush().await, kind);
    world.flush().await
}

async fn no_error_of_a_dropped_call_is_lost(worlds: Vec<World>) -> Result<()> {
    let (ours, peer) = (&worlds[0], ends(&worlds)?.0);
    let (_region, remote) = share_zeros::<u64>(&worlds, 1).await?;
    drop(ours.aggregator(8)?.put(&remote, 1, &[7]));
    flush_fails(ours, ErrorKind::OutOfBounds).await?;
    fails(ours.aggregator(8)?.put(&remote, 1, &[7]).await, ErrorKind::OutOfBounds);
    ours.flush().await?;

    let theirs = peer.alloc::<u8>(8).await?;
    let _half = theirs.slice(..4)?;
    drop(theirs.deliver(1));
    flush_fails(ours, ErrorKind::InvalidInput).await?;
    drop(peer.close());
    flush_fails(ours, ErrorKind::InvalidInput).await?;

    drop(ours.allreduce_value(1u64, Reduction::SUM));
    fails(worlds[1].barrier().await, ErrorKind::Mismatch);
    for next in futures::future::join_all(worlds.iter().map(World::barrier)).await {
        blames(next, ErrorKind::Mismatch, 0);
    }
    barrier(&worlds).await?;
    flush_fails(ours, ErrorKind::Mismatch).await?;

    let [window, other] = windows::<Pscw>(&worlds).await?;
    drop((window.post([9]), other));
    flush_fails(ours, ErrorKind::OutOfBounds).await?;

    let [window, other] = windows::<Fence>(&worlds).await?;
    drop(window.fence());
    fails(other.fence_read_only().await, ErrorKind::Mismatch);
    while ours.flush().await.is_ok() {
        step(&worlds).await;
    }
    close(worlds).await
}

async fn a_flood_of_dropped_updates_arrives_or_fails(worlds: Vec<World>) -> Result<()> {
    let (region, remote) = share_zeros::<u64>(&worlds, 1).await?;
    let mut updates = worlds[0].aggregator(4)?;
    (0..2000).for_each(|_| drop(updates.accumulate(&remote, 0, &[1], Reduction::SUM)));
    match (updates.flush().await, region.load(0).await?) {
        (flushed, 2000) => flushed?,
        (flushed, _) => _ = fails(flushed, ErrorKind::QueueFull),
    }
    close(worlds).await
}

async fn flushes_report_what_they_cover_and_nothing_later(worlds: Vec<World>) -> Result<()> {
    let (region, remote) = share_zeros::<u64>(&worlds, 1).await?;
    region.revoke().await?;
    let on_a_lane = remote.on(&worlds[0].endpoint().lane()?)?;
    for remote in [remote, on_a_lane] {
        let earlier = worlds[0].flush();
        drop(remote.fetch_add(0, 1));
        let covering = [worlds[0].flush(), remote.flush(), worlds[0].flush()];
        earlier.await?;
        for flush in covering {
            blames(flush.await, ErrorKind::Revoked, 1);
        }
        worlds[0].flush().await?;
    }
    close(worlds).await
}

async fn an_error_belongs_to_its_own_epoch(worlds: Vec<World>) -> Result<()> {
    let ([one, _one], [two, _two]) =
        (windows::<Locks>(&worlds).await?, windows::<Locks>(&worlds).await?);
    let [ours, theirs] = windows::<Fence>(&worlds).await?;
    let (region, stale) = share_zeros::<u8>(&worlds, 1).await?;
    region.revoke().await?;

    let (good, bad) = (one.lock(1).await?, two.lock(1).await?);
    let (ours, theirs) = try_join!(ours.fence(), theirs.fence())?;
    drop((bad.put_value(1, 0), good.put_value(0, 1), stale.put_value(0, 1)));
    drop(ours.target(1).await?.put_value(0, 7));
    good.unlock().await?;
    assert_eq!(*try_join!(ours.end(), theirs.end())?.1, [7]);
    fails(bad.unlock().await, ErrorKind::OutOfBounds);
    flush_fails(&worlds[0], ErrorKind::Revoked).await?;

    // A flush within the epoch does not excuse its end, and an end that is dropped leaves the error to a flush.
    let lock = two.lock(1).await?;
    drop(lock.put_value(1, 0));
    fails(lock.flush().await, ErrorKind::OutOfBounds);
    fails(lock.unlock().await, ErrorKind::OutOfBounds);
    let lock = two.lock(1).await?;
    drop(lock.put_value(1, 0));
    drop(lock);
    flush_fails(&worlds[0], ErrorKind::OutOfBounds).await?;
    two.lock(1).await?.unlock().await?;
    close(worlds).await
}

async fn an_epoch_fails_for_an_error_that_the_program_has_not_seen(
    worlds: Vec<World>,
) -> Result<()> {
    let [ours, theirs] = windows::<Pscw>(&worlds).await?;
    let exposure = theirs.post([0]).await?;
    let access = ours.start([1]).await?;
    fails(access.target(1).await?.put_value(1, 0).await, ErrorKind::OutOfBounds);
    access.complete().await?;

    let exposure = exposure.wait().await?.post([0]).await?;
    let access = ours.start([1]).await?;
    let target = access.target(1).await?;
    let (good, unseen) = (target.put_value(0, 1), target.put_value(1, 0));
    fails(access.complete().await, ErrorKind::OutOfBounds);
    blames(exposure.wait().await, ErrorKind::PeerFailed, 0);
    good.await?;
    fails(unseen.await, ErrorKind::OutOfBounds);

    let [ours, theirs] = windows::<NoEpochs>(&worlds).await?;
    drop(worlds[0].aggregator(8)?.put(&ours.target(1).await?, 1, &[0]));
    let (ours, theirs) = join!(ours.free(), theirs.free());
    fails(ours, ErrorKind::OutOfBounds);
    blames(theirs, ErrorKind::PeerFailed, 0);
    close(worlds).await
}

async fn a_box_with_a_failed_put_fails_on_both_sides(worlds: Vec<World>) -> Result<()> {
    let (to, from) = ends(&worlds)?;
    let (bad, good) = (to.alloc::<u8>(LARGE).await?, to.alloc::<u8>(1).await?);
    drop((bad.put(0, patterned(&worlds[0], LARGE, 1)?), bad.put_value(LARGE, 0)));
    fails(good.put_value(1, 0).await, ErrorKind::OutOfBounds);
    drop(good.put_value(0, 7));
    let (bad, good) = join!(bad.deliver(1), good.deliver(1));
    fails(bad, ErrorKind::OutOfBounds);
    good?;
    blames(from.recv::<u8>(1).await, ErrorKind::PeerFailed, 0);
    assert_eq!(*from.recv::<u8>(1).await?, [7]);
    worlds[0].flush().await?;

    // The next box at that place is not blamed for one that was never delivered.
    drop(to.alloc::<u8>(1).await?.put_value(1, 0));
    to.alloc::<u8>(1).await?.deliver(2).await?;
    from.recv::<u8>(2).await?;
    flush_fails(&worlds[0], ErrorKind::OutOfBounds).await?;
    close(worlds).await
}

async fn a_close_reports_an_error_that_is_still_in_its_future(worlds: Vec<World>) -> Result<()> {
    let (_region, remote) = share_zeros::<u64>(&worlds, 1).await?;
    let _put = remote.put_value(1, 7);
    let closes = [0, 1].map(|rank| worlds[rank].clone().close());
    let refused = remote.put_value(0, 7);
    let [ours, theirs] = closes;
    let (ours, theirs) = join!(ours, theirs);
    fails(ours, ErrorKind::OutOfBounds);
    worlds[0].clone().close().await?;
    fails(refused.await, ErrorKind::Closed);
    theirs
}
