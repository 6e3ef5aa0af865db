//! Lengths of zero and lengths that overflow, and buffers away from their own world.

use crate::support::*;

promises! {
    empty_operations_complete_and_notify([1, 2]);
    lengths_that_overflow_are_errors([1, 2]);
    buffers_outlive_their_world([2]);
    buffers_from_another_world_work_like_any([1, 2]);
}

async fn empty_operations_complete_and_notify(worlds: Vec<World>) -> Result<()> {
    let ((peer, origin), empty) = (ends(&worlds)?, || worlds[0].buf::<u64>(0));
    let (region, remote) = share_zeros::<u64>(&worlds, 0).await?;
    let block = peer.alloc::<u64>(0).await?;
    for target in [&remote, &*block] {
        assert!(target.is_empty());
        target.put_notify(0, empty()?, 1).await?;
        target.get_notify(0, empty()?, 1).await?;
        target.put_slice(0, &[]).await?;
        assert!(target.get_vec(0, 0).await?.is_empty());
        fails(target.put(1, empty()?).await, ErrorKind::OutOfBounds);
        origin.notified_many(1, 2).await?;
    }
    block.deliver(2).await?;
    peer.send(2, empty()?).await?;
    peer.send_slice::<u64>(2, &[]).await?;
    assert!(origin.recv::<u64>(2).await?.is_empty());
    assert!(origin.recv::<u64>(2).await?.is_empty());
    assert!(origin.recv_into(2, empty()?).await?.is_empty());
    assert!(region.revoke().await?.is_empty());
    close(worlds).await
}

async fn lengths_that_overflow_are_errors(worlds: Vec<World>) -> Result<()> {
    let ((_region, remote), (peer, _)) = (share_zeros::<u64>(&worlds, 4).await?, ends(&worlds)?);
    for huge in [usize::MAX, usize::MAX / 8 + 1, usize::MAX / 8, usize::MAX / 16, 1 << 43] {
        fails(worlds[0].buf::<u64>(huge), ErrorKind::OutOfMemory);
        fails(peer.alloc::<u64>(huge).await, ErrorKind::OutOfMemory);
        fails(peer.alloc::<u8>(huge).await, ErrorKind::OutOfMemory);
        fails(remote.put_value(huge, 1).await, ErrorKind::OutOfBounds);
        fails(remote.get(huge, worlds[0].buf(2)?).await, ErrorKind::OutOfBounds);
        fails(remote.get_vec(1, huge).await, ErrorKind::OutOfBounds);
        fails(remote.swap(huge, 1).await, ErrorKind::OutOfBounds);
        fails(remote.slice(..=huge), ErrorKind::OutOfBounds);
        fails(worlds[0].peer(huge), ErrorKind::OutOfBounds);
    }
    assert_eq!(remote.get_vec(0, 4).await?, [0; 4]);
    close(worlds).await
}

async fn buffers_outlive_their_world(worlds: Vec<World>) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    let receive = sender.recv::<u8>(1);
    let sent = receiver.send(1, patterned(&worlds[0], LARGE, 1)?.freeze()).await?;
    let mut received = receive.await?.into_buffer();
    drop((receiver, sender));
    close(worlds).await?;
    assert_pattern(&received, LARGE, 1);
    received.fill(0);
    assert_pattern(&sent.thaw().expect("nothing else holds it"), LARGE, 1);
    Ok(())
}

async fn buffers_from_another_world_work_like_any(worlds: Vec<World>) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    for len in KINDS {
        let foreign = |salt| patterned(&World::local(1)?[0], len, salt);
        let (region, remote) = share(&worlds, foreign(1)?).await?;
        assert_pattern(&remote.get(0, foreign(2)?).await?, len, 1);
        remote.put(0, foreign(3)?).await?;
        let receive = sender.recv_into(1, foreign(4)?);
        receiver.send(1, region.revoke().await?).await?;
        assert_pattern(&receive.await?, len, 3);
    }
    close(worlds).await
}
