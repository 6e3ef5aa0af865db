//! Puts and accumulates from memory that the caller keeps: a slice, or its [`Part`] of a window.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};

use bytemuck::Pod;
use rma_core::error::{Result, within};
use rma_core::packet::Action;
use rma_core::transport::Direction;

use super::{Remote, Selection};
use crate::memory::{Chunk, Fill, Near, Place, Raw, Stop, View, resolve};
use crate::{Operation, Reduction, Word, finish};

/// Elements of this rank's part of a [window](crate::window) while peers may write that, and so no slice. It is the
/// source of a [`put_part`](Remote::put_part), and can be [read](Self::read) with no operation.
///
/// Elements that a peer writes at that moment may be read in part old and in part new.
///
/// ```
/// use rma_async::Layout;
/// use rma_async::window::{Fence, Window};
/// # use rma_async::{Result, World};
/// # async fn rank(world: World) -> Result<()> {
///
/// // Two rows of three. The middle column goes into the next rank's first.
/// let mut grid = Window::<usize, Fence>::allocate(&world, 6).await?;
/// grid.fill(world.rank());
/// let column = Layout::subarray(&[2, 3], &[0..2, 0..1])?;
/// let epoch = grid.fence().await?;
/// let next = epoch.target(1 - world.rank()).await?;
/// drop(next.select(&column).select_local(&column).put_part(0, epoch.part().slice(1..)?));
/// assert_eq!(epoch.end().await?[3], 1 - world.rank());
/// # world.close().await }
/// # futures::executor::block_on(futures::future::try_join_all(World::local(2)?.into_iter().map(rank)))?;
/// # Ok::<(), rma_async::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Part<'a, T> {
    home: &'a Chunk,
    /// Names the endpoint whose memory this is.
    incarnation: u64,
    /// In elements.
    start: usize,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<'a, T: Pod> Part<'a, T> {
    pub(crate) fn whole(home: &'a Chunk, incarnation: u64) -> Self {
        Self { home, incarnation, start: 0, len: home.len() / size_of::<T>(), element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements in `range`.
    ///
    /// # Errors
    ///
    /// If `range` does not lie within this.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (first, len) = resolve(range, self.len)?;
        Ok(Self { start: self.start + first, len, ..self })
    }

    /// Fills `into` with the elements from `offset` on.
    ///
    /// # Errors
    ///
    /// If they do not lie within this.
    pub fn read(self, offset: usize, into: &mut [T]) -> Result<()> {
        within(self.len, offset, into.len())?;
        let source = Self { start: self.start + offset, len: into.len(), ..self };
        copy(Borrowed::Part(source).near(), bytemuck::cast_slice_mut(into));
        Ok(())
    }

    fn bytes(self) -> Range<usize> {
        self.start * size_of::<T>()..(self.start + self.len) * size_of::<T>()
    }
}

impl<T> fmt::Debug for Part<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Part").field("len", &self.len).finish_non_exhaustive()
    }
}

fn copy(from: Near<'_>, into: &mut [u8]) {
    let len = into.len();
    View::of(into)
        .perform(Action::Put, Place::default(), from, len)
        .expect("the sides are as long");
}

/// The source of an operation that is done with it when the call returns.
#[derive(Clone, Copy)]
pub(super) enum Borrowed<'a, T> {
    Slice(&'a [T]),
    Part(Part<'a, T>),
}

impl<'a, T: Pod> Borrowed<'a, T> {
    fn len(self) -> usize {
        match self {
            Self::Slice(slice) => slice.len(),
            Self::Part(part) => part.len,
        }
    }

    fn near(self) -> Near<'a> {
        match self {
            Self::Slice(slice) => Near::source(bytemuck::cast_slice(slice)),
            Self::Part(part) => part.home.source(part.bytes()),
        }
    }
}

/// What the engine must do of an operation from a borrowed source: the bytes that were checked, how far it has come, and a
/// packed copy of the source.
pub(super) type Rest = (Result<usize>, Stop, Result<Raw>);

impl<T: Pod> Selection<'_, T> {
    /// As [`Remote::put_slice`]. The selected elements of `data` are used or copied during the call.
    ///
    /// # Cancel safety
    ///
    /// The put goes on.
    pub fn put_slice(self, offset: usize, data: &[T]) -> Operation<()> {
        self.start_from(Action::Put, offset, Borrowed::Slice(data))
    }

    /// As [`Remote::put_part`].
    ///
    /// # Cancel safety
    ///
    /// The put goes on.
    pub fn put_part(self, offset: usize, part: Part<'_, T>) -> Operation<()> {
        self.start_from(Action::Put, offset, Borrowed::Part(part))
    }

    fn start_from(self, action: Action, offset: usize, source: Borrowed<'_, T>) -> Operation<()> {
        let Some((checked, stop, packed)) = self.try_from(action, offset, source) else {
            return self.remote.ready(Direction::Write, ());
        };
        let entry = Self { near: None, ..self }.enter(action, offset, checked, stop, packed, None);
        Operation::waiting(entry, finish::done)
    }

    /// Does it all at once if the region is mapped, and then returns `None`.
    pub(super) fn try_from(
        self,
        action: Action,
        offset: usize,
        source: Borrowed<'_, T>,
    ) -> Option<Rest> {
        let (checked, handle) = (self.check(action, offset, source.len()), self.remote.handle());
        let len = *checked.as_ref().unwrap_or(&0);
        self.remote.count(len);
        let pack = || {
            let mut packed =
                checked.clone().and_then(|len| handle.heap.allocate(len, Fill::Anything))?;
            copy(source.near().at(self.near.map(|near| &*near.shape), 0), packed.bytes_mut());
            Ok(packed)
        };
        // A part may share bytes with what this rank's own handle writes, or that of another endpoint in this process.
        let is_apart = |part: Part<'_, T>| {
            part.incarnation == handle.incarnation && self.remote.attachment.peer != handle.rank
        };
        let may_overlap = matches!(source, Borrowed::Part(part) if !is_apart(part));
        let early: Option<Result<Raw>> = (may_overlap || checked.is_err()).then(pack);
        let stop = match &early {
            None => self.inline(action, offset, source.near(), len),
            Some(Ok(packed)) => Self { near: None, ..self }.inline(
                action,
                offset,
                Near::source(packed.bytes()),
                len,
            ),
            Some(Err(_)) => Err(Stop::Refused),
        };
        let (stop, packed) = (stop.err()?, early.unwrap_or_else(pack));
        Some((checked, stop, packed))
    }
}

impl<T: Word> Selection<'_, T> {
    /// As [`Remote::accumulate_slice`].
    ///
    /// # Cancel safety
    ///
    /// The accumulate goes on.
    pub fn accumulate_slice(self, offset: usize, data: &[T], how: Reduction<T>) -> Operation<()> {
        self.start_from(Action::Accumulate(how.reduce), offset, Borrowed::Slice(data))
    }
}

impl<T: Pod> Remote<T> {
    /// A [`put_slice`](Self::put_slice) from this rank's own part of a window. On one host the elements go straight from
    /// window to window during the call. Otherwise they are packed during the call.
    ///
    /// # Cancel safety
    ///
    /// The put goes on.
    pub fn put_part(&self, offset: usize, part: Part<'_, T>) -> Operation<()> {
        self.select_all().put_part(offset, part)
    }
}
