//! [`Remote`], and the operations on it. Each first tries to do its work inline, on a mapping, with
//! no lock and no allocation; anything else, failure included, goes to the engine.

mod accumulates;
mod atomics;
mod boxed;
mod copying;
mod selection;
mod signals;
mod sources;
mod transfers;

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::amo::Amo;
use rma_core::error::{Error, Result, invalid, within};
use rma_core::transport::Direction;

pub use boxed::RemoteBox;
pub use selection::Selection;
pub use signals::{Condition, Signal};
pub use sources::Part;

use crate::engine::base::BlockUse;
use crate::engine::region::Attachment;
use crate::engine::rma::Site;
use crate::memory::{Mapped, resolve};
use crate::operation::Entry;
use crate::progress::{Guard, Handle};
use crate::{Lane, Operation};

/// Elements in the memory of some rank, this one included: what put, get, accumulate and atomics are called on.
///
/// It comes from [`Peer::attach`](crate::Peer::attach), from an epoch of a [window](crate::window), or by deref from a
/// [`RemoteBox`] or a [`Region`](crate::Region). Offsets and lengths count elements.
///
/// Accumulates, atomics and [signals](Signal) on the same elements apply in the order of their calls. Other operations
/// that are in flight together are unordered, and a get that races with a put may see parts of both. Await one
/// before you start another that depends on it.
///
/// Any operation fails if it is out of bounds, if the region is revoked or is read-only and would be
/// written, if its epoch has ended, or if either rank is lost or has closed.
///
/// The plain forms take a buffer, use it in place, and give it back. The `_slice`, `_value` and `_vec` forms copy.
///
/// ```
/// # futures::executor::block_on(async {
/// # let worlds = rma_async::World::local(2)?;
/// # let (world, peer) = (&worlds[0], worlds[0].peer(1)?);
/// let theirs = peer.alloc::<usize>(4).await?;
/// let buffer = theirs.put(2, world.buf_from(&[7, 8])?).await?;
/// assert_eq!(theirs.fetch_add(2, 10).await?, 7);
///
/// let buffer = theirs.get(1, buffer).await?;
/// assert_eq!(*buffer, [0, 17]);
/// # Ok::<(), rma_async::Error>(()) }).unwrap();
/// ```
pub struct Remote<T> {
    attachment: Arc<Attachment>,
    /// In bytes from the start of the region.
    start: usize,
    len: usize,
    keep: Keep,
    /// The address of its block's use if it has one, and otherwise of its attachment. Whoever holds a
    /// share of those can tell by it whether another handle has the same.
    identity: usize,
    /// The lane that was chosen for it, if any.
    lane: Option<u8>,
    element: PhantomData<fn() -> T>,
}

#[derive(Clone)]
enum Keep {
    Endpoint(Arc<Handle>),
    Block(Arc<boxed::Block>),
}

impl<T: Pod> Remote<T> {
    #[inline(always)]
    pub(crate) fn whole(handle: Arc<Handle>, attachment: Arc<Attachment>) -> Self {
        let len = attachment.region.len as usize / size_of::<T>();
        Self {
            identity: Arc::as_ptr(&attachment).addr(),
            attachment,
            start: 0,
            len,
            keep: Keep::Endpoint(handle),
            lane: None,
            element: PhantomData,
        }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The rank whose memory this is, in the world that the handle came from.
    pub fn rank(&self) -> usize {
        self.handle().place_of(self.attachment.peer)
    }

    /// Whether the owner lets it be written.
    pub fn is_writable(&self) -> bool {
        self.attachment.region.writable != 0
    }

    /// A handle to a part, whose offsets count from the start of that part.
    ///
    /// # Errors
    ///
    /// If `range` does not lie within this.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (first, len) = resolve(range, self.len)?;
        Ok(Self { start: self.byte_offset(first), len, ..self.clone() })
    }

    /// A handle to the same elements, whose operations use `lane` whichever thread starts them. Its accumulates and
    /// atomics keep their order only among those on that lane.
    ///
    /// # Errors
    ///
    /// If the lane is of another endpoint.
    pub fn on(&self, lane: &Lane) -> Result<Self> {
        if !lane.handle.shares_engine(self.handle()) {
            return Err(invalid("a lane can be used only with the endpoint that it is from"));
        }
        Ok(Self { lane: Some(lane.number), ..self.clone() })
    }

    /// As [`Peer::flush`](crate::Peer::flush), for the rank whose memory this is.
    ///
    /// # Cancel safety
    ///
    /// An error that it would have reported is kept for the next flush.
    pub fn flush(&self) -> Operation<()> {
        crate::flush::start(self.handle(), Some(self.attachment.peer))
    }

    /// Takes apart one that is [whole](Self::whole).
    #[inline(always)]
    pub(crate) fn into_parts(self) -> (Arc<Handle>, Arc<Attachment>) {
        let Keep::Endpoint(handle) = self.keep else { unreachable!("it is no box") };
        (handle, self.attachment)
    }

    #[inline(always)]
    pub(crate) fn attachment(&self) -> &Arc<Attachment> {
        &self.attachment
    }

    #[inline(always)]
    pub(crate) fn block(&self) -> Option<&BlockUse> {
        if let Keep::Block(block) = &self.keep { block.share.as_ref() } else { None }
    }

    #[inline(always)]
    pub(crate) fn identity(&self) -> usize {
        self.identity
    }

    pub(crate) fn lane(&self) -> Option<u8> {
        self.lane
    }

    /// The entry of a call on this that has failed before it became an operation.
    #[cold]
    pub(crate) fn enter_failed(&self, error: &Error) -> Entry {
        let id = self.lock_lane().rma().start_failed(&self.site(0, 0), None, error.clone());
        Entry::new(self.handle(), id)
    }

    #[inline(always)]
    fn count(&self, bytes: usize) {
        self.handle().count(self.attachment.peer, 1, bytes);
    }

    fn lock_lane(&self) -> Guard<'_> {
        self.handle().lock_lane(&self.attachment, self.lane)
    }

    /// Locks the lane for an accumulate or an atomic. A task may move between threads, so that is never the thread's own.
    fn lock_in_order(&self) -> Guard<'_> {
        if self.lane.is_some() { self.lock_lane() } else { self.handle().lock() }
    }

    /// The future of an operation that was over at its call.
    #[inline(always)]
    fn ready<R, E>(&self, direction: Direction, result: R) -> Operation<R, E> {
        self.handle().keep_moving(direction);
        Operation::ready(result)
    }

    /// Applies an atomic at once, if the region is mapped and nothing stands in the way.
    #[inline(always)]
    fn apply_inline(&self, offset: usize, amo: Amo) -> Option<u64> {
        let (mapped, at) = self.mapped(offset, 1)?;
        let old = mapped.apply(at, amo)?;
        if amo.writes() && mapped.must_poke() {
            self.handle().poke(self.attachment.peer);
        }
        Some(old)
    }

    /// Where an element that is in bounds lies in the region.
    #[inline(always)]
    pub(crate) fn byte_offset(&self, offset: usize) -> usize {
        self.start + offset * size_of::<T>()
    }

    #[inline(always)]
    pub(crate) fn handle(&self) -> &Arc<Handle> {
        match &self.keep {
            Keep::Endpoint(handle) => handle,
            Keep::Block(block) => &block.handle,
        }
    }

    /// The mapping and the byte offset in it, if there is one and `len` elements at `offset` are in bounds.
    #[inline(always)]
    fn mapped(&self, offset: usize, len: usize) -> Option<(&Mapped, usize)> {
        let mapped = self.attachment.mapped()?;
        (offset.checked_add(len)? <= self.len).then(|| (mapped, self.byte_offset(offset)))
    }

    fn site(&self, offset: usize, len: usize) -> Site<'_> {
        Site {
            attachment: &self.attachment,
            block: self.block(),
            offset: within(self.len, offset, len).map(|()| self.byte_offset(offset)),
        }
    }
}

impl<T> Clone for Remote<T> {
    fn clone(&self) -> Self {
        Self { attachment: self.attachment.clone(), keep: self.keep.clone(), ..*self }
    }
}

impl<T: Pod> fmt::Debug for Remote<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote")
            .field("rank", &self.rank())
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}
