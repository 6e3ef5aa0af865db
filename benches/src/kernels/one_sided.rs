//! Rank 0 operates on the memory of rank 1, which awaits a barrier.

use rma_async::{Buf, Remote, World};

use super::{Figure, exchange, take};
use crate::Result;
use crate::stamp::{self, ensure};
use crate::timing::{Steps, ns_per_step};

/// Runs on rank 0 alone.
struct Origin<K>(Option<K>);

impl<K: Steps> Steps for Origin<K> {
    async fn run(&mut self, steps: u64) -> Result<()> {
        match &mut self.0 {
            Some(kernel) => kernel.run(steps).await,
            None => Ok(()),
        }
    }
}

/// The time of a step, the steps run, and on rank 0 the kernel as they left it.
pub(super) async fn time_origin<K: Steps>(
    world: &World,
    kernel: K,
) -> Result<(Figure, u64, Option<K>)> {
    let mut origin = Origin(Some(kernel).filter(|_| world.rank() == 0));
    let (figure, steps) = ns_per_step(world, &mut origin).await?;
    Ok((figure, steps, origin.0))
}

struct Put {
    target: Remote<u8>,
    buffer: Option<Buf<u8>>,
    count: u64,
}

impl Steps for Put {
    async fn run(&mut self, steps: u64) -> Result<()> {
        let mut buffer = take(&mut self.buffer)?;
        for _ in 0..steps {
            self.count += 1;
            stamp::write(&mut buffer, self.count);
            buffer = self.target.put(0, buffer).await?;
        }
        self.buffer = Some(buffer);
        Ok(())
    }
}

pub async fn put(world: &World, size: usize) -> Result<Figure> {
    let (ours, target) = exchange(world, world.buf(size)?).await?;
    let buffer = Some(stamp::buffer(world, size, 0)?);
    let (figure, steps, _) = time_origin(world, Put { target, buffer, count: 0 }).await?;
    if world.rank() == 1 {
        stamp::check(world, &ours.revoke().await?, steps)?;
    }
    Ok(figure)
}

struct Get {
    source: Remote<u8>,
    buffer: Option<Buf<u8>>,
    sum: u64,
}

impl Steps for Get {
    async fn run(&mut self, steps: u64) -> Result<()> {
        let mut buffer = take(&mut self.buffer)?;
        for _ in 0..steps {
            stamp::write(&mut buffer, 0);
            buffer = self.source.get(0, buffer).await?;
            self.sum = self.sum.wrapping_add(stamp::read(&buffer));
        }
        self.buffer = Some(buffer);
        Ok(())
    }
}

pub async fn get(world: &World, size: usize) -> Result<Figure> {
    const STAMP: u64 = 0x0123_4567_89ab_cdef;
    let (_ours, source) = exchange(world, stamp::buffer(world, size, STAMP)?).await?;
    let (figure, steps, kernel) =
        time_origin(world, Get { source, buffer: Some(world.buf(size)?), sum: 0 }).await?;
    if let Some(mut kernel) = kernel {
        ensure(
            kernel.sum == stamp::expected(size, STAMP).wrapping_mul(steps),
            "a get missed its stamp",
        )?;
        stamp::check(world, &take(&mut kernel.buffer)?, STAMP)?;
    }
    Ok(figure)
}

struct FetchAdd {
    counter: Remote<u64>,
    sum: u64,
}

impl Steps for FetchAdd {
    async fn run(&mut self, steps: u64) -> Result<()> {
        for _ in 0..steps {
            self.sum += self.counter.fetch_add(0, 1).await?;
        }
        Ok(())
    }
}

pub async fn fetch_add(world: &World) -> Result<Figure> {
    let (ours, counter) = exchange(world, world.buf(1)?).await?;
    let (figure, steps, kernel) = time_origin(world, FetchAdd { counter, sum: 0 }).await?;
    match kernel {
        Some(kernel) => {
            ensure(kernel.sum == steps * (steps - 1) / 2, "the old values do not add up")?
        }
        None => ensure(ours.revoke().await?[0] == steps, "the counter is wrong")?,
    }
    Ok(figure)
}
