//! What a batch or an aggregator still holds is sent by whatever covers it, and a barrier waits for dropped operations.

use futures::future::try_join_all;
use futures::try_join;
use rma_async::window::{Fence, Locks, Pscw, Window};
use rma_async::{Aggregator, Batch};

use crate::support::*;

promises! {
    a_flush_a_barrier_and_a_close_send_what_is_held([1, 2]);
    the_end_of_an_epoch_and_a_delivery_send_what_is_held([2]);
    a_flush_reports_the_failure_of_an_open_batch([2]);
    a_barrier_waits_for_dropped_operations([3]);
    flushes_from_another_thread_lose_and_repeat_nothing([2]);
}

/// A batch and an aggregator that stay open.
struct Open(Batch, Aggregator);

impl Open {
    fn new(worlds: &[World]) -> Result<Self> {
        Ok(Self(ends(worlds)?.0.batch(), worlds[0].aggregator(1000)?))
    }

    /// Each adds one to the first element.
    async fn add_two(&mut self, remote: &Remote<u64>) -> Result<()> {
        self.0.accumulate(remote, 0, &[1], Reduction::SUM)?;
        self.1.accumulate(remote, 0, &[1], Reduction::SUM).await
    }
}

async fn a_flush_a_barrier_and_a_close_send_what_is_held(worlds: Vec<World>) -> Result<()> {
    let ((region, remote), mut open) = (share_zeros::<u64>(&worlds, 2).await?, Open::new(&worlds)?);
    let first = open.0.fetch_add(&remote, 1, 5)?;
    for way in 1..=4 {
        open.add_two(&remote).await?;
        match way {
            1 => worlds[0].flush().await?,
            2 => remote.flush().await?,
            3 => open.1.flush().await?,
            _ => barrier(&worlds).await?,
        }
        assert_eq!((region.load(0).await?, open.1.held()), (2 * way, 0));
    }
    let second = open.0.fetch_add(&remote, 1, 5)?;
    let replies = open.0.finish().await?;
    assert_eq!([replies.value(first)?, replies.value(second)?], [0, 5]);
    open.0 = replies.into_batch();
    open.add_two(&remote).await?;
    close(worlds).await?;
    assert_eq!(region.revoke().await?[0], 10);
    Ok(())
}

async fn the_end_of_an_epoch_and_a_delivery_send_what_is_held(worlds: Vec<World>) -> Result<()> {
    let (mut open, [a, b]) = (Open::new(&worlds)?, [&worlds[0], &worlds[1]]);
    let (ours, theirs) =
        try_join!(Window::<u64, Fence>::allocate(a, 1), Window::<u64, Fence>::allocate(b, 1))?;
    let (ours, theirs) = try_join!(ours.fence(), theirs.fence())?;
    open.add_two(&ours.target(1).await?).await?;
    assert_eq!(*try_join!(ours.end(), theirs.end())?.1, [2]);

    let (ours, theirs) =
        try_join!(Window::<u64, Pscw>::allocate(a, 1), Window::<u64, Pscw>::allocate(b, 1))?;
    let (exposure, access) = (theirs.post([0]).await?, ours.start([1]).await?);
    open.add_two(&access.target(1).await?).await?;
    access.complete().await?;
    assert_eq!(*exposure.wait().await?, [2]);

    let (ours, theirs) =
        try_join!(Window::<u64, Locks>::allocate(a, 1), Window::<u64, Locks>::allocate(b, 1))?;
    for round in 1..=4 {
        // A lock is taken in another way the second and the third time.
        for _ in 0..round {
            ours.lock(1).await?.unlock().await?;
        }
        let lock = ours.lock(1).await?;
        open.add_two(&lock).await?;
        lock.unlock().await?;
        assert_eq!(*theirs.lock_local().await?, [2 * round]);
    }

    let block = a.peer(1)?.alloc::<u64>(1).await?;
    open.add_two(&block).await?;
    block.deliver(1).await?;
    assert_eq!(*b.recv::<u64>(1).await?, [2]);
    open.0.finish().await?;
    close(worlds).await
}

async fn a_flush_reports_the_failure_of_an_open_batch(worlds: Vec<World>) -> Result<()> {
    let ((region, remote), mut open) = (share_zeros::<u64>(&worlds, 1).await?, Open::new(&worlds)?);
    open.add_two(&remote).await?;
    region.revoke().await?;
    blames(worlds[0].flush().await, ErrorKind::Revoked, 1);
    blames(open.0.finish().await, ErrorKind::Revoked, 1);
    open.1.flush().await?;
    close(worlds).await
}

async fn a_barrier_waits_for_dropped_operations(worlds: Vec<World>) -> Result<()> {
    let (region, remote) = share_zeros::<u8>(&worlds, 4 * LARGE).await?;
    let on_a_lane = remote.on(&worlds[0].endpoint().lane()?)?;
    for (salt, remote) in [&remote, &on_a_lane, &remote].into_iter().enumerate() {
        drop(remote.put(0, patterned(&worlds[0], 4 * LARGE, salt)?));
        barrier(&worlds).await?;
        assert_pattern(&region.get_vec(0, 4 * LARGE).await?, 4 * LARGE, salt);
    }
    close(worlds).await
}

async fn flushes_from_another_thread_lose_and_repeat_nothing(worlds: Vec<World>) -> Result<()> {
    let ((region, remote), mut open) = (share_zeros::<u64>(&worlds, 1).await?, Open::new(&worlds)?);
    let (adding, world) = (std::sync::Arc::new(()), worlds[0].clone());
    let watch = std::sync::Arc::downgrade(&adding);
    let flusher = std::thread::spawn(move || {
        std::iter::from_fn(|| watch.upgrade().map(|_| world.flush())).take(500).collect::<Vec<_>>()
    });
    for _ in 0..5000 {
        open.add_two(&remote).await?;
    }
    drop(adding);
    try_join_all(flusher.join().unwrap()).await?;
    worlds[0].flush().await?;
    assert_eq!(region.load(0).await?, 10_000);
    close(worlds).await
}
