//! Puts and gets that notify their target.

use futures::StreamExt;

use crate::support::*;

promises! {
    a_notification_arrives_after_its_data([1, 2]);
    a_get_notifies_once_its_source_may_change([1, 2]);
    a_count_waits_for_all_and_takes_no_more([1, 2]);
    a_wait_for_any_source_names_each([4]);
    notifications_and_messages_have_separate_tags([2]);
    a_cancelled_wait_loses_no_notification([2]);
    a_stream_yields_all_and_ends_when_the_others_close(2..=9);
    a_stream_yields_every_loss_before_it_ends([3]);
}

async fn a_notification_arrives_after_its_data(worlds: Vec<World>) -> Result<()> {
    let (region, remote) = share_zeros::<u8>(&worlds, 2 * MIB).await?;
    for (salt, len) in sizes().enumerate() {
        drop(remote.put_notify(0, patterned(&worlds[0], len, salt)?, u64::MAX));
        let notification = ends(&worlds)?.1.notified(u64::MAX).await?;
        assert_eq!((notification.source(), notification.tag()), (0, u64::MAX));
        assert_pattern(&region.get_vec(0, len).await?, len, salt);
    }
    close(worlds).await
}

async fn a_get_notifies_once_its_source_may_change(worlds: Vec<World>) -> Result<()> {
    for len in KINDS {
        let (region, remote) = share(&worlds, patterned(last(&worlds), len, 1)?).await?;
        let get = remote.get_notify(0, worlds[0].buf(len)?, 4);
        last(&worlds).notified(4).await?;
        region.put_slice(0, &pattern(len, 2)).await?;
        assert_pattern(&get.await?, len, 1);
    }
    close(worlds).await
}

/// Sends a notification from `world` to the owner of `region`.
async fn notify(world: &World, region: &Region<Buf<u8>>, tag: u64) -> Result<()> {
    let remote = world.peer(region.rank())?.attach(region.token()).await?;
    remote.put_notify(0, world.buf(0)?, tag).await?;
    Ok(())
}

async fn a_count_waits_for_all_and_takes_no_more(worlds: Vec<World>) -> Result<()> {
    let ((region, _), (_, origin)) = (share_zeros(&worlds, 1).await?, ends(&worlds)?);
    notify(&worlds[0], &region, 1).await?;
    let mut three = origin.notified_many(1, 3);
    notify(&worlds[0], &region, 1).await?;
    notify(&worlds[0], &region, 2).await?;
    assert_pending(&mut three).await;
    notify(&worlds[0], &region, 1).await?;
    notify(&worlds[0], &region, 1).await?;
    three.await?;
    origin.notified(1).await?;
    origin.notified_many(1, 0).await?;
    assert_pending(&mut origin.notified(1)).await;
    close(worlds).await
}

async fn a_wait_for_any_source_names_each(worlds: Vec<World>) -> Result<()> {
    let (region, _) = share_zeros(&worlds, 1).await?;
    let mut sources = Vec::new();
    for world in &worlds {
        notify(world, &region, 1).await?;
        notify(world, &region, 2).await?;
        sources.push(worlds[3].notified(1).await?.source());
    }
    assert_eq!(sources, [0, 1, 2, 3]);
    worlds[3].notified_many(2, 4).await?;
    close(worlds).await
}

async fn notifications_and_messages_have_separate_tags(worlds: Vec<World>) -> Result<()> {
    let ((region, _), (target, origin)) = (share_zeros(&worlds, 1).await?, ends(&worlds)?);
    notify(&worlds[0], &region, 1).await?;
    target.send_value(2, 0u8).await?;
    assert_pending(&mut origin.recv::<u8>(1)).await;
    assert_pending(&mut origin.notified(2)).await;
    close(worlds).await
}

async fn a_cancelled_wait_loses_no_notification(worlds: Vec<World>) -> Result<()> {
    let ((region, remote), (_, origin)) = (share_zeros(&worlds, 1).await?, ends(&worlds)?);
    for polls in 0..8 {
        let (one, mut too_many) = (origin.notified(1), worlds[1].notified_many(1, 4));
        notify(&worlds[1], &region, 1).await?;
        drop(remote.put_notify(0, worlds[0].buf(1)?, 1));
        drop(remote.put_notify(0, worlds[0].buf(1)?, 1));
        assert!(poll_times(&mut too_many, polls).await.is_none());
        drop((one, too_many));
        origin.notified_many(1, 2).await?;
        assert_eq!(worlds[1].notified(1).await?.source(), 1);
    }
    assert_pending(&mut worlds[1].notified(1)).await;
    close(worlds).await
}

async fn a_stream_yields_all_and_ends_when_the_others_close(mut worlds: Vec<World>) -> Result<()> {
    let (region, _) = share_zeros(&worlds, 1).await?;
    for _ in 0..3 {
        notify(&worlds[0], &region, 1).await?;
    }
    let owner = worlds.pop().unwrap();
    let listen = async {
        let sources = owner.notifications(1).map(|notification| notification.unwrap().source());
        assert_eq!(sources.collect::<Vec<_>>().await, [0; 3]);
        owner.close().await
    };
    futures::try_join!(listen, close(worlds)).map(drop)
}

async fn a_stream_yields_every_loss_before_it_ends(worlds: Vec<World>) -> Result<()> {
    worlds[0].peer(1)?.disconnect();
    worlds[0].peer(2)?.disconnect();
    let losses = worlds[0].notifications(1).map(|loss| fails(loss, ErrorKind::PeerLost).rank());
    assert_eq!(losses.collect::<Vec<_>>().await, [Some(1), Some(2)]);
    Ok(())
}
