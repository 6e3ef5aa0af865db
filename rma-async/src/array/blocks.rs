//! Which rank has which block of an array, and where a box of elements lies in a block.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::Pod;
use rma_core::error::{Result, invalid};

use crate::Layout;

/// The indices of a box of elements, in each dimension.
pub(super) type Ranges<const N: usize> = [Range<usize>; N];

#[derive(Clone, Copy, Debug)]
pub(super) struct Blocks<const N: usize> {
    pub(super) shape: [usize; N],
    /// How many blocks there are in each dimension.
    pub(super) grid: [usize; N],
}

impl<const N: usize> Blocks<N> {
    /// Cuts the longest side of the blocks, again and again.
    pub(super) fn even(shape: [usize; N], mut ranks: usize) -> Self {
        let (mut grid, mut factors) = ([1; N], Vec::new());
        while let Some(factor) = (2..=ranks).find(|&factor| ranks.is_multiple_of(factor)) {
            factors.push(factor);
            ranks /= factor;
        }
        for factor in factors.into_iter().rev() {
            let longest = (0..N).rev().max_by_key(|&axis| shape[axis] / grid[axis]);
            longest.into_iter().for_each(|axis| grid[axis] *= factor);
        }
        Self { shape, grid }
    }

    pub(super) fn check(&self, ranks: usize) -> Result<()> {
        let Self { shape, grid } = self;
        if product(*grid) != Some(ranks) {
            return Err(invalid(format!(
                "a grid of {grid:?} does not have one block for each of {ranks} ranks"
            )));
        }
        let overflows =
            || invalid(format!("an array of {shape:?} has more elements than can be counted"));
        product(*shape).map(drop).ok_or_else(overflows)
    }

    /// The first blocks are one longer than the others, if the extent does not divide.
    fn start(&self, axis: usize, block: usize) -> usize {
        let (extent, blocks) = (self.shape[axis], self.grid[axis]);
        block * (extent / blocks) + block.min(extent % blocks)
    }

    fn block_with(&self, axis: usize, index: usize) -> usize {
        let (len, longer) =
            (self.shape[axis] / self.grid[axis], self.shape[axis] % self.grid[axis]);
        match index.checked_sub(longer * (len + 1)) {
            Some(rest) => longer + rest / len,
            None => index / (len + 1),
        }
    }

    pub(super) fn of_rank(&self, mut rank: usize) -> Ranges<N> {
        let mut ranges = from_fn(|_| 0..0);
        for axis in (0..N).rev() {
            let block = rank % self.grid[axis];
            ranges[axis] = self.start(axis, block)..self.start(axis, block + 1);
            rank /= self.grid[axis];
        }
        ranges
    }

    /// The ranks that have elements of `patch`, which must lie within the array.
    pub(super) fn owners(&self, patch: &Ranges<N>) -> Result<impl Iterator<Item = usize> + use<N>> {
        let Self { shape, grid } = *self;
        if patch
            .iter()
            .zip(shape)
            .any(|(range, extent)| range.start > range.end || range.end > extent)
        {
            return Err(invalid(format!(
                "the patch {patch:?} does not lie within an array of {shape:?}"
            )));
        }
        let blocks = from_fn(|axis| match patch[axis].clone() {
            range if range.is_empty() => 0..0,
            range => self.block_with(axis, range.start)..self.block_with(axis, range.end - 1) + 1,
        });
        Ok(Cut { extents: grid, ranges: blocks }.rows().flatten())
    }
}

fn product<const N: usize>(extents: [usize; N]) -> Option<usize> {
    // An empty array is held to the same limit, so that no product of some extents overflows.
    extents.iter().try_fold(1usize, |all, &extent| all.checked_mul(extent.max(1)))?;
    Some(extents.iter().product())
}

pub(super) fn volume<const N: usize>(ranges: &Ranges<N>) -> usize {
    ranges.iter().map(Range::len).product()
}

/// A box of elements in an array of `extents`, whose last index varies fastest.
#[derive(Clone)]
pub(super) struct Cut<const N: usize> {
    extents: [usize; N],
    ranges: Ranges<N>,
}

impl<const N: usize> Cut<N> {
    /// The elements of `whole` that are also in `other`.
    pub(super) fn new(whole: &Ranges<N>, other: &Ranges<N>) -> Self {
        let common = |axis: usize| {
            let Range { start, end } = whole[axis];
            other[axis].start.max(start) - start..other[axis].end.min(end) - start
        };
        Self { extents: from_fn(|axis| whole[axis].len()), ranges: from_fn(common) }
    }

    pub(super) fn len(&self) -> usize {
        volume(&self.ranges)
    }

    /// The offset of the element with this `number` in the box.
    fn offset(&self, mut number: usize) -> usize {
        let (mut offset, mut stride) = (0, 1);
        for (range, extent) in self.ranges.iter().zip(self.extents).rev() {
            offset += (range.start + number % range.len()) * stride;
            (number, stride) = (number / range.len(), stride * extent);
        }
        offset
    }

    /// The offsets from the first element to the last, of a box that is not empty.
    pub(super) fn span(&self) -> Range<usize> {
        self.offset(0)..self.offset(self.len() - 1) + 1
    }

    /// The offsets of each row.
    pub(super) fn rows(self) -> impl Iterator<Item = Range<usize>> {
        let row = self.ranges[N - 1].len();
        (0..self.len())
            .step_by(row.max(1))
            .map(move |first| self.offset(first))
            .map(move |at| at..at + row)
    }

    /// Copies `packed`, which has the elements of the box, to their places in `array`.
    pub(super) fn scatter<T: Copy>(self, mut packed: &[T], array: &mut [T]) {
        for row in self.rows() {
            array[row.clone()]
                .copy_from_slice(packed.split_off(..row.len()).expect("it has every row"));
        }
    }

    /// Selects the box within its span. `None` if it fills that.
    pub(super) fn layout<T: Pod>(&self) -> Result<Option<Layout<T>>> {
        if self.span().len() == self.len() {
            return Ok(None);
        }
        let from_zero = Self { ranges: from_fn(|axis| 0..self.ranges[axis].len()), ..*self };
        // A strided layout has only so many levels.
        let strided = Layout::subarray(&self.extents, &from_zero.ranges);
        strided.or_else(|_| Layout::indexed(from_zero.rows())).map(Some)
    }
}
