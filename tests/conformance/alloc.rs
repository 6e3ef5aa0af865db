//! Remote allocation.

use futures::future::try_join_all;

use crate::support::*;

promises! {
    memory_is_zero_however_often_it_is_reused([1, 2], |b| b.heap_limit(8 * MIB));
    a_lease_never_shows_what_its_owner_kept_there([2]);
    dropped_boxes_give_their_leases_back([1, 2]);
    a_slice_or_an_operation_keeps_its_box_allocated([2]);
    a_full_heap_is_an_error_that_names_its_limit([2], |b| b.heap_limit(2 * MIB));
    a_heap_smaller_than_a_lease_still_serves([2], |b| b.heap_limit(128 << 10));
    concurrent_allocations_do_not_overlap([3]);
    an_abandoned_allocation_is_freed([2]);
    the_owner_reclaims_what_a_lost_peer_held([2]);
}

async fn memory_is_zero_however_often_it_is_reused(worlds: Vec<World>) -> Result<()> {
    let (owner, _) = ends(&worlds)?;
    let _pin = owner.alloc::<u8>(1).await?;
    for len in [1, 70_000, 300_000, 64, MIB, LARGE, MIB + 1].repeat(6) {
        let block = owner.alloc::<u8>(len).await?;
        assert!(is_zero(&block.get_vec(0, len).await?));
        drop(block.put_slice(0, &pattern(len, 0)));
        owner.flush().await?;
    }
    close(worlds).await
}

async fn a_lease_never_shows_what_its_owner_kept_there(worlds: Vec<World>) -> Result<()> {
    drop(patterned(&worlds[1], 4 * MIB, 0)?);
    let block = ends(&worlds)?.0.alloc::<u8>(MIB).await?;
    assert!(is_zero(&block.get_vec(0, MIB).await?));
    close(worlds).await
}

async fn dropped_boxes_give_their_leases_back(worlds: Vec<World>) -> Result<()> {
    let (owner, _) = ends(&worlds)?;
    let blocks = try_join_all([LARGE, 3 * MIB, 8].repeat(3).iter().map(|&n| owner.alloc::<u8>(n)));
    let blocks = blocks.await?;
    assert!(used(last(&worlds)) >= 3 * (LARGE + 3 * MIB));
    drop(blocks);
    // One empty lease is kept for the next allocation.
    until(&worlds, || used(last(&worlds)) <= MIB).await;
    close(worlds.clone()).await?;
    until(&worlds, || used(last(&worlds)) == 0).await;
    Ok(())
}

async fn a_slice_or_an_operation_keeps_its_box_allocated(worlds: Vec<World>) -> Result<()> {
    let (owner, _) = ends(&worlds)?;
    let part = owner.alloc::<u8>(MIB).await?.slice(..8)?;
    part.put_slice(0, &pattern(8, 1)).await?;
    for _ in 0..4 {
        let put = owner.alloc::<u8>(MIB).await?.put(0, patterned(&worlds[0], MIB, 2)?);
        let next = owner.alloc::<u8>(MIB).await?;
        put.await?;
        assert!(is_zero(&next.get_vec(0, MIB).await?));
    }
    assert_pattern(&part.get_vec(0, 8).await?, 8, 1);
    close(worlds).await
}

async fn a_full_heap_is_an_error_that_names_its_limit(worlds: Vec<World>) -> Result<()> {
    let (owner, _) = ends(&worlds)?;
    let small = owner.alloc::<u8>(8).await?;
    drop(small);
    let all = owner.alloc::<u8>(2 * MIB).await?;
    let remote = fails(owner.try_alloc::<u8>(1).await, ErrorKind::OutOfMemory);
    assert_eq!(remote.rank(), Some(1));
    for error in [remote, fails(worlds[1].buf::<u8>(1), ErrorKind::OutOfMemory)] {
        let text = error.to_string();
        assert!(text.contains("2097152") && text.contains("RMA_HEAP_LIMIT"), "{text}");
    }
    drop(all);
    owner.alloc::<u8>(2 * MIB).await?;
    close(worlds).await
}

async fn a_heap_smaller_than_a_lease_still_serves(worlds: Vec<World>) -> Result<()> {
    let (owner, _) = ends(&worlds)?;
    for len in [1, 50_000, 128 << 10, 9].repeat(3) {
        let block = owner.alloc::<u8>(len).await?;
        assert_eq!(block.get_value(len - 1).await?, 0);
        block.put_value(len - 1, 1).await?;
    }
    close(worlds).await
}

async fn concurrent_allocations_do_not_overlap(worlds: Vec<World>) -> Result<()> {
    let owners = [worlds[0].peer(2)?, worlds[1].peer(2)?, worlds[2].peer(2)?];
    let blocks = try_join_all((0..240).map(|n| owners[n % 3].alloc::<u8>(n * n + 1))).await?;
    let puts = blocks.iter().zip(0..).map(|(b, salt)| b.put_slice(0, &pattern(b.len(), salt)));
    try_join_all(puts).await?;
    for (n, block) in blocks.iter().enumerate() {
        assert_pattern(&block.get_vec(0, block.len()).await?, n * n + 1, n);
    }
    close(worlds).await
}

async fn an_abandoned_allocation_is_freed(worlds: Vec<World>) -> Result<()> {
    let (owner, _) = ends(&worlds)?;
    for polls in 0..8 {
        poll_times(&mut owner.alloc::<u8>(2 * MIB), polls).await;
        poll_times(&mut owner.alloc::<u8>(LARGE), polls).await;
    }
    owner.alloc::<u8>(2 * MIB).await?;
    until(&worlds, || used(&worlds[1]) <= MIB).await;
    close(worlds).await
}

async fn the_owner_reclaims_what_a_lost_peer_held(worlds: Vec<World>) -> Result<()> {
    let _block = ends(&worlds)?.0.alloc::<u8>(4 * MIB).await?;
    assert_eq!(used(&worlds[1]), 4 * MIB);
    worlds[0].clone().abort();
    until(&worlds, || used(&worlds[1]) == 0).await;
    Ok(())
}
