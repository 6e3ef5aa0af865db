//! The [random program](crate::model) on every transport, and on the simulator with kills.

use std::cell::RefCell;

use futures::future::join_all;
use rma_async::Simulation;

use crate::harness::{seeds, watch};
use crate::model::{Cast, Program, assert_follows_a_death, play};
use crate::support::*;

const STEPS: usize = 60;

/// Which rank finished which step, in the order in which they did.
type Trace = Vec<(usize, usize)>;

async fn play_all(worlds: &[World], program: &Program) -> (Trace, Vec<Error>) {
    let trace = RefCell::new(Vec::new());
    let part = |world: &World| {
        let (rank, trace) = (world.rank(), &trace);
        play(Cast::World(world.clone()), program, move |step| trace.borrow_mut().push((rank, step)))
    };
    let outcomes = join_all(worlds.iter().map(part)).await;
    (trace.into_inner(), outcomes.into_iter().filter_map(Result::err).collect())
}

promises! {
    a_mixture_of_all_operations_matches_its_model([2, 5]);
}

async fn a_mixture_of_all_operations_matches_its_model(worlds: Vec<World>) -> Result<()> {
    let program = Program::for_world(&mut Random(worlds.len() as u64), worlds.len(), 4 * STEPS);
    play_all(&worlds, &program).await.1.into_iter().try_for_each(Err)
}

fn run(seed: u64) -> Trace {
    watch(format!("CONFORMANCE_SEEDS={seed}..{}", seed + 1), async move || {
        let mut random = Random(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let ranks = 1 + random.below(5);
        let program = Program::for_world(&mut random, ranks, STEPS);
        let mut simulation =
            Simulation::new(seed).mapped(random.below(2) == 0).frames_only(seed.is_multiple_of(3));
        let victim = (random.below(3) == 0).then(|| random.below(ranks));
        if let Some(victim) = victim {
            simulation = simulation.kill(victim, random.below(150) as u64);
        }
        let builder = World::builder().offload_threshold([1, 5000, MIB][random.below(3)]);
        let worlds = builder
            .eager_limit([24, EAGER, EAGER_LIMITS[1]][random.below(3)])
            .simulated(ranks, simulation)?;
        let (trace, errors) = play_all(&worlds, &program).await;
        match victim {
            None => {
                errors.into_iter().try_for_each(Err)?;
                until(&worlds, || worlds.iter().all(|world| used(world) == 0)).await;
            }
            Some(_) => errors.iter().for_each(assert_follows_a_death),
        }
        Ok(trace)
    })
}

#[test]
fn a_random_workload_matches_its_model() {
    seeds(300).for_each(|seed| drop(run(seed)));
}

#[test]
fn a_seed_replays_the_same_schedule() {
    let traces: Vec<_> = (0..12).map(run).collect();
    assert_eq!(traces, (0..12).map(run).collect::<Vec<_>>());
    assert!(traces.iter().any(|trace| *trace != traces[0]));
}
