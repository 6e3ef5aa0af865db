//! How operations are timed. The MPI side of the comparison does the same.

use std::hint::black_box;
use std::time::Instant;

use rma_async::World;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::figure::Figure;
use crate::{Result, singly};

pub const ROUNDS: usize = 9;
pub const ROUND_SECONDS: f64 = 0.03;

/// A loop that can be run for any number of steps.
pub trait Steps: Send {
    fn run(&mut self, steps: u64) -> impl Future<Output = Result<()>> + Send;
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Gives both ranks the value that rank 0 has.
pub async fn agree(world: &World, value: f64) -> Result<f64> {
    Ok(world.broadcast_value(0, value).await?)
}

async fn round(world: &World, kernel: &mut impl Steps, steps: u64) -> Result<f64> {
    world.barrier().await?;
    let start = Instant::now();
    kernel.run(steps).await?;
    let seconds = start.elapsed().as_secs_f64();
    world.barrier().await?;
    agree(world, seconds).await
}

/// The median time of a step, and the number of steps that were run in all.
pub async fn ns_per_step(world: &World, kernel: &mut impl Steps) -> Result<(Figure, u64)> {
    round(world, kernel, 1).await?; // connects, and faults pages in
    let (mut steps, mut total) = (1, 1);
    let mut times = Vec::new();
    while times.len() < ROUNDS {
        let seconds = round(world, kernel, steps).await?;
        total += steps;
        if seconds < ROUND_SECONDS {
            steps *= 2;
            times.clear();
        } else {
            times.push(seconds);
        }
    }
    let mut figure = Figure::ns(median(times) / steps as f64 * 1e9);
    if singly::is_wanted() {
        let (percentiles, steps) = singly::time(world, kernel, figure.value).await?;
        (figure.percentiles, total) = (Some(percentiles), total + steps);
    }
    Ok((figure, total))
}

/// A fixed amount of arithmetic, so that time taken from this core shows as a longer run.
#[inline(never)]
pub fn compute(steps: u64) {
    let mut x = 1.0f64;
    for _ in 0..steps {
        x = black_box(x * 1.000_000_1 + 1e-9);
    }
}

pub fn time_compute(steps: u64) -> f64 {
    let start = Instant::now();
    compute(steps);
    start.elapsed().as_secs_f64()
}

/// The steps that `compute` needs to take `seconds`.
pub fn steps_for(seconds: f64) -> u64 {
    let best = (0..5).map(|_| time_compute(1_000_000)).fold(f64::INFINITY, f64::min);
    (seconds / best * 1e6) as u64
}

/// Pins this thread, as MPI's launcher pins its ranks. The progress thread is running already, and stays free.
pub fn pin(rank: usize) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let mut one = CpuSet::new();
    one.set(cpus[rank % cpus.len()]);
    Ok(sched_setaffinity(None, &one)?)
}
