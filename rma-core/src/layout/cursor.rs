//! Walks a shape, one run of contiguous bytes at a time.

use super::{Block, Form, LEVELS, Level, Shape};

/// A position in a shape. The caller must stop at the shape's end; until then, every run lies within its extent.
pub struct Cursor<'a> {
    at: usize,
    /// What is left of the current block.
    left: usize,
    /// The gap from the end of a block to the start of the next in its row, how many more blocks the row has, and
    /// their length. A row is the innermost level, kept apart because it changes at every step.
    gap: usize,
    row_left: usize,
    block: usize,
    rest: Rest<'a>,
}

/// `count` runs of `len` bytes, on each of two sides.
pub struct Row {
    pub offsets: [usize; 2],
    pub steps: [usize; 2],
    pub len: usize,
    pub count: usize,
}

enum Rest<'a> {
    Rows { start: usize, levels: &'a [Level], indices: [usize; LEVELS] },
    Blocks { origin: usize, blocks: &'a [Block] },
}

impl<'a> Cursor<'a> {
    /// Starts at `position` of a shape that lies at `origin`. With no shape, all bytes are selected.
    #[inline(always)]
    pub fn new(shape: Option<&'a Shape>, origin: usize, position: usize) -> Self {
        let rest = Rest::Blocks { origin, blocks: &[] };
        let (at, left) = (origin.wrapping_add(position), usize::MAX);
        let mut this = Self { at, left, gap: 0, row_left: 0, block: 0, rest };
        if let Some(shape) = shape.filter(|shape| position < shape.len) {
            this.seek(shape, origin, position);
        }
        this
    }

    fn seek(&mut self, shape: &'a Shape, origin: usize, position: usize) {
        match &shape.form {
            Form::Indexed(blocks) => {
                let next = blocks.partition_point(|block| block.position <= position);
                let (block, blocks) = (blocks[next - 1], &blocks[next..]);
                let skip = position - block.position;
                (self.at, self.left) = (origin + block.offset + skip, block.len - skip);
                self.rest = Rest::Blocks { origin, blocks };
            }
            &Form::Strided { start, block, ref levels } => {
                let (mut number, skip) = (position / block, position % block);
                let (mut at, mut indices) = (origin + start + skip, [0; LEVELS]);
                for (level, index) in levels.iter().zip(&mut indices) {
                    (number, *index) = (number / level.count, number % level.count);
                    at += *index * level.stride;
                }
                (self.at, self.left, self.block) = (at, block - skip, block);
                if let Some(row) = levels.first() {
                    (self.gap, self.row_left) =
                        (row.stride.wrapping_sub(block), row.count - 1 - indices[0]);
                }
                self.rest = Rest::Rows { start: origin + start, levels, indices };
            }
        }
    }

    /// The length of the next contiguous run.
    #[inline(always)]
    pub fn run(&mut self) -> usize {
        if self.left == 0 {
            if self.row_left > 0 {
                self.row_left -= 1;
                (self.at, self.left) = (self.at.wrapping_add(self.gap), self.block);
            } else {
                (self.at, self.left, self.row_left) = self.rest.next(self.block);
            }
        }
        self.left
    }

    /// Moves past `len` bytes of the run, and returns their offset.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> usize {
        self.left -= len;
        self.at += len;
        self.at - len
    }

    /// How many whole blocks of `len` bytes come next in the row, if the run is one of them.
    #[inline(always)]
    fn blocks(&self, len: usize) -> Option<usize> {
        (self.left == len && self.block == len).then_some(self.row_left + 1)
    }

    /// Moves past `count` pieces, which are whole blocks of the row or lie within the run. Returns
    /// the offset of the first, and the step from one to the next, which may wrap.
    #[inline(always)]
    fn take_pieces(&mut self, len: usize, count: usize) -> (usize, usize) {
        if len * count <= self.left {
            return (self.take(len * count), len);
        }
        let (first, step) = (self.at, self.block.wrapping_add(self.gap));
        self.at = first.wrapping_add(step.wrapping_mul(count - 1)) + len;
        (self.left, self.row_left) = (0, self.row_left + 1 - count);
        (first, step)
    }

    /// Advances both cursors past as many runs as are evenly spaced on both sides, up to `most` bytes in all.
    #[inline(always)]
    pub fn take_row(&mut self, other: &mut Self, most: usize) -> Row {
        let len = most.min(self.run()).min(other.run());
        let count = match (self.blocks(len), other.blocks(len)) {
            (None | Some(1), None | Some(1)) => 1,
            (Some(ours), Some(theirs)) => ours.min(theirs).min(most / len),
            (Some(ours), None) => ours.min(most.min(other.left) / len),
            (None, Some(theirs)) => theirs.min(most.min(self.left) / len),
        };
        let sides = [self.take_pieces(len, count), other.take_pieces(len, count)];
        Row { offsets: sides.map(|side| side.0), steps: sides.map(|side| side.1), len, count }
    }
}

impl Rest<'_> {
    /// The offset and length of the next row's first block, and how many blocks follow it there.
    #[inline]
    fn next(&mut self, block: usize) -> (usize, usize, usize) {
        match self {
            Self::Blocks { origin, blocks } => {
                let next = blocks.split_off_first().expect("the walk stops at the end");
                (*origin + next.offset, next.len, 0)
            }
            Self::Rows { start, levels, indices } => {
                let (mut at, mut carries) = (*start, true);
                for (level, index) in levels.iter().zip(indices).skip(1) {
                    *index += usize::from(carries);
                    carries = *index == level.count;
                    *index = if carries { 0 } else { *index };
                    at += *index * level.stride;
                }
                assert!(!carries, "the walk stops at the end");
                (at, block, levels[0].count - 1)
            }
        }
    }
}
