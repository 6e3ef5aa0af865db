//! Which tiles there are, which rank owns each, and which ranks read it.

use std::ops::Range;

/// The row and the column of a tile. Only those on and below the diagonal exist.
pub type At = (usize, usize);

/// Deals tiles out block-cyclically, to a grid of ranks that is as square as their number allows.
#[derive(Clone, Copy)]
pub struct Tiling {
    n: usize,
    tile: usize,
    grid: (usize, usize),
}

impl Tiling {
    pub fn new(n: usize, tile: usize, ranks: usize) -> Result<Self, String> {
        // With that known, no count of elements or tiles can overflow.
        if n.checked_mul(n).and_then(|len| len.checked_mul(size_of::<f64>())).is_none() {
            return Err(format!("a matrix of order {n} is too large for the address space"));
        }
        let rows = (1..=ranks.isqrt()).rfind(|&rows| ranks.is_multiple_of(rows)).unwrap_or(1);
        Ok(Self { n, tile: tile.min(n), grid: (rows, ranks / rows) })
    }

    /// The rows of the matrix.
    pub fn order(self) -> usize {
        self.n
    }

    /// The rows and the columns of ranks.
    pub fn grid(self) -> (usize, usize) {
        self.grid
    }

    /// The tiles along a side.
    pub fn side(self) -> usize {
        self.n.div_ceil(self.tile)
    }

    /// The rows of the matrix in a row of tiles, or the same for columns. The last may have fewer.
    pub fn span(self, index: usize) -> Range<usize> {
        index * self.tile..self.n.min((index + 1) * self.tile)
    }

    pub fn elements(self, (i, j): At) -> usize {
        self.span(i).len() * self.span(j).len()
    }

    pub fn owner(self, (i, j): At) -> usize {
        let (rows, columns) = self.grid;
        i % rows * columns + j % columns
    }

    /// The tiles that `rank` owns in some columns, column by column and from the top.
    pub fn owned(self, rank: usize, within: Range<usize>) -> impl Iterator<Item = At> {
        let ((rows, columns), side) = (self.grid, self.side());
        let within = within.start..within.end.min(side);
        congruent(within, rank % columns, columns)
            .flat_map(move |j| congruent(j..side, rank / columns, rows).map(move |i| (i, j)))
    }

    /// The other ranks that need a tile of the factor, each once.
    ///
    /// It is an input of the tiles to its right, and of those in the column that mirrors its row.
    pub fn readers(self, (i, k): At) -> Vec<usize> {
        // Owners repeat after one turn of the grid.
        let (rows, columns) = self.grid;
        let right = (k + 1..=i).take(columns).map(|j| (i, j));
        let mirrored = (i..self.side()).take(rows).map(|below| (below, i));
        let mut ranks: Vec<_> = right.chain(mirrored).map(|at| self.owner(at)).collect();
        ranks.retain(|&rank| rank != self.owner((i, k)));
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    pub fn tag(self, (i, j): At) -> u64 {
        (i * self.side() + j) as u64
    }
}

/// The numbers of `range` that leave `remainder` when divided by `modulus`.
fn congruent(range: Range<usize>, remainder: usize, modulus: usize) -> impl Iterator<Item = usize> {
    let first = range.start + (remainder + modulus - range.start % modulus) % modulus;
    (first..range.end).step_by(modulus)
}
