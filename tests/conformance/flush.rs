//! Flush, the errors of abandoned operations, and the queue limit.

use crate::support::*;

promises! {
    flush_waits_for_abandoned_operations([1, 2]);
    flush_reports_an_abandoned_error_once([1, 2]);
    a_flush_of_one_peer_leaves_the_errors_of_another([3]);
    close_reports_an_error_that_no_flush_has([2]);
    a_full_queue_fails_new_operations_until_ready([1, 2], |b| b.queue_limit(3));
}

async fn flush_waits_for_abandoned_operations(worlds: Vec<World>) -> Result<()> {
    let (region, remote) = share_zeros::<u8>(&worlds, LARGE).await?;
    let (counter, word) = share_zeros::<u64>(&worlds, 1).await?;
    for (round, len) in KINDS.repeat(2).into_iter().enumerate() {
        drop(remote.put(0, patterned(&worlds[0], len, round)?));
        drop(word.fetch_add(0, 1));
        if round % 2 == 0 { worlds[0].flush() } else { ends(&worlds)?.0.flush() }.await?;
        assert_eq!(counter.load(0).await?, round as u64 + 1);
        assert_pattern(&region.get_vec(0, len).await?, len, round);
    }
    close(worlds).await
}

async fn flush_reports_an_abandoned_error_once(worlds: Vec<World>) -> Result<()> {
    let (region, remote) = share_zeros::<u64>(&worlds, 1).await?;
    fails(remote.put_value(1, 0).await, ErrorKind::OutOfBounds);
    worlds[0].flush().await?;
    region.revoke().await?;
    drop(remote.fetch_add(0, 1));
    drop(worlds[0].flush());
    blames(worlds[0].flush().await, ErrorKind::Revoked, remote.rank());
    worlds[0].flush().await?;
    close(worlds).await
}

async fn a_flush_of_one_peer_leaves_the_errors_of_another(worlds: Vec<World>) -> Result<()> {
    let (_region, remote) = share_zeros::<u8>(&worlds, 1).await?;
    drop(remote.put_value(1, 0));
    worlds[0].peer(1)?.flush().await?;
    fails(worlds[0].peer(2)?.flush().await, ErrorKind::OutOfBounds);
    close(worlds).await
}

async fn close_reports_an_error_that_no_flush_has(worlds: Vec<World>) -> Result<()> {
    let (_region, remote) = share_zeros::<u8>(&worlds, 1).await?;
    drop(remote.put_value(1, 0));
    let mut outcomes = close_each(worlds).await;
    fails(outcomes.remove(0), ErrorKind::OutOfBounds);
    outcomes.remove(0)
}

async fn a_full_queue_fails_new_operations_until_ready(worlds: Vec<World>) -> Result<()> {
    let (receiver, sender) = ends(&worlds)?;
    let send = |salt| receiver.send(1, patterned(&worlds[0], ANNOUNCED, salt).unwrap());
    receiver.ready().await?;
    (0..3).for_each(|salt| drop(send(salt)));
    let failed = send(9).await.unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::QueueFull);
    assert!(failed.to_string().contains("RMA_QUEUE_LIMIT"), "{failed}");
    assert_pattern(&failed.into_buffer().expect("it comes back"), ANNOUNCED, 9);
    drop(receiver.ready());
    let mut ready = receiver.ready();
    assert_pending(&mut ready).await;
    assert_pattern(&sender.recv(1).await?, ANNOUNCED, 0);
    ready.await?;
    drop(send(3));
    for salt in 1..4 {
        assert_pattern(&sender.recv(1).await?, ANNOUNCED, salt);
    }
    close(worlds).await
}
