//! Global arrays and shared counters.

use std::ops::Range;

use futures::future::{join_all, try_join_all};
use rma_async::array::{Counter, GlobalArray};

use crate::support::*;

promises! {
    patches_reach_their_elements_on_whichever_ranks([1, 2, 3, 5, 8]);
    a_counter_gives_each_number_once([1, 2, 3, 5, 8]);
    bad_shapes_and_patches_name_their_cause([1, 2, 3]);
}

/// The number of each element of `ranges` in an array of `shape`.
fn numbers<const N: usize>(shape: [usize; N], ranges: &[Range<usize>; N]) -> Vec<u64> {
    let within = |outer: Vec<u64>, (extent, range): (usize, &Range<usize>)| {
        outer
            .iter()
            .flat_map(|outer| range.clone().map(move |at| outer * extent as u64 + at as u64))
            .collect()
    };
    shape.into_iter().zip(ranges).fold(vec![0], within)
}

async fn take_part<const N: usize>(
    world: &World,
    shape: [usize; N],
    mut random: Random,
) -> Result<()> {
    let mut array = GlobalArray::<u64, N>::new(world, shape).await?;
    let (block, total) = (array.block(), shape.iter().product::<usize>());
    array.copy_from_slice(&numbers(shape, &block));
    assert_eq!(world.allreduce_value(array.len(), Reduction::SUM).await?, total);
    assert!(
        array.is_empty()
            || array.owner(block.clone().map(|range| range.end - 1)) == Some(world.rank())
    );
    assert_eq!(
        (array.block_of(world.rank()), array.block_of(world.size())),
        (Some(block.clone()), None)
    );

    // All ranks draw the same patches.
    let mut patches = vec![shape.map(|extent| 0..extent), shape.map(|extent| extent / 2..extent)];
    patches.extend([(); 4].map(|()| {
        shape.map(|extent| {
            let start = random.below(extent + 1);
            start..start + random.below(extent - start + 1)
        })
    }));
    let (mut array, mut model): (_, Vec<u64>) = (array.open().await?, (0..total as u64).collect());
    for (turn, ranges) in patches.into_iter().enumerate() {
        let (patch, numbers) = (array.patch(ranges.clone()).await?, numbers(shape, &ranges));
        let found = patch.get(world.buf(patch.len())?).await?;
        assert!(found.iter().copied().eq(numbers.iter().map(|&at| model[at as usize])));
        array = array.sync().await?;
        assert!(
            patch.is_empty()
                || patch.put(&found).await.unwrap_err().kind() == ErrorKind::OutsideEpoch
        );
        if world.rank() == turn % world.size() {
            array
                .patch(ranges.clone())
                .await?
                .put(&Vec::from_iter(numbers.iter().map(|at| 3 * at)))
                .await?;
        }
        array = array.sync().await?;
        drop(array.patch(ranges).await?.accumulate(&numbers, Reduction::SUM));
        numbers.iter().for_each(|&at| model[at as usize] = (3 + world.size() as u64) * at);
        array = array.sync().await?;
    }
    let array = array.close().await?.open_read_only().await?;
    assert!(
        array.iter().copied().eq(numbers(shape, &block).into_iter().map(|at| model[at as usize]))
    );
    array.close().await.map(drop)
}

async fn patches_reach_their_elements_on_whichever_ranks(worlds: Vec<World>) -> Result<()> {
    let ranks = worlds.iter().map(async |world| {
        take_part(world, [3], Random(1)).await?;
        take_part(world, [61, 90], Random(2)).await?;
        take_part(world, [5, 0, 2], Random(3)).await?;
        take_part(world, [4, 7, 5], Random(4)).await?;
        take_part(world, [3; 10], Random(5)).await
    });
    try_join_all(ranks).await?;
    close(worlds).await
}

async fn a_counter_gives_each_number_once(worlds: Vec<World>) -> Result<()> {
    let counters = try_join_all(worlds.iter().map(Counter::new)).await?;
    for _ in 0..2 {
        let mut drawn =
            try_join_all(counters.iter().flat_map(|it| [(); 20].map(|()| it.draw()))).await?;
        drawn.sort_unstable();
        assert!(drawn.into_iter().eq(0..20 * worlds.len() as u64));
        counters.iter().for_each(|counter| drop(counter.draw()));
        try_join_all(counters.iter().map(Counter::reset)).await?;
    }
    close(worlds).await
}

async fn bad_shapes_and_patches_name_their_cause(worlds: Vec<World>) -> Result<()> {
    let size = worlds.len();
    let mistakes = [
        ([4, 4], [size + 1, 1], "one block for each"),
        ([4, 4], [0, 1], "one block for each"),
        ([usize::MAX, 2], [size, 1], "more elements than"),
        ([4, 5], [size, 1], "another shape or grid"),
    ];
    for (shape, grid, text) in mistakes.into_iter().take(2 + size) {
        let ranks = worlds.iter().map(|world| match world.rank() {
            0 => GlobalArray::<u8, 2>::with_grid(world, shape, grid),
            _ => GlobalArray::with_grid(world, [4, 4], [size, 1]),
        });
        let errors: Vec<_> = join_all(ranks).await.into_iter().map(Result::unwrap_err).collect();
        assert!(errors[0].to_string().contains(text), "{}", errors[0]);
    }
    let ranks = worlds.iter().map(async |world| {
        let array = GlobalArray::<u8, 2>::new(world, [4, 6]).await?.open_read_only().await?;
        assert_eq!((array.owner([4, 0]), array.owner([0, usize::MAX])), (None, None));
        let outside = array.patch([0..4, 2..7]).await.unwrap_err();
        assert!(
            outside.to_string().contains("[0..4, 2..7] does not lie within an array of [4, 6]")
        );
        let patch = array.patch([0..4, 0..6]).await?;
        let short = patch.get(world.buf(23)?).await.unwrap_err();
        assert_eq!(
            (short.error().kind(), short.into_buffer().unwrap().len()),
            (ErrorKind::Mismatch, 23)
        );
        fails(patch.put(&[0; 25]).await, ErrorKind::Mismatch);
        Ok::<_, Error>(array)
    });
    let arrays = try_join_all(ranks).await?;
    fails(arrays[0].patch([0..1, 0..1]).await?.put(&[1]).await, ErrorKind::ReadOnly);
    try_join_all(arrays.into_iter().map(|array| array.close())).await?;
    close(worlds).await
}
