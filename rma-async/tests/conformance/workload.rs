//! A seeded random program on the simulator, with cancellations and kills, checked against a model.
//!
//! The program is a list of steps that every rank knows. Each rank plays its own part of each step in
//! turn, so what it must observe follows from the list alone.

use std::cell::RefCell;

use futures::future::join_all;
use rma_async::Simulation;

use crate::harness::{seeds, watch};
use crate::support::*;

/// Each origin has this many bytes of every rank's region to itself.
const LANE: usize = 120_000;
const STEPS: usize = 60;

#[derive(Clone, Copy)]
enum Action {
    Put,
    Get,
    Add,
    Send,
    Deliver,
    Revoke,
    Barrier,
}

struct Step {
    action: Action,
    from: usize,
    to: usize,
    offset: usize,
    len: usize,
    /// How often a future is polled before it is dropped.
    polls: usize,
}

impl Step {
    fn random(random: &mut Random, ranks: usize) -> Self {
        use Action::*;
        let action = [Put, Put, Get, Add, Send, Send, Deliver, Revoke, Barrier][random.below(9)];
        let longest = [2, 100, 9000, LANE][random.below(4)];
        let len = random.below(longest);
        let [from, to, offset, polls] = [ranks, ranks, LANE - len, 4].map(|n| random.below(n));
        Self { action, from, to, offset, len, polls }
    }
}

/// One rank's way to a peer, and what it expects to find there.
struct Target {
    peer: Peer,
    lane: Remote<u8>,
    model: Vec<u8>,
    counter: Remote<u64>,
}

async fn originate(world: &World, target: &mut Target, step: &Step, salt: usize) -> Result<()> {
    let (Target { peer, lane, model, counter }, &Step { offset, len, polls, .. }) = (target, step);
    let data = patterned(world, len, salt)?;
    match step.action {
        Action::Put => {
            model[offset..][..len].copy_from_slice(&data);
            poll_times(&mut lane.put_notify(offset, data, 0), polls).await.transpose()?;
            peer.flush().await?;
        }
        Action::Get => assert!(*lane.get(offset, data).await? == model[offset..][..len]),
        Action::Add => _ = poll_times(&mut counter.fetch_add(0, 1), polls).await.transpose()?,
        Action::Send => _ = poll_times(&mut peer.send(1, data), polls).await.transpose()?,
        Action::Deliver => {
            poll_times(&mut peer.alloc::<u8>(len * 9), polls).await.transpose()?;
            let block = peer.alloc(len).await?;
            assert!(is_zero(&block.get_vec(0, len).await?));
            drop(block.put(0, data));
            poll_times(&mut block.deliver(1), polls).await.transpose()?;
        }
        Action::Revoke => {
            let region = world.expose(data)?;
            peer.send_value(2, region.grant(peer)?).await?;
            poll_times(&mut world.peer(world.rank())?.notified(9), polls).await.transpose()?;
            assert_pattern(&region.revoke().await?, len, salt);
        }
        Action::Barrier => {}
    }
    Ok(())
}

async fn answer(world: &World, peer: &Peer, step: &Step, salt: usize) -> Result<()> {
    let &Step { len, polls, .. } = step;
    match step.action {
        Action::Put => {
            if poll_times(&mut peer.notified(0), polls).await.transpose()?.is_none() {
                peer.notified(0).await?;
            }
        }
        Action::Send | Action::Deliver => {
            let early = poll_times(&mut peer.recv_into(1, world.buf(len + 1)?), polls).await;
            match early {
                Some(message) => assert_pattern(&message?, len, salt),
                None => assert_pattern(&peer.recv(1).await?, len, salt),
            }
        }
        Action::Revoke => {
            let token = peer.recv_value(2).await?;
            match async { peer.attach(token).await?.get_vec(0, len).await }.await {
                Ok(bytes) => assert_pattern(&bytes, len, salt),
                Err(error) if error.kind() == ErrorKind::Revoked => {}
                Err(error) => return Err(error),
            }
        }
        Action::Get | Action::Add | Action::Barrier => {}
    }
    Ok(())
}

/// Which rank finished which step, in the order in which they did.
type Trace = Vec<(usize, usize)>;

async fn play(world: &World, steps: &[Step], trace: &RefCell<Trace>) -> Result<()> {
    let (rank, ranks) = (world.rank(), world.size());
    let lanes = world.expose(world.buf::<u8>(ranks * LANE)?)?;
    let counter = world.expose(world.buf::<u64>(1)?)?;
    // A failure leaves the regions exposed, so that peers see the loss and not a revocation.
    let outcome = async {
        let peers = (0..ranks).map(|rank| world.peer(rank)).collect::<Result<Vec<_>>>()?;
        for peer in &peers {
            peer.send_value(3, lanes.token()).await?;
            peer.send_value(3, counter.token()).await?;
        }
        let mut targets = Vec::new();
        for peer in peers {
            let lane = peer.attach(peer.recv_value(3).await?).await?.slice(rank * LANE..)?;
            let counter = peer.attach(peer.recv_value(3).await?).await?;
            targets.push(Target { peer, lane, model: vec![0; LANE], counter });
        }
        for (salt, step) in steps.iter().enumerate() {
            if step.from == rank {
                originate(world, &mut targets[step.to], step, salt).await?;
            }
            if step.to == rank {
                answer(world, &targets[step.from].peer, step, salt).await?;
            }
            if matches!(step.action, Action::Barrier) {
                world.barrier().await?;
            }
            trace.borrow_mut().push((rank, salt));
        }
        for target in &targets {
            assert!(target.lane.get_vec(0, LANE).await? == target.model);
        }
        Ok(())
    };
    let outcome: Result<()> = outcome.await;
    outcome.and(world.clone().close().await)?;
    let adds = steps.iter().filter(|step| matches!(step.action, Action::Add) && step.to == rank);
    assert_eq!(*counter.revoke().await?, [adds.count() as u64]);
    Ok(())
}

async fn play_all(worlds: &[World], steps: &[Step]) -> (Trace, Vec<Error>) {
    let trace = RefCell::default();
    let outcomes = join_all(worlds.iter().map(|world| play(world, steps, &trace))).await;
    (trace.into_inner(), outcomes.into_iter().filter_map(Result::err).collect())
}

promises! {
    a_mixture_of_all_operations_matches_its_model([2, 5]);
}

async fn a_mixture_of_all_operations_matches_its_model(worlds: Vec<World>) -> Result<()> {
    let mut random = Random(worlds.len() as u64);
    let steps: Vec<_> = (0..STEPS).map(|_| Step::random(&mut random, worlds.len())).collect();
    play_all(&worlds, &steps).await.1.into_iter().try_for_each(Err)
}

fn run(seed: u64) -> Trace {
    watch(format!("seed {seed}"), async move || {
        let mut random = Random(seed);
        let ranks = 1 + random.below(6);
        let steps: Vec<_> = (0..STEPS).map(|_| Step::random(&mut random, ranks)).collect();
        let mut simulation = Simulation::new(seed).mapped(random.below(2) == 0);
        let victim = (random.below(3) == 0).then(|| random.below(ranks));
        if let Some(victim) = victim {
            simulation = simulation.kill(victim, random.below(150) as u64);
        }
        let builder = World::builder().offload_threshold([1, 70_000, MIB][random.below(3)]);
        let worlds =
            builder.eager_limit([24, EAGER][random.below(2)]).simulated(ranks, simulation)?;
        let (trace, errors) = play_all(&worlds, &steps).await;
        match victim {
            None => {
                errors.into_iter().try_for_each(Err)?;
                until(&worlds, || worlds.iter().all(|world| used(world) == 0)).await;
            }
            // Survivors give up and close, which others may hear of first.
            Some(_) => errors.iter().for_each(|error| {
                assert!(matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Closed), "{error}");
            }),
        }
        Ok(trace)
    })
}

#[test]
fn a_random_workload_matches_its_model() {
    seeds(100).for_each(|seed| drop(run(seed)));
}

#[test]
fn a_seed_replays_the_same_schedule() {
    let traces: Vec<_> = (0..12).map(run).collect();
    assert_eq!(traces, (0..12).map(run).collect::<Vec<_>>());
    assert!(traces.iter().any(|trace| *trace != traces[0]));
}
