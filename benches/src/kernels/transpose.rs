//! Adds the transpose of a square matrix to another. Each rank has a strip of rows of both.
//!
//! On one host a rank reads the other's strip in place. Otherwise each packs a square and sends it.

use rma_async::window::{Fence, Window};
use rma_async::{Buf, Peer, World};

use super::{DATA, Figure, take};
use crate::Result;
use crate::timing::{Steps, ns_per_step};

const BLOCK: usize = 8;

struct Transpose<'a> {
    world: &'a World,
    /// The order of the matrices, and the rows of a rank.
    order: usize,
    side: usize,
    a: Option<Window<f64, Fence>>,
    b: Buf<f64>,
    peer: Peer,
    /// Room for the square that goes to a rank on another host, and for the one that comes from it. `None` on one host.
    squares: Option<[Buf<f64>; 2]>,
}

#[inline(never)]
fn add_turned(to: &mut [f64], to_row: usize, from: &[f64], from_row: usize, side: usize) {
    // The lines have one length, so that they share each check of bounds.
    let whole = side / BLOCK * BLOCK;
    let len = from.len().saturating_sub((BLOCK - 1) * from_row);
    let lines: [&[f64]; BLOCK] =
        std::array::from_fn(|j| &from[from.len().min(j * from_row)..][..len]);
    for i0 in (0..whole).step_by(BLOCK) {
        for j0 in (0..whole).step_by(BLOCK) {
            for i in i0..i0 + BLOCK {
                let (sums, at) = (&mut to[i * to_row + j0..][..BLOCK], j0 * from_row + i);
                sums.iter_mut().zip(lines).for_each(|(sum, line)| *sum += line[at]);
            }
        }
    }
    for i in 0..side {
        for j in if i < whole { whole } else { 0 }..side {
            to[i * to_row + j] += from[j * from_row + i];
        }
    }
}

impl Steps for Transpose<'_> {
    async fn run(&mut self, steps: u64) -> Result<()> {
        let (order, side, rank) = (self.order, self.side, self.world.rank());
        let (ours, theirs) = (rank * side, (1 - rank) * side);
        for _ in 0..steps {
            let mut a = take(&mut self.a)?;
            if let Some([mut out, back]) = self.squares.take() {
                let receive = self.peer.recv_into(DATA, back);
                let rows = out.chunks_exact_mut(side).zip(a.chunks_exact(order));
                rows.for_each(|(packed, row)| packed.copy_from_slice(&row[theirs..][..side]));
                let send = self.peer.send(DATA, out);
                add_turned(&mut self.b[ours..], order, &a[ours..], order, side);
                let [_, back] = self.squares.insert([send.await?, receive.await?.into_buffer()]);
                add_turned(&mut self.b[theirs..], order, back, side, side);
            } else {
                let epoch = a.fence_read_only().await?;
                let strip = epoch.neighbour(1 - rank).await?.ok_or("the strip is out of reach")?;
                add_turned(&mut self.b[ours..], order, &epoch[ours..], order, side);
                add_turned(&mut self.b[theirs..], order, &strip[ours..], order, side);
                drop(strip);
                a = epoch.end().await?;
            }
            self.a.insert(a).iter_mut().for_each(|element| *element += 1.0);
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
    let (b, peer) = (world.buf(a.len())?, world.peer(1 - world.rank())?);
    let is_near = peer.transport_name().as_deref() == Some("shm");
    let squares =
        if is_near { None } else { Some([world.buf(side * side)?, world.buf(side * side)?]) };
    let mut kernel = Transpose { world, order, side, a: Some(a), b, peer, squares };
    let (figure, steps) = ns_per_step(world, &mut kernel).await?;
    let expected = |at: usize| {
        steps * (at % order * order + first + at / order) as u64 + steps * (steps - 1) / 2
    };
    match kernel.b.iter().enumerate().all(|(at, &sum)| sum == expected(at) as f64) {
        true => Ok(figure),
        false => Err("the transpose is wrong".into()),
    }
}
