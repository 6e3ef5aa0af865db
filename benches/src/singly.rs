//! Times steps one by one, for percentiles. This follows the rounds, and leaves their figure alone.
//!
//! Reading the clock takes longer than a small put. So one reading ends a step and starts the next,
//! and what a reading costs is measured and taken off.

use std::time::Instant;

use rma_async::World;

use crate::Result;
use crate::figure::Percentiles;
use crate::timing::{Steps, median};

const TOTAL_NS: f64 = 0.3e9;
const FEWEST: usize = 200;
const MOST: usize = 200_000;

tokio::task_local! {
    /// Whether the kernel that this task runs is to report percentiles.
    pub static IS_WANTED: bool;
}

pub fn is_wanted() -> bool {
    IS_WANTED.try_get().unwrap_or(false)
}

/// The mean over many readings, since the clock may tick only every 10 ns.
pub fn clock_ns() -> f64 {
    const READINGS: u32 = 1000;
    let mean = |_| {
        let start = Instant::now();
        let end = (0..READINGS).fold(start, |_, _| Instant::now());
        (end - start).as_secs_f64() * 1e9 / f64::from(READINGS)
    };
    median((0..9).map(mean).collect())
}

/// Gives the percentiles, and the steps that were run. Both ranks must pass the same `step_ns`.
pub async fn time(
    world: &World,
    kernel: &mut impl Steps,
    step_ns: f64,
) -> Result<(Percentiles, u64)> {
    let steps = ((TOTAL_NS / step_ns) as usize).clamp(FEWEST, MOST);
    // Filled now, so that no step takes a page fault.
    let mut readings = vec![Instant::now(); steps + 1];
    world.barrier().await?;
    readings[0] = Instant::now();
    for reading in &mut readings[1..] {
        kernel.run(1).await?;
        *reading = Instant::now();
    }
    world.barrier().await?;
    let times = readings.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e9);
    Ok((Percentiles::new(times.collect(), clock_ns()), steps as u64))
}
