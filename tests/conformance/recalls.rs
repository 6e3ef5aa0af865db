//! `Operation::recall`, after which nothing touches the program's own memory.
//!
//! A pool has its pages back only once that is so. Each promise then overwrites them, and looks for that at the peer.

use futures::future::join_all;
use rma_async::{Pages, Pool};

use crate::support::*;

promises! {
    a_recalled_put_or_get_leaves_its_pages([1, 2]);
    a_recalled_message_arrives_whole_or_not_at_all([1, 2]);
    a_recalled_receive_loses_no_message([1, 2]);
    a_recalled_collective_needs_no_partner_and_the_ranks_stay_in_step([2, 3]);
}

const PAGES: usize = 16;
const OVERWRITTEN: u32 = 1000;

/// Lengths of a page, in elements, and the steps that the ranks take before the recall.
fn cases() -> impl Iterator<Item = (usize, usize)> {
    [(3, 0), (3, 2), (3000, 1)].into_iter().chain([0, 1, 3, 9].map(|steps| (24_000, steps)))
}

fn ones(world: &World, page_len: usize) -> Result<(Pool<u32>, Pages<u32>)> {
    let pool = world.endpoint().pool(vec![1; PAGES * page_len], page_len)?;
    let pages = pool.try_alloc(PAGES)?;
    Ok((pool, pages))
}

async fn take_steps(worlds: &[World], steps: usize) {
    for _ in 0..steps {
        step(worlds).await;
    }
}

fn overwrite(pool: &Pool<u32>) -> Result<Pages<u32>> {
    let mut pages = pool.try_alloc(PAGES)?;
    pages.iter_mut().for_each(|page| page.fill(OVERWRITTEN));
    Ok(pages)
}

fn is_all(pages: &Pages<u32>, value: u32) -> bool {
    pages.iter().flatten().all(|&element| element == value)
}

async fn a_recalled_put_or_get_leaves_its_pages(worlds: Vec<World>) -> Result<()> {
    for ((page_len, steps), is_put) in cases().flat_map(|case| [(case, true), (case, false)]) {
        let (region, remote) = share_zeros::<u32>(&worlds, PAGES * page_len).await?;
        let (pool, pages) = ones(&worlds[0], page_len)?;
        let transfer = if is_put { remote.put_notify(0, pages, 0) } else { remote.get(0, pages) };
        take_steps(&worlds, steps).await;
        transfer.recall().await?;
        let pages = overwrite(&pool)?;
        remote.flush().await?;
        assert!(!region.revoke().await?.contains(&OVERWRITTEN) && is_all(&pages, OVERWRITTEN));
    }
    close(worlds).await
}

async fn a_recalled_message_arrives_whole_or_not_at_all(worlds: Vec<World>) -> Result<()> {
    let (to, from) = ends(&worlds)?;
    for (page_len, steps) in cases() {
        let (pool, pages) = ones(&worlds[0], page_len)?;
        let (receive, send) = (from.recv::<u32>(1), to.send(1, pages));
        take_steps(&worlds, steps).await;
        send.recall().await?;
        let _pages = overwrite(&pool)?;
        to.send_value(1, 7u32).await?;
        match receive.await {
            Ok(message) if *message == [7] => continue,
            Ok(message) => assert_eq!(*message, vec![1; PAGES * page_len]),
            failed => blames(failed, ErrorKind::Cancelled, 0),
        }
        assert_eq!(from.recv_value::<u32>(1).await?, 7);
    }
    close(worlds).await
}

async fn a_recalled_receive_loses_no_message(worlds: Vec<World>) -> Result<()> {
    let (to, from) = ends(&worlds)?;
    for ((page_len, steps), is_box) in cases().flat_map(|case| [(case, true), (case, false)]) {
        let (pool, pages) = ones(last(&worlds), page_len)?;
        let data: Vec<u32> = (0..(PAGES * page_len) as u32).collect();
        if is_box {
            let boxed = to.alloc(data.len()).await?;
            boxed.put_slice(0, &data).await?;
            boxed.deliver(1).await?;
        } else {
            drop(to.send_slice(1, &data));
        }
        drop(to.send_value(1, 7u32));
        let (first, second) = (from.recv_into(1, pages), from.recv::<u32>(1));
        take_steps(&worlds, steps).await;
        first.recall().await?;
        let pages = overwrite(&pool)?;
        assert!(*second.await? == data && is_all(&pages, OVERWRITTEN));
        assert_eq!(from.recv_value::<u32>(1).await?, 7);
    }
    close(worlds).await
}

async fn a_recalled_collective_needs_no_partner_and_the_ranks_stay_in_step(
    worlds: Vec<World>,
) -> Result<()> {
    let kinds = cases().flat_map(|case| (0..3).map(move |kind| (case, kind)));
    for (turn, ((page_len, steps), kind)) in kinds.enumerate() {
        let start = |world: &World, pages| match kind {
            0 => world.allreduce(pages, Reduction::SUM),
            1 => world.broadcast(turn / 3 % 2, pages),
            _ => world.alltoall(pages),
        };
        let enter = || -> Result<Vec<_>> {
            worlds[1..].iter().map(|world| Ok(start(world, ones(world, page_len)?.1))).collect()
        };
        let (pool, pages) = ones(&worlds[0], page_len)?;
        // It waits behind a barrier, or alone, or the other ranks are in it.
        let (is_queued, is_alone) = (turn % 5 == 0, turn % 5 < 3);
        let before = is_queued.then(|| worlds[0].barrier());
        let (ours, theirs) = (start(&worlds[0], pages), (!is_alone).then(enter));
        take_steps(&worlds, steps).await;
        ours.recall().await?;
        let pages = overwrite(&pool)?;

        if let Some(before) = before {
            futures::try_join!(before, barrier(&worlds[1..]))?;
        }
        for result in join_all(theirs.unwrap_or_else(enter)?).await {
            match result {
                Ok(result) => {
                    assert!(is_all(&result, if kind == 0 { worlds.len() as u32 } else { 1 }))
                }
                failed => blames(failed, ErrorKind::Mismatch, 0),
            }
        }
        for next in join_all(worlds.iter().map(World::barrier)).await {
            blames(next, ErrorKind::Mismatch, 0);
        }
        barrier(&worlds).await?;
        assert!(is_all(&pages, OVERWRITTEN));
    }
    close(worlds).await
}
