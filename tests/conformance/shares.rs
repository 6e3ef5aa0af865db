//! What a peer holds is in proportion to what it uses, and what it abandons stops nothing.

use crate::support::*;

promises! {
    small_boxes_that_are_kept_do_not_keep_their_leases([2], |b| b.heap_limit(4 * MIB));
    blocks_that_the_origin_keeps_do_not_keep_what_it_has_delivered([2], |b| b.heap_limit(2 * MIB));
    leases_that_are_mostly_empty_leave_the_heap_to_its_owner([5], |b| b.heap_limit(2 * MIB));
    a_small_block_leaves_the_rest_of_a_quota([2], |b| b.peer_quota(2 * MIB));
    abandoned_notifications_stop_no_others_and_can_be_discarded([2]);
    notifications_that_are_held_back_go_before_a_leave([2]);
}

async fn small_boxes_that_are_kept_do_not_keep_their_leases(worlds: Vec<World>) -> Result<()> {
    let ((to, from), mut kept) = (ends(&worlds)?, Vec::new());
    for salt in 0..600 {
        let block = to.alloc::<u8>(16 << 10).await?;
        drop(block.put_slice(0, &pattern(8, salt)));
        block.deliver(1).await?;
        let message = from.recv::<u8>(1).await?;
        kept.extend((salt % 20 == 0).then_some((message, salt)));
    }
    assert!(used(&worlds[1]) <= kept.len() * (16 << 10) + MIB);
    kept.iter().for_each(|(message, salt)| assert_pattern(&message[..8], 8, *salt));
    drop(kept);
    close(worlds.clone()).await?;
    until(&worlds, || used(&worlds[1]) == 0).await;
    Ok(())
}

async fn blocks_that_the_origin_keeps_do_not_keep_what_it_has_delivered(
    worlds: Vec<World>,
) -> Result<()> {
    let ((to, from), mut kept) = (ends(&worlds)?, Vec::new());
    for _ in 0..300 {
        kept.push(to.alloc::<u8>(64).await?);
        let block = to.alloc::<u8>(30_000).await?;
        assert_eq!(block.get_vec(29_990, 10).await?, [0; 10]);
        block.deliver(1).await?;
        from.recv::<u8>(1).await?.into_buffer().fill(7);
    }
    assert!(used(&worlds[1]) < MIB, "{}", used(&worlds[1]));

    // One that waits for room is woken when a box in its own lease is dropped.
    let mut boxes = Vec::new();
    while let Ok(block) = to.try_alloc::<u8>(30_000).await {
        kept.extend(to.try_alloc::<u8>(64).await);
        block.deliver(1).await?;
        boxes.push(from.recv::<u8>(1).await?);
    }
    let mut waiting = to.alloc::<u8>(30_000);
    assert_pending(&mut waiting).await;
    drop(boxes.remove(0));
    waiting.await?;
    close(worlds).await
}

async fn leases_that_are_mostly_empty_leave_the_heap_to_its_owner(
    worlds: Vec<World>,
) -> Result<()> {
    let mut held = Vec::new();
    for world in &worlds[1..] {
        held.push(world.peer(0)?.try_alloc::<u8>(64).await?);
    }
    drop(worlds[0].buf::<u8>(MIB + MIB / 2)?);
    // Leases that have grown are still only a part of what is left.
    for world in &worlds[1..] {
        for _ in 0..40 {
            world.peer(0)?.alloc::<u8>(32 << 10).await?;
        }
    }
    worlds[0].buf::<u8>(MIB / 2)?;
    close(worlds).await
}

async fn a_small_block_leaves_the_rest_of_a_quota(worlds: Vec<World>) -> Result<()> {
    let peer = ends(&worlds)?.0;
    let _small = peer.alloc::<u8>(64).await?;
    for _ in 0..20 {
        peer.try_alloc::<u8>(2 * MIB - (64 << 10)).await?;
    }
    close(worlds).await
}

async fn abandoned_notifications_stop_no_others_and_can_be_discarded(
    worlds: Vec<World>,
) -> Result<()> {
    const KEPT: u64 = 1 << 16;
    const LIVE: u64 = u64::MAX;
    let ((to, from), (_region, remote)) = (ends(&worlds)?, share_zeros::<u8>(&worlds, 1).await?);
    let nothing = worlds[0].buf::<u8>(0)?.freeze();
    let notify = |tag| remote.put_notify(0, nothing.clone(), tag);
    (0..KEPT + 100).for_each(|tag| drop(notify(tag)));
    to.flush().await?;

    let early = from.notified(LIVE);
    notify(LIVE).await?;
    early.await?;
    (0..3).for_each(|_| drop(notify(LIVE)));
    to.flush().await?;
    worlds[1].notified_many(LIVE, 3).await?;
    from.notified(KEPT + 99).await?;

    assert_eq!(from.discard_notifications(5..5), 0);
    assert_eq!(to.discard_notifications(..), 0);
    let mut discarded = 0;
    until(&worlds, || {
        discarded +=
            from.discard_notifications(..=100) + worlds[1].discard_notifications(101..KEPT + 98);
        discarded == KEPT + 98
    })
    .await;
    from.notified(KEPT + 98).await?;
    assert_pending(&mut from.notified(0)).await;
    close(worlds).await
}

async fn notifications_that_are_held_back_go_before_a_leave(worlds: Vec<World>) -> Result<()> {
    const LAST: u64 = (1 << 16) + 100;
    let (ours, theirs) = futures::try_join!(worlds[0].split(0, 0), worlds[1].split(0, 1))?;
    let region = theirs.expose(theirs.buf::<u8>(1)?)?;
    let (remote, nothing) =
        (ours.peer(1)?.attach(region.token()).await?, ours.buf::<u8>(0)?.freeze());
    (0..=LAST).for_each(|tag| drop(remote.put_notify(0, nothing.clone(), tag)));
    ours.flush().await?;
    drop((remote, ours));
    theirs.peer(0)?.notified(LAST + 1).await.unwrap_err();
    theirs.peer(0)?.notified(LAST).await?;
    close(worlds).await
}
