//! Fence epochs.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use rma_core::collective::SyncKind;

use super::tenure::{Keeper, Tenure};
use super::{Fence, Handover, Neighbour, ReadOnly, ReadWrite, Rights, Window};
use crate::{Operation, Part, Remote, Result};

/// The time between two fences, in which every rank may access every part. A [`ReadOnly`] one derefs
/// to this rank's part.
///
/// Each fence is a collective of the window: if ranks disagree on what follows it, or one has dropped
/// the window or is lost, all get an error. Dropping this drops the window.
#[must_use = "the window is dropped with it"]
pub struct FenceEpoch<T, R: Rights = ReadWrite> {
    pub(super) tenure: Tenure<T>,
    rights: PhantomData<fn() -> R>,
}

fn fence<T: Pod, K: Keeper<T>>(tenure: Tenure<T>, kind: SyncKind) -> Handover<K, T> {
    tenure.handle().send_held_in_job();
    tenure.lend(|driver, id, home| driver.windows().start_fence(id, home, kind))
}

impl<T: Pod> Window<T, Fence> {
    /// Starts an epoch, once every rank has given up its slice.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and then drops the window.
    pub fn fence(self) -> Handover<FenceEpoch<T>, T> {
        fence(self.tenure, SyncKind::Fence)
    }

    /// Starts an epoch in which ranks may only read, and so keep their slices for reading.
    ///
    /// # Cancel safety
    ///
    /// As for [`fence`](Self::fence).
    pub fn fence_read_only(self) -> Handover<FenceEpoch<T, ReadOnly>, T> {
        fence(self.tenure, SyncKind::ReadOnlyFence)
    }
}

impl<T: Pod> FenceEpoch<T, ReadOnly> {
    /// The part of `rank` as a slice, with no copy. It is `None` unless shared memory leads to that rank, and also
    /// while 512 slices of that rank's memory exist. Then get the elements from the [`target`](Self::target).
    ///
    /// ```
    /// use rma_async::window::{Fence, Window};
    /// # use rma_async::{Result, World};
    /// # async fn rank(world: World) -> Result<()> {
    ///
    /// let mut window = Window::<usize, Fence>::allocate(&world, 100).await?;
    /// window.fill(world.rank());
    /// let (epoch, other) = (window.fence_read_only().await?, 1 - world.rank());
    /// let sum: usize = match epoch.neighbour(other).await? {
    ///     Some(theirs) => theirs.iter().sum(),
    ///     None => epoch.target(other).await?.get_vec(0, 100).await?.iter().sum(),
    /// };
    /// assert_eq!(sum, 100 * other);
    /// epoch.end().await?;
    /// # world.close().await }
    /// # futures::executor::block_on(futures::future::try_join_all(World::local(2)?.into_iter().map(rank)))?;
    /// # Ok::<(), rma_async::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`target`](Self::target).
    ///
    /// # Cancel safety
    ///
    /// Nothing is lost.
    pub async fn neighbour(&self, rank: usize) -> Result<Option<Neighbour<'_, T>>> {
        Ok(Neighbour::of(&self.target(rank).await?))
    }
}

impl<T: Pod, R: Rights> FenceEpoch<T, R> {
    /// This rank's part, as the source of a put.
    pub fn part(&self) -> Part<'_, T> {
        self.tenure.part()
    }

    /// A handle to the part of `rank`, for this epoch. The window's first for each rank costs a round trip.
    ///
    /// # Cancel safety
    ///
    /// Nothing is lost.
    pub fn target(&self, rank: usize) -> Operation<Remote<T>> {
        self.tenure.target(rank)
    }

    /// Ends this epoch, and gives the window back once the operations of all ranks have ended.
    ///
    /// # Cancel safety
    ///
    /// As for [`Window::fence`].
    pub fn end(self) -> Handover<Window<T, Fence>, T> {
        fence(self.tenure, SyncKind::LastFence)
    }

    /// An [`end`](Self::end) and a [`fence`](Window::fence), with one barrier.
    ///
    /// # Cancel safety
    ///
    /// As for [`Window::fence`].
    pub fn next(self) -> Handover<FenceEpoch<T>, T> {
        fence(self.tenure, SyncKind::Fence)
    }

    /// An [`end`](Self::end) and a [`fence_read_only`](Window::fence_read_only), with one barrier.
    ///
    /// # Cancel safety
    ///
    /// As for [`Window::fence`].
    pub fn next_read_only(self) -> Handover<FenceEpoch<T, ReadOnly>, T> {
        fence(self.tenure, SyncKind::ReadOnlyFence)
    }
}

impl<T: Pod, R: Rights> Keeper<T> for FenceEpoch<T, R> {
    fn keep(tenure: Tenure<T>) -> Self {
        Self { tenure, rights: PhantomData }
    }
}

impl<T: Pod, R: Rights> fmt::Debug for FenceEpoch<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FenceEpoch").field("len", &self.tenure.len()).finish_non_exhaustive()
    }
}
