//! A selection of bytes, in an order: strided or indexed.
//!
//! A byte's *position* is its index among the selected bytes, and its *offset* is where it lies in memory.

mod cursor;

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use cursor::{Cursor, Row};

pub const LEVELS: usize = 8;
const STRIDED: u64 = 0;
const INDEXED: u64 = 1;

/// `count` copies of all that lies within this level, each `stride` bytes after the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level {
    pub count: usize,
    pub stride: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Block {
    offset: usize,
    len: usize,
    position: usize,
}

/// Neighbouring blocks are merged, and none is empty unless all are.
#[derive(Debug, PartialEq, Eq)]
enum Form {
    Strided { start: usize, block: usize, levels: Vec<Level> },
    Indexed(Vec<Block>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    Overflow,
    TooDeep,
}

#[derive(Debug)]
pub struct Shape {
    form: Form,
    id: u64,
    len: usize,
    extent: usize,
    longest: usize,
    /// Every offset and length is a multiple of this power of two.
    grain: usize,
    overlaps: OnceLock<bool>,
}

fn bounded(value: Option<usize>) -> Result<usize, Flaw> {
    value.filter(|&value| value <= isize::MAX as usize).ok_or(Flaw::Overflow)
}

impl Shape {
    /// `bits` is the bitwise OR of all offsets and lengths.
    fn new(form: Form, len: usize, extent: usize, longest: usize, bits: usize) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (id, grain) = (NEXT.fetch_add(1, Relaxed), 1 << bits.trailing_zeros().min(62));
        Self { form, id, len, extent, longest, grain, overlaps: OnceLock::new() }
    }

    /// The innermost level comes first.
    pub fn strided(start: usize, mut block: usize, given: &[Level]) -> Result<Self, Flaw> {
        if block == 0 || given.iter().any(|level| level.count == 0) {
            return Self::indexed([]);
        }
        let (mut len, mut extent) = (block, bounded(start.checked_add(block))?);
        let mut levels: Vec<Level> = Vec::new();
        for &Level { count, stride } in given.iter().filter(|level| level.count > 1) {
            len = bounded(len.checked_mul(count))?;
            extent = bounded(stride.checked_mul(count - 1).and_then(|by| by.checked_add(extent)))?;
            match levels.last_mut() {
                None if stride == block => block *= count,
                Some(inner) if inner.stride.checked_mul(inner.count) == Some(stride) => {
                    inner.count *= count
                }
                _ => levels.push(Level { count, stride }),
            }
        }
        if levels.len() > LEVELS {
            return Err(Flaw::TooDeep);
        }
        let bits = levels.iter().fold(start | block, |bits, level| bits | level.stride);
        Ok(Self::new(Form::Strided { start, block, levels }, len, extent, block, bits))
    }

    /// Takes the offset and the length of each block.
    pub fn indexed(given: impl IntoIterator<Item = (usize, usize)>) -> Result<Self, Flaw> {
        let (mut blocks, mut position, mut extent) = (Vec::<Block>::new(), 0usize, 0);
        for (offset, len) in given.into_iter().filter(|&(_, len)| len > 0) {
            extent = extent.max(bounded(offset.checked_add(len))?);
            let end = bounded(position.checked_add(len))?;
            match blocks.last_mut() {
                Some(last) if last.offset + last.len == offset => last.len += len,
                _ => blocks.push(Block { offset, len, position }),
            }
            position = end;
        }
        let longest = blocks.iter().map(|block| block.len).max().unwrap_or(0);
        let bits = blocks.iter().fold(0, |bits, block| bits | block.offset | block.len);
        Ok(Self::new(Form::Indexed(blocks), position, extent, longest, bits))
    }

    /// An id that no other shape in this process has.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// How many bytes are selected.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Every selected byte lies below this offset.
    pub fn extent(&self) -> usize {
        self.extent
    }

    pub fn longest_block(&self) -> usize {
        self.longest
    }

    /// How many blocks an indexed shape has.
    pub fn blocks(&self) -> usize {
        self.pairs() - 1
    }

    /// Whether the shape selects only whole aligned words of `size` bytes, which is a power of two.
    pub fn is_aligned(&self, size: usize) -> bool {
        self.grain >= size
    }

    /// Whether successive blocks mostly lie within `distance` of each other.
    pub fn is_dense(&self, distance: usize) -> bool {
        matches!(&self.form, Form::Strided { levels, .. }
            if levels.first().is_some_and(|level| level.stride <= distance && level.count >= 8))
    }

    /// Whether any byte is selected twice. The first call may take time and a bit of memory for each
    /// byte of the extent, so that must be known to be the size of real memory.
    pub fn overlaps(&self) -> bool {
        *self.overlaps.get_or_init(|| {
            self.len > self.extent
                || match &self.form {
                    Form::Strided { block, levels, .. } => {
                        !is_nested(*block, levels) && self.marks_twice()
                    }
                    Form::Indexed(blocks) => {
                        let mut sorted = blocks.clone();
                        sorted.sort_unstable_by_key(|block| block.offset);
                        sorted.windows(2).any(|pair| pair[0].offset + pair[0].len > pair[1].offset)
                    }
                }
        })
    }

    fn marks_twice(&self) -> bool {
        let mut marks = vec![0u64; (self.extent / self.grain).div_ceil(64)];
        let mut cursor = Cursor::new(Some(self), 0, 0);
        (0..self.len / self.grain).any(|_| {
            cursor.run();
            let index = cursor.take(self.grain) / self.grain;
            let (word, bit) = (&mut marks[index / 64], 1 << (index % 64));
            std::mem::replace(word, *word | bit) & bit != 0
        })
    }

    /// The length of the shape's description, in pairs of words.
    pub fn pairs(&self) -> usize {
        match &self.form {
            Form::Strided { levels, .. } => 2 + levels.len(),
            Form::Indexed(blocks) => 1 + blocks.len(),
        }
    }

    pub fn pair(&self, index: usize) -> [u64; 2] {
        let pair = match (&self.form, index) {
            (Form::Strided { .. }, 0) => return [STRIDED, 0],
            (Form::Indexed(_), 0) => return [INDEXED, 0],
            (&Form::Strided { start, block, .. }, 1) => [start, block],
            (Form::Strided { levels, .. }, _) => {
                [levels[index - 2].count, levels[index - 2].stride]
            }
            (Form::Indexed(blocks), _) => [blocks[index - 1].offset, blocks[index - 1].len],
        };
        pair.map(|word| word as u64)
    }

    /// Checks a description that came from a peer.
    pub fn from_pairs(pairs: &[[u64; 2]]) -> Option<Self> {
        let split = |&[a, b]: &[u64; 2]| (a as usize, b as usize);
        match pairs {
            [[STRIDED, 0], [start, block], levels @ ..] if levels.len() <= LEVELS => {
                let levels =
                    levels.iter().map(split).map(|(count, stride)| Level { count, stride });
                Self::strided(*start as usize, *block as usize, &levels.collect::<Vec<_>>()).ok()
            }
            [[INDEXED, 0], blocks @ ..] => Self::indexed(blocks.iter().map(split)).ok(),
            _ => None,
        }
    }
}

/// The offset of the byte at `position`, and how many bytes are contiguous from there on.
/// With no shape, all bytes are selected.
#[inline(always)]
pub fn locate(shape: Option<&Shape>, position: usize) -> (usize, usize) {
    if shape.is_none() {
        return (position, usize::MAX);
    }
    let mut cursor = Cursor::new(shape, 0, position);
    let run = cursor.run();
    (cursor.take(0), run)
}

/// The offsets of each contiguous run of the bytes at `positions`, which the shape has.
#[inline]
pub fn runs(shape: Option<&Shape>, positions: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let (mut cursor, mut left) = (Cursor::new(shape, 0, positions.start), positions.len());
    std::iter::from_fn(move || {
        let len = (left > 0).then(|| cursor.run().min(left))?;
        left -= len;
        let offset = cursor.take(len);
        Some(offset..offset + len)
    })
}

/// Whether, in some order, each level steps over all of those within it.
fn is_nested(block: usize, levels: &[Level]) -> bool {
    let mut sorted = levels.to_vec();
    sorted.sort_unstable_by_key(|level| level.stride);
    let step = |span: usize, level: &Level| {
        (level.stride >= span).then(|| span + level.stride * (level.count - 1))
    };
    sorted.iter().try_fold(block, step).is_some()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    /// A shape, and the offset of each byte that it selects.
    fn shapes() -> impl Strategy<Value = (Shape, Vec<usize>)> {
        let levels = prop::collection::vec((0usize..4, 0usize..30), 0..5);
        let strided = (0usize..9, 0usize..5, levels).prop_map(|(start, block, levels)| {
            let model = levels.iter().fold(Vec::from_iter(start..start + block), |inner, level| {
                (0..level.0).flat_map(|n| inner.iter().map(move |at| at + n * level.1)).collect()
            });
            let levels = levels.into_iter().map(|(count, stride)| Level { count, stride });
            (Shape::strided(start, block, &levels.collect::<Vec<_>>()).unwrap(), model)
        });
        let indexed = prop::collection::vec((0usize..60, 0usize..6), 0..8).prop_map(|blocks| {
            let model = blocks.iter().flat_map(|&(at, len)| at..at + len).collect();
            (Shape::indexed(blocks).unwrap(), model)
        });
        prop_oneof![strided, indexed]
    }

    proptest! {
        #[test]
        fn a_shape_agrees_with_a_list_of_its_bytes((shape, model) in shapes(), from in 0usize..99, step in 1usize..9) {
            prop_assert_eq!(shape.size(), model.len());
            prop_assert_eq!(shape.extent(), model.iter().max().map_or(0, |last| last + 1));
            prop_assert_eq!(shape.overlaps(), BTreeSet::from_iter(&model).len() < model.len());
            let from = from.min(model.len());
            let (mut cursor, mut seen) = (Cursor::new(Some(&shape), 100, from), Vec::new());
            while from + seen.len() < model.len() {
                let len = cursor.run().min(step);
                let at = cursor.take(len) - 100;
                seen.extend(at..at + len);
            }
            prop_assert_eq!(seen, &model[from..]);
            let pairs: Vec<_> = (0..shape.pairs()).map(|index| shape.pair(index)).collect();
            prop_assert_eq!(Shape::from_pairs(&pairs).unwrap().form, shape.form);
        }

        #[test]
        fn any_description_is_refused_or_stays_within_its_extent(
            kind in 0u64..3, pairs in prop::collection::vec([0u32..65, 0u32..65], 0..11), at: usize,
        ) {
            let pairs = pairs.into_iter().map(|pair| pair.map(|bits| u64::MAX.unbounded_shr(bits)));
            let pairs: Vec<_> = [[kind, 0]].into_iter().chain(pairs).collect();
            if let Some(shape) = Shape::from_pairs(&pairs).filter(|shape| shape.size() > 0) {
                let mut cursor = Cursor::new(Some(&shape), 0, at % shape.size());
                let len = cursor.run();
                prop_assert!(cursor.take(len) + len <= shape.extent());
            }
        }
    }
}
