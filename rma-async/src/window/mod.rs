//! Windows: one array on each rank of a world, which the others access in epochs or under locks.
//!
//! An epoch gives a [`Remote`] for each of its targets, so every operation and layout works on a
//! window. Ending it waits for the operations that it has started, awaited or not, and sends
//! those that a [`Batch`](crate::Batch) still holds. A handle that is
//! kept beyond its epoch fails with [`OutsideEpoch`](crate::ErrorKind::OutsideEpoch).
//!
//! The mode is part of the type, and says when a rank has its own part as a plain slice:
//!
//! | mode | others access a part | its rank has it as a slice |
//! |---|---|---|
//! | [`Fence`] | between two fences of all ranks | outside an epoch, and to read in a read-only one |
//! | [`Pscw`] | once it has posted for them | outside an exposure, to read in a read-only one, and the interior in one of [halos](Window::post_halos) |
//! | [`Locks`] | under a lock | under its own exclusive lock |
//! | [`NoEpochs`] | at any time | never |
//!
//! While peers may write it, a rank has its part as a [`Part`], which is the source of a put. In a read-only epoch, the part of
//! a rank on the same host is a slice too: a [`Neighbour`].
//!
//! ```
//! use rma_async::window::{Fence, Window};
//! use rma_async::{Result, World};
//!
//! async fn rank(world: World) -> Result<()> {
//!     let mut window = Window::<u64, Fence>::allocate(&world, 2).await?;
//!     window[0] = 7;
//!
//!     let epoch = window.fence().await?; // the slice is gone while peers may write
//!     let next = epoch.target((world.rank() + 1) % world.size()).await?;
//!     drop(next.put_value(1, 100 + world.rank() as u64)); // the end of the epoch waits for it
//!     let window = epoch.end().await?;
//!
//!     assert_eq!(*window, [7, 100 + (world.rank() as u64 + 2) % 3]);
//!     world.close().await
//! }
//! # futures::executor::block_on(futures::future::try_join_all(World::local(3)?.into_iter().map(rank)))?;
//! # Ok::<(), rma_async::Error>(())
//! ```
//!
//! # Failure
//!
//! The end of an epoch fails with the error of any operation in it whose future has not returned that
//! error, and with no other operation's. If a call fails that takes the window by value, the window
//! is gone: its memory is [revoked](crate::Region::revoke), and the [`Failed`] holds the buffer.

mod fence;
mod locks;
mod pscw;
mod slices;
mod tenure;

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use rma_core::collective::SyncKind;
use rma_core::element::Element;
use rma_core::error::Result;

pub use fence::FenceEpoch;
pub use locks::{LocalLock, Lock, LockAll};
pub use pscw::{Access, Exposure};
pub use slices::Neighbour;

use crate::finish::{self};
use crate::memory::into_raw;
use crate::operation::Entry;
use crate::{Buf, Failed, Operation, Part, Remote, Transfer, World};

use tenure::{Keeper, Tenure};

mod sealed {
    pub(crate) trait Mode: 'static {
        const SYNC: super::SyncKind;
    }

    pub(crate) trait Rights: 'static {}
}

/// How the ranks of a [`Window`] take turns: [`Fence`], [`Pscw`], [`Locks`] or [`NoEpochs`].
///
/// This trait is sealed.
#[expect(private_bounds, reason = "that is the seal")]
pub trait Mode: sealed::Mode {}

/// What an epoch lets peers do to this rank's part: [`ReadWrite`], [`ReadOnly`] or [`Halos`].
///
/// This trait is sealed.
#[expect(private_bounds, reason = "that is the seal")]
pub trait Rights: sealed::Rights {}

macro_rules! markers {
    ($($(#[$doc:meta])* $name:ident: $trait:ident $(= $kind:ident)?;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name {}
        impl $trait for $name {}
        impl sealed::$trait for $name {
            $(const SYNC: SyncKind = SyncKind::$kind;)?
        }
    )*};
}

markers! {
    /// All ranks start and end each epoch together, with [`Window::fence`].
    Fence: Mode = FenceWindow;
    /// Neighbours agree on epochs with [`Window::post`], [`Window::start`], [`Access::complete`] and [`Exposure::wait`].
    Pscw: Mode = PscwWindow;
    /// A rank takes [`Window::lock`] or its like, and the target's program takes no part.
    Locks: Mode = LockWindow;
    /// Every [`Window::target`] is always open. Ranks keep order with atomics and notifications.
    NoEpochs: Mode = OpenWindow;
    /// Peers may do anything, so the rank has no slice.
    ReadWrite: Rights;
    /// Peers may only read, and so may the rank, through a slice.
    ReadOnly: Rights;
    /// Peers may do anything to the two ends of the part, and the rank has the interior as a slice.
    Halos: Rights;
}

/// This rank's part of a window, outside any epoch that lets peers write it. See [the module](self).
///
/// Dropping it is a [`free`](Self::free) that nobody awaits, which starts once the locks and access
/// epochs that came from it have ended. If a panic drops it, the other ranks' `free` fails.
pub struct Window<T, M: Mode> {
    tenure: Tenure<T>,
    mode: PhantomData<fn() -> M>,
}

/// The future of a call that takes a window by value. If it fails, the window is gone, and the error holds its buffer.
pub type Handover<W, T> = Operation<W, Failed<Buf<T>>>;

impl<T: Pod, M: Mode> Window<T, M> {
    /// Makes a window in which this rank's part is `len` zeroed elements.
    ///
    /// It is a [collective](World::barrier) of `world`. The ranks agree on the mode and the element
    /// type, and each has its own length, which may be zero. If one cannot get its memory, all fail.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and then drops the window. The world's next collective fails.
    pub fn allocate(world: &World, len: usize) -> Operation<Self> {
        Operation::waiting(Self::enter(world, world.buf(len)), |wait| {
            tenure::regain::<T, Self>(wait).map_err(Into::into)
        })
        .into_collective()
    }

    /// As [`allocate`](Self::allocate), with `buffer` as this rank's part.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and then drops the window. The world's next collective fails.
    pub fn from_buf(world: &World, buffer: Buf<T>) -> Handover<Self, T> {
        Operation::waiting(Self::enter(world, Ok(buffer)), tenure::regain).into_collective()
    }

    fn enter(world: &World, buffer: Result<Buf<T>>) -> Entry {
        let (context, buffer) = (world.handle().context, buffer.map(into_raw));
        Entry::start(world.handle(), |driver| {
            driver.windows().start_create(context, M::SYNC, Element::of::<T>(), buffer)
        })
    }

    /// The number of elements in this rank's part.
    pub fn len(&self) -> usize {
        self.tenure.len()
    }

    /// Whether this rank's part has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Gives this rank's part back as a buffer, once every rank has freed or dropped the window, or
    /// is closing. Until then they can still access it.
    ///
    /// End this rank's locks and access epochs first. If it still holds or awaits one, this fails at
    /// once with no buffer, and the window is dropped.
    ///
    /// # Cancel safety
    ///
    /// The window is freed all the same, and so is its buffer.
    pub fn free(self) -> Transfer<Buf<T>> {
        let (handle, id, _) = self.tenure.into_parts();
        handle.send_held_in_job();
        match handle.locked(|driver| driver.windows().start_free(id)) {
            Ok(id) => Operation::waiting(Entry::with(handle, id), finish::revoked),
            Err(error) => {
                Operation::failed(Entry::failed(&handle, None, &error), Failed::new(error, None))
            }
        }
    }
}

impl<T: Pod> Window<T, NoEpochs> {
    /// This rank's part, to read and as the source of a put.
    pub fn part(&self) -> Part<'_, T> {
        self.tenure.part()
    }

    /// A handle to the part of `rank`, which works until this window is freed or dropped. The first
    /// for each rank costs a round trip.
    ///
    /// # Cancel safety
    ///
    /// Nothing is lost.
    pub fn target(&self, rank: usize) -> Operation<Remote<T>> {
        self.tenure.target(rank)
    }
}

impl<T: Pod, M: Mode> Keeper<T> for Window<T, M> {
    #[inline(always)]
    fn keep(tenure: Tenure<T>) -> Self {
        Self { tenure, mode: PhantomData }
    }
}

impl<T: Pod, M: Mode> fmt::Debug for Window<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("len", &self.len()).finish_non_exhaustive()
    }
}
