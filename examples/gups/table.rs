//! The table, split among the ranks, and the updates to it.

use std::time::{Duration, Instant};

use rma_async::{Buf, Reduction, World};

use crate::job::{Result, attach_all};
use crate::partition::Partition;
use crate::stream;

/// The most updates that HPCC lets a rank hold back.
const LOOK_AHEAD: usize = 1024;

pub struct Table {
    log2_size: u32,
    partition: Partition,
}

impl Table {
    pub fn new(log2_size: u32, ranks: usize) -> Self {
        Self { log2_size, partition: Partition::new(1 << log2_size, ranks) }
    }

    pub fn updates(&self) -> usize {
        4 << self.log2_size
    }

    fn index_for(&self, value: u64) -> usize {
        (value % (1 << self.log2_size)) as usize
    }

    /// This rank's part, each word holding its index. If any rank has no room, all fail.
    pub async fn allocate(&self, world: &World) -> Result<Buf<u64>> {
        let ours = self.partition.range(world.rank());
        let part = world.buf(ours.len());
        let failures = world.allreduce_value(u32::from(part.is_err()), Reduction::SUM).await?;
        let too_large = format!("a table of 2^{} words is too large", self.log2_size);
        let mut part = part.map_err(|error| format!("{too_large}: {error}"))?;
        if failures > 0 {
            return Err(format!("{too_large} for the memory of {failures} of the ranks").into());
        }
        part.iter_mut().zip(ours).for_each(|(word, index)| *word = index as u64);
        Ok(part)
    }

    /// Does this rank's share of the updates, and gives `part` back when all ranks have done theirs.
    pub async fn update(&self, world: &World, part: Buf<u64>) -> Result<(Buf<u64>, Duration)> {
        let region = world.expose(part)?;
        let parts = attach_all(world, region.token()).await?;
        let share = Partition::new(self.updates(), world.size()).range(world.rank());
        let mut updates = world.aggregator(LOOK_AHEAD)?;

        world.barrier().await?;
        let start = Instant::now();
        for value in stream::values(share) {
            let (owner, offset) = self.partition.locate(self.index_for(value));
            // This waits only for room for the next update, not for this one to land.
            updates.accumulate(&parts[owner], offset, &[value], Reduction::XOR).await?;
        }
        // The flush says that ours have landed, and the barrier that everyone's have.
        updates.flush().await?;
        world.barrier().await?;
        let elapsed = start.elapsed();
        Ok((region.revoke().await?, elapsed))
    }

    /// Undoes the updates to the `part` of `rank`, and counts the words that are not restored.
    ///
    /// It replays the whole stream, with no jump and no communication, so that a fault in either of
    /// those cannot cancel itself out.
    pub fn count_errors(&self, rank: usize, part: &mut [u64]) -> u64 {
        let ours = self.partition.range(rank);
        for value in stream::values(0..self.updates()) {
            let index = self.index_for(value);
            if ours.contains(&index) {
                part[index - ours.start] ^= value;
            }
        }
        part.iter().zip(ours).filter(|&(&word, index)| word != index as u64).count() as u64
    }
}
