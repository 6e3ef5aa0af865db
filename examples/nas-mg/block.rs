//! One rank's block of a periodic grid. Axes are in the order z, y, x, and x varies fastest.

use std::array;
use std::ops::Range;

use crate::job::Result;

/// A box of points.
pub type Area = [Range<usize>; 3];

/// Its points count from 1 along each axis, with a layer of ghosts before and after them.
#[derive(Clone, Copy)]
pub struct Block {
    /// Our points along each axis.
    pub points: [usize; 3],
    /// The blocks along each axis, and which of them this is.
    blocks: [usize; 3],
    place: [usize; 3],
}

impl Block {
    /// Halves a cube along z, then y, then x, so that rows stay long.
    pub fn new(side: usize, rank: usize, ranks: usize) -> Result<Self> {
        let blocks = match ranks {
            1 => [1, 1, 1],
            2 => [2, 1, 1],
            4 => [2, 2, 1],
            8 => [2, 2, 2],
            _ => return Err(format!("it runs on 1, 2, 4 or 8 ranks, not on {ranks}").into()),
        };
        let place = [rank / blocks[2] / blocks[1], rank / blocks[2] % blocks[1], rank % blocks[2]];
        Ok(Self { points: blocks.map(|blocks| side / blocks), blocks, place })
    }

    /// The points of the whole grid that come before ours, along each axis.
    pub fn origin(self) -> [usize; 3] {
        array::from_fn(|axis| self.place[axis] * self.points[axis])
    }

    /// The rank whose block is -1, 0 or 1 further along each axis.
    pub fn neighbour(self, direction: [isize; 3]) -> usize {
        (0..3).fold(0, |rank, axis| {
            let (place, blocks) = (self.place[axis], self.blocks[axis]);
            rank * blocks + (place + blocks).wrapping_add_signed(direction[axis]) % blocks
        })
    }

    /// Those of its array, which has the ghosts too.
    pub fn extents(self) -> [usize; 3] {
        self.points.map(|points| points + 2)
    }

    pub fn len(self) -> usize {
        self.extents().iter().product()
    }

    /// Where a part of a row is in the array.
    pub fn row(self, z: usize, y: usize, xs: &Range<usize>) -> Range<usize> {
        let [_, height, width] = self.extents();
        let start = (z * height + y) * width;
        start + xs.start..start + xs.end
    }

    /// The same for each row of `area`.
    pub fn rows(self, area: &Area) -> impl Iterator<Item = Range<usize>> {
        lines(area).map(move |(z, y)| self.row(z, y, &area[2]))
    }

    /// Our points, with no ghosts.
    pub fn own(self) -> Area {
        self.points.map(|points| 1..points + 1)
    }

    /// Splits our points into the interior, which touches no other rank's, and the slabs around it.
    pub fn interior_and_shell(self) -> (Area, Vec<Area>) {
        let (mut interior, mut shell) = (self.own(), Vec::new());
        for axis in (0..3).filter(|&axis| self.blocks[axis] > 1) {
            // A block that is one point thick has only the first slab.
            let (last, end) = (self.points[axis].max(2), self.points[axis] + 1);
            for slab in [1..2, last..end] {
                interior[axis] = slab;
                shell.push(interior.clone());
            }
            interior[axis] = 2..last;
        }
        (interior, shell)
    }
}

/// The z and y of each row of `area`.
pub fn lines([zs, ys, xs]: &Area) -> impl Iterator<Item = (usize, usize)> {
    zs.clone().filter(|_| !xs.is_empty()).flat_map(|z| ys.clone().map(move |y| (z, y)))
}
