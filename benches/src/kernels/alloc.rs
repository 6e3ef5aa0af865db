//! Rank 0 allocates in the memory of rank 1, which awaits a barrier.

use std::time::Instant;

use rma_async::{Peer, World};

use super::Figure;
use super::one_sided::time_origin;
use crate::Result;
use crate::stamp::ensure;
use crate::timing::{Steps, median};

struct Alloc {
    peer: Peer,
    size: usize,
    bytes: u64,
}

impl Steps for Alloc {
    async fn run(&mut self, steps: u64) -> Result<()> {
        for _ in 0..steps {
            self.bytes += self.peer.alloc::<u8>(self.size).await?.len() as u64;
        }
        Ok(())
    }
}

pub async fn warm(world: &World, size: usize) -> Result<Figure> {
    let (figure, steps, kernel) =
        time_origin(world, Alloc { peer: world.peer(1)?, size, bytes: 0 }).await?;
    if let Some(kernel) = kernel {
        ensure(kernel.bytes == steps * size as u64, "a box had the wrong size")?;
        // The second box reuses the memory of the first.
        for _ in 0..2 {
            let theirs = kernel.peer.alloc::<u8>(size).await?;
            ensure(theirs.get_vec(0, size).await? == vec![0; size], "a box was not zeroed")?;
            theirs.put_slice(0, &vec![1; size]).await?;
        }
    }
    Ok(figure)
}

/// Times the allocations that need a new lease, by filling each lease before the next.
pub async fn cold(world: &World, size: usize) -> Result<Figure> {
    const LEASE: usize = 1 << 20;
    world.barrier().await?;
    let (peer, mut kept, mut times) = (world.peer(1)?, Vec::new(), vec![]);
    for _ in 0..if world.rank() == 0 { 31 } else { 0 } {
        let start = Instant::now();
        kept.push(peer.alloc::<u8>(size).await?);
        times.push(start.elapsed().as_secs_f64() * 1e9);
        let rest = LEASE.saturating_sub(size.max(1).next_multiple_of(64));
        if rest > 0 {
            kept.push(peer.alloc::<u8>(rest).await?);
        }
    }
    world.barrier().await?;
    if world.rank() == 1 {
        ensure(
            world.endpoint().stats().heap_used() >= 31 * LEASE,
            "an allocation did not need a lease",
        )?;
        times.push(0.0);
    }
    world.barrier().await?;
    Ok(Figure::ns(median(times)))
}
