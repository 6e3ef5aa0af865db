//! Rank 0 starts a transfer, computes without yielding, and then awaits it.

use std::time::Instant;

use rma_async::{Buf, Peer, Remote, World};

use super::{DATA, Figure, exchange, take};
use crate::Result;
use crate::stamp::{self, ensure};
use crate::timing::{compute, median, steps_for, time_compute};

const REPEATS: usize = 31;

struct Overlap {
    world: World,
    peer: Peer,
    /// Where to put. Without it, rank 0 receives.
    target: Option<Remote<u8>>,
    buffer: Option<Buf<u8>>,
    count: u64,
}

impl Overlap {
    /// The median time of a transfer with `steps` of computation between its start and its await.
    async fn time(&mut self, steps: u64) -> Result<f64> {
        let (mut buffer, mut times) = (take(&mut self.buffer)?, Vec::new());
        for _ in 0..REPEATS {
            self.count += 1;
            let receives = self.world.rank() == 0 && self.target.is_none();
            stamp::write(&mut buffer, if receives { 0 } else { self.count });
            self.world.barrier().await?;
            let start = Instant::now();
            buffer = match (self.world.rank(), &self.target) {
                (0, Some(target)) => {
                    let put = target.put(0, buffer);
                    compute(steps);
                    put.await?
                }
                (0, None) => {
                    let receive = self.peer.recv_into(DATA, buffer);
                    compute(steps);
                    receive.await?.into_buffer()
                }
                (_, Some(_)) => buffer,
                (_, None) => self.peer.send(DATA, buffer).await?,
            };
            times.push(start.elapsed().as_secs_f64());
            ensure(
                stamp::read(&buffer) == stamp::expected(buffer.len(), self.count),
                "a stamp is wrong",
            )?;
        }
        self.buffer = Some(buffer);
        Ok(median(times))
    }

    async fn measure(&mut self) -> Result<Figure> {
        let transfer = self.time(0).await?;
        // Rank 1 goes on to the next barrier, and sleeps there.
        let steps = if self.world.rank() == 0 { steps_for(3.0 * transfer) } else { 0 };
        let alone = median((0..REPEATS).map(|_| time_compute(steps)).collect());
        let hidden = 1.0 - (self.time(steps).await? - alone) / transfer;
        self.world.barrier().await?;
        Ok(Figure {
            transfer_ns: Some(transfer * 1e9),
            ..Figure::percent(100.0 * hidden.clamp(0.0, 1.0))
        })
    }
}

fn kernel(world: &World, target: Option<Remote<u8>>, buffer: Buf<u8>) -> Result<Overlap> {
    Ok(Overlap {
        world: world.clone(),
        peer: world.peer(1 - world.rank())?,
        target,
        buffer: Some(buffer),
        count: 0,
    })
}

pub async fn put(world: &World, size: usize) -> Result<Figure> {
    let (ours, target) = exchange(world, world.buf(size)?).await?;
    let mut kernel = kernel(world, Some(target), stamp::buffer(world, size, 0)?)?;
    let figure = kernel.measure().await?;
    if world.rank() == 1 {
        stamp::check(world, &ours.revoke().await?, kernel.count)?;
    }
    Ok(figure)
}

pub async fn recv(world: &World, size: usize) -> Result<Figure> {
    let buffer = if world.rank() == 0 { world.buf(size)? } else { stamp::buffer(world, size, 0)? };
    let mut kernel = kernel(world, None, buffer)?;
    let figure = kernel.measure().await?;
    stamp::check(world, &take(&mut kernel.buffer)?, kernel.count)?;
    Ok(figure)
}
