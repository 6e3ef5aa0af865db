//! Layouts that are bad, empty, many or long, and their operations when those are cut short.

use futures::future::{join_all, try_join_all};
use rma_async::Transfer;

use crate::harness::{Promise, shared_memory, unmapped};
use crate::support::*;

promises! {
    a_bad_or_empty_layout_moves_nothing_and_gives_the_buffer_back([1, 2]);
    hundreds_of_layouts_and_long_ones_can_be_used_in_turn([2]);
    packed_operations_survive_a_drop_and_do_not_outlast_a_revoke([2]);
}

#[test]
fn a_layout_that_cannot_exist_is_an_error() -> Result<()> {
    use ErrorKind::*;
    let (huge, deep) =
        (usize::MAX, [3, 7, 15, 31, 63, 127, 255, 511, 1023].map(|stride| (2, stride)));
    assert_eq!(Layout::<u64>::strided(1, &deep[..8])?.len(), 256);
    fails(Layout::<u64>::strided(1, &deep), InvalidInput);
    assert_eq!(Layout::<u64>::subarray(&[3; 9], &vec![1..3; 9])?.len(), 512);
    fails(Layout::<u64>::subarray(&[3; 10], &vec![1..3; 10]), InvalidInput);
    fails(Layout::<u64>::strided(huge / 8 + 1, &[]), InvalidInput);
    fails(Layout::<u64>::strided(1, &[(2, huge / 8 + 1)]), InvalidInput);
    fails(Layout::<u8>::strided(1, &[(1 << 32, 0), (1 << 32, 0)]), InvalidInput);
    fails(Layout::<u8>::strided(1, &[(3, huge / 2 + 1)]), InvalidInput);
    fails(Layout::<u8>::subarray(&[4, 1 << 32, 1 << 32], &[1..2, 0..1, 0..1]), InvalidInput);
    fails(Layout::<u8>::subarray(&[4, 4, 4], &[0..1, 0..1]), InvalidInput);
    fails(Layout::<u8>::subarray(&[4, 4], &[0..1, 2..5]), OutOfBounds);
    fails(Layout::<u64>::elements([0, huge / 8 + 1]), InvalidInput);
    fails(Layout::<u8>::elements([huge]), InvalidInput);
    fails(Layout::<u8>::indexed([0..huge, 0..huge]), InvalidInput);
    assert!(Layout::<u8>::indexed([0..1, std::ops::Range { start: 3, end: 2 }]).is_err());
    Ok(())
}

async fn a_bad_or_empty_layout_moves_nothing_and_gives_the_buffer_back(
    worlds: Vec<World>,
) -> Result<()> {
    use ErrorKind::*;
    const OURS: [u32; 6] = [1, 2, 3, 4, 5, 6];
    let theirs: Vec<u32> = (10..22).collect();
    let (region, whole) = share(&worlds, last(&worlds).buf_from(&theirs)?).await?;
    let (_frozen, read_only) = share(&worlds, last(&worlds).buf_from(&theirs)?.freeze()).await?;
    let (remote, ours, sum) = (whole.slice(1..11)?, || worlds[0].buf_from(&OURS), Reduction::SUM);
    let refused = async |transfer: Transfer<Buf<u32>>, kind| {
        let failed = transfer.await.expect_err("it is refused");
        assert_eq!(failed.error().kind(), kind, "{failed}");
        assert_eq!(*failed.into_buffer().expect("it comes back"), OURS);
    };
    let (six, two) = (Layout::strided(2, &[(3, 4)])?, Layout::elements([5, 0])?);
    let (beyond, twice) = (Layout::elements([0, 6])?, Layout::strided(3, &[(2, 2)])?);
    let (distant, none) = (Layout::strided(3, &[(2, 1 << 40)])?, Layout::strided(2, &[(0, 4)])?);
    for (selection, offset, kind) in [
        (remote.select(&six), 1, OutOfBounds),
        (remote.select(&six), usize::MAX, OutOfBounds),
        (remote.select(&six), usize::MAX / 4 + 1, OutOfBounds),
        (remote.select(&distant), 0, OutOfBounds),
        (remote.select_local(&two), 9, OutOfBounds),
        (remote.select_local(&beyond), 0, OutOfBounds),
        (remote.select(&two).select_local(&beyond), 0, OutOfBounds),
        (remote.select_local(&none), 11, OutOfBounds),
        (remote.select(&two), 0, Mismatch),
        (remote.select(&none), 0, Mismatch),
        (remote.select(&six).select_local(&two), 0, Mismatch),
    ] {
        refused(selection.put(offset, ours()?), kind).await;
        refused(selection.get(offset, ours()?), kind).await;
        refused(selection.put_notify(offset, ours()?, 1), kind).await;
        refused(selection.get_notify(offset, ours()?, 1), kind).await;
        refused(selection.accumulate(offset, ours()?, sum), kind).await;
        refused(selection.get_accumulate(offset, ours()?, sum), kind).await;
    }
    for (selection, kind) in
        [(remote.select(&twice), InvalidInput), (read_only.select(&six), ReadOnly)]
    {
        refused(selection.put(0, ours()?), kind).await;
        refused(selection.accumulate(0, ours()?, sum), kind).await;
        refused(selection.get_accumulate(0, ours()?, sum), kind).await;
    }
    refused(remote.select_local(&twice).get(0, ours()?), InvalidInput).await;
    refused(remote.select_local(&twice).get_accumulate(0, ours()?, sum), InvalidInput).await;
    refused(remote.accumulate(5, ours()?, sum), OutOfBounds).await;
    refused(remote.get_accumulate(usize::MAX, ours()?, sum), OutOfBounds).await;
    fails(remote.accumulate_slice(5, &OURS, sum).await, OutOfBounds);
    fails(read_only.accumulate_slice(0, &OURS, sum).await, ReadOnly);

    for empty in [none, Layout::elements([])?, Layout::subarray(&[3, 3], &[1..1, 0..3])?] {
        assert!(empty.is_empty() && empty.extent() == 0);
        let selection = remote.select(&empty).select_local(&empty);
        let buffer = selection.put_notify(10, ours()?, 2).await?;
        let buffer = selection.get_notify(10, buffer, 2).await?;
        let buffer = selection.accumulate(10, buffer, sum).await?;
        assert_eq!(*selection.get_accumulate(10, buffer, sum).await?, OURS);
        last(&worlds).notified_many(2, 2).await?;
    }
    remote.accumulate_slice(10, &[], sum).await?;
    assert!(remote.get_accumulate(10, worlds[0].buf(0)?, sum).await?.is_empty());
    assert_pending(&mut last(&worlds).notified(1)).await;
    assert_eq!(region.get_vec(0, 12).await?, theirs);

    // A source may overlap itself, and a destination may interleave.
    assert_eq!(*read_only.select(&twice).get(0, ours()?).await?, [10, 11, 12, 12, 13, 14]);
    let interleaved = Layout::strided(1, &[(3, 2), (2, 3)])?;
    remote.select(&interleaved).select_local(&twice).put(0, ours()?).await?;
    assert_eq!(*region.revoke().await?, [10, 1, 12, 2, 3, 3, 4, 17, 5, 19, 20, 21]);
    close(worlds).await
}

async fn hundreds_of_layouts_and_long_ones_can_be_used_in_turn(worlds: Vec<World>) -> Result<()> {
    const LEN: usize = 10_007;
    let numbers: Vec<u32> = (0..LEN as u32).collect();
    let (_region, remote) = share(&worlds, worlds[1].buf_from(&numbers)?).await?;
    // The description of every fiftieth takes several packets.
    let indices =
        |n: usize| (0..if n % 50 == 7 { 2000 } else { 3 }).map(move |at| at * (n + 2) % LEN);
    let layout = |n| Layout::elements(indices(n));
    let mut layouts = (0..300).map(|n| Ok((n, layout(n)?))).collect::<Result<Vec<_>>>()?;
    for round in 1..4 {
        let gets = layouts.iter().map(async |(n, layout)| {
            let found = remote.select(layout).get(0, worlds[0].buf(layout.len())?).await?;
            assert!(found.iter().map(|&at| at as usize).eq(indices(*n)), "layout {n}");
            Ok::<_, Error>(())
        });
        if round == 2 {
            for get in gets {
                get.await?;
            }
        } else {
            try_join_all(gets).await?;
        }
        for entry in layouts.iter_mut().step_by(4) {
            *entry = (entry.0 + 300, layout(entry.0 + 300)?);
        }
    }
    // It is dropped while it is still being described.
    let get = remote.select(&layout(7)?).get(0, worlds[0].buf(2000)?);
    assert!(get.await?.iter().map(|&at| at as usize).eq(indices(7)));
    close(worlds).await
}

/// A peer keeps the description of up to 2^19 blocks.
async fn longest_layouts_work(worlds: Vec<World>) -> Result<()> {
    for blocks in [1 << 19, (1 << 19) + 1] {
        let (region, remote) = share_zeros::<u8>(&worlds, 2 * blocks).await?;
        let layout = Layout::elements((0..blocks).rev().map(|at| 2 * at))?;
        let put = remote.select(&layout).put(0, patterned(&worlds[0], blocks, 1)?);
        assert_eq!(remote.get_value(1).await?, 0);
        barrier(&worlds).await?;
        put.await?;
        assert_pattern(&remote.select(&layout).get(0, worlds[0].buf(blocks)?).await?, blocks, 1);
        let expected = pattern(blocks, 1).into_iter().rev().flat_map(|byte| [byte, 0]);
        assert!(region.revoke().await?.iter().copied().eq(expected));
    }
    close(worlds).await
}

#[test]
fn a_layout_of_half_a_million_blocks_works_and_lets_other_traffic_pass() {
    let check = |worlds| Box::pin(longest_layouts_work(worlds)) as _;
    let promise = Promise { sizes: || vec![2], has_one_size: false, settings: &[], check };
    promise.keep_on(shared_memory, 1);
    promise.keep_on(unmapped, 1);
}

async fn packed_operations_survive_a_drop_and_do_not_outlast_a_revoke(
    worlds: Vec<World>,
) -> Result<()> {
    const LEN: usize = 6000;
    let (peer, ones) = (ends(&worlds)?.0, || worlds[0].buf_from(&[1u64; LEN]));
    let every_fifth = Layout::strided(1, &[(LEN, 5)])?;
    // Each sets the elements that follow its index in steps of five. The last such stay zero.
    let start = |remote: &Remote<u64>| {
        let (selection, mut batch) = (remote.select(&every_fifth), peer.batch());
        (0..LEN).try_for_each(|at| batch.put(remote, 5 * at + 3, &[1]))?;
        Ok::<_, Error>([
            erased(selection.put(0, ones()?)),
            erased(selection.accumulate(1, ones()?, Reduction::SUM)),
            erased(selection.get_accumulate(2, ones()?, Reduction::MAX)),
            erased(batch.finish()),
        ])
    };
    for polls in [0, 1, 5] {
        let (region, remote) = share_zeros::<u64>(&worlds, 5 * LEN).await?;
        for mut operation in start(&remote)? {
            poll_times(&mut operation, polls).await.transpose()?;
        }
        peer.flush().await?;
        assert!(*region.revoke().await? == [1, 1, 1, 1, 0].repeat(LEN));
        until(&worlds, || used(&worlds[0]) == 0).await;

        let (region, remote) = share_zeros::<u64>(&worlds, 5 * LEN).await?;
        let operations = start(&remote)?;
        for _ in 0..polls {
            step(&worlds).await;
        }
        let mut memory = region.revoke().await?;
        let at_revoke = memory.to_vec();
        memory.fill(0);
        for (index, outcome) in join_all(operations).await.into_iter().enumerate() {
            match outcome {
                Ok(()) => assert!(at_revoke.chunks(5).all(|five| five[index] == 1), "{index}"),
                failure => blames(failure, ErrorKind::Revoked, 1),
            }
        }
        for outcome in join_all(start(&remote)?).await {
            blames(outcome, ErrorKind::Revoked, 1);
        }
        assert!(is_zero(bytemuck::cast_slice(&memory)));
    }
    let (region, remote) = share_zeros::<u64>(&worlds, 5 * LEN).await?;
    std::mem::forget(start(&remote)?);
    peer.flush().await?;
    assert!(*region.revoke().await? == [1, 1, 1, 1, 0].repeat(LEN));
    close(worlds).await
}
