//! Scatter, the uneven collectives, and the forms that fill the caller's buffer.

use futures::future::{LocalBoxFuture, try_join_all};

use crate::collectives::{LENGTHS, offloading, words};
use crate::support::*;

promises! {
    blocks_reach_their_ranks_and_fill_the_callers_buffers([1, 2, 3, 5, 8], offloading);
    collectives_work_in_scattered_pages([2, 5], offloading);
    bad_counts_fail_every_rank_and_spare_the_next_collective([1, 2, 3, 5, 8], offloading);
}

/// Some pairs have nothing for each other.
fn count(from: usize, to: usize, len: usize) -> usize {
    (from + 2 * to) % 3 * len + from % 2
}

async fn take_part(world: &World, len: usize, root: usize) -> Result<()> {
    let (rank, size, ranks) = (world.rank(), world.size(), || 0..world.size());
    let all: Vec<_> = ranks().flat_map(|rank| words(rank, len)).collect();
    let (ours, at_root) = (words(rank, len), |len| if rank == root { len } else { 0 });

    let scattered = world.scatter(root, &all[..at_root(all.len())], world.buf(len)?);
    let mut in_place = world.buf(all.len())?;
    in_place[rank * len..][..len].copy_from_slice(&ours);
    let in_place = world.allgather_in_place(in_place);
    let gathered = world.gather_into(
        root,
        &ours,
        world.buf_from(&vec![7; at_root(all.len()) + usize::from(rank != root)])?,
    );
    assert!(*gathered.await? == *if rank == root { &all[..] } else { &[7] });
    assert!(*scattered.await? == ours && *in_place.await? == all);

    let counts: Vec<_> = ranks().map(|rank| count(rank, root, len)).collect();
    let (ours, total) = (words(rank, counts[rank]), counts.iter().sum());
    let all: Vec<_> = ranks().flat_map(|rank| words(rank, counts[rank])).collect();
    assert!(*world.allgather_uneven(&ours, &counts, world.buf(total)?).await? == all);
    let gathered = world.gather_uneven(root, &ours, &counts, world.buf(at_root(total))?).await?;
    assert!(*gathered == all[..at_root(total)]);

    let block = |from, to| words(from * size + to, count(from, to, len));
    let ours: Vec<_> = ranks().flat_map(|to| block(rank, to)).collect();
    let theirs: Vec<_> = ranks().flat_map(|from| block(from, rank)).collect();
    let sent: Vec<_> = ranks().map(|to| count(rank, to, len)).collect();
    let expected: Vec<_> = ranks().map(|from| count(from, rank, len)).collect();
    assert!(
        *world.alltoall_uneven(&ours, &sent, world.buf(theirs.len())?, &expected).await? == theirs
    );
    Ok(())
}

async fn blocks_reach_their_ranks_and_fill_the_callers_buffers(worlds: Vec<World>) -> Result<()> {
    for (turn, len) in LENGTHS.into_iter().enumerate() {
        try_join_all(worlds.iter().map(|world| take_part(world, len, turn % worlds.len()))).await?;
    }
    close(worlds).await
}

async fn collectives_work_in_scattered_pages(worlds: Vec<World>) -> Result<()> {
    let size = worlds.len();
    let ranks = worlds.iter().map(async |world| {
        for page in [3, 3001] {
            let (pool, rank) =
                (world.endpoint().pool(vec![0u64; 2 * size * page], page)?, world.rank());
            let mut pages = pool.take((0..size).rev().map(|number| 2 * number))?;
            pages
                .iter_mut()
                .enumerate()
                .for_each(|(to, block)| block.fill((10 * rank + to) as u64));
            let pages = world.scan(world.alltoall(pages).await?, Reduction::SUM).await?;
            let pages =
                world.allreduce(world.allgather_in_place(pages).await?, Reduction::SUM).await?;
            for (owner, block) in pages.iter().enumerate() {
                let scanned: usize = (0..=owner).map(|below| 10 * owner + below).sum();
                assert!(block.iter().all(|&sum| sum == (size * scanned) as u64));
            }
        }
        Ok::<_, Error>(())
    });
    try_join_all(ranks).await?;
    close(worlds).await
}

/// Takes the length of a block, and by how many elements this rank errs.
type Call = fn(&World, usize, usize) -> LocalBoxFuture<'static, Result<()>>;

fn zeros(world: &World, len: usize) -> Buf<u64> {
    world.buf(len).unwrap()
}

/// `len` for each rank, and `more` on top for the rank after this one.
fn counts(world: &World, len: usize, more: usize) -> Vec<usize> {
    let next = (world.rank() + 1) % world.size();
    (0..world.size()).map(|rank| len + if rank == next { more } else { 0 }).collect()
}

fn exchange(
    world: &World,
    sent: &[usize],
    expected: &[usize],
) -> LocalBoxFuture<'static, Result<()>> {
    let (ours, buffer) = (vec![0; sent.iter().sum()], zeros(world, expected.iter().sum()));
    erased(world.alltoall_uneven(&ours, sent, buffer, expected))
}

async fn bad_counts_fail_every_rank_and_spare_the_next_collective(
    worlds: Vec<World>,
) -> Result<()> {
    let size = worlds.len();
    // What the erring rank is told, and whether only another rank can find the mistake.
    let mistakes: [(&str, bool, Call); 10] = [
        ("not the count that the other expects", false, |world, len, off| {
            exchange(world, &counts(world, len, off), &counts(world, len, 0))
        }),
        ("not the count that the other expects", false, |world, len, off| {
            exchange(world, &counts(world, 0, 0), &counts(world, 0, off * len))
        }),
        ("counts for", false, |world, len, off| {
            exchange(world, &counts(world, len, 0)[off..], &counts(world, len, 0))
        }),
        ("with other counts", true, |world, len, off| {
            let buffer = zeros(world, len * world.size() + off);
            erased(world.allgather_uneven(&vec![0; len], &counts(world, len, off), buffer))
        }),
        ("the counts add up to", false, |world, len, off| {
            let buffer = zeros(world, len * world.size() + off);
            erased(world.allgather_uneven(&vec![0; len], &counts(world, len, 0), buffer))
        }),
        ("this rank's block has", false, |world, len, off| {
            let buffer = zeros(world, len * world.size());
            erased(world.gather_uneven(0, &vec![0; len + off], &counts(world, len, 0), buffer))
        }),
        ("the counts add up to", false, |world, len, off| {
            let (counts, buffer) =
                (counts(world, len, off * (usize::MAX - len)), zeros(world, len * world.size()));
            erased(world.allgather_uneven(&vec![0; len], &counts, buffer))
        }),
        ("the input of a reduce_scatter", false, |world, len, off| {
            erased(world.reduce_scatter(
                &vec![0; len * world.size() + off],
                zeros(world, len),
                Reduction::SUM,
            ))
        }),
        ("calls scatter from rank 0", true, |world, len, off| {
            erased(world.scatter(0, &vec![0; (len + off) * world.size()], zeros(world, len + off)))
        }),
        ("cannot divide", true, |world, len, off| {
            erased(world.allgather_in_place(zeros(world, len * world.size() + off)))
        }),
    ];
    let cases = mistakes.into_iter().flat_map(|mistake| [(mistake, 2), (mistake, 3000)]);
    let cases = cases.filter(|((_, needs_another, _), _)| size > 1 || !needs_another);
    for (case, ((text, _, call), len)) in cases.enumerate() {
        let ranks = worlds.iter().map(async |world| {
            let errs = world.rank() == case % size;
            let failing = call(world, len, errs.into());
            let next = call(world, len, 0);
            let error = failing.await.expect_err(&format!("case {case}")).to_string();
            assert!(!errs || error.contains(text), "case {case}: {error}");
            next.await
        });
        try_join_all(ranks).await?;
    }
    let ranks = worlds.iter().map(async |world| {
        let buffer = world.buf_from(&[5u64; 3])?;
        let failed = world.scatter(0, &[1, 2], buffer).await.unwrap_err();
        assert_eq!(*failed.into_buffer().expect("it comes back"), [5; 3]);
        Ok::<_, Error>(())
    });
    try_join_all(ranks).await?;
    close(worlds).await
}
