//! Lanes, chosen by the program and given to threads, under each policy.

use futures::executor::block_on;
use futures::future::{LocalBoxFuture, join_all, try_join_all};
use rma_async::{Builder, Lane, LanePolicy, Simulation};

use crate::harness::{seeds, watch};
use crate::support::*;

const LIMIT: usize = 3;
const QUEUE: usize = 64;
/// In words. An accumulate of this many takes several packets.
const LEN: usize = 3000;

promises! {
    threads_that_share_a_lane_keep_every_promise([2], |b| with(b, LanePolicy::Shared));
    scalable_lanes_keep_every_promise([2], |b| with(b, LanePolicy::Scalable));
    dedicated_lanes_keep_every_promise([2], |b| with(b, LanePolicy::Dedicated));
    a_flush_reports_the_failure_of_the_first_operation_of_a_lane([2], |b| with(b, LanePolicy::Scalable));
    a_loss_fails_what_waits_in_scalable_lanes([4], |b| with(b, LanePolicy::Scalable));
    a_loss_fails_what_waits_in_dedicated_lanes([4], |b| with(b, LanePolicy::Dedicated));
}

fn with(builder: Builder, policy: LanePolicy) -> Builder {
    builder.lane_policy(policy).lane_limit(LIMIT).queue_limit(QUEUE)
}

/// Every lane of `world`, if it has as many as it may.
fn lanes(world: &World) -> Result<Vec<Lane>> {
    (0..LIMIT).map(|_| world.endpoint().lane()).collect()
}

fn on_each(lanes: &[Lane], remote: &Remote<u64>) -> Result<Vec<Remote<u64>>> {
    lanes.iter().map(|lane| remote.on(lane)).collect()
}

/// Starts one operation of each sort in each lane. Each lane adds one to each of the first
/// `LEN` words of `remote`, and fills a further `LEN` of its own with ones.
fn start(
    world: &World,
    lanes: &[Lane],
    remote: &Remote<u64>,
) -> Result<Vec<LocalBoxFuture<'static, Result<()>>>> {
    let (ones, sum, mut started) = (vec![1; LEN], Reduction::SUM, Vec::new());
    let backwards = Layout::elements((0..LEN / 2).rev())?;
    for (index, remote) in on_each(lanes, remote)?.into_iter().enumerate() {
        let (own, half) = ((index + 1) * LEN, || world.buf_from(&ones[LEN / 2..]));
        let mut batch = world.peer(remote.rank())?.batch();
        batch.accumulate(&remote, 1, &ones[1..20], sum)?;
        started.extend([
            erased(remote.put(own, half()?)),
            erased(remote.select(&backwards).put(own + LEN / 2, half()?)),
            erased(remote.fetch_add(0, 1)),
            erased(remote.accumulate_slice(20, &ones[20..], sum)),
            erased(batch.finish()),
        ]);
    }
    Ok(started)
}

const WORDS: usize = (LIMIT + 1) * LEN;

#[track_caller]
fn assert_all_landed(memory: &[u64]) {
    assert!(memory[..LEN] == [LIMIT as u64; LEN] && memory[LEN..] == [1; LIMIT * LEN]);
}

async fn threads_that_share_a_lane_keep_every_promise(worlds: Vec<World>) -> Result<()> {
    keep_every_promise(worlds, 1).await
}

async fn scalable_lanes_keep_every_promise(worlds: Vec<World>) -> Result<()> {
    keep_every_promise(worlds, LIMIT).await
}

async fn dedicated_lanes_keep_every_promise(worlds: Vec<World>) -> Result<()> {
    keep_every_promise(worlds, LIMIT).await
}

async fn keep_every_promise(worlds: Vec<World>, most: usize) -> Result<()> {
    let endpoint = worlds[0].endpoint().clone();
    let before = endpoint.resources();
    assert_eq!(before.lanes(), 1);
    threads_get_right_results_and_hand_on_their_futures(&worlds).await?;
    let lanes = lanes(&worlds[0])?;
    endpoint.lane()?;
    let after = endpoint.resources();
    match endpoint.transport_name() {
        "shm" | "tcp" | "tcp:tls" | "shm+tcp" => assert_eq!(after.lanes(), 1),
        // It has lanes unless it maps memory, which `converse` tells apart.
        "sim" => assert!([1, most].contains(&after.lanes()), "{after:?}"),
        _ => assert_eq!(after.lanes(), most),
    }
    // Only the first lane has several rails.
    assert_eq!(
        after.endpoints(),
        before.endpoints() + after.lanes() - 1,
        "{before:?}, then {after:?}"
    );
    flush_covers_every_lane(&worlds, &lanes).await?;
    ready_covers_every_lane(&worlds, &lanes).await?;
    revoke_and_deliver_wait_for_every_lane(&worlds, &lanes).await?;

    let (region, remote) = share_zeros::<u64>(&worlds, WORDS).await?;
    fails(region.on(&lanes[0]), ErrorKind::InvalidInput);
    let started = start(&worlds[0], &lanes, &remote)?;
    let world = worlds[0].clone();
    close(worlds).await?;
    assert_all_landed(&region.revoke().await?);
    try_join_all(started).await?;
    for outcome in join_all(start(&world, &lanes, &remote)?).await {
        fails(outcome, ErrorKind::Closed);
    }
    Ok(())
}

async fn threads_get_right_results_and_hand_on_their_futures(worlds: &[World]) -> Result<()> {
    const THREADS: usize = LIMIT + 1;
    const ROUNDS: usize = 40;
    let (region, remote) = share_zeros::<u64>(worlds, THREADS + 1).await?;
    let work = async |own: usize| {
        let mut tickets = Vec::new();
        for round in 1..=ROUNDS as u64 {
            let (draw, put) = (remote.fetch_add(0, 1), remote.put_value(own, round));
            put.await?;
            assert_eq!(remote.get_value(own).await?, round);
            tickets.push(draw.await?);
        }
        Ok::<_, Error>((
            tickets,
            remote.fetch_add(0, 1),
            remote.put_notify(own, worlds[0].buf(1)?, 5),
        ))
    };
    let outcomes = std::thread::scope(|scope| {
        let threads = (1..=THREADS).map(|own| scope.spawn(move || block_on(work(own))));
        threads
            .collect::<Vec<_>>()
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect::<Vec<_>>()
    });
    let mut drawn = Vec::new();
    for outcome in outcomes {
        let (tickets, draw, put) = outcome?;
        drawn.extend(tickets.into_iter().chain([draw.await?]));
        put.await?;
    }
    worlds[1].notified_many(5, THREADS).await?;
    drawn.sort_unstable();
    assert!(drawn.into_iter().eq(0..(THREADS * (ROUNDS + 1)) as u64));
    assert_eq!(region.revoke().await?[1..], [0; THREADS]);
    Ok(())
}

async fn flush_covers_every_lane(worlds: &[World], lanes: &[Lane]) -> Result<()> {
    let (world, peer) = (&worlds[0], ends(worlds)?.0);
    for of_peer in [false, true] {
        let flush = || if of_peer { peer.flush() } else { world.flush() };
        let (region, remote) = share_zeros::<u64>(worlds, WORDS).await?;
        drop(start(world, lanes, &remote)?);
        flush().await?;
        assert_all_landed(&region.get_vec(0, WORDS).await?);
        region.revoke().await?;
        for remote in on_each(lanes, &remote)? {
            drop(remote.fetch_add(0, 1));
            drop(flush());
            blames(flush().await, ErrorKind::Revoked, 1);
            let mut batch = peer.batch();
            batch.put(&remote, 0, &[1])?;
            drop(batch);
            blames(flush().await, ErrorKind::Revoked, 1);
            flush().await?;
        }
    }
    Ok(())
}

async fn a_flush_reports_the_failure_of_the_first_operation_of_a_lane(
    worlds: Vec<World>,
) -> Result<()> {
    let ((_region, remote), (peer, _)) = (share_zeros::<u64>(&worlds, 1).await?, ends(&worlds)?);
    for remote in on_each(&lanes(&worlds[0])?, &remote)? {
        drop(remote.put_value(1, 7));
        fails(peer.flush().await, ErrorKind::OutOfBounds);
    }
    close(worlds).await
}

/// A batch of `QUEUE` operations fills a queue by itself, unless the memory is mapped.
async fn ready_covers_every_lane(worlds: &[World], lanes: &[Lane]) -> Result<()> {
    let ((region, remote), (peer, _)) = (share_zeros::<u64>(worlds, 1).await?, ends(worlds)?);
    for remote in on_each(lanes, &remote)? {
        let mut batch = peer.batch();
        (0..QUEUE).try_for_each(|_| batch.accumulate(&remote, 0, &[1], Reduction::SUM))?;
        let filling = batch.finish();
        peer.ready().await?;
        remote.fetch_add(0, 1).await?;
        filling.await?;
    }
    assert_eq!(region.load(0).await?, (LIMIT * (QUEUE + 1)) as u64);
    Ok(())
}

async fn revoke_and_deliver_wait_for_every_lane(worlds: &[World], lanes: &[Lane]) -> Result<()> {
    let (host, sender) = ends(worlds)?;
    let block = host.alloc::<u64>(WORDS).await?;
    drop(start(&worlds[0], lanes, &block)?);
    let delivery = block.deliver(1);
    assert_all_landed(&sender.recv::<u64>(1).await?);
    delivery.await?;

    let (region, remote) = share_zeros::<u8>(worlds, LIMIT * 100_000).await?;
    let mut puts = Vec::new();
    for (index, lane) in lanes.iter().enumerate() {
        puts.push(remote.on(lane)?.put(index * 100_000, patterned(&worlds[0], 100_000, index)?));
    }
    let mut memory = region.revoke().await?;
    let at_revoke = memory.to_vec();
    memory.fill(0);
    for (index, outcome) in join_all(puts).await.into_iter().enumerate() {
        match outcome {
            Ok(_) => assert_pattern(&at_revoke[index * 100_000..][..100_000], 100_000, index),
            failure => blames(failure, ErrorKind::Revoked, 1),
        }
    }
    assert!(is_zero(&memory));
    Ok(())
}

/// Rank 1 aborts, rank 2 is disconnected, and rank 3 disconnects. Each loss spares the next rank.
async fn a_loss_fails_what_waits_in_scalable_lanes(worlds: Vec<World>) -> Result<()> {
    let (world, lanes) = (&worlds[0], lanes(&worlds[0])?);
    for (rank, victim) in worlds.iter().enumerate().skip(1) {
        let (region, peer) = (victim.expose(victim.buf::<u64>(WORDS)?)?, world.peer(rank)?);
        let remote = peer.attach(region.token()).await?;
        try_join_all(start(world, &lanes, &remote)?).await?;
        assert_all_landed(&region.get_vec(0, WORDS).await?);
        let (racing, flush) = (start(world, &lanes, &remote)?, world.flush());
        match rank {
            1 => victim.clone().abort(),
            2 => peer.disconnect(),
            _ => victim.peer(0)?.disconnect(),
        }
        for failure in join_all(racing).await.into_iter().filter(Result::is_err) {
            blames(failure, ErrorKind::PeerLost, rank);
        }
        flush.await?;
        blames(peer.closed().await, ErrorKind::PeerLost, rank);
        for outcome in join_all(start(world, &lanes, &remote)?).await {
            blames(outcome, ErrorKind::PeerLost, rank);
        }
        blames(peer.ready().await, ErrorKind::PeerLost, rank);
        assert_eq!(region.revoke().await?.len(), WORDS);
    }
    Ok(())
}

async fn a_loss_fails_what_waits_in_dedicated_lanes(worlds: Vec<World>) -> Result<()> {
    a_loss_fails_what_waits_in_scalable_lanes(worlds).await
}

/// Uses every lane on the other rank of two.
async fn converse(world: World) -> Result<()> {
    let (peer, lanes) = (world.peer(1 - world.rank())?, lanes(&world)?);
    assert_eq!(world.endpoint().resources().lanes(), LIMIT);
    let region = world.expose(world.buf::<u64>(WORDS)?)?;
    peer.send_value(0, region.token()).await?;
    let remote = peer.attach::<u64>(peer.recv_value(0).await?).await?;
    drop(start(&world, &lanes, &remote)?);
    world.flush().await?;
    world.barrier().await?;
    assert_all_landed(&region.revoke().await?);
    world.close().await
}

#[test]
fn a_kill_at_any_point_fails_what_waits_in_lanes() {
    for seed in seeds(2) {
        let policy = [LanePolicy::Scalable, LanePolicy::Dedicated][seed as usize % 2];
        let survives = |&posts: &u64| {
            watch(format!("seed {seed}, killed after {posts} posts"), async move || {
                let simulation = Simulation::new(seed).kill(1, posts);
                let worlds = with(World::builder(), policy).simulated(2, simulation)?;
                Ok(victim_finishes(&worlds, converse).await)
            })
        };
        assert!((0..400).find(survives).is_some_and(|posts| posts > 10));
    }
}
