//! Rank 0 starts 64 transfers to distinct addresses, with a call for each, and awaits them together.

use rma_async::{Batch, Buf, Remote, Reply, Transfer, World};

use super::one_sided::time_origin;
use super::{Figure, exchange, take};
use crate::Result;
use crate::stamp::{self, ensure};
use crate::timing::Steps;

pub const DEPTH: usize = 64;
/// Up to this size the transfers go in a batch, which copies them.
const BATCHED: usize = 1024;
const STAMP: u64 = 0x0123_4567_89ab_cdef;

/// `DEPTH` buffers, and the futures that have them meanwhile.
pub struct Flight {
    buffers: Vec<Buf<u8>>,
    transfers: Vec<Transfer<Buf<u8>>>,
}

impl Flight {
    pub fn new(world: &World, size: usize) -> Result<Self> {
        let buffers = (0..DEPTH).map(|_| stamp::buffer(world, size, 0)).collect::<Result<_>>()?;
        Ok(Self { buffers, transfers: Vec::with_capacity(DEPTH) })
    }

    async fn fly(
        &mut self,
        mut start: impl FnMut(usize, Buf<u8>) -> Transfer<Buf<u8>>,
    ) -> Result<()> {
        let started = self.buffers.drain(..).enumerate().map(|(slot, buffer)| start(slot, buffer));
        self.transfers.extend(started);
        for transfer in self.transfers.drain(..) {
            self.buffers.push(transfer.await?);
        }
        Ok(())
    }

    /// Stamps the slots with the numbers after `count`.
    pub async fn put(&mut self, target: &Remote<u8>, count: u64) -> Result<()> {
        self.fly(|slot, mut buffer| {
            stamp::write(&mut buffer, count + 1 + slot as u64);
            target.put(slot * buffer.len(), buffer)
        })
        .await
    }
}

/// Checks what `count` puts have left in `DEPTH` slots.
pub fn check_slots(world: &World, slots: &[u8], count: u64) -> Result<()> {
    let size = slots.len() / DEPTH;
    (0..DEPTH).try_for_each(|slot| {
        stamp::check(world, &slots[slot * size..][..size], count + 1 + slot as u64 - DEPTH as u64)
    })
}

fn slots(world: &World, size: usize) -> Result<Buf<u8>> {
    Ok(world.buf(size.saturating_mul(DEPTH))?)
}

fn per_transfer(figure: Figure) -> Figure {
    Figure::ns(figure.value / DEPTH as f64)
}

struct Puts {
    target: Remote<u8>,
    flight: Flight,
    batch: Option<Batch>,
    count: u64,
}

impl Steps for Puts {
    async fn run(&mut self, steps: u64) -> Result<()> {
        for _ in 0..steps {
            if let Some(mut batch) = self.batch.take() {
                for (slot, buffer) in self.flight.buffers.iter_mut().enumerate() {
                    stamp::write(buffer, self.count + 1 + slot as u64);
                    batch.put(&self.target, slot * buffer.len(), buffer)?;
                }
                self.batch = Some(batch.finish().await?.into_batch());
            } else {
                self.flight.put(&self.target, self.count).await?;
            }
            self.count += DEPTH as u64;
        }
        Ok(())
    }
}

pub async fn put(world: &World, size: usize, may_batch: bool) -> Result<Figure> {
    let (ours, target) = exchange(world, slots(world, size)?).await?;
    let batch = Some(world.peer(target.rank())?.batch()).filter(|_| may_batch && size <= BATCHED);
    let kernel = Puts { target, flight: Flight::new(world, size)?, batch, count: 0 };
    let (figure, steps, _) = time_origin(world, kernel).await?;
    if world.rank() == 1 {
        check_slots(world, &ours.revoke().await?, steps * DEPTH as u64)?;
    }
    Ok(per_transfer(figure))
}

struct Gets {
    source: Remote<u8>,
    size: usize,
    flight: Flight,
    batch: Option<Batch>,
    claims: Vec<Reply<[u8]>>,
    sum: u64,
}

impl Steps for Gets {
    async fn run(&mut self, steps: u64) -> Result<()> {
        for _ in 0..steps {
            if self.size <= BATCHED {
                let mut batch = take(&mut self.batch)?;
                for slot in 0..DEPTH {
                    self.claims.push(batch.get(&self.source, slot * self.size, self.size)?);
                }
                let replies = batch.finish().await?;
                for (claim, buffer) in self.claims.drain(..).zip(&mut self.flight.buffers) {
                    replies.read(claim, buffer)?;
                }
                self.batch = Some(replies.into_batch());
            } else {
                self.flight.fly(|slot, buffer| self.source.get(slot * self.size, buffer)).await?;
            }
            for buffer in &mut self.flight.buffers {
                self.sum = self.sum.wrapping_add(stamp::read(buffer));
                stamp::write(buffer, 0);
            }
        }
        Ok(())
    }
}

pub async fn get(world: &World, size: usize) -> Result<Figure> {
    let mut stamped = slots(world, size)?;
    (0..DEPTH)
        .for_each(|slot| stamp::write(&mut stamped[slot * size..][..size], STAMP + slot as u64));
    let (_ours, source) = exchange(world, stamped).await?;
    let (flight, batch) = (Flight::new(world, size)?, Some(world.peer(source.rank())?.batch()));
    let kernel = Gets { source, size, flight, batch, claims: Vec::new(), sum: 0 };
    let (figure, steps, kernel) = time_origin(world, kernel).await?;
    let stamps = (0..DEPTH as u64).map(|slot| stamp::expected(size, STAMP + slot));
    let expected = stamps.fold(0, u64::wrapping_add).wrapping_mul(steps);
    ensure(kernel.is_none_or(|kernel| kernel.sum == expected), "a get missed its stamp")?;
    Ok(per_transfer(figure))
}
