//! Scans, reduce-scatter, and reductions of the program's own.

use futures::future::{join_all, try_join_all};
use rma_async::CustomReduction;

use crate::collectives::{LENGTHS, awkward, offloading};
use crate::support::*;

promises! {
    every_reduction_combines_the_ranks_in_their_order([1, 2, 3, 5, 8], offloading);
    the_first_rank_of_an_exclusive_scan_gets_the_identity([1, 3]);
    a_reduction_that_panics_or_calls_the_library_leaves_the_world_working([2, 3, 5]);
}

/// A linear map of the integers. Composing them is associative, and not commutative.
type Map = [u32; 2];

fn compose([a, b]: Map, [c, d]: Map) -> Map {
    [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
}

fn composed(ranks: std::ops::Range<usize>, len: usize) -> Vec<Map> {
    let map = |rank: usize, at: usize| [2 * (rank + at) as u32 + 3, rank as u32 + 1];
    (0..len).map(|at| ranks.clone().map(|rank| map(rank, at)).fold([1, 0], compose)).collect()
}

async fn take_part(world: &World, len: usize, root: usize) -> Result<()> {
    let (rank, size, how) = (world.rank(), world.size(), CustomReduction::new([1, 0], compose));
    let (ours, all) = (composed(rank..rank + 1, len), composed(0..size, len));
    assert!(*world.allreduce(world.buf_from(&ours)?, &how).await? == all);
    assert!(*world.scan(world.buf_from(&ours)?, &how).await? == composed(0..rank + 1, len));
    assert!(*world.exclusive_scan(world.buf_from(&ours)?, &how).await? == composed(0..rank, len));
    let reduced = world.reduce_into(root, &ours, world.buf(len)?, &how).await?;
    assert!(*reduced == if rank == root { all } else { vec![[0; 2]; len] });
    let block = world.reduce_scatter(&composed(rank..rank + 1, size * len), world.buf(len)?, &how);
    assert!(*block.await? == composed(0..size, size * len)[rank * len..][..len]);

    let (floats, how) = (awkward(rank, size * len), Reduction::scaled_sum(0.3));
    let block = world.reduce_scatter(&floats, world.buf(len)?, how).await?;
    assert!(*block == world.allreduce(world.buf_from(&floats)?, how).await?[rank * len..][..len]);
    let sums = world.scan(world.buf_from(&vec![rank + 1; len])?, Reduction::scaled_sum(2)).await?;
    assert!(sums.iter().all(|&sum| sum == (rank + 1) * (rank + 2)));
    assert_eq!(world.scan_value(rank, Reduction::REPLACE).await?, rank);
    assert_eq!(world.exclusive_scan_value(3, Reduction::SUM).await?, 3 * rank);
    Ok(())
}

async fn every_reduction_combines_the_ranks_in_their_order(worlds: Vec<World>) -> Result<()> {
    for (turn, len) in LENGTHS.into_iter().enumerate() {
        try_join_all(worlds.iter().map(|world| take_part(world, len, turn % worlds.len()))).await?;
    }
    close(worlds).await
}

async fn the_first_rank_of_an_exclusive_scan_gets_the_identity(worlds: Vec<World>) -> Result<()> {
    let ranks = worlds.iter().map(async |world| {
        let found = (
            world.exclusive_scan_value(7.0f32, Reduction::PRODUCT).await?,
            world.exclusive_scan_value(7.0f64, Reduction::MIN).await?,
            world.exclusive_scan_value(7u32, Reduction::MIN).await?,
            world.exclusive_scan_value(7i64, Reduction::MAX).await?,
            world.exclusive_scan_value(7i32, Reduction::AND).await?,
            world.exclusive_scan_value(7u64, Reduction::XOR).await?,
        );
        Ok::<_, Error>(found)
    });
    assert_eq!(try_join_all(ranks).await?[0], (1.0, f64::INFINITY, u32::MAX, i64::MIN, -1, 0));
    close(worlds).await
}

async fn a_reduction_that_panics_or_calls_the_library_leaves_the_world_working(
    worlds: Vec<World>,
) -> Result<()> {
    for len in [1, 20_000] {
        let ranks = worlds.iter().map(async |world| {
            let (endpoint, is_last) = (world.endpoint().clone(), world.rank() + 1 == world.size());
            let panics = CustomReduction::new(0u64, move |left, right| match is_last {
                true => std::panic::resume_unwind(Box::new("on purpose")),
                false => left + right,
            });
            let outcome = world.allreduce(world.buf(len)?, &panics).await;
            if is_last {
                let failed = outcome.unwrap_err();
                assert!(failed.error().to_string().contains("has panicked"), "{failed}");
                assert_eq!(failed.into_buffer().expect("it comes back").len(), len);
            }
            // The closure is the last to hold its handle, and takes the engine's lock.
            let locks = CustomReduction::new(0, move |left, right| {
                drop(endpoint.pending());
                left + right
            });
            let sum = world.allreduce_value(1, &locks);
            drop(locks);
            sum.await
        });
        assert!(join_all(ranks).await.into_iter().all(|sum| sum.unwrap() == worlds.len()));
    }
    close(worlds).await
}
