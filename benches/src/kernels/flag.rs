//! One lap of a counter round the ring, in which each rank waits on a word of its own memory.

use rma_async::{Condition, Peer, Remote, Signal, World};

use super::{Figure, exchange};
use crate::Result;
use crate::timing::{Steps, ns_per_step};

struct Laps<'a> {
    is_first: bool,
    peer: Peer,
    ours: &'a Remote<u64>,
    theirs: Remote<u64>,
    lap: u64,
}

impl Steps for Laps<'_> {
    async fn run(&mut self, steps: u64) -> Result<()> {
        for lap in self.lap + 1..=self.lap + steps {
            if self.is_first {
                Signal::store(&self.theirs, 0, lap).send()?;
            }
            if self.peer.wait_until(self.ours, 0, Condition::AtLeast(lap)).await? != lap {
                return Err(format!("lap {lap} was skipped").into());
            }
            if !self.is_first {
                Signal::store(&self.theirs, 0, lap).send()?;
            }
        }
        self.lap += steps;
        Ok(())
    }
}

pub async fn measure(world: &World) -> Result<Figure> {
    let (ours, theirs) = exchange(world, world.buf(1)?).await?;
    let (is_first, peer) = (world.rank() == 0, world.peer(1 - world.rank())?);
    Ok(ns_per_step(world, &mut Laps { is_first, peer, ours: &ours, theirs, lap: 0 }).await?.0)
}
