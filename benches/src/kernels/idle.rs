//! What waiting costs.

use std::time::{Duration, Instant};

use rma_async::World;
use rustix::time::{ClockId, clock_gettime};

use super::{DATA, Figure};
use crate::{Result, stamp};

/// The CPU time of all this process's threads.
pub(super) fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

pub async fn cpu(world: &World, size: usize) -> Result<Figure> {
    let peer = world.peer(1 - world.rank())?;
    let mut buffer = stamp::buffer(world, size, world.rank() as u64)?;
    world.barrier().await?;
    let (start, cpu) = (Instant::now(), cpu_seconds());
    if world.rank() == 0 {
        buffer = peer.recv_into(DATA, buffer).await?.into_buffer();
    } else {
        tokio::time::sleep(Duration::from_secs(1)).await;
        buffer = peer.send(DATA, buffer).await?;
    }
    let share = (cpu_seconds() - cpu) / start.elapsed().as_secs_f64();
    stamp::check(world, &buffer, 1)?;
    Ok(Figure::percent(100.0 * share))
}
