//! [`Layout`].

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::element::Element;
use rma_core::error::{Result, invalid, within};
use rma_core::layout::{Flaw, LEVELS, Level, Shape};

use crate::memory::resolve;

/// Some elements of an array, in an order: strided, or indexed.
///
/// [`Remote::select`](crate::Remote::select) applies one to the remote side of an operation, and
/// [`select_local`](crate::Remote::select_local) to its buffer. Small blocks are packed, and large
/// ones move in place. Make it once and reuse it: it is cheap to clone, is checked once, and a peer
/// remembers the last 255 that it was sent. Offsets, lengths and strides count elements.
///
/// ```
/// use rma_async::Layout;
///
/// # futures::executor::block_on(async {
/// # let world = rma_async::World::local(1)?.remove(0);
/// # let peer = world.peer(0)?;
/// let grid = peer.alloc::<u32>(3 * 4).await?; // three rows of four
/// let column = Layout::subarray(&[3, 4], &[0..3, 0..1])?;
///
/// grid.select(&column).put(2, world.buf_from(&[7, 8, 9])?).await?;
/// assert_eq!(grid.get_vec(0, 12).await?, [0, 0, 7, 0, 0, 0, 8, 0, 0, 0, 9, 0]);
/// # Ok::<(), rma_async::Error>(()) }).unwrap();
/// ```
pub struct Layout<T> {
    pub(crate) shape: Arc<Shape>,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Layout<T> {
    fn new(shape: std::result::Result<Shape, Flaw>) -> Result<Self> {
        // Checks the element type's size and alignment at compile time.
        let size = Element::of::<T>().size();
        match shape {
            Ok(shape) => Ok(Self { shape: Arc::new(shape), element: PhantomData }),
            Err(Flaw::Overflow) => Err(invalid(format!(
                "this layout of {size}-byte elements overflows the address space"
            ))),
            Err(Flaw::TooDeep) => Err(invalid(format!("a layout has at most {LEVELS} levels"))),
        }
    }

    /// It saturates at a size that no shape accepts.
    fn bytes(elements: usize) -> usize {
        elements.saturating_mul(size_of::<T>())
    }

    fn strided_from(start: usize, block: usize, levels: &[(usize, usize)]) -> Result<Self> {
        let level = |&(count, stride)| Level { count, stride: Self::bytes(stride) };
        let levels: Vec<Level> = levels.iter().map(level).collect();
        Self::new(Shape::strided(Self::bytes(start), Self::bytes(block), &levels))
    }

    /// Blocks of `block` elements, repeated at each of up to eight `levels`, the innermost first. A
    /// level `(count, stride)` is `count` copies of all within it, whose starts are `stride` apart.
    ///
    /// So `strided(2, &[(3, 10)])` selects the elements 0, 1, 10, 11, 20 and 21.
    ///
    /// # Errors
    ///
    /// If there are more levels, or it overflows the address space.
    pub fn strided(block: usize, levels: &[(usize, usize)]) -> Result<Self> {
        if levels.len() > LEVELS {
            return Self::new(Err(Flaw::TooDeep));
        }
        Self::strided_from(0, block, levels)
    }

    /// The part of a grid with the extents `grid` that lies within `ranges`. The last index varies
    /// fastest, as in nested arrays.
    ///
    /// # Errors
    ///
    /// If there is not one range for each dimension, a range leaves the grid, it takes more than
    /// eight levels, as no grid of nine dimensions does, or it overflows the address space.
    pub fn subarray(grid: &[usize], ranges: &[Range<usize>]) -> Result<Self> {
        if grid.len() != ranges.len() {
            let (dimensions, ranges) = (grid.len(), ranges.len());
            return Err(invalid(format!(
                "the grid has {dimensions} dimensions, but there are {ranges} ranges"
            )));
        }
        let (mut start, mut stride, mut levels) = (0usize, 1usize, Vec::new());
        for (&extent, range) in grid.iter().zip(ranges).rev() {
            let (first, count) = resolve(range.clone(), extent)?;
            levels.push((count, stride));
            start = start.saturating_add(first.saturating_mul(stride));
            stride = stride.saturating_mul(extent);
        }
        Self::strided_from(start, 1, &levels)
    }

    /// The elements in each of `blocks`, in the order given.
    ///
    /// # Errors
    ///
    /// If a range ends before it starts, or it overflows the address space.
    pub fn indexed(blocks: impl IntoIterator<Item = Range<usize>>) -> Result<Self> {
        let mut flaw = Ok(());
        let blocks = blocks
            .into_iter()
            .map_while(|block| resolve(block, usize::MAX).map_err(|error| flaw = Err(error)).ok());
        let shape =
            Shape::indexed(blocks.map(|(start, len)| (Self::bytes(start), Self::bytes(len))));
        flaw.and(Self::new(shape))
    }

    /// The element at each of `indices`, in the order given.
    ///
    /// # Errors
    ///
    /// If it overflows the address space.
    pub fn elements(indices: impl IntoIterator<Item = usize>) -> Result<Self> {
        Self::new(Shape::indexed(indices.into_iter().map(|at| (Self::bytes(at), size_of::<T>()))))
    }

    /// How many elements it selects.
    pub fn len(&self) -> usize {
        self.shape.size() / size_of::<T>()
    }

    /// Whether it selects none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The length of the shortest array that has them all.
    pub fn extent(&self) -> usize {
        self.shape.extent() / size_of::<T>()
    }

    /// Checks that it fits among `limit` elements at `offset`, and that none that `is_written` is so twice.
    pub(crate) fn check(&self, limit: usize, offset: usize, is_written: bool) -> Result<()> {
        within(limit, offset, self.extent())?;
        if is_written && self.shape.overlaps() {
            return Err(invalid("a layout that is written to must not select an element twice"));
        }
        Ok(())
    }
}

impl<T> Clone for Layout<T> {
    fn clone(&self) -> Self {
        Self { shape: self.shape.clone(), element: PhantomData }
    }
}

impl<T: Pod> fmt::Debug for Layout<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layout").field("len", &self.len()).field("extent", &self.extent()).finish()
    }
}
