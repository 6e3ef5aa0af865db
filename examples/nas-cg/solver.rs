//! The inverse power method, around conjugate gradients. Each vector here is this rank's part of one.

use std::time::{Duration, Instant};

use rma_async::{Reduction, World};

use crate::class::Problem;
use crate::exchange::Exchange;
use crate::generate;
use crate::job::Result;
use crate::matrix::Matrix;
use crate::partition::Partition;

const CG_STEPS: usize = 25;

pub struct Solver {
    world: World,
    rows: usize,
    shift: f64,
    matrix: Matrix,
    exchange: Exchange,
    overlap: bool,
    waited: Duration,
}

pub struct Outcome {
    pub zeta: f64,
    pub elapsed: Duration,
    /// The part of that spent communicating, or waiting for other ranks, instead of computing.
    pub waited: Duration,
}

impl Solver {
    pub async fn new(
        world: &World,
        problem: &Problem,
        aggregate: bool,
        overlap: bool,
    ) -> Result<Self> {
        let partition = Partition::new(problem.rows, world.size());
        let ours = partition.range(world.rank());
        let matrix = Matrix::new(&generate::rows(problem, ours.clone()), ours.clone());
        let exchange = Exchange::new(world, partition, &matrix.needed, aggregate).await?;
        let (world, rows, shift) = (world.clone(), ours.len(), problem.shift);
        Ok(Self { world, rows, shift, matrix, exchange, overlap, waited: Duration::ZERO })
    }

    pub async fn run(&mut self, iterations: usize) -> Result<Outcome> {
        self.world.barrier().await?;
        self.waited = Duration::ZERO;
        let start = Instant::now();
        let (mut x, mut zeta) = (vec![1.0; self.rows], 0.0);
        for _ in 0..iterations {
            let z = self.conjugate_gradients(&x).await?;
            zeta = self.shift + 1.0 / self.dot(&x, &z).await?;
            let norm = self.dot(&z, &z).await?.sqrt();
            x = z.iter().map(|z| z / norm).collect();
        }
        Ok(Outcome { zeta, elapsed: start.elapsed(), waited: self.waited })
    }

    /// Approximates the z for which A z = x.
    async fn conjugate_gradients(&mut self, x: &[f64]) -> Result<Vec<f64>> {
        let (mut z, mut q) = (vec![0.0; self.rows], vec![0.0; self.rows]);
        let (mut r, mut p) = (x.to_vec(), x.to_vec());
        let mut rho = self.dot(&r, &r).await?;
        for _ in 0..CG_STEPS {
            self.multiply(&p, &mut q).await?;
            let alpha = rho / self.dot(&p, &q).await?;
            z.iter_mut().zip(&p).for_each(|(z, p)| *z += alpha * p);
            r.iter_mut().zip(&q).for_each(|(r, q)| *r -= alpha * q);
            let next_rho = self.dot(&r, &r).await?;
            let beta = next_rho / rho;
            p.iter_mut().zip(&r).for_each(|(p, r)| *p = r + beta * *p);
            rho = next_rho;
        }
        Ok(z)
    }

    /// Sets q = A p.
    async fn multiply(&mut self, p: &[f64], q: &mut [f64]) -> Result<()> {
        let Self { matrix, exchange, waited, .. } = self;
        q.fill(0.0);
        let start = Instant::now();
        exchange.publish(p).await?;
        exchange.start_fetch();
        *waited += start.elapsed();

        let fetched = if self.overlap {
            matrix.local.multiply_add(p, q);
            timed(waited, exchange.finish_fetch()).await?
        } else {
            let fetched = timed(waited, exchange.finish_fetch()).await?;
            matrix.local.multiply_add(p, q);
            fetched
        };
        matrix.remote.multiply_add(fetched, q);
        Ok(())
    }

    async fn dot(&mut self, a: &[f64], b: &[f64]) -> Result<f64> {
        let ours: f64 = a.iter().zip(b).map(|(a, b)| a * b).sum();
        // Inside the block, so that starting the allreduce is timed too.
        let sum = async { self.world.allreduce_value(ours, Reduction::SUM).await };
        Ok(timed(&mut self.waited, sum).await?)
    }
}

async fn timed<T>(total: &mut Duration, future: impl Future<Output = T>) -> T {
    let start = Instant::now();
    let output = future.await;
    *total += start.elapsed();
    output
}
