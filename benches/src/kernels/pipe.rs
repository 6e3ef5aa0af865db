//! Rank 0 streams messages through a pipe with room for 64, and rank 1 copies each out.

use rma_async::{Buf, PipeReader, PipeWriter, World};

use super::Figure;
use crate::Result;
use crate::stamp::{self, ensure};
use crate::timing::{Steps, ns_per_step};

const DEPTH: usize = 64;
const NAME: &str = "stream";

struct Writing {
    pipe: PipeWriter<u8>,
    message: Buf<u8>,
    count: u64,
}

impl Steps for Writing {
    async fn run(&mut self, steps: u64) -> Result<()> {
        for _ in 0..steps {
            self.count += 1;
            stamp::write(&mut self.message, self.count);
            self.pipe.send(&self.message).await?;
        }
        Ok(self.pipe.flush().await?)
    }
}

struct Reading {
    pipe: PipeReader<u8>,
    copy: Buf<u8>,
    sum: u64,
}

impl Steps for Reading {
    async fn run(&mut self, steps: u64) -> Result<()> {
        for _ in 0..steps {
            self.copy.copy_from_slice(&self.pipe.recv().await?.ok_or("the pipe ended early")?);
            self.sum = self.sum.wrapping_add(stamp::read(&self.copy));
        }
        Ok(())
    }
}

pub async fn rate(world: &World, size: usize) -> Result<Figure> {
    let peer = world.peer(1 - world.rank())?;
    if world.rank() == 0 {
        let (pipe, message) = (peer.pipe_writer(NAME).await?, stamp::buffer(world, size, 0)?);
        return Ok(ns_per_step(world, &mut Writing { pipe, message, count: 0 }).await?.0);
    }
    let capacity =
        size.max(1).checked_next_multiple_of(64).and_then(|room| room.checked_mul(DEPTH));
    let pipe = peer.pipe_reader(NAME, capacity.unwrap_or(usize::MAX))?;
    let mut kernel = Reading { pipe, copy: world.buf(size)?, sum: 0 };
    let (figure, steps) = ns_per_step(world, &mut kernel).await?;
    let sent = (1..=steps).map(|step| stamp::expected(size, step));
    ensure(kernel.sum == sent.fold(0, u64::wrapping_add), "a message had the wrong stamp")?;
    stamp::check(world, &kernel.copy, steps)?;
    Ok(figure)
}
