//! `C += A B` in tiles that are spread over the ranks. A shared counter deals out the tiles of `C`.

use rma_async::array::{Counter, GlobalArray, OpenArray};
use rma_async::window::ReadOnly;
use rma_async::{Buf, Reduction, World};

use super::{Figure, take};
use crate::Result;
use crate::timing::{Steps, ns_per_step};

const TILES: usize = 4;
const TASKS: usize = TILES * TILES;

/// The indices are the row and the column of a tile, and an element of it.
type Factor = OpenArray<f64, 3, ReadOnly>;

struct Tiles {
    side: usize,
    ranks: usize,
    step: usize,
    factors: [Factor; 2],
    c: Option<OpenArray<f64, 3>>,
    counter: Counter,
    /// A tile of each factor to multiply, and another to fetch meanwhile.
    buffers: [Option<[Buf<f64>; 2]>; 2],
    product: Vec<f64>,
}

/// It takes two rows of `b` at a time, as gcc makes MPI's side do.
#[inline(never)]
fn multiply(to: &mut [f64], a: &[f64], b: &[f64], side: usize) {
    for (to, a) in to.chunks_exact_mut(side).zip(a.chunks_exact(side)) {
        let (pairs, odd) = a.as_chunks();
        for ([a0, a1], b) in pairs.iter().zip(b.chunks_exact(2 * side)) {
            let terms = b[..side].iter().zip(&b[side..]);
            to.iter_mut().zip(terms).for_each(|(sum, (b0, b1))| *sum = *sum + a0 * b0 + a1 * b1);
        }
        for a in odd {
            to.iter_mut().zip(&b[(side - 1) * side..]).for_each(|(sum, b)| *sum += a * b);
        }
    }
}

fn tile(row: usize, column: usize, side: usize) -> [std::ops::Range<usize>; 3] {
    [row..row + 1, column..column + 1, 0..side * side]
}

impl Tiles {
    /// Starts to fetch the two tiles of the `k`th term of a task.
    async fn fetch(
        &mut self,
        task: usize,
        k: usize,
    ) -> Result<impl Future<Output = Result<[Buf<f64>; 2]>> + use<>> {
        let ([a, b], [for_a, for_b]) = (&self.factors, take(&mut self.buffers[k % 2])?);
        let a = a.patch(tile(task / TILES, k, self.side)).await?.get(for_a);
        let b = b.patch(tile(k, task % TILES, self.side)).await?.get(for_b);
        Ok(async move { Ok([a.await?, b.await?]) })
    }
}

impl Steps for Tiles {
    async fn run(&mut self, steps: u64) -> Result<()> {
        for step in self.step..self.step + steps as usize {
            // In each step, each rank also draws one number too many.
            let (c, first) = (take(&mut self.c)?, step * (TASKS + self.ranks));
            while let task @ ..TASKS = self.counter.draw().await? as usize - first {
                let mut next = Some(self.fetch(task, 0).await?);
                self.product.fill(0.0);
                for k in 0..TILES {
                    let [a, b] = take(&mut next)?.await?;
                    if k + 1 < TILES {
                        next = Some(self.fetch(task, k + 1).await?);
                    }
                    multiply(&mut self.product, &a, &b, self.side);
                    self.buffers[k % 2] = Some([a, b]);
                }
                let patch = c.patch(tile(task / TILES, task % TILES, self.side)).await?;
                drop(patch.accumulate(&self.product, Reduction::SUM));
            }
            self.c = Some(c.sync().await?);
        }
        self.step += steps as usize;
        Ok(())
    }
}

/// Each element of the tile with the number `n` is `first + n * rise`.
async fn matrix(
    world: &World,
    area: usize,
    first: usize,
    rise: usize,
) -> Result<GlobalArray<f64, 3>> {
    let mut array =
        GlobalArray::with_grid(world, [TILES, TILES, area], [world.size(), 1, 1]).await?;
    let numbers = array.block()[0].start * TILES..;
    array
        .chunks_exact_mut(area)
        .zip(numbers)
        .for_each(|(tile, n)| tile.fill((first + n * rise) as f64));
    Ok(array)
}

pub async fn measure(world: &World, side: usize) -> Result<Figure> {
    if !(1..=4096).contains(&side) {
        return Err("a tile has a side from 1 to 4096".into());
    }
    let area = side * side;
    let a = matrix(world, area, 1, 1).await?.open_read_only().await?;
    let b = matrix(world, area, TASKS + 1, 1).await?.open_read_only().await?;
    let c = Some(matrix(world, area, 0, 0).await?.open().await?);
    let pair = || Ok::<_, rma_async::Error>(Some([world.buf(area)?, world.buf(area)?]));
    let (counter, buffers, product) =
        (Counter::new(world).await?, [pair()?, pair()?], vec![0.0; area]);
    let mut kernel =
        Tiles { side, ranks: world.size(), step: 0, factors: [a, b], c, counter, buffers, product };
    let (figure, steps) = ns_per_step(world, &mut kernel).await?;
    let c = take(&mut kernel.c)?.close().await?;
    let is_right = |(tile, task): (&[f64], usize)| {
        let term = |k| (task / TILES * TILES + k + 1) * (TASKS + k * TILES + task % TILES + 1);
        let expected = ((0..TILES).map(term).sum::<usize>() * side) as f64 * steps as f64;
        tile.iter().all(|&element| element == expected)
    };
    match c.chunks_exact(area).zip(c.block()[0].start * TILES..).all(is_right) {
        true => Ok(figure),
        false => Err("the product is wrong".into()),
    }
}
