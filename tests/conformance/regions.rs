//! Expose, attach, grant and revoke.

use rma_async::Token;

use crate::support::*;

promises! {
    a_late_put_spares_what_replaces_a_region_that_is_dropped([2]);
    a_token_travels_as_a_message_or_through_serde([1, 2]);
    a_granted_region_attaches_and_is_revoked_like_any([1, 2]);
    a_revoked_region_refuses_every_operation([1, 2]);
    a_stale_token_does_not_reach_the_next_region_at_its_address([1, 2]);
    a_made_up_or_foreign_token_grants_nothing([3]);
    attaching_with_the_wrong_element_type_fails([1, 2]);
    a_frozen_region_can_be_read_and_never_written([1, 2]);
    a_late_put_lands_before_revoke_returns_or_fails([1, 2]);
    a_disconnected_holder_cannot_touch_what_revoke_returns([2]);
}

async fn a_token_travels_as_a_message_or_through_serde(worlds: Vec<World>) -> Result<()> {
    let (owner, user) = ends(&worlds)?;
    let region = last(&worlds).expose(last(&worlds).buf_from(&[7u32, 8])?)?;
    user.send_value(0, region.token()).await?;
    let parsed = serde_json::from_str(&serde_json::to_string(&region.token()).unwrap()).unwrap();
    for token in [owner.recv_value::<Token<u32>>(0).await?, parsed] {
        assert_eq!(token, region.token());
        assert_eq!(owner.attach(token).await?.get_vec(0, 2).await?, [7, 8]);
    }
    close(worlds).await
}

async fn a_granted_region_attaches_and_is_revoked_like_any(worlds: Vec<World>) -> Result<()> {
    let (owner, user) = ends(&worlds)?;
    for value in 1..4u32 {
        let unused = last(&worlds).expose(last(&worlds).buf::<u32>(1)?)?;
        let stale = unused.grant(&user)?;
        unused.revoke().await?;
        let region = last(&worlds).expose(last(&worlds).buf::<u32>(1)?)?;
        user.send_value(0, region.grant(&user)?).await?;
        owner.attach(owner.recv_value(0).await?).await?.put_value(0, value).await?;
        fails(owner.attach(stale).await, ErrorKind::Revoked);
        fails(region.grant(&World::local(1)?[0].peer(0)?), ErrorKind::InvalidInput);
        assert_eq!(*region.revoke().await?, [value]);
    }
    close(worlds).await
}

async fn a_revoked_region_refuses_every_operation(worlds: Vec<World>) -> Result<()> {
    let (region, remote) = share_zeros::<u64>(&worlds, LARGE).await?;
    let (buffer, owner) = (region.revoke().await?, remote.rank());
    for len in [0, 1, LARGE] {
        blames(remote.get(0, worlds[0].buf(len)?).await, ErrorKind::Revoked, owner);
        blames(remote.put_notify(0, worlds[0].buf(len)?, 1).await, ErrorKind::Revoked, owner);
        blames(remote.put_slice(0, &vec![1; len]).await, ErrorKind::Revoked, owner);
    }
    blames(remote.fetch_add(0, 1).await, ErrorKind::Revoked, owner);
    assert_pending(&mut last(&worlds).notified(1)).await;
    assert!(is_zero(bytemuck::cast_slice(&buffer)));
    close(worlds).await
}

async fn a_stale_token_does_not_reach_the_next_region_at_its_address(
    worlds: Vec<World>,
) -> Result<()> {
    let (old, stale) = share(&worlds, patterned(last(&worlds), 99, 1)?).await?;
    let token = old.token();
    let address = old.revoke().await?.as_ptr();
    let buffer = patterned(last(&worlds), 99, 2)?;
    assert_eq!(buffer.as_ptr(), address);
    let (_new, fresh) = share(&worlds, buffer).await?;
    fails(stale.put_value(0, 0).await, ErrorKind::Revoked);
    fails(ends(&worlds)?.0.attach(token).await, ErrorKind::Revoked);
    assert_pattern(&fresh.get_vec(0, 99).await?, 99, 2);
    close(worlds).await
}

async fn a_made_up_or_foreign_token_grants_nothing(worlds: Vec<World>) -> Result<()> {
    let ((region, remote), (owner, _)) = (share_zeros::<u8>(&worlds, 1).await?, ends(&worlds)?);
    for (word, change) in (0..3).flat_map(|word| [1, 1 << 40, u64::MAX].map(|bits| (word, bits))) {
        let mut words: [u64; 3] = bytemuck::cast(region.token());
        words[word] ^= change;
        blames(owner.attach::<u8>(bytemuck::cast(words)).await, ErrorKind::Revoked, 2);
    }
    blames(worlds[0].peer(1)?.attach(region.token()).await, ErrorKind::Revoked, 1);
    let (restarted, _) = share_zeros::<u8>(&World::local(3)?, 1).await?;
    blames(owner.attach(restarted.token()).await, ErrorKind::Revoked, 2);
    remote.put_value(0, 1).await?;
    close(worlds).await
}

async fn attaching_with_the_wrong_element_type_fails(worlds: Vec<World>) -> Result<()> {
    let (owner, _) = ends(&worlds)?;
    let region = last(&worlds).expose(last(&worlds).buf::<u64>(1)?)?;
    fails(owner.attach::<f64>(bytemuck::cast(region.token())).await, ErrorKind::Mismatch);
    fails(owner.attach::<u32>(bytemuck::cast(region.token())).await, ErrorKind::Mismatch);
    assert_eq!(owner.attach(region.token()).await?.len(), 1);
    region.revoke().await?;
    close(worlds).await
}

async fn a_frozen_region_can_be_read_and_never_written(worlds: Vec<World>) -> Result<()> {
    let data = last(&worlds).buf_from(&[1u64, 2, 3])?.freeze();
    let (region, attached) = share(&worlds, data.slice(1..)?).await?;
    for remote in [&attached, &*region] {
        assert!(!remote.is_writable());
        fails(remote.put_value(0, 9).await, ErrorKind::ReadOnly);
        fails(remote.put(0, data.slice(..2)?).await, ErrorKind::ReadOnly);
        fails(remote.fetch_or(0, 0).await, ErrorKind::ReadOnly);
        fails(remote.compare_exchange(0, 2, 9).await, ErrorKind::ReadOnly);
        assert_eq!((remote.load(1).await?, remote.get_vec(0, 2).await?), (3, vec![2, 3]));
    }
    let data = data.thaw().expect_err("the region holds it");
    drop(region.revoke().await?);
    assert_eq!(*data.thaw().expect("the region has let go"), [1, 2, 3]);
    close(worlds).await
}

async fn a_late_put_lands_before_revoke_returns_or_fails(worlds: Vec<World>) -> Result<()> {
    for (len, steps) in KINDS.into_iter().flat_map(|len| [0, 1, 3, 9].map(|steps| (len, steps))) {
        let (region, remote) = share_zeros::<u8>(&worlds, len).await?;
        let put = remote.put(0, patterned(&worlds[0], len, 1)?);
        for _ in 0..steps {
            step(&worlds).await;
        }
        let buffer = region.revoke().await?;
        let seen = buffer.to_vec();
        match put.await {
            Ok(_) => assert_pattern(&seen, len, 1),
            failed => _ = fails(failed, ErrorKind::Revoked),
        }
        assert!(*buffer == *seen, "the buffer changed after revoke returned it");
    }
    close(worlds).await
}

async fn a_disconnected_holder_cannot_touch_what_revoke_returns(worlds: Vec<World>) -> Result<()> {
    let (region, remote) = share(&worlds, patterned(&worlds[1], LARGE + 9, 1)?).await?;
    let put = remote.put(9, patterned(&worlds[0], LARGE, 2)?);
    let revoke = region.revoke();
    worlds[1].peer(0)?.disconnect();
    let mut buffer = revoke.await?;
    assert_pattern(&buffer[..9], 9, 1);
    buffer.fill(0);
    let next = worlds[1].buf::<u8>(LARGE)?;
    drop(put.await);
    assert!(remote.put_value(0, 1).await.is_err());
    blames(worlds[0].peer(1)?.closed().await, ErrorKind::PeerLost, 1);
    for _ in 0..200 {
        step(&worlds).await;
    }
    assert!(is_zero(&buffer) && is_zero(&next));
    Ok(())
}

async fn a_late_put_spares_what_replaces_a_region_that_is_dropped(
    worlds: Vec<World>,
) -> Result<()> {
    for (len, steps) in KINDS.into_iter().flat_map(|len| (0..4).map(move |steps| (len, steps))) {
        let (region, remote) = share_zeros::<u8>(&worlds, len).await?;
        let put = remote.put(0, patterned(&worlds[0], len, 1)?);
        for _ in 0..steps {
            step(&worlds).await;
        }
        drop(region);
        until(&worlds, || used(&worlds[1]) == 0).await;
        let next = worlds[1].buf::<u8>(len)?;
        if let Err(failed) = put.await {
            assert_eq!(failed.error().kind(), ErrorKind::Revoked);
        }
        assert!(is_zero(&next));
    }
    close(worlds).await
}
