//! A seven-point stencil on a cube for each rank. The cubes form a ring along the fastest axis, so their faces are strided.

use std::ops::Range;

use rma_async::window::{NoEpochs, Window};
use rma_async::{Condition, Peer, Remote, Signal, World};

use super::Figure;
use crate::Result;
use crate::timing::{Steps, ns_per_step};

/// The window starts with a flag for each side, a cache line apart. A face for each side and for even and odd steps follows.
const FLAG: usize = 8;

struct Stencil {
    side: usize,
    step: usize,
    grids: [Vec<f64>; 2],
    face: Vec<f64>,
    window: Window<f64, NoEpochs>,
    ours: Remote<f64>,
    theirs: Remote<f64>,
    peer: Peer,
}

#[inline(never)]
fn relax(to: &mut [f64], from: &[f64], side: usize, layers: Range<usize>) {
    let (edge, plane) = (side + 2, (side + 2) * (side + 2));
    // All seven slices have one length, so that a row needs one check of its bounds.
    let len = to.len() - 2 * plane;
    let shifted = |start: usize| &from[start..][..len];
    let (a, b, c, d) =
        (shifted(plane - 1), shifted(plane + 1), shifted(plane - edge), shifted(plane + edge));
    let (e, f, to) = (shifted(0), shifted(2 * plane), &mut to[plane..][..len]);
    for x in 0..side {
        for y in 1..side + 1 {
            let row = x * plane + y * edge;
            let (mut i, end) = (row + layers.start, len.min(row + layers.end));
            // Two points at once, whose right neighbours are the left ones of the next two. gcc does the same on MPI's side.
            let pair =
                |it: &[f64], i: usize| -> [f64; 2] { it[i..i + 2].try_into().unwrap_or_default() };
            let mut left = pair(a, i);
            while i + 1 < end {
                let (b, c, d, e, f) = (pair(b, i), pair(c, i), pair(d, i), pair(e, i), pair(f, i));
                to[i..i + 2].copy_from_slice(
                    &[0, 1].map(|k| 0.125 * (left[k] + b[k] + c[k] + d[k] + e[k] + f[k]) + 1.0),
                );
                (left, i) = (b, i + 2);
            }
            if i < end {
                to[i] = 0.125 * (a[i] + b[i] + c[i] + d[i] + e[i] + f[i]) + 1.0;
            }
        }
    }
}

/// Where each row of a `layer` starts. Its elements are `side + 2` apart.
fn rows(side: usize, layer: usize) -> impl Iterator<Item = usize> {
    (1..=side).map(move |x| (x * (side + 2) + 1) * (side + 2) + layer)
}

#[inline(never)]
fn pack(grid: &[f64], side: usize, layer: usize, face: &mut [f64]) {
    for (start, packed) in rows(side, layer).zip(face.chunks_exact_mut(side)) {
        packed
            .iter_mut()
            .zip(grid[start..].chunks_exact(side + 2))
            .for_each(|(to, from)| *to = from[0]);
    }
}

#[inline(never)]
fn unpack(grid: &mut [f64], side: usize, layer: usize, face: &[f64]) {
    for (start, packed) in rows(side, layer).zip(face.chunks_exact(side)) {
        grid[start..].chunks_exact_mut(side + 2).zip(packed).for_each(|(to, from)| to[0] = *from);
    }
}

impl Steps for Stencil {
    async fn run(&mut self, steps: u64) -> Result<()> {
        let Self { side, grids: [from, to], face, window, ours, theirs, peer, .. } = self;
        let (side, area) = (*side, face.len());
        for step in self.step..self.step + steps as usize {
            let (slot, count) =
                (|end: usize| 2 * FLAG + (2 * (step % 2) + end) * area, step as f64 + 1.0);
            for (end, edge) in [(1, 1), (0, side)] {
                pack(from, side, edge, face);
                theirs.put_signal(slot(end), face, Signal::store(theirs, end * FLAG, count))?;
            }
            relax(to, from, side, 2..side);
            for (end, edge, ghost) in [(1, side, side + 1), (0, 1, 0)] {
                peer.wait_until(ours, end * FLAG, Condition::AtLeast(count)).await?;
                window.part().read(slot(end), face)?;
                unpack(from, side, ghost, face);
                relax(to, from, side, edge..edge + 1);
            }
            std::mem::swap(from, to);
        }
        self.step += steps as usize;
        Ok(())
    }
}

pub async fn measure(world: &World, side: usize) -> Result<Figure> {
    if !(2..=1024).contains(&side) {
        return Err("a cube has a side from 2 to 1024".into());
    }
    let (area, other) = (side * side, 1 - world.rank());
    let window = Window::<f64, NoEpochs>::allocate(world, 2 * FLAG + 4 * area).await?;
    let (ours, theirs, peer) =
        (window.target(world.rank()).await?, window.target(other).await?, world.peer(other)?);
    let (grids, face) = ([(); 2].map(|()| vec![0.0; (side + 2).pow(3)]), vec![0.0; area]);
    let mut kernel = Stencil { side, step: 0, grids, face, window, ours, theirs, peer };
    let (figure, _) = ns_per_step(world, &mut kernel).await?;
    // In a ring all layers stay alike.
    let [first, middle, last] = [1, side / 2, side].map(|layer| {
        pack(&kernel.grids[0], side, layer, &mut kernel.face);
        kernel.face.clone()
    });
    if first == middle && last == middle { Ok(figure) } else { Err("a halo was wrong".into()) }
}
