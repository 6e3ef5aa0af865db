//! A strided put and an accumulate, from rank 0 to rank 1.

use rma_async::{Buf, Layout, Reduction, Remote, World};

use super::one_sided::time_origin;
use super::{Figure, exchange, take};
use crate::Result;
use crate::stamp::{self, ensure};
use crate::timing::Steps;

const BLOCKS: usize = 1024;

struct Strided {
    target: Remote<u8>,
    layout: Layout<u8>,
    buffer: Option<Buf<u8>>,
    count: u64,
}

impl Steps for Strided {
    async fn run(&mut self, steps: u64) -> Result<()> {
        let mut buffer = take(&mut self.buffer)?;
        for _ in 0..steps {
            self.count += 1;
            stamp::write(&mut buffer, self.count);
            buffer = self.target.select(&self.layout).put(0, buffer).await?;
        }
        self.buffer = Some(buffer);
        Ok(())
    }
}

pub async fn put_strided(world: &World, size: usize) -> Result<Figure> {
    let (ours, target) = exchange(world, world.buf(size.saturating_mul(2 * BLOCKS))?).await?;
    let layout = Layout::strided(size, &[(BLOCKS, 2 * size)])?;
    let buffer = Some(stamp::buffer(world, BLOCKS * size, 0)?);
    let (figure, steps, _) =
        time_origin(world, Strided { target, layout, buffer, count: 0 }).await?;
    if world.rank() == 1 {
        let all = ours.revoke().await?;
        let halves = |first| all.chunks(size.max(1)).skip(first).step_by(2).flatten().copied();
        ensure(halves(1).all(|byte| byte == 0), "a gap was written")?;
        stamp::check(world, &halves(0).collect::<Vec<_>>(), steps)?;
    }
    Ok(figure)
}

struct Accumulate {
    target: Remote<f64>,
    buffer: Option<Buf<f64>>,
}

impl Steps for Accumulate {
    async fn run(&mut self, steps: u64) -> Result<()> {
        let mut buffer = take(&mut self.buffer)?;
        for _ in 0..steps {
            buffer = self.target.accumulate(0, buffer, Reduction::SUM).await?;
        }
        self.buffer = Some(buffer);
        Ok(())
    }
}

pub async fn accumulate(world: &World, size: usize) -> Result<Figure> {
    let addend = |index: usize| (index % 7 + 1) as f64;
    let (ours, target) = exchange(world, world.buf(size / 8)?).await?;
    let mut buffer = world.buf(size / 8)?;
    buffer.iter_mut().enumerate().for_each(|(index, element)| *element = addend(index));
    let (figure, steps, _) =
        time_origin(world, Accumulate { target, buffer: Some(buffer) }).await?;
    if world.rank() == 1 {
        let sums = ours.revoke().await?;
        let is_right = |(index, &sum): (usize, &f64)| sum == addend(index) * steps as f64;
        ensure(sums.iter().enumerate().all(is_right), "a sum is wrong")?;
    }
    Ok(figure)
}
