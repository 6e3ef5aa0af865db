//! Peers that die or are cut off.

use futures::future::join_all;
use rma_async::Simulation;

use crate::harness::watch;
use crate::support::*;

promises! {
    an_abort_fails_every_waiter([2], |b| b.queue_limit(2));
    disconnecting_fails_every_waiter([2], |b| b.queue_limit(2));
    being_disconnected_fails_every_waiter([2], |b| b.queue_limit(2));
    memory_of_a_rank_that_aborted_fails_as_lost_at_once([2]);
    a_box_at_a_rank_that_disconnected_fails_as_lost([2]);
    a_full_queue_of_transfers_resolves_when_its_target_aborts([2]);
    a_death_fails_one_wait_for_any_rank_and_spares_the_survivors([3, 9]);
    a_death_that_a_cancelled_wait_took_fails_the_next([3]);
    a_cancelled_receive_hides_no_message_that_was_lost_with_its_sender([2]);
    a_rank_that_aborts_fails_its_own_waiters([1, 2]);
}

// This needs ranks whose exits are reported in order. With no launcher, a wait for any source dials every
// rank, and the ends of two links arrive in either order.
promises! { without mixed:
    a_death_is_heard_before_the_ranks_that_leave_because_of_it([3]);
}

/// What rank 0 has pending on rank 1 at `cut` fails, and so does what it starts afterwards.
async fn every_waiter_fails(worlds: Vec<World>, cut: impl FnOnce(&[World])) -> Result<()> {
    let ((region, remote), (peer, _)) = (share_zeros::<u64>(&worlds, LARGE).await?, ends(&worlds)?);
    let (block, world) = (peer.alloc::<u64>(1).await?, &worlds[0]);
    let waiters = || {
        vec![
            erased(peer.recv::<u8>(1)),
            erased(peer.recv_into(1, world.buf::<u8>(LARGE).unwrap())),
            erased(peer.notified(1)),
            erased(peer.notified_many(1, 2)),
            erased(peer.send_slice(1, &pattern(LARGE, 0))),
            erased(peer.send(1, world.buf::<u8>(ANNOUNCED).unwrap().freeze())),
            erased(peer.ready()),
            erased(peer.closed()),
            erased(world.recv::<u8>(1)),
            erased(world.notified(1)),
            erased(world.barrier()),
        ]
    };
    let mut pending = join_all(waiters());
    assert_pending(&mut pending).await;
    cut(&worlds);
    let mut outcomes = pending.await;
    let mut later = waiters();
    later.extend([
        erased(remote.put_value(0, 1)),
        erased(remote.get(0, world.buf(LARGE)?)),
        erased(remote.put_notify(0, world.buf(1)?, 1)),
        erased(remote.fetch_add(0, 1)),
        erased(peer.attach(region.token())),
        erased(peer.alloc::<u8>(1)),
        erased(block.get_value(0)),
        erased(block.deliver(1)),
        erased(world.clone().close()),
    ]);
    outcomes.extend(join_all(later).await);
    outcomes.into_iter().for_each(|outcome| blames(outcome, ErrorKind::PeerLost, 1));
    Ok(())
}

async fn an_abort_fails_every_waiter(worlds: Vec<World>) -> Result<()> {
    every_waiter_fails(worlds, |worlds| worlds[1].clone().abort()).await
}

async fn disconnecting_fails_every_waiter(worlds: Vec<World>) -> Result<()> {
    every_waiter_fails(worlds, |worlds| worlds[0].peer(1).unwrap().disconnect()).await
}

async fn being_disconnected_fails_every_waiter(worlds: Vec<World>) -> Result<()> {
    every_waiter_fails(worlds, |worlds| worlds[1].peer(0).unwrap().disconnect()).await
}

async fn memory_of_a_rank_that_aborted_fails_as_lost_at_once(worlds: Vec<World>) -> Result<()> {
    let (_region, remote) = share_zeros::<u64>(&worlds, 1).await?;
    worlds[1].clone().abort();
    blames(remote.fetch_add(0, 1).await, ErrorKind::PeerLost, 1);
    Ok(())
}

async fn a_box_at_a_rank_that_disconnected_fails_as_lost(worlds: Vec<World>) -> Result<()> {
    let (host, user) = ends(&worlds)?;
    let block = host.alloc::<u64>(1).await?;
    user.disconnect();
    blames(block.fetch_add(0, 1).await, ErrorKind::PeerLost, 1);
    Ok(())
}

async fn a_full_queue_of_transfers_resolves_when_its_target_aborts(
    worlds: Vec<World>,
) -> Result<()> {
    let (_region, remote) = share_zeros::<u8>(&worlds, LARGE).await?;
    let source = patterned(&worlds[0], LARGE, 0)?.freeze();
    let puts: Vec<_> = (0..200).map(|_| remote.put_notify(0, source.clone(), 1)).collect();
    let flush = worlds[0].flush();
    worlds[1].clone().abort();
    for failure in join_all(puts).await.into_iter().filter(Result::is_err) {
        blames(failure, ErrorKind::PeerLost, 1);
    }
    flush.await
}

async fn a_death_fails_one_wait_for_any_rank_and_spares_the_survivors(
    mut worlds: Vec<World>,
) -> Result<()> {
    let (any, survivor) = (worlds[0].recv::<u8>(1), worlds[0].peer(1)?.recv::<u8>(2));
    // Among nine, rank 3 is no barrier partner of rank 0.
    let victim = 3.min(worlds.len() - 1);
    worlds.remove(victim).abort();
    blames(any.await, ErrorKind::PeerLost, victim);
    for (tag, receive) in [(1, worlds[0].recv(1)), (2, survivor)] {
        worlds[1].peer(0)?.send_slice(tag, &pattern(LARGE, 1)).await?;
        assert_pattern(&receive.await?, LARGE, 1);
    }
    Ok(())
}

async fn a_cancelled_receive_hides_no_message_that_was_lost_with_its_sender(
    worlds: Vec<World>,
) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    drop(receiver.send_slice(1, &pattern(LARGE, 1)));
    drop((receiver.send_value(1, 7u8), receiver.send_value(2, 0u8)));
    sender.recv_value::<u8>(2).await?;
    worlds[0].clone().abort();
    blames(sender.closed().await, ErrorKind::PeerLost, 0);
    drop(sender.recv::<u8>(1));
    blames(sender.recv::<u8>(1).await, ErrorKind::PeerLost, 0);
    assert_eq!(*sender.recv::<u8>(1).await?, [7]);
    Ok(())
}

async fn a_rank_that_aborts_fails_its_own_waiters(worlds: Vec<World>) -> Result<()> {
    let (peer, _) = ends(&worlds)?;
    let (receive, send) = (peer.recv::<u8>(1), peer.send_slice(2, &pattern(LARGE, 0)));
    worlds[0].clone().abort();
    blames(receive.await, ErrorKind::PeerLost, 0);
    blames(send.await, ErrorKind::PeerLost, 0);
    blames(worlds[0].clone().close().await, ErrorKind::PeerLost, 0);
    Ok(())
}

/// Uses every protocol once with the other rank of two.
async fn converse(world: World) -> Result<()> {
    let peer = world.peer(1 - world.rank())?;
    let region = world.expose(world.buf::<u64>(40_000)?)?;
    peer.send_value(0, region.token()).await?;
    let remote = peer.attach::<u64>(peer.recv_value(0).await?).await?;
    remote.put_notify(0, world.buf(40_000)?, 1).await?;
    peer.notified(1).await?;
    remote.fetch_add(0, 1).await?;
    let (send, receive) = (peer.send_slice(2, &pattern(LARGE, 2)), peer.recv(2));
    assert_pattern(&receive.await?, LARGE, 2);
    send.await?;
    let block = peer.alloc(20_000).await?;
    drop(block.put_slice(0, &pattern(20_000, 3)));
    block.deliver(3).await?;
    assert_pattern(&peer.recv(3).await?, 20_000, 3);
    world.barrier().await?;
    region.revoke().await?;
    world.close().await
}

#[test]
fn a_kill_after_any_number_of_posts_is_blamed_on_the_victim() {
    for (seed, mapped) in (0..6).map(|seed| (seed, seed % 2 == 1)) {
        let survives = |&posts: &u64| {
            watch(format!("seed {seed}, killed after {posts} posts"), async move || {
                let simulation = Simulation::new(seed).mapped(mapped).kill(1, posts);
                let worlds = World::builder().simulated(2, simulation)?;
                Ok(victim_finishes(&worlds, converse).await)
            })
        };
        assert!((0..200).find(survives).is_some_and(|posts| posts > 10));
    }
}

async fn a_death_that_a_cancelled_wait_took_fails_the_next(worlds: Vec<World>) -> Result<()> {
    let first = worlds[0].recv::<u8>(1);
    worlds[0].peer(2)?.disconnect();
    drop(first);
    drop(worlds[0].notified(1));
    blames(worlds[0].recv::<u8>(1).await.map(drop), ErrorKind::PeerLost, 2);
    assert_pending(&mut worlds[0].recv::<u8>(1)).await;
    Ok(())
}

async fn a_death_is_heard_before_the_ranks_that_leave_because_of_it(
    worlds: Vec<World>,
) -> Result<()> {
    let [survivor, victim, leaver] = worlds.try_into().unwrap();
    // Only the victim has a link, whose end takes longer to arrive than the word of either.
    let (sent, received) =
        (victim.peer(0)?.send_value(1, 0u8), survivor.peer(1)?.recv_value::<u8>(1));
    futures::try_join!(sent, received)?;
    let waiting = survivor.recv::<u8>(1);
    victim.abort();
    drop(leaver);
    assert_eq!(waiting.await.unwrap_err().rank(), Some(1));
    assert_eq!(survivor.recv::<u8>(1).await.unwrap_err().rank(), Some(2));
    Ok(())
}
