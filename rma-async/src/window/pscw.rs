//! Post, start, complete and wait.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::error::{Cause, Result};
use rma_core::window::Terms;
use smallvec::SmallVec;

use super::tenure::{FromGranted, FromTarget, Guard, Keeper, Tenure, granted};
use super::{Halos, Handover, Neighbour, Pscw, ReadOnly, ReadWrite, Rights, Window};
use crate::engine::window::{Ending, Granted};
use crate::memory::resolve;
use crate::operation::Entry;
use crate::progress::Handle;
use crate::{Failed, Operation, Part, Remote};

/// The time in which the ranks that this one has [posted](Window::post) for may access its part. A
/// [`ReadOnly`] one derefs to that part, and one of [`Halos`] to its interior. Dropping it drops the window.
///
/// ```
/// use rma_async::window::{Pscw, Window};
/// # use rma_async::{Result, World};
/// # async fn rank(world: World) -> Result<()> {
/// # let (left, right) = ((world.rank() + 2) % 3, (world.rank() + 1) % 3);
///
/// let window = Window::<usize, Pscw>::allocate(&world, 1).await?;
/// let exposure = window.post([left]).await?;
/// let access = exposure.start([right]).await?;
/// access.target(right).await?.put_value(0, world.rank()).await?;
/// access.complete().await?;
/// assert_eq!(*exposure.wait().await?, [left]);
/// # world.close().await }
/// # futures::executor::block_on(futures::future::try_join_all(World::local(3)?.into_iter().map(rank)))?;
/// # Ok::<(), rma_async::Error>(())
/// ```
#[must_use = "the window is dropped with it"]
pub struct Exposure<T, R: Rights = ReadWrite> {
    pub(super) tenure: Tenure<T>,
    /// The bytes that an exposure of halos keeps.
    pub(super) interior: Range<usize>,
    rights: PhantomData<fn() -> R>,
}

/// The time in which this rank may access the parts of those that it has [started](Window::start) an
/// epoch for. End it with [`complete`](Self::complete). If it is dropped instead, its data may be
/// incomplete, so each target's [`wait`](Exposure::wait) fails.
#[must_use = "the targets fail unless this is completed"]
pub struct Access<T> {
    guard: Guard,
    element: PhantomData<fn() -> T>,
}

/// Their numbers in the job, in order and each once.
#[inline(always)]
fn members(handle: &Handle, ranks: impl IntoIterator<Item = usize>) -> Result<SmallVec<[Rank; 8]>> {
    let mut members = SmallVec::new();
    for rank in ranks {
        members.push(handle.member(rank)?);
    }
    if members.len() > 1 {
        members.sort_unstable();
        members.dedup();
    }
    Ok(members)
}

#[inline(always)]
fn start<T: Pod>(
    tenure: &Tenure<T>,
    targets: impl IntoIterator<Item = usize>,
) -> Operation<Access<T>> {
    let (handle, window) = (tenure.handle(), tenure.id());
    let targets = match members(handle, targets) {
        Ok(targets) => targets,
        Err(error) => return Operation::refused(error),
    };
    match handle.locked(|driver| {
        let spin = &mut driver.brief_spin();
        driver.windows().start_at_once(window, &targets, spin)
    }) {
        Some(epoch) => {
            let access = Access::from_granted(Granted::Epoch(window, epoch), handle);
            Operation::offering(access, |access| access.guard.give_back())
        }
        None => match handle.locked(|driver| driver.windows().start_access(window, &targets)) {
            Ok(id) => granted(Entry::new(handle, id)),
            Err(error) => Operation::refused(error),
        },
    }
}

impl<T: Pod> Window<T, Pscw> {
    /// Lets each of `origins` have one access epoch on this rank's part. It does not wait for them.
    ///
    /// Fails, and gives the window back, if there is no such rank or this one has closed.
    ///
    /// # Cancel safety
    ///
    /// The origins have their epochs all the same, and the window is dropped.
    pub fn post(
        self,
        origins: impl IntoIterator<Item = usize>,
    ) -> Operation<Exposure<T>, Failed<Self>> {
        self.expose(origins, true, Ok(None))
    }

    /// A [`post`](Self::post) after which the origins may only read, and so this rank keeps its slice for reading.
    ///
    /// # Cancel safety
    ///
    /// As for [`post`](Self::post).
    pub fn post_read_only(
        self,
        origins: impl IntoIterator<Item = usize>,
    ) -> Operation<Exposure<T, ReadOnly>, Failed<Self>> {
        self.expose(origins, false, Ok(None))
    }

    /// A [`post`](Self::post) that keeps the `interior` of the part as a slice, to read and to write. The origins may
    /// access the two [halos](Access::halos): the elements before the interior, and those after it.
    ///
    /// It also fails if `interior` does not lie within the part.
    ///
    /// ```
    /// use rma_async::window::{Pscw, Window};
    /// # use rma_async::{Result, World};
    /// # async fn rank(world: World) -> Result<()> {
    /// # let (left, right) = ((world.rank() + 2) % 3, (world.rank() + 1) % 3);
    ///
    /// let mut row = Window::<usize, Pscw>::allocate(&world, 1 + 4 + 1).await?;
    /// row.fill(world.rank());
    /// let mut interior = row.post_halos([left], 1..5).await?;
    /// let access = interior.start([right]).await?;
    /// let [before, _after] = access.halos(right).await?;
    /// drop(before.put_slice(0, &interior[3..]));
    /// let completing = access.complete();
    /// interior[1..3].fill(9); // while the halo travels
    /// completing.await?;
    /// let row = interior.wait().await?;
    /// assert_eq!(row[..4], [left, world.rank(), 9, 9]);
    /// # world.close().await }
    /// # futures::executor::block_on(futures::future::try_join_all(World::local(3)?.into_iter().map(rank)))?;
    /// # Ok::<(), rma_async::Error>(())
    /// ```
    ///
    /// # Cancel safety
    ///
    /// As for [`post`](Self::post).
    pub fn post_halos(
        self,
        origins: impl IntoIterator<Item = usize>,
        interior: impl RangeBounds<usize>,
    ) -> Operation<Exposure<T, Halos>, Failed<Self>> {
        let bytes =
            |(first, len)| Some([first, first + len].map(|at: usize| (at * size_of::<T>()) as u64));
        let interior = resolve(interior, self.len()).map(bytes);
        self.expose(origins, true, interior)
    }

    fn expose<R: Rights>(
        self,
        origins: impl IntoIterator<Item = usize>,
        is_writable: bool,
        interior: Result<Option<[u64; 2]>>,
    ) -> Operation<Exposure<T, R>, Failed<Self>> {
        let (handle, id) = (self.tenure.handle(), self.tenure.id());
        let posted = members(handle, origins).and_then(|origins| {
            let terms = Terms { is_writable, interior: interior? };
            handle.locked(|driver| driver.windows().post(id, &origins, terms))?;
            Ok(terms.interior.map_or(0..0, |[start, end]| start as usize..end as usize))
        });
        match posted {
            Ok(interior) => {
                Operation::ready(Exposure { tenure: self.tenure, interior, rights: PhantomData })
            }
            Err(error) => Operation::failed(
                Entry::failed(handle, None, &error),
                Failed::new(error, Some(self)),
            ),
        }
    }

    /// Starts an access epoch, once each of `targets` has posted for this rank. Several may be open,
    /// and those that name the same target get its posts in turn.
    ///
    /// Fails if a target is lost, closes or drops the window instead of posting.
    ///
    /// # Cancel safety
    ///
    /// The posts are taken only as the future returns. Otherwise the next start gets them.
    pub fn start(&self, targets: impl IntoIterator<Item = usize>) -> Operation<Access<T>> {
        start(&self.tenure, targets)
    }
}

impl<T: Pod, R: Rights> Exposure<T, R> {
    /// As [`Window::start`].
    ///
    /// # Cancel safety
    ///
    /// As for [`Window::start`].
    pub fn start(&self, targets: impl IntoIterator<Item = usize>) -> Operation<Access<T>> {
        start(&self.tenure, targets)
    }

    /// This rank's part, as the source of a put.
    pub fn part(&self) -> Part<'_, T> {
        self.tenure.part()
    }

    /// Gives the window back once every origin has completed its epoch. Complete your own first, or
    /// neighbours that do the same will wait for each other.
    ///
    /// Fails if one is lost, closes, or drops its epoch or the window instead, or if its
    /// `complete` fails for an operation on this rank.
    ///
    /// # Cancel safety
    ///
    /// The window is dropped.
    pub fn wait(self) -> Handover<Window<T, Pscw>, T> {
        let Self { tenure, .. } = self;
        match tenure.handle().locked(|driver| {
            let spin = &mut driver.brief_spin();
            driver.windows().wait_at_once(tenure.id(), spin)
        }) {
            true => Operation::ready(Window::keep(tenure)),
            false => tenure.lend(|driver, id, home| driver.windows().start_wait(id, home)),
        }
    }
}

impl<T: Pod> Access<T> {
    /// A handle to the part of `rank`, for this epoch. Fails if that is not one of its targets, or has
    /// posted only its [halos](Self::halos).
    ///
    /// # Cancel safety
    ///
    /// Nothing is lost.
    pub fn target(&self, rank: usize) -> Operation<Remote<T>> {
        self.guard.target(rank)
    }

    /// Handles to the elements of `rank` before its interior, and to those after it. Fails unless that
    /// is a target that has called [`post_halos`](Window::post_halos).
    ///
    /// # Cancel safety
    ///
    /// Nothing is lost.
    pub fn halos(&self, rank: usize) -> Operation<[Remote<T>; 2]> {
        self.guard.target(rank)
    }

    /// As [`FenceEpoch::neighbour`](super::FenceEpoch::neighbour). It is also `None` unless `rank` has
    /// [posted read-only](Window::post_read_only).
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

    /// Ends this epoch: waits for its operations, and then tells its targets. That goes on in the
    /// background, so call it before you compute and await it afterwards.
    ///
    /// # Cancel safety
    ///
    /// The epoch ends all the same, and an error is kept for the next flush.
    pub fn complete(mut self) -> Operation<()> {
        self.guard.end(Ending::Explicit)
    }
}

impl<T: Pod> FromTarget<T> for [Remote<T>; 2] {
    fn from_target(whole: Remote<T>) -> Result<Self> {
        let (rank, has_posted) = (whole.attachment().peer, "all of its part");
        let interior = whole.attachment().interior();
        let [start, end] = interior.ok_or(Cause::OtherPost { rank, has_posted, call: "target" })?;
        Ok([whole.slice(..start / size_of::<T>())?, whole.slice(end.div_ceil(size_of::<T>())..)?])
    }
}

impl<T> FromGranted for Access<T> {
    #[inline(always)]
    fn from_granted(granted: Granted, handle: &Arc<Handle>) -> Self {
        Self { guard: Guard::from_granted(granted, handle), element: PhantomData }
    }
}

impl<T: Pod, R: Rights> fmt::Debug for Exposure<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exposure").field("len", &self.tenure.len()).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Access<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access").finish_non_exhaustive()
    }
}
