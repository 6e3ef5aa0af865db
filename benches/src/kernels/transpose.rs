//! Adds the transpose of a square matrix to another. Each rank has a strip of rows of both.

use rma_async::window::{Fence, Window};
use rma_async::{Buf, Layout, World};

use super::{Figure, take};
use crate::Result;
use crate::timing::{Steps, ns_per_step};

const BLOCK: usize = 8;

struct Transpose<'a> {
    world: &'a World,
    /// The order of the matrices, and the rows of a rank.
    order: usize,
    side: usize,
    a: Option<Window<f64, Fence>>,
    b: Vec<f64>,
    /// This rank's square of the other's strip, and room for it.
    square: Layout<f64>,
    fetched: Option<Buf<f64>>,
}

#[inline(never)]
fn add_turned(to: &mut [f64], to_row: usize, from: &[f64], from_row: usize, side: usize) {
    for i0 in (0..side).step_by(BLOCK) {
        for j0 in (0..side).step_by(BLOCK) {
            let (to, from) = (&mut to[i0 * to_row + j0..], &from[j0 * from_row + i0..]);
            match (BLOCK.min(side - i0), BLOCK.min(side - j0)) {
                // With the bounds in sight the loops unroll, as they do on MPI's side.
                (BLOCK, BLOCK) => add_block(to, to_row, from, from_row, BLOCK, BLOCK),
                (rows, columns) => add_block(to, to_row, from, from_row, rows, columns),
            }
        }
    }
}

#[inline(always)]
fn add_block(
    to: &mut [f64],
    to_row: usize,
    from: &[f64],
    from_row: usize,
    rows: usize,
    columns: usize,
) {
    let from: [&[f64]; BLOCK] =
        std::array::from_fn(|j| &from[j.min(columns - 1) * from_row..][..rows]);
    for i in 0..rows {
        to[i * to_row..][..columns]
            .iter_mut()
            .zip(from)
            .for_each(|(sum, column)| *sum += column[i]);
    }
}

impl Steps for Transpose<'_> {
    async fn run(&mut self, steps: u64) -> Result<()> {
        let (order, side, rank) = (self.order, self.side, self.world.rank());
        let (ours, theirs) = (rank * side, (1 - rank) * side);
        for _ in 0..steps {
            let a = take(&mut self.a)?.fence_read_only().await?;
            if let Some(strip) = a.neighbour(1 - rank).await? {
                add_turned(&mut self.b[ours..], order, &a[ours..], order, side);
                add_turned(&mut self.b[theirs..], order, &strip[ours..], order, side);
            } else {
                let get = a
                    .target(1 - rank)
                    .await?
                    .select(&self.square)
                    .get(ours, take(&mut self.fetched)?);
                add_turned(&mut self.b[ours..], order, &a[ours..], order, side);
                add_turned(
                    &mut self.b[theirs..],
                    order,
                    self.fetched.insert(get.await?),
                    side,
                    side,
                );
            }
            self.a.insert(a.end().await?).iter_mut().for_each(|element| *element += 1.0);
        }
        Ok(())
    }
}

pub async fn measure(world: &World, order: usize) -> Result<Figure> {
    if order == 0 || !order.is_multiple_of(2) {
        return Err("the two ranks need a matrix of even order".into());
    }
    let (side, first) = (order / 2, world.rank() * order / 2);
    let mut a = Window::<f64, Fence>::allocate(world, side.saturating_mul(order)).await?;
    a.iter_mut().zip(first * order..).for_each(|(element, number)| *element = number as f64);
    let (b, square) = (vec![0.0; a.len()], Layout::strided(side, &[(side, order)])?);
    let fetched = Some(world.buf(side * side)?);
    let mut kernel = Transpose { world, order, side, a: Some(a), b, square, fetched };
    let (figure, steps) = ns_per_step(world, &mut kernel).await?;
    let expected = |at: usize| {
        steps * (at % order * order + first + at / order) as u64 + steps * (steps - 1) / 2
    };
    match kernel.b.iter().enumerate().all(|(at, &sum)| sum == expected(at) as f64) {
        true => Ok(figure),
        false => Err("the transpose is wrong".into()),
    }
}
