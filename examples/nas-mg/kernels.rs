//! The arithmetic, a row at a time. A point gets the same bits whichever area it is computed in.

use std::ops::Range;

use crate::block::{Area, Block, lines};

/// For the centre of a 27-point stencil, its faces, its edges and its corners.
pub type Weights = [f64; 4];

/// The operator negated, since a residual subtracts it.
pub const MINUS_OPERATOR: Weights = [8.0 / 3.0, 0.0, -1.0 / 6.0, -1.0 / 12.0];
pub const SMOOTHER: Weights = [-3.0 / 8.0, 1.0 / 32.0, -1.0 / 64.0, 0.0];
const RESTRICTION: Weights = [1.0 / 2.0, 1.0 / 4.0, 1.0 / 8.0, 1.0 / 16.0];

/// The array of a block, to read.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub block: Block,
    pub values: &'a [f64],
}

impl<'a> Input<'a> {
    fn row(self, z: usize, y: usize, xs: &Range<usize>) -> &'a [f64] {
        &self.values[self.block.row(z, y, xs)][..xs.len()]
    }
}

/// The array of a block, to write.
pub struct Output<'a> {
    pub block: Block,
    pub values: &'a mut [f64],
}

/// For each x along a row, what the nine points with that x add to the stencil that is centred
/// there, and to each of the two beside it.
struct Sums {
    centred: Vec<f64>,
    beside: Vec<f64>,
}

impl Sums {
    fn new(len: usize) -> Self {
        Self { centred: vec![0.0; len], beside: vec![0.0; len] }
    }

    fn set(&mut self, input: Input, weights: Weights, z: usize, y: usize, xs: &Range<usize>) {
        let (row, [w0, w1, w2, w3]) = (|z, y| input.row(z, y, xs), weights);
        let (centred, beside) = (&mut self.centred[..xs.len()], &mut self.beside[..xs.len()]);
        let middle = row(z, y);
        let near = [row(z - 1, y), row(z + 1, y), row(z, y - 1), row(z, y + 1)];
        let far = [row(z - 1, y - 1), row(z - 1, y + 1), row(z + 1, y - 1), row(z + 1, y + 1)];
        for x in 0..xs.len() {
            let near = near[0][x] + near[1][x] + near[2][x] + near[3][x];
            let far = far[0][x] + far[1][x] + far[2][x] + far[3][x];
            centred[x] = w0 * middle[x] + w1 * near + w2 * far;
            beside[x] = w1 * middle[x] + w2 * near + w3 * far;
        }
    }

    /// The whole stencils, at every x but the first and the last.
    fn stencils(&self) -> impl Iterator<Item = f64> {
        let sums = self.beside.iter().zip(&self.centred[1..]).zip(&self.beside[2..]);
        sums.map(|((before, centred), after)| before + centred + after)
    }
}

/// Adds the stencil of `input` to `output`, or sets that to the stencil plus `base`.
pub fn apply(
    weights: Weights,
    base: Option<&[f64]>,
    input: Input,
    output: &mut Output,
    area: &Area,
) {
    let xs = area[2].start - 1..area[2].end + 1;
    let mut sums = Sums::new(xs.len());
    for (z, y) in lines(area) {
        sums.set(input, weights, z, y, &xs);
        let row = output.block.row(z, y, &area[2]);
        let points = output.values[row.clone()].iter_mut().zip(sums.stencils());
        match base {
            Some(base) => points.zip(&base[row]).for_each(|((out, sum), base)| *out = base + sum),
            None => points.for_each(|(out, sum)| *out += sum),
        }
    }
}

/// Sets each coarse point j to the weighted sum around the fine point 2j.
pub fn restrict(fine: Input, coarse: &mut Output, area: &Area) {
    let xs = 2 * area[2].start - 1..2 * area[2].end;
    let mut sums = Sums::new(xs.len());
    for (z, y) in lines(area) {
        sums.set(fine, RESTRICTION, 2 * z, 2 * y, &xs);
        let row = &mut coarse.values[coarse.block.row(z, y, &area[2])];
        row.iter_mut().zip(sums.stencils().step_by(2)).for_each(|(out, sum)| *out = sum);
    }
}

/// Adds to each fine point i the mean of the coarse points on either side of i / 2.
pub fn prolong(coarse: Input, fine: &mut Output, area: &Area) {
    let xs = area[2].start / 2..area[2].end / 2 + 1;
    // The means of the coarse rows around a fine one, and then those with the means between them.
    let (mut means, mut line) = (vec![0.0; xs.len()], vec![0.0; 2 * xs.len()]);
    for (z, y) in lines(area) {
        let row = |z, y| coarse.row(z, y, &xs);
        let (z0, z1, y0, y1) = (z / 2, z.div_ceil(2), y / 2, y.div_ceil(2));
        let rows = [row(z0, y0), row(z0, y1), row(z1, y0), row(z1, y1)];
        for (x, mean) in means.iter_mut().enumerate() {
            *mean = (rows[0][x] + rows[1][x] + rows[2][x] + rows[3][x]) / 4.0;
        }
        line[0] = means[0];
        for (pair, ends) in line[1..].chunks_exact_mut(2).zip(means.windows(2)) {
            pair.copy_from_slice(&[(ends[0] + ends[1]) / 2.0, ends[1]]);
        }
        let row = &mut fine.values[fine.block.row(z, y, &area[2])];
        row.iter_mut().zip(&line[area[2].start % 2..]).for_each(|(out, mean)| *out += mean);
    }
}
