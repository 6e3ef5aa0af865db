//! Publishes our part of a vector, and fetches the entries that we need of the others.

use rma_async::{Buf, Layout, Region, Remote, Transfer, World};

use crate::job::{Result, attach_all};
use crate::partition::Partition;

/// Each rank's region has two halves, and vectors go into them in turn. The barrier for one vector
/// then also shows that all ranks have read the one before, so the next may overwrite that.
pub struct Exchange {
    world: World,
    ours: Region<Buf<f64>>,
    /// Every rank's region.
    regions: Vec<Remote<f64>>,
    /// The half with the latest vector: 0 or 1.
    half: usize,
    gets: Vec<Get>,
    /// One for each get, except while they are `under_way`.
    buffers: Vec<Buf<f64>>,
    under_way: Vec<Transfer<Buf<f64>>>,
    fetched: Vec<f64>,
}

struct Get {
    owner: usize,
    entries: Entries,
}

enum Entries {
    /// Made once and reused, so the list of offsets travels to the owner only once.
    Many(Layout<f64>),
    One(usize),
}

impl Exchange {
    /// Plans a get for each owner of `needed` entries, or without `aggregate` for each entry.
    pub async fn new(
        world: &World,
        partition: Partition,
        needed: &[usize],
        aggregate: bool,
    ) -> Result<Self> {
        let ours = world.expose(world.buf(2 * partition.range(world.rank()).len())?)?;
        let regions = attach_all(world, ours.token()).await?;

        let places: Vec<_> = needed.iter().map(|&index| partition.locate(index)).collect();
        let (mut gets, mut buffers) = (Vec::new(), Vec::new());
        for group in places.chunk_by(|(owner, _), (next, _)| aggregate && owner == next) {
            let (owner, offset) = group[0];
            let entries = match aggregate {
                true => Entries::Many(Layout::elements(group.iter().map(|&(_, offset)| offset))?),
                false => Entries::One(offset),
            };
            gets.push(Get { owner, entries });
            buffers.push(world.buf(group.len())?);
        }
        let (world, under_way, fetched) = (world.clone(), Vec::new(), Vec::new());
        Ok(Self { world, ours, regions, half: 0, gets, buffers, under_way, fetched })
    }

    /// Makes `part` our part of the vector, and waits until all ranks have published theirs.
    pub async fn publish(&mut self, part: &[f64]) -> Result<()> {
        self.half = 1 - self.half;
        // Peers can reach the region, so it is no slice, and even its owner writes it with a put.
        self.ours.put_slice(self.half * part.len(), part).await?;
        Ok(self.world.barrier().await?)
    }

    /// Starts the gets. They go on while the caller computes.
    pub fn start_fetch(&mut self) {
        for (get, buffer) in self.gets.iter().zip(self.buffers.drain(..)) {
            let region = &self.regions[get.owner];
            let start = self.half * region.len() / 2;
            self.under_way.push(match &get.entries {
                Entries::Many(layout) => region.select(layout).get(start, buffer),
                Entries::One(offset) => region.get(start + offset, buffer),
            });
        }
    }

    /// Awaits the gets, and gives the needed entries in their order.
    pub async fn finish_fetch(&mut self) -> Result<&[f64]> {
        self.fetched.clear();
        for get in self.under_way.drain(..) {
            let buffer = get.await?;
            self.fetched.extend_from_slice(&buffer);
            self.buffers.push(buffer);
        }
        Ok(&self.fetched)
    }
}
