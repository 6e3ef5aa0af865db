//! Closing, and leaving without it.

use crate::support::*;

promises! {
    after_a_loss_close_still_waits_for_every_live_rank([8]);
    close_drains_abandoned_puts([1, 2]);
    a_message_sent_just_before_close_arrives([2]);
    memory_stays_in_reach_until_all_have_closed([2]);
    unmatched_sends_fail_when_the_receiver_closes([2]);
    close_ends_when_both_sides_have_unmatched_sends([1, 2]);
    waits_fail_when_either_side_closes([2]);
    a_closed_rank_starts_nothing([1, 2]);
    close_succeeds_while_first_contacts_are_under_way([6, 9]);
    a_rank_that_only_drops_its_world_is_lost([2, 3, 6]);
}

async fn close_drains_abandoned_puts(worlds: Vec<World>) -> Result<()> {
    let (region, remote) = share_zeros::<u8>(&worlds, 4 * MIB).await?;
    drop(remote.put(0, patterned(&worlds[0], 4 * MIB, 1)?));
    close(worlds).await?;
    assert_pattern(&region.revoke().await?, 4 * MIB, 1);
    Ok(())
}

async fn a_message_sent_just_before_close_arrives(worlds: Vec<World>) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    KINDS.into_iter().for_each(|len| drop(receiver.send_slice(1, &pattern(len, 1))));
    drop(worlds[0].clone().close());
    sender.closed().await?;
    for len in KINDS {
        assert_pattern(&sender.recv(1).await?, len, 1);
    }
    blames(sender.recv::<u8>(1).await, ErrorKind::Closed, 0);
    close(worlds).await
}

async fn memory_stays_in_reach_until_all_have_closed(worlds: Vec<World>) -> Result<()> {
    let ((region, remote), (owner, _)) = (share_zeros::<u64>(&worlds, 2).await?, ends(&worlds)?);
    let mut closing = worlds[1].clone().close();
    owner.closed().await?;
    remote.put_value(0, 5).await?;
    owner.attach(region.token()).await?.fetch_add(1, 6).await?;
    assert_pending(&mut closing).await;
    close(worlds).await?;
    assert_eq!(*region.revoke().await?, [5, 6]);
    closing.await
}

async fn unmatched_sends_fail_when_the_receiver_closes(worlds: Vec<World>) -> Result<()> {
    let (receiver, _) = ends(&worlds)?;
    let block = receiver.alloc::<u8>(1).await?;
    let send = receiver.send(1, patterned(&worlds[0], LARGE, 1)?);
    drop(worlds[1].clone().close());
    let failed = send.await.unwrap_err();
    blames(Err::<(), _>(failed.error().clone()), ErrorKind::Closed, 1);
    assert_pattern(&failed.into_buffer().expect("it comes back"), LARGE, 1);
    receiver.closed().await?;
    blames(receiver.send_value(1, 0u8).await, ErrorKind::Closed, 1);
    blames(block.deliver(1).await, ErrorKind::Closed, 1);
    close(worlds).await
}

async fn close_ends_when_both_sides_have_unmatched_sends(worlds: Vec<World>) -> Result<()> {
    let sends = <[Peer; 2]>::from(ends(&worlds)?).map(|to| to.send_slice(1, &pattern(LARGE, 1)));
    close(worlds).await?;
    for send in sends {
        fails(send.await, ErrorKind::Closed);
    }
    Ok(())
}

async fn waits_fail_when_either_side_closes(worlds: Vec<World>) -> Result<()> {
    let waits = <[Peer; 2]>::from(ends(&worlds)?).map(|p| (p.recv::<u8>(1), p.notified(1)));
    let from_anyone = [worlds[0].recv::<u8>(1), worlds[1].recv(1)];
    drop(worlds[1].clone().close());
    for ((receive, notified), any) in waits.into_iter().zip(from_anyone) {
        fails(receive.await, ErrorKind::Closed);
        fails(notified.await, ErrorKind::Closed);
        fails(any.await, ErrorKind::Closed);
    }
    close(worlds).await
}

async fn a_closed_rank_starts_nothing(worlds: Vec<World>) -> Result<()> {
    let ((region, remote), (peer, _)) = (share_zeros::<u64>(&worlds, 1).await?, ends(&worlds)?);
    let refuses = async || -> Result<()> {
        fails(peer.send_value(1, 0u8).await, ErrorKind::Closed);
        fails(peer.recv::<u8>(1).await, ErrorKind::Closed);
        fails(peer.alloc::<u8>(1).await, ErrorKind::Closed);
        fails(peer.attach(region.token()).await, ErrorKind::Closed);
        fails(worlds[0].barrier().await, ErrorKind::Closed);
        fails(worlds[0].expose(worlds[0].buf::<u8>(1)?), ErrorKind::Closed);
        fails(remote.put_value(0, 1).await, ErrorKind::Closed);
        fails(remote.fetch_add(0, 1).await, ErrorKind::Closed);
        Ok(())
    };
    drop(worlds[0].clone().close());
    refuses().await?;
    close(worlds.clone()).await?;
    refuses().await?;
    close(worlds).await
}

async fn close_succeeds_while_first_contacts_are_under_way(worlds: Vec<World>) -> Result<()> {
    for world in &worlds {
        drop(world.peer((world.rank() + 3) % worlds.len())?.recv::<u8>(1));
    }
    close(worlds).await
}

async fn a_rank_that_only_drops_its_world_is_lost(mut worlds: Vec<World>) -> Result<()> {
    let gone = worlds.len() - 1;
    let receive = worlds[0].peer(gone)?.recv::<u8>(1);
    worlds.pop();
    blames(receive.await, ErrorKind::PeerLost, gone);
    for outcome in close_each(worlds).await {
        blames(outcome, ErrorKind::PeerLost, gone);
    }
    Ok(())
}

async fn after_a_loss_close_still_waits_for_every_live_rank(worlds: Vec<World>) -> Result<()> {
    let region = worlds[0].expose(worlds[0].buf_from(&[42u8])?)?;
    // Ranks 0 and 3 are no partners in any collective.
    worlds[7].clone().abort();
    let mut early =
        futures::future::join_all([0, 1, 2, 4, 5, 6].map(|rank| worlds[rank].clone().close()));
    for _ in 0..20 {
        assert_pending(&mut early).await;
    }
    assert_eq!(worlds[3].peer(0)?.attach(region.token()).await?.get_value(0).await?, 42);
    let (early, late) = futures::join!(early, worlds[3].clone().close());
    early.into_iter().chain([late]).for_each(|closed| blames(closed, ErrorKind::PeerLost, 7));
    Ok(())
}
