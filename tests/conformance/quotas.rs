//! Remote allocation when memory is short, and against a model.

use futures::future::try_join;
use proptest::collection::vec;
use proptest::prelude::{any, prop_oneof};
use rma_async::{Fit, RemoteBox};

use crate::cases::{Cases, Trial};
use crate::support::*;

promises! {
    an_allocation_waits_until_room_is_freed_anywhere([3], |b| b.heap_limit(2 * MIB));
    what_can_never_fit_fails_at_once_even_behind_one_that_waits([1, 2], |b| b.heap_limit(2 * MIB));
    waiters_are_served_in_order_and_a_cancelled_one_holds_up_nobody([2], |b| b.peer_quota(MIB));
    a_quota_binds_one_peer_and_can_be_changed([3], |b| b.peer_quota(100_000));
    a_delivered_box_counts_until_it_is_dropped([2], |b| b.peer_quota(MIB));
    an_empty_lease_is_recalled_for_a_peer_that_waits([3], |b| b.heap_limit(MIB));
    a_wait_for_room_ends_when_either_side_goes([3], |b| b.peer_quota(MIB));
    next_fit_goes_on_from_the_last_block([1], |b| b.fit(Fit::Next));
    best_fit_takes_the_smallest_hole([1], |b| b.fit(Fit::Best));
    worst_fit_takes_the_largest_hole([1], |b| b.fit(Fit::Worst));
    next_fit_agrees_with_a_model([2], |b| b.fit(Fit::Next).peer_quota(3 * MIB));
    best_fit_agrees_with_a_model([2], |b| b.fit(Fit::Best).peer_quota(3 * MIB));
    worst_fit_agrees_with_a_model([2], |b| b.fit(Fit::Worst).heap_limit(4 * MIB));
}

async fn an_allocation_waits_until_room_is_freed_anywhere(worlds: Vec<World>) -> Result<()> {
    let (owner, rival) = (worlds[0].peer(2)?, worlds[1].peer(2)?);
    // Held by the owner's program, by another peer, and by a lease of our own.
    for holder in 0..3 {
        let held: Box<dyn Send> = match holder {
            0 => Box::new(worlds[2].buf::<u8>(2 * MIB)?),
            1 => Box::new(rival.alloc::<u8>(2 * MIB).await?),
            _ => Box::new(try_join(owner.alloc::<u8>(MIB), owner.alloc::<u8>(LARGE)).await?),
        };
        let mut waiting = owner.alloc::<u8>(2 * MIB);
        fails(owner.try_alloc::<u8>(MIB).await, ErrorKind::OutOfMemory);
        assert_pending(&mut waiting).await;
        drop(held);
        assert!(is_zero(&waiting.await?.get_vec(0, 4096).await?));
    }
    close(worlds).await
}

async fn what_can_never_fit_fails_at_once_even_behind_one_that_waits(
    worlds: Vec<World>,
) -> Result<()> {
    let (owner, _) = ends(&worlds)?;
    let (held, waiting) = (owner.alloc::<u8>(2 * MIB).await?, owner.alloc::<u8>(1));
    for len in [2 * MIB + 1, 1 << 46, usize::MAX / 2, usize::MAX] {
        fails(owner.alloc::<u8>(len).await, ErrorKind::OutOfMemory);
    }
    drop(held);
    waiting.await?;
    close(worlds).await
}

async fn waiters_are_served_in_order_and_a_cancelled_one_holds_up_nobody(
    worlds: Vec<World>,
) -> Result<()> {
    let (owner, _) = ends(&worlds)?;
    let half = owner.alloc::<u8>(MIB / 2).await?;
    let [whole, mut small] = [MIB, 8].map(|len| owner.alloc::<u8>(len));
    // It does not wait, so it passes them.
    drop(owner.try_alloc::<u8>(8).await?);
    assert_pending(&mut small).await;
    drop(whole);
    drop(small.await?);

    let [whole, mut small] = [MIB, 8].map(|len| owner.alloc::<u8>(len));
    owner.try_alloc::<u8>(8).await?;
    drop(half);
    let whole = whole.await?;
    assert_pending(&mut small).await;
    drop(whole);
    small.await?;
    close(worlds).await
}

async fn a_quota_binds_one_peer_and_can_be_changed(worlds: Vec<World>) -> Result<()> {
    let ((owner, tenant), rival) = (ends(&worlds)?, worlds[1].peer(2)?);
    let held = try_join(owner.alloc::<u8>(40_000), owner.alloc::<u8>(40_000)).await?;
    assert_eq!((owner.alloc_stats().leases(), tenant.alloc_stats().lent()), (2, 80_000));
    for refused in [owner.try_alloc::<u8>(40_000).await, owner.alloc(100_001).await] {
        let text = fails(refused, ErrorKind::OutOfMemory).to_string();
        assert!(text.contains("100000") && text.contains("RMA_PEER_QUOTA"), "{text}");
    }
    rival.try_alloc::<u8>(90_000).await?;

    let waiting = owner.alloc::<u8>(90_000);
    fails(owner.try_alloc::<u8>(90_000).await, ErrorKind::OutOfMemory);
    tenant.set_quota(170_048);
    let (_more, waiting) = (waiting.await?, owner.alloc::<u8>(90_000));
    tenant.set_quota(0);
    fails(waiting.await, ErrorKind::OutOfMemory);
    held.0.put_value(0, 1).await?;
    close(worlds).await
}

async fn a_delivered_box_counts_until_it_is_dropped(worlds: Vec<World>) -> Result<()> {
    let (owner, sender) = ends(&worlds)?;
    owner.alloc::<u8>(MIB).await?.deliver(1).await?;
    let (message, mut next) = (sender.recv::<u8>(1).await?, owner.alloc::<u8>(8));
    fails(owner.try_alloc::<u8>(8).await, ErrorKind::OutOfMemory);
    assert_pending(&mut next).await;
    drop(message);
    next.await?;
    close(worlds).await
}

async fn an_empty_lease_is_recalled_for_a_peer_that_waits(worlds: Vec<World>) -> Result<()> {
    let owners = [worlds[0].peer(2)?, worlds[1].peer(2)?];
    for turn in 0..6 {
        let held = owners[turn % 2].alloc::<u8>(8).await?;
        let next = owners[1 - turn % 2].alloc::<u8>(MIB);
        // Some are recalled while they are in use, and some when they are empty.
        (0..turn * 20)
            .for_each(|_| worlds.iter().for_each(|world| _ = world.endpoint().progress()));
        drop(held);
        next.await?;
    }
    close(worlds).await
}

async fn a_wait_for_room_ends_when_either_side_goes(worlds: Vec<World>) -> Result<()> {
    let mut waiting = Vec::new();
    for (origin, owner) in [(0, 1), (1, 0), (0, 2)] {
        let owner = worlds[origin].peer(owner)?;
        waiting.push((owner.alloc::<u8>(MIB).await?, owner.alloc::<u8>(8)));
        fails(owner.try_alloc::<u8>(8).await, ErrorKind::OutOfMemory);
    }
    let _closing = worlds[1].clone().close();
    fails((&mut waiting[0].1).await, ErrorKind::Closed);
    fails((&mut waiting[1].1).await, ErrorKind::Closed);
    worlds[2].clone().abort();
    blames((&mut waiting[2].1).await, ErrorKind::PeerLost, 2);
    Ok(())
}

/// Leaves holes of 300, 100, 400 and 200 KiB, the last of which follows the latest block. Then 64 KiB are
/// allocated, after which the holes are `expected`, largest first.
async fn leaves_holes(worlds: Vec<World>, expected: [usize; 4]) -> Result<()> {
    let (owner, mut kept) = (worlds[0].peer(0)?, Vec::new());
    grow_leases(&owner).await?;
    for kib in [300, 8, 100, 8, 400, 8] {
        kept.push(owner.alloc::<u8>(kib << 10).await?);
    }
    kept.retain(|block| block.len() == 8 << 10);
    let stats = owner.alloc_stats();
    assert_eq!(
        (stats.blocks(), stats.used(), stats.free(), stats.leased()),
        (3, 24 << 10, 1000 << 10, MIB)
    );
    assert_eq!(stats.fragmentation(), 0.6);
    kept.push(owner.alloc(64 << 10).await?);
    for kib in expected {
        assert_eq!(owner.alloc_stats().largest_hole(), kib << 10);
        kept.push(owner.alloc(kib << 10).await?);
    }
    assert_eq!(owner.alloc_stats().fragmentation(), 0.0);
    kept.clear();
    assert_eq!(owner.alloc_stats().largest_hole(), MIB, "the holes coalesce");
    close(worlds).await
}

async fn next_fit_goes_on_from_the_last_block(worlds: Vec<World>) -> Result<()> {
    leaves_holes(worlds, [400, 300, 136, 100]).await
}

async fn best_fit_takes_the_smallest_hole(worlds: Vec<World>) -> Result<()> {
    leaves_holes(worlds, [400, 300, 200, 36]).await
}

async fn worst_fit_takes_the_largest_hole(worlds: Vec<World>) -> Result<()> {
    leaves_holes(worlds, [336, 300, 200, 100]).await
}

async fn assert_holds((block, salt): (RemoteBox<u8>, usize)) -> Result<()> {
    assert_pattern(&block.get_vec(0, block.len()).await?, block.len(), salt);
    Ok(())
}

/// No block overlaps another, each comes zeroed, the statistics add up, and a full allocator serves its
/// waiter once enough has been freed. Then all of it can be had again.
async fn agrees_with_a_model(worlds: Vec<World>) -> Result<()> {
    let size = prop_oneof![4 => 0usize..300, 3 => 0usize..40_000, 1 => 200_000usize..1_300_000];
    let steps = Cases::new(&worlds).draw(vec((0u8..5, size, any::<u16>()), 120));
    let (trial, (owner, _), mut live) = (Trial(&steps), ends(&worlds)?, Vec::new());
    for (salt, &(action, len, pick)) in steps.iter().enumerate() {
        if action < 2 && !live.is_empty() {
            assert_holds(live.swap_remove(usize::from(pick) % live.len())).await?;
            continue;
        }
        let block = match owner.try_alloc::<u8>(len).await {
            Ok(block) => block,
            refused => {
                fails(refused, ErrorKind::OutOfMemory);
                let mut waiting = owner.alloc(len);
                loop {
                    let Some(oldest) = live.pop() else { break waiting.await? };
                    assert_holds(oldest).await?;
                    if let Some(block) = poll_times(&mut waiting, 3).await {
                        break block?;
                    }
                }
            }
        };
        assert!(is_zero(&block.get_vec(0, len).await?));
        block.put_slice(0, &pattern(len, salt)).await?;
        live.push((block, salt));
        let (stats, sizes) =
            (owner.alloc_stats(), live.iter().map(|it| it.0.len().max(1).next_multiple_of(64)));
        assert_eq!((stats.blocks(), stats.used()), (live.len(), sizes.sum()));
    }
    for block in live {
        assert_holds(block).await?;
    }
    owner.alloc::<u8>(3 * MIB).await?;
    trial.pass();
    close(worlds).await
}

use agrees_with_a_model as next_fit_agrees_with_a_model;
use agrees_with_a_model as best_fit_agrees_with_a_model;
use agrees_with_a_model as worst_fit_agrees_with_a_model;
