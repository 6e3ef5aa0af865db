//! V-cycles, from the finest grid down to one of 2^3 points and back.

use std::mem;
use std::time::{Duration, Instant};

use rma_async::{Reduction, World};

use crate::block::Block;
use crate::generate;
use crate::grid::Grid;
use crate::job::Result;
use crate::kernels::{MINUS_OPERATOR, Output, SMOOTHER, apply, prolong, restrict};

pub struct Solver {
    world: World,
    side: usize,
    right_side: Vec<f64>,
    /// The finest first.
    levels: Vec<Level>,
}

pub struct Outcome {
    pub norm: f64,
    pub elapsed: Duration,
    /// The part of that spent communicating, or waiting for other ranks, instead of computing.
    pub waited: Duration,
}

struct Level {
    /// The solution, or on a coarser level the correction to the next finer one.
    u: Grid,
    /// The residual.
    r: Grid,
}

impl Solver {
    pub async fn new(world: &World, side: usize, overlap: bool) -> Result<Self> {
        let block = |side| Block::new(side, world.rank(), world.size());
        let right_side = generate::right_side(world, side, block(side)?).await?;
        let mut levels = Vec::new();
        for depth in 0..side.ilog2() {
            let block = block(side >> depth)?;
            let grid = || Grid::new(world, block, overlap);
            levels.push(Level { u: grid().await?, r: grid().await? });
        }
        Ok(Self { world: world.clone(), side, right_side, levels })
    }

    pub async fn run(&mut self, cycles: usize) -> Result<Outcome> {
        self.levels[0].u.output().values.fill(0.0);
        self.world.barrier().await?;
        let start = Instant::now();
        self.levels[0].update_residual(Some(&self.right_side)).await?;
        for _ in 0..cycles {
            self.cycle().await?;
            self.levels[0].update_residual(Some(&self.right_side)).await?;
        }
        let Output { block, values } = self.levels[0].r.output();
        let ours: f64 = block.rows(&block.own()).flat_map(|row| &values[row]).map(|r| r * r).sum();

        let computed = Instant::now();
        let squares = self.world.allreduce_value(ours, Reduction::SUM).await?;
        let grids = self.levels.iter_mut().flat_map(|Level { u, r }| [u, r]);
        let waited = computed.elapsed() + grids.map(|grid| mem::take(&mut grid.waited)).sum();
        let norm = (squares / self.side.pow(3) as f64).sqrt();
        Ok(Outcome { norm, elapsed: start.elapsed(), waited })
    }

    async fn cycle(&mut self) -> Result<()> {
        let coarsest = self.levels.len() - 1;
        for depth in 0..coarsest {
            let [fine, coarse] = self.levels.get_disjoint_mut([depth, depth + 1])?;
            fine.r.sweep(&mut coarse.r, restrict).await?;
            coarse.u.output().values.fill(0.0);
        }
        self.levels[coarsest].smooth().await?;
        for depth in (0..coarsest).rev() {
            let [fine, coarse] = self.levels.get_disjoint_mut([depth, depth + 1])?;
            coarse.u.sweep(&mut fine.u, prolong).await?;
            fine.update_residual((depth == 0).then_some(&self.right_side)).await?;
            fine.smooth().await?;
        }
        Ok(())
    }
}

impl Level {
    /// Sets r = v - A u. With no v, the right side is r itself.
    async fn update_residual(&mut self, v: Option<&[f64]>) -> Result<()> {
        self.u.sweep(&mut self.r, |u, r, area| apply(MINUS_OPERATOR, v, u, r, area)).await
    }

    /// Adds S r to u.
    async fn smooth(&mut self) -> Result<()> {
        self.r.sweep(&mut self.u, |r, u, area| apply(SMOOTHER, None, r, u, area)).await
    }
}
