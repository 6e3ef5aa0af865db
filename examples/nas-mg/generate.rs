//! NASA's right side: 1 at the points with the largest random numbers, and -1 at those with the smallest.

use rma_async::World;

use crate::block::{Block, lines};
use crate::job::Result;
use crate::nas_random::NasRandom;

const CHARGES: usize = 10;

/// Our `block` of it, in a grid with `side` points along each axis.
pub async fn right_side(world: &World, side: usize, block: Block) -> Result<Vec<f64>> {
    let (own, [z0, y0, x0]) = (block.own(), block.origin());
    let (mut smallest, mut largest) = (Least::new(), Least::new());
    for (z, y) in lines(&own) {
        let mut random = NasRandom::new();
        random.skip((((z0 + z - 1) * side + y0 + y - 1) * side + x0).try_into()?);
        for index in block.row(z, y, &own[2]) {
            let number = random.draw();
            smallest.offer(number, index);
            largest.offer(-number, index);
        }
    }
    let mut values = vec![0.0; block.len()];
    for (Least(ours), charge) in [(smallest, -1.0), (largest, 1.0)] {
        // The generator does not repeat itself within a grid, so there are no ties.
        let mut all = world.allgather(&ours.map(|(number, _)| number)).await?;
        all.sort_by(f64::total_cmp);
        for (_, index) in ours.into_iter().filter(|&(number, _)| number <= all[CHARGES - 1]) {
            values[index] = charge;
        }
    }
    Ok(values)
}

/// The least numbers so far, ascending, each with its index.
struct Least([(f64, usize); CHARGES]);

impl Least {
    fn new() -> Self {
        Self([(f64::INFINITY, 0); CHARGES])
    }

    fn offer(&mut self, number: f64, index: usize) {
        if number < self.0[CHARGES - 1].0 {
            self.0[CHARGES - 1] = (number, index);
            self.0.sort_by(|a, b| a.0.total_cmp(&b.0));
        }
    }
}
