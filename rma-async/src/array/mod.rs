//! Global arrays: one array of any number of dimensions, cut into a block for each rank of a world.
//!
//! A [`GlobalArray`] is closed, and each rank has its own block as a slice. All ranks [open](GlobalArray::open) it
//! together, and then any may get, put or accumulate any [`Patch`], on whichever ranks that lies. A [`Counter`] deals out the work.
//!
//! ```
//! use rma_async::array::{Counter, GlobalArray};
//! use rma_async::{Reduction, Result, World};
//!
//! async fn rank(world: World) -> Result<()> {
//!     let mut array = GlobalArray::<u64, 2>::new(&world, [4, 6]).await?;
//!     array.fill(100);
//!
//!     // Each row is added to once, by whichever rank draws it.
//!     let (array, rows) = (array.open().await?, Counter::new(&world).await?);
//!     while let row @ ..4 = rows.draw().await? as usize {
//!         let patch = array.patch([row..row + 1, 0..6]).await?;
//!         drop(patch.accumulate(&[row as u64; 6], Reduction::SUM)); // the `sync` waits for it
//!     }
//!     let array = array.sync().await?;
//!
//!     let column = array.patch([0..4, 5..6]).await?.get(world.buf(4)?).await?;
//!     assert_eq!(*column, [100, 101, 102, 103]);
//!     array.close().await?;
//!     world.close().await
//! }
//! # futures::executor::block_on(futures::future::try_join_all(World::local(3)?.into_iter().map(rank)))?;
//! # Ok::<(), rma_async::Error>(())
//! ```
//!
//! An array is a [window](crate::window) whose epochs are fences, and fails as one does. If a call that takes the array by value fails or
//! is cancelled, the array is gone. Dropping an array frees it, once every rank has dropped it.

mod blocks;
mod counter;
mod patch;

use std::fmt;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;
use rma_core::collective::{Intent, Kind};
use rma_core::error::Result;

use blocks::{Blocks, volume};
pub use counter::Counter;
pub use patch::Patch;

use crate::World;
use crate::window::{Fence, FenceEpoch, ReadOnly, ReadWrite, Rights, Window};

/// A closed array. It derefs to this rank's [block](Self::block), in which the last index varies fastest.
pub struct GlobalArray<T, const N: usize> {
    world: World,
    blocks: Blocks<N>,
    window: Window<T, Fence>,
}

/// An array in which every rank may access every element. A [`ReadOnly`] one still derefs to this rank's block.
#[must_use = "the array is dropped with it"]
pub struct OpenArray<T, const N: usize, R: Rights = ReadWrite> {
    world: World,
    blocks: Blocks<N>,
    epoch: FenceEpoch<T, R>,
}

/// What both states of an array know of its blocks.
macro_rules! geometry {
    () => {
        /// The extent of each dimension.
        pub fn shape(&self) -> [usize; N] {
            self.blocks.shape
        }

        /// How many blocks there are along each dimension. The ranks have them in order, with the last dimension varying fastest.
        pub fn grid(&self) -> [usize; N] {
            self.blocks.grid
        }

        /// The indices of this rank's block. It may be empty.
        pub fn block(&self) -> [Range<usize>; N] {
            self.blocks.of_rank(self.world.rank())
        }

        /// The indices of the block of `rank`, if there is such a rank.
        pub fn block_of(&self, rank: usize) -> Option<[Range<usize>; N]> {
            (rank < self.world.size()).then(|| self.blocks.of_rank(rank))
        }

        /// The rank that has the element at `index`, if there is such an element.
        pub fn owner(&self, index: [usize; N]) -> Option<usize> {
            self.blocks.owners(&index.map(|at| at..at.saturating_add(1))).ok()?.next()
        }
    };
}

impl<T: Pod, const N: usize> GlobalArray<T, N> {
    geometry!();

    /// Makes an array of zeros, with blocks that are as near to cubes as the size of `world` allows. It is a
    /// [collective](World::barrier) of `world`, and all ranks pass the same `shape`.
    ///
    /// # Errors
    ///
    /// On every rank, if the ranks disagree or one cannot get its memory.
    ///
    /// # Cancel safety
    ///
    /// Once it has been polled, the world's next collective may fail.
    pub async fn new(world: &World, shape: [usize; N]) -> Result<Self> {
        Self::with_grid(world, shape, Blocks::even(shape, world.size()).grid).await
    }

    /// As [`new`](Self::new), with `grid[axis]` blocks along each axis.
    ///
    /// # Errors
    ///
    /// As for `new`, or if the grid does not have one block for each rank.
    ///
    /// # Cancel safety
    ///
    /// As for `new`.
    pub async fn with_grid(world: &World, shape: [usize; N], grid: [usize; N]) -> Result<Self> {
        const { assert!(N > 0, "an array has at least one dimension") };
        let blocks = Blocks { shape, grid };
        let intent =
            Intent::new(Kind::Array, Default::default(), 0).counted(&[shape, grid].concat());
        world.agree(intent, blocks.check(world.size())).await?;
        let window = Window::allocate(world, volume(&blocks.of_rank(world.rank()))).await?;
        Ok(Self { world: world.clone(), blocks, window })
    }

    /// Opens the array, once every rank has given up its slice.
    ///
    /// # Errors
    ///
    /// If a rank is lost, or does something else with the array.
    ///
    /// # Cancel safety
    ///
    /// The array is dropped.
    pub async fn open(self) -> Result<OpenArray<T, N>> {
        Ok(OpenArray { world: self.world, blocks: self.blocks, epoch: self.window.fence().await? })
    }

    /// As [`open`](Self::open), for gets alone, so each rank can still read its block as a slice.
    ///
    /// # Errors
    ///
    /// As for `open`.
    ///
    /// # Cancel safety
    ///
    /// The array is dropped.
    pub async fn open_read_only(self) -> Result<OpenArray<T, N, ReadOnly>> {
        let Self { world, blocks, window } = self;
        Ok(OpenArray { world, blocks, epoch: window.fence_read_only().await? })
    }
}

impl<T: Pod, const N: usize, R: Rights> OpenArray<T, N, R> {
    geometry!();

    /// The elements within `ranges`. The array's first patch on each rank costs a round trip.
    ///
    /// # Errors
    ///
    /// If the ranges do not lie within the array, or a rank that has some of the elements is lost.
    ///
    /// # Cancel safety
    ///
    /// Nothing is lost.
    pub async fn patch(&self, ranges: [Range<usize>; N]) -> Result<Patch<T, N>> {
        let owners = self.blocks.owners(&ranges)?;
        let targets: Vec<_> = owners.map(|rank| (rank, self.epoch.target(rank))).collect();
        let mut patch = Patch::new(self.world.clone(), ranges);
        for (rank, target) in targets {
            patch.add(&self.blocks.of_rank(rank), &target.await?)?;
        }
        Ok(patch)
    }

    /// Closes the array, once the operations of all ranks have ended.
    ///
    /// # Errors
    ///
    /// As for [`GlobalArray::open`], or if an operation has failed whose future did not return its error.
    ///
    /// # Cancel safety
    ///
    /// The array is dropped.
    pub async fn close(self) -> Result<GlobalArray<T, N>> {
        Ok(GlobalArray { world: self.world, blocks: self.blocks, window: self.epoch.end().await? })
    }
}

impl<T: Pod, const N: usize> OpenArray<T, N> {
    /// Waits until the operations of all ranks have ended, and leaves the array open. Patches end with it.
    ///
    /// # Errors
    ///
    /// As for [`close`](Self::close).
    ///
    /// # Cancel safety
    ///
    /// The array is dropped.
    pub async fn sync(self) -> Result<Self> {
        Ok(Self { epoch: self.epoch.next().await?, ..self })
    }
}

impl<T: Pod, const N: usize> Deref for GlobalArray<T, N> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.window
    }
}

impl<T: Pod, const N: usize> DerefMut for GlobalArray<T, N> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.window
    }
}

impl<T: Pod, const N: usize> Deref for OpenArray<T, N, ReadOnly> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.epoch
    }
}

impl<T, const N: usize> fmt::Debug for GlobalArray<T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GlobalArray").field(&self.blocks).finish()
    }
}

impl<T, const N: usize, R: Rights> fmt::Debug for OpenArray<T, N, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OpenArray").field(&self.blocks).finish()
    }
}
