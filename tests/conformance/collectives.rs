//! The collectives that move data.

use futures::future::{LocalBoxFuture, join_all, try_join_all};
use rma_async::{Builder, Simulation};

use crate::harness::{Promise, seeds, unmapped, watch};
use crate::support::*;

const OFFLOAD: usize = 32 << 10;
/// The most words that travel with a collective's header on every transport.
const INLINE: usize = EAGER_LIMITS[0] / 8;
/// Lengths in words: empty, small, too long to relay, around the most that goes inline, and halved and offloaded.
pub const LENGTHS: [usize; 6] = [0, 1, 33, INLINE, INLINE + 1, 9001];

promises! {
    collectives_give_every_rank_the_same_right_result([1, 2, 3, 5, 8], offloading);
    a_long_broadcast_reaches_every_rank_from_any_root([5, 8], offloading);
    a_disagreement_fails_every_rank_and_spares_the_next_collective([2, 5], offloading);
    a_collective_fails_on_every_rank_when_one_closes_instead([3]);
    a_collective_fails_on_every_rank_when_one_aborts([5]);
    waits_on_a_rank_fail_when_it_closes_inside_a_collective_that_the_others_never_enter([2, 5]);
}

pub fn offloading(builder: Builder) -> Builder {
    builder.eager_limit(EAGER).offload_threshold(OFFLOAD)
}

#[test]
fn collectives_keep_their_promises_on_up_to_thirteen_simulated_ranks() {
    let checks: [fn(_) -> LocalBoxFuture<'static, _>; 4] = [
        |worlds| Box::pin(collectives_give_every_rank_the_same_right_result(worlds)),
        |worlds| Box::pin(a_disagreement_fails_every_rank_and_spares_the_next_collective(worlds)),
        |worlds| Box::pin(a_collective_fails_on_every_rank_when_one_closes_instead(worlds)),
        |worlds| Box::pin(a_collective_fails_on_every_rank_when_one_aborts(worlds)),
    ];
    for check in checks {
        let sizes = || vec![2, 3, 4, 6, 7, 8, 11, 13];
        Promise { sizes, has_one_size: false, settings: &[offloading], check }.keep_on(unmapped, 1);
    }
}

pub fn words(rank: usize, len: usize) -> Vec<u64> {
    (0..len).map(|at| ((rank + 1) * 1_000_003 + at * (rank + 7)) as u64).collect()
}

/// Their sum depends on the order in which the ranks are added.
pub fn awkward(rank: usize, len: usize) -> Vec<f64> {
    (0..len).map(|at| [1e16, 0.7, -1e16, 3.3, 1e-3][(rank + at) % 5] * (1.1 + at as f64)).collect()
}

/// Starts several at once and awaits the last first. Gives the bits of a sum of floats.
async fn take_part(world: &World, len: usize, root: usize) -> Result<Vec<u64>> {
    let (rank, all) = (world.rank(), || 0..world.size());
    let ours = || world.buf_from(&words(rank, len));
    let broadcast = world.broadcast(root, ours()?);
    let sum = world.allreduce(ours()?, Reduction::scaled_sum(3));
    let replaced = world.allreduce(ours()?, Reduction::REPLACE);
    let floats = world.allreduce(world.buf_from(&awkward(rank, len))?, Reduction::SUM);
    let gathered = world.allgather(&words(rank, len));
    let reduced = world.reduce(root, &awkward(rank, len), Reduction::SUM);
    let rooted = world.gather(root, &words(rank, len));
    let blocks = |pair: fn(usize, usize) -> usize| {
        all().flat_map(move |other| words(pair(rank, other), len))
    };
    let swapped = world.alltoall(world.buf_from(&Vec::from_iter(blocks(|us, to| 20 * us + to)))?);
    let odd = world.allgather(&pattern(len + 2, rank));
    assert!(odd.await?.iter().copied().eq(all().flat_map(|rank| pattern(len + 2, rank))));
    assert!(swapped.await?.iter().copied().eq(blocks(|us, from| 20 * from + us)));
    let (gathered, floats) = (gathered.await?, floats.await?);
    assert!(gathered.iter().copied().eq(all().flat_map(|rank| words(rank, len))));
    assert!(rooted.await?.as_deref() == (rank == root).then_some(&gathered[..]));
    assert!(reduced.await?.as_deref() == (rank == root).then_some(&floats[..]));
    assert!(*replaced.await? == words(world.size() - 1, len));
    let (mut total, mut rough) = (vec![0; len], vec![0.0; len]);
    for rank in all() {
        total.iter_mut().zip(words(rank, len)).for_each(|(total, word)| *total += 3 * word);
        rough.iter_mut().zip(awkward(rank, len)).for_each(|(rough, float)| *rough += float);
    }
    assert!(*sum.await? == total);
    assert!(*broadcast.await? == words(root, len));
    for (at, (found, rough)) in floats.iter().zip(rough).enumerate() {
        assert!((found - rough).abs() < 100.0 * (1.1 + at as f64), "{found} is far from {rough}");
    }
    Ok(floats.iter().map(|float| float.to_bits()).collect())
}

async fn collectives_give_every_rank_the_same_right_result(worlds: Vec<World>) -> Result<()> {
    let (size, (receiver, sender)) = (worlds.len(), ends(&worlds)?);
    let tags = [0, 1, u64::MAX];
    let mut waiting = tags.map(|tag| worlds[0].recv::<u8>(tag));
    for tag in tags {
        drop(receiver.send_value(tag ^ 2, tag));
    }
    for (turn, len) in LENGTHS.into_iter().enumerate() {
        let ranks = worlds.iter().map(|world| take_part(world, len, turn % size));
        let sums = try_join_all(ranks).await?;
        assert!(sums.iter().all(|sum| *sum == sums[0]), "sums of {len} floats differ");
    }
    let ranks = worlds.iter().map(async |world| {
        let rank = world.rank();
        for root in 0..size {
            assert_eq!(world.broadcast_value(root, [rank as u8; 3]).await?, [root as u8; 3]);
            assert_pattern(
                &world.broadcast(root, patterned(world, 5000, rank)?).await?,
                5000,
                root,
            );
        }
        assert_eq!(world.allreduce_value(-(rank as i32), Reduction::MIN).await?, 1 - size as i32);
        assert_eq!(world.allreduce_value(1u32 << rank, Reduction::XOR).await?, (1 << size) - 1);
        let half = if rank == 0 { 0.5 } else { f32::NAN };
        assert_eq!(world.allreduce_value(half, Reduction::MAX).await?, 0.5);
        fails(world.broadcast_value(size, 0u8).await, ErrorKind::OutOfBounds);
        fails(world.gather(size, &[0u8]).await, ErrorKind::OutOfBounds);
        fails(world.reduce(size, &[0], Reduction::SUM).await, ErrorKind::OutOfBounds);
        assert_eq!(world.alltoall(world.buf::<u8>(size + 1)?).await.is_ok(), size == 1);
        Ok::<_, Error>(())
    });
    try_join_all(ranks).await?;
    for (tag, receive) in tags.into_iter().zip(&mut waiting) {
        assert_pending(receive).await;
        assert_eq!(sender.recv_value::<u64>(tag ^ 2).await?, tag);
        sender.send_value(tag, 9u8).await?;
        assert_eq!(*receive.await?, [9]);
    }
    // All but the last rank drop their futures and close at once.
    let ranks = worlds.into_iter().map(async |world| {
        let broadcast = world.broadcast(0, patterned(&world, 2 * OFFLOAD, world.rank())?);
        let sum = world.allreduce(world.buf_from(&vec![1u64; OFFLOAD / 4])?, Reduction::SUM);
        let kept = (world.rank() == size - 1).then_some((broadcast, sum));
        if let Some((broadcast, sum)) = kept {
            assert_pattern(&broadcast.await?, 2 * OFFLOAD, 0);
            assert!(sum.await?.iter().all(|&total| total == size as u64));
        }
        world.close().await
    });
    try_join_all(ranks).await.map(drop)
}

async fn a_long_broadcast_reaches_every_rank_from_any_root(worlds: Vec<World>) -> Result<()> {
    for root in [0, 1, worlds.len() - 1] {
        let ranks = worlds.iter().map(async |world| {
            let filled = world.broadcast(root, patterned(world, LARGE, world.rank())?).await?;
            assert_pattern(&filled, LARGE, root);
            Ok::<_, Error>(())
        });
        try_join_all(ranks).await?;
    }
    close(worlds).await
}

#[test]
fn results_have_the_same_bits_on_any_hosts_and_for_any_length() {
    let placements: [fn(usize) -> usize; 4] =
        [|_| 0, |rank| rank / 4, |rank| rank / 3, |rank| rank % 2];
    let sums = placements.map(|host_of| {
        watch("a placement".into(), async move || {
            let builder = World::builder().transport(rma_async::Transport::Auto).interface("lo");
            let worlds = crate::hosts::worlds_on_hosts(builder, 9, host_of)?;
            let short = try_join_all(worlds.iter().map(|world| take_part(world, 5, 2))).await?;
            let long = try_join_all(worlds.iter().map(|world| take_part(world, 9001, 4))).await?;
            assert!(short.iter().chain(&long).all(|sums| sums[..5] == short[0]));
            close(worlds).await.map(|()| long)
        })
    });
    assert!(sums.iter().all(|other| *other == sums[0]));
}

type Call = fn(&World, usize) -> LocalBoxFuture<'static, Result<()>>;

fn zeros<T: rma_async::Pod>(world: &World, len: usize) -> Buf<T> {
    world.buf(len).unwrap()
}

const BROADCAST: Call = |world, len| erased(world.broadcast(0, zeros::<u64>(world, len)));
const ALLREDUCE: Call =
    |world, len| erased(world.allreduce(zeros::<u64>(world, len), Reduction::SUM));
const ALLGATHER: Call = |world, len| erased(world.allgather(&vec![0u64; len]));
const GATHER: Call = |world, len| erased(world.gather(0, &vec![0u64; len]));
const ALLTOALL: Call = |world, len| erased(world.alltoall(zeros::<u64>(world, len * world.size())));
const BARRIER: Call = |world, _| erased(world.barrier());

async fn a_disagreement_fails_every_rank_and_spares_the_next_collective(
    worlds: Vec<World>,
) -> Result<()> {
    let size = worlds.len();
    let disagreements: [(Call, Call); 18] = [
        (BROADCAST, ALLREDUCE),
        (BARRIER, ALLREDUCE),
        (ALLTOALL, BARRIER),
        (ALLTOALL, |world, len| ALLTOALL(world, len + 1)),
        (ALLGATHER, |world, _| erased(world.split(0, 0))),
        (GATHER, ALLGATHER),
        (GATHER, |world, len| erased(world.gather(1, &vec![0u64; len]))),
        (ALLREDUCE, |world, len| erased(world.reduce(0, &vec![0u64; len], Reduction::SUM))),
        (ALLREDUCE, ALLGATHER),
        (ALLGATHER, BROADCAST),
        (BROADCAST, |world, len| BROADCAST(world, len + 1)),
        (ALLREDUCE, |world, len| ALLREDUCE(world, 5001 - len)),
        (ALLGATHER, |world, _| ALLGATHER(world, 0)),
        (BROADCAST, |world, len| erased(world.broadcast(1, zeros::<u64>(world, len)))),
        (BROADCAST, |world, len| erased(world.broadcast(0, zeros::<u8>(world, 8 * len)))),
        (ALLREDUCE, |world, len| erased(world.allreduce(zeros::<u64>(world, len), Reduction::MAX))),
        (ALLREDUCE, |world, len| erased(world.allreduce(zeros::<f64>(world, len), Reduction::SUM))),
        // A root that does not exist, and that is rank 0 if it is cut to 32 bits.
        (BROADCAST, |world, len| erased(world.broadcast(1 << 32, zeros::<u64>(world, len)))),
    ];
    let lengths = disagreements.into_iter().flat_map(|calls| [(calls, 1), (calls, 5000)]);
    for (case, ((usual, odd), len)) in lengths.enumerate() {
        let (dissenter, is_bad_root) = (case % size, case / 2 == disagreements.len() - 1);
        let ranks = worlds.iter().map(async |world| {
            let failing = if world.rank() == dissenter { odd } else { usual }(world, len);
            let next = world.allreduce_value(case as u64, Reduction::SUM);
            let Err(error) = failing.await else {
                panic!("case {case} passed on rank {}", world.rank())
            };
            match (is_bad_root, world.rank() == dissenter) {
                (false, _) => assert_eq!(error.kind(), ErrorKind::Mismatch, "case {case}: {error}"),
                (true, true) => assert_eq!(error.kind(), ErrorKind::OutOfBounds, "{error}"),
                (true, false) => assert_eq!(error.rank(), Some(dissenter), "{error}"),
            }
            assert_eq!(next.await?, (case * size) as u64);
            Ok::<_, Error>(())
        });
        try_join_all(ranks).await?;
    }
    let ranks = worlds
        .iter()
        .map(|world| world.broadcast(world.rank(), patterned(world, 5000, 1).unwrap()));
    for outcome in join_all(ranks).await {
        assert_pattern(&outcome.unwrap_err().into_buffer().expect("it comes back"), 5000, 1);
    }
    close(worlds).await
}

fn start_all(worlds: &[World]) -> Vec<LocalBoxFuture<'static, Result<()>>> {
    let calls = [(BROADCAST, 1), (ALLREDUCE, 9000), (ALLGATHER, 1), (ALLTOALL, 3000)];
    worlds.iter().flat_map(|world| calls.map(|(call, len)| call(world, len))).collect()
}

async fn a_collective_fails_on_every_rank_when_one_closes_instead(
    mut worlds: Vec<World>,
) -> Result<()> {
    try_join_all(start_all(&worlds)).await?;
    let leaver = worlds.remove(1);
    let mut pending = join_all(start_all(&worlds));
    assert_pending(&mut pending).await;
    let closing = leaver.close();
    for outcome in pending.await.into_iter().chain(join_all(start_all(&worlds)).await) {
        blames(outcome, ErrorKind::Closed, 1);
    }
    futures::try_join!(closing, close(worlds)).map(drop)
}

async fn waits_on_a_rank_fail_when_it_closes_inside_a_collective_that_the_others_never_enter(
    mut worlds: Vec<World>,
) -> Result<()> {
    let others = try_join_all(worlds.iter().map(|world| world.split(0, 0))).await?;
    let leaver = worlds.remove(1);
    let (stranded, closing) = (ALLREDUCE(&leaver, 3000), leaver.close());
    blames(worlds[0].peer(1)?.recv::<u8>(1).await, ErrorKind::Closed, 1);
    let barriers = others.iter().filter(|world| world.rank() != 1).map(World::barrier);
    for outcome in join_all(barriers).await {
        blames(outcome, ErrorKind::Closed, 1);
    }
    futures::try_join!(closing, close(worlds))?;
    fails(stranded.await, ErrorKind::Closed);
    Ok(())
}

async fn a_collective_fails_on_every_rank_when_one_aborts(mut worlds: Vec<World>) -> Result<()> {
    try_join_all(start_all(&worlds)).await?;
    let victim = worlds.remove(1);
    let mut pending = join_all(start_all(&worlds));
    assert_pending(&mut pending).await;
    victim.abort();
    let outcomes = [pending.await, join_all(start_all(&worlds)).await, close_each(worlds).await];
    outcomes.into_iter().flatten().for_each(|outcome| blames(outcome, ErrorKind::PeerLost, 1));
    Ok(())
}

#[test]
fn a_kill_at_any_point_of_a_collective_is_blamed_on_the_victim() {
    for seed in seeds(4) {
        let survives = |&posts: &u64| {
            watch(format!("seed {seed}, killed after {posts} posts"), async move || {
                let victim = seed as usize % 3;
                let simulation = Simulation::new(seed).mapped(seed % 2 == 1).kill(victim, posts);
                let worlds = World::builder().simulated(3, simulation)?;
                let ranks = worlds.iter().map(|world| take_part(world, INLINE + 1, 1));
                let mut outcomes = join_all(ranks).await;
                let has_survived = outcomes.remove(victim).is_ok();
                for failure in outcomes.into_iter().filter(Result::is_err) {
                    blames(failure, ErrorKind::PeerLost, victim);
                }
                Ok(has_survived)
            })
        };
        assert!((0..400).find(survives).is_some_and(|posts| posts > 5));
    }
}
