//! Collectives whose data is produced before each call and read after it, as on MPI's side.

use rma_async::{Buf, Reduction, World};

use super::{Figure, take};
use crate::Result;
use crate::timing::{Steps, ns_per_step};

#[derive(Clone, Copy, PartialEq)]
pub enum Collective {
    Barrier,
    Allreduce,
    Broadcast,
    Allgather,
    Alltoall,
}

struct Loop<'a> {
    world: &'a World,
    collective: Collective,
    /// The doubles of one rank.
    len: usize,
    data: Option<Buf<f64>>,
    step: usize,
}

#[inline(never)]
fn digest(values: &[f64]) -> u64 {
    values.iter().fold(0, |sum, value| sum.wrapping_add(value.to_bits()))
}

impl Steps for Loop<'_> {
    async fn run(&mut self, steps: u64) -> Result<()> {
        let (world, len, mut data) = (self.world, self.len, take(&mut self.data)?);
        let (rank, size) = (world.rank(), world.size());
        let block = |value: usize| (value as f64).to_bits().wrapping_mul(len as u64);
        let each = |step| (step..step + size).map(block).fold(0, u64::wrapping_add);
        for step in self.step..self.step + steps as usize {
            let expected;
            (data, expected) = match self.collective {
                Collective::Barrier => {
                    world.barrier().await?;
                    continue;
                }
                Collective::Allreduce => {
                    data.fill((step + rank) as f64);
                    (world.allreduce(data, Reduction::SUM).await?, block((step..step + size).sum()))
                }
                Collective::Broadcast => {
                    if rank == step % size {
                        data.fill(step as f64);
                    }
                    (world.broadcast(step % size, data).await?, block(step))
                }
                Collective::Allgather => {
                    data[rank * len..][..len].fill((step + rank) as f64);
                    (world.allgather_in_place(data).await?, each(step))
                }
                Collective::Alltoall => {
                    data.fill((step + rank) as f64);
                    (world.alltoall(data).await?, each(step))
                }
            };
            if digest(&data) != expected {
                return Err(format!("step {step} has a wrong result").into());
            }
        }
        (self.data, self.step) = (Some(data), self.step + steps as usize);
        Ok(())
    }
}

pub async fn measure(world: &World, collective: Collective, size: usize) -> Result<Figure> {
    let has_blocks = matches!(collective, Collective::Allgather | Collective::Alltoall);
    let len = size / size_of::<f64>();
    let data = Some(world.buf(if has_blocks { len * world.size() } else { len })?);
    Ok(ns_per_step(world, &mut Loop { world, collective, len, data, step: 0 }).await?.0)
}
