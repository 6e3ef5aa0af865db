//! The four tile kernels. A tile is stored row by row, and `width` is the length of an input's rows.

/// The side of the block of sums that stays in registers: 4 by 4 fills half of those of SSE2.
const BLOCK: usize = 4;
/// The columns that are multiplied in one pass, so that two strips stay in the first cache.
const DEPTH: usize = 256;

/// Replaces the lower triangle of `a` with its Cholesky factor.
pub fn potrf(a: &mut [f64], width: usize) {
    for i in 0..width {
        let (above, rest) = a.split_at_mut(i * width);
        let row = &mut rest[..i];
        substitute(row, above, width);
        let squares = dot(row, row);
        rest[i] = (rest[i] - squares).sqrt();
    }
}

/// Replaces `a` with the X for which X Lᵀ = A.
pub fn trsm(a: &mut [f64], l: &[f64], width: usize) {
    for row in a.chunks_exact_mut(width) {
        substitute(row, l, width);
    }
}

/// Subtracts A Aᵀ from the lower triangle of `c`.
pub fn syrk(c: &mut [f64], a: &[f64], width: usize) {
    subtract_product(c, a, a, width, |row| row + 1);
}

/// Subtracts A Bᵀ from `c`.
pub fn gemm(c: &mut [f64], a: &[f64], b: &[f64], width: usize) {
    subtract_product(c, a, b, width, |_| b.len() / width);
}

/// The inner product of two slices of one length.
pub fn dot(x: &[f64], y: &[f64]) -> f64 {
    // The compiler may not reorder one sum, but it can vectorise several.
    let mut sums = [0.0; 8];
    let ((x, x_rest), (y, y_rest)) = (x.as_chunks::<8>(), y.as_chunks::<8>());
    for (x, y) in x.iter().zip(y) {
        for lane in 0..8 {
            sums[lane] += x[lane] * y[lane];
        }
    }
    sums.iter().sum::<f64>() + x_rest.iter().zip(y_rest).map(|(x, y)| x * y).sum::<f64>()
}

/// Replaces `row` with the x for which L x = `row`.
fn substitute(row: &mut [f64], l: &[f64], width: usize) {
    for (j, l) in l.chunks_exact(width).enumerate() {
        row[j] = (row[j] - dot(&row[..j], &l[..j])) / l[j];
    }
}

/// Subtracts A Bᵀ from the first `wanted(row)` elements of each row of `c`.
fn subtract_product(
    c: &mut [f64],
    a: &[f64],
    b: &[f64],
    width: usize,
    wanted: impl Fn(usize) -> usize,
) {
    let columns = b.len() / width;
    for start in (0..width).step_by(DEPTH) {
        let depth = DEPTH.min(width - start);
        let (a, b) = (pack(a, width, start, depth), pack(b, width, start, depth));
        let strips = c.chunks_mut(BLOCK * columns).zip(a.chunks_exact(depth));
        for (top, (c, a)) in (0..).step_by(BLOCK).zip(strips) {
            let lefts = (0..wanted(top + BLOCK - 1)).step_by(BLOCK);
            for (left, b) in lefts.zip(b.chunks_exact(depth)) {
                let rows = c.chunks_exact_mut(columns).zip(multiply(a, b));
                for (row, (c, sums)) in (top..).zip(rows) {
                    c[left..wanted(row)].iter_mut().zip(sums).for_each(|(c, sum)| *c -= sum);
                }
            }
        }
    }
}

/// Copies `depth` columns into strips of `BLOCK` rows, in the order in which `multiply` reads them.
/// Zeros fill the last strip, so that it needs no code of its own.
fn pack(tile: &[f64], width: usize, start: usize, depth: usize) -> Vec<[f64; BLOCK]> {
    let mut strips = vec![[0.0; BLOCK]; (tile.len() / width).div_ceil(BLOCK) * depth];
    for (index, row) in tile.chunks_exact(width).enumerate() {
        let strip = &mut strips[index / BLOCK * depth..][..depth];
        strip.iter_mut().zip(&row[start..]).for_each(|(column, &x)| column[index % BLOCK] = x);
    }
    strips
}

fn multiply(a: &[[f64; BLOCK]], b: &[[f64; BLOCK]]) -> [[f64; BLOCK]; BLOCK] {
    let mut sums = [[0.0; BLOCK]; BLOCK];
    for (a, b) in a.iter().zip(b) {
        for row in 0..BLOCK {
            for column in 0..BLOCK {
                sums[row][column] += a[row] * b[column];
            }
        }
    }
    sums
}
