//! Rank 0 starts 64 transfers to distinct addresses, with a call for each, and awaits them together.

use rma_async::{Batch, Buf, Remote, Ticket, Transfer, World};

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

    /// Gives the sum of the stamps.
    async fn get(&mut self, source: &Remote<u8>) -> Result<u64> {
        self.fly(|slot, buffer| source.get(slot * buffer.len(), buffer)).await?;
        Ok(self.buffers.iter_mut().map(|buffer| take_stamp(buffer)).fold(0, u64::wrapping_add))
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

/// A batch, and `DEPTH` slots of local memory.
struct Batched {
    batch: Option<Batch>,
    local: Buf<u8>,
    claims: Vec<Ticket<[u8]>>,
}

impl Batched {
    async fn put(&mut self, target: &Remote<u8>, count: u64) -> Result<()> {
        let (mut batch, size) = (take(&mut self.batch)?, self.local.len() / DEPTH);
        for (slot, data) in self.local.chunks_exact_mut(size).enumerate() {
            stamp::write(data, count + 1 + slot as u64);
            batch.put(target, slot * size, data)?;
        }
        self.batch = Some(batch.finish().await?.into_batch());
        Ok(())
    }

    /// Gives the sum of the stamps.
    async fn get(&mut self, source: &Remote<u8>) -> Result<u64> {
        let (mut batch, size) = (take(&mut self.batch)?, self.local.len() / DEPTH);
        for slot in 0..DEPTH {
            self.claims.push(batch.get(source, slot * size, size)?);
        }
        let (replies, mut sum) = (batch.finish().await?, 0u64);
        for (claim, data) in self.claims.drain(..).zip(self.local.chunks_exact_mut(size)) {
            replies.read(claim, data)?;
            sum = sum.wrapping_add(take_stamp(data));
        }
        self.batch = Some(replies.into_batch());
        Ok(sum)
    }
}

#[inline(always)]
fn take_stamp(data: &mut [u8]) -> u64 {
    let found = stamp::read(data);
    stamp::write(data, 0);
    found
}

enum Way {
    Batched(Batched),
    Apart(Flight),
}

impl Way {
    fn new(world: &World, remote: &Remote<u8>, size: usize, may_batch: bool) -> Result<Self> {
        let flight = Flight::new(world, size)?;
        if !may_batch || !(1..=BATCHED).contains(&size) {
            return Ok(Self::Apart(flight));
        }
        let local = world.buf_from(&flight.buffers[0].repeat(DEPTH))?;
        let batch = Some(world.peer(remote.rank())?.batch());
        Ok(Self::Batched(Batched { batch, local, claims: Vec::new() }))
    }
}

struct Puts {
    target: Remote<u8>,
    way: Way,
    count: u64,
}

impl Steps for Puts {
    async fn run(&mut self, steps: u64) -> Result<()> {
        for _ in 0..steps {
            match &mut self.way {
                Way::Batched(batched) => batched.put(&self.target, self.count).await?,
                Way::Apart(flight) => flight.put(&self.target, self.count).await?,
            }
            self.count += DEPTH as u64;
        }
        Ok(())
    }
}

pub async fn put(world: &World, size: usize, may_batch: bool) -> Result<Figure> {
    let (ours, target) = exchange(world, slots(world, size)?).await?;
    let kernel = Puts { way: Way::new(world, &target, size, may_batch)?, target, count: 0 };
    let (figure, steps, _) = time_origin(world, kernel).await?;
    if world.rank() == 1 {
        check_slots(world, &ours.revoke().await?, steps * DEPTH as u64)?;
    }
    Ok(figure.per(DEPTH))
}

struct Gets {
    source: Remote<u8>,
    way: Way,
    sum: u64,
}

impl Steps for Gets {
    async fn run(&mut self, steps: u64) -> Result<()> {
        for _ in 0..steps {
            self.sum = self.sum.wrapping_add(match &mut self.way {
                Way::Batched(batched) => batched.get(&self.source).await?,
                Way::Apart(flight) => flight.get(&self.source).await?,
            });
        }
        Ok(())
    }
}

pub async fn get(world: &World, size: usize) -> Result<Figure> {
    let mut stamped = slots(world, size)?;
    (0..DEPTH)
        .for_each(|slot| stamp::write(&mut stamped[slot * size..][..size], STAMP + slot as u64));
    let (_ours, source) = exchange(world, stamped).await?;
    let kernel = Gets { way: Way::new(world, &source, size, true)?, source, sum: 0 };
    let (figure, steps, kernel) = time_origin(world, kernel).await?;
    let stamps = (0..DEPTH as u64).map(|slot| stamp::expected(size, STAMP + slot));
    let expected = stamps.fold(0, u64::wrapping_add).wrapping_mul(steps);
    ensure(kernel.is_none_or(|kernel| kernel.sum == expected), "a get missed its stamp")?;
    Ok(figure.per(DEPTH))
}
