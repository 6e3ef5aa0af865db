//! Locks, and their guards.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::error::Result;
use rma_core::window::{Hold, Scope};

use super::tenure::{FromGranted, Guard, end, ended, enter_end, granted};
use super::{Locks, Window};
use crate::engine::region::Attachment;
use crate::engine::window::Grant;
use crate::engine::window::{Ending, Granted, LockRequest};
use crate::memory::Chunk;
use crate::operation::Entry;
use crate::progress::Handle;
use crate::{Operation, Remote};

/// A shared or exclusive lock on one rank's part. It derefs to a [`Remote`] for that part. Dropping it
/// is an [`unlock`](Self::unlock) that nobody awaits, unless a panic drops it: that poisons the lock.
#[must_use = "the lock is released when this is dropped"]
pub struct Lock<T: Pod> {
    /// `None` once it has been released.
    held: Option<Box<Held<T>>>,
}

/// This is boxed and reused, so that a lock is one word to move and costs no allocation.
struct Held<T> {
    remote: Remote<T>,
    window: u64,
    hold: Hold,
}

/// An exclusive lock on this rank's own part. It derefs to that part as a slice. Dropping it is an
/// [`unlock`](Self::unlock) that nobody awaits, unless a panic drops it: that poisons the lock.
#[must_use = "the lock is released when this is dropped"]
pub struct LocalLock<T> {
    handle: Arc<Handle>,
    pub(super) home: Chunk,
    /// `None` once it has been released.
    grant: Option<Grant>,
    element: PhantomData<fn() -> T>,
}

/// A shared lock on every rank's part. Dropping it is an [`unlock`](Self::unlock) that nobody awaits,
/// unless a panic drops it: that poisons the lock.
#[must_use = "the lock is released when this is dropped"]
pub struct LockAll<T> {
    guard: Guard,
    element: PhantomData<fn() -> T>,
}

/// Any task of any rank may ask for a lock. Those that have to wait sleep, and get it in the order in
/// which they reach its owner, so readers cannot starve a writer. As with any fair lock, a task that
/// asks again for one that it holds may wait for ever.
///
/// A holder that is lost, or closes, may still be writing, and one that panics may have left its work half
/// done. So it keeps its lock for good, and whoever
/// would have to wait for that fails with [`Poisoned`](crate::ErrorKind::Poisoned). A lock that one thread
/// takes or releases while another closes may count as held. Exclusive locks and
/// lock-all also need rank 0 of the world, and fail if that is lost.
///
/// ```
/// use rma_async::window::{Locks, Window};
/// # use rma_async::{Result, World};
/// # async fn rank(world: World) -> Result<()> {
///
/// let window = Window::<u64, Locks>::allocate(&world, 1).await?;
/// let counter = window.lock(0).await?;
/// counter.put_value(0, counter.get_value(0).await? + 1).await?;
/// counter.unlock().await?;
///
/// world.barrier().await?;
/// let ours = window.lock_local().await?;
/// assert_eq!(ours[0], if world.rank() == 0 { 3 } else { 0 });
/// ours.unlock().await?;
/// # world.close().await }
/// # futures::executor::block_on(futures::future::try_join_all(World::local(3)?.into_iter().map(rank)))?;
/// # Ok::<(), rma_async::Error>(())
/// ```
impl<T: Pod> Window<T, Locks> {
    /// Locks the part of `rank` against every other holder.
    ///
    /// # Cancel safety
    ///
    /// The request is withdrawn, or the lock released if it has been granted.
    #[inline(always)]
    pub fn lock(&self, rank: usize) -> Operation<Lock<T>> {
        self.request(rank, true, false)
    }

    /// Locks the part of `rank` against exclusive locks. As in MPI, its holders may write too.
    ///
    /// # Cancel safety
    ///
    /// As for [`lock`](Self::lock).
    #[inline(always)]
    pub fn lock_shared(&self, rank: usize) -> Operation<Lock<T>> {
        self.request(rank, false, false)
    }

    /// A [`lock`](Self::lock) that gives `None` rather than wait for a holder or pass one who waits.
    ///
    /// # Cancel safety
    ///
    /// As for [`lock`](Self::lock).
    pub fn try_lock(&self, rank: usize) -> Operation<Option<Lock<T>>> {
        self.request(rank, true, true)
    }

    /// The same for [`lock_shared`](Self::lock_shared).
    ///
    /// # Cancel safety
    ///
    /// As for [`lock`](Self::lock).
    pub fn try_lock_shared(&self, rank: usize) -> Operation<Option<Lock<T>>> {
        self.request(rank, false, true)
    }

    /// A [`lock`](Self::lock) on this rank's own part, which gives it as a slice.
    ///
    /// # Cancel safety
    ///
    /// As for [`lock`](Self::lock).
    pub fn lock_local(&self) -> Operation<LocalLock<T>> {
        let scope = Scope::Exclusive(self.tenure.handle().rank);
        self.begin(LockRequest { scope, tries: false, target: None })
    }

    /// A [`lock_shared`](Self::lock_shared) on every part at once, for the price of one. Exclusive
    /// locks that are asked for later wait behind it. But a rank that already holds a lock, of any
    /// window, goes ahead and takes them along, so that locks taken in one order cannot deadlock. This
    /// therefore waits for as long as ranks keep doing that.
    ///
    /// # Cancel safety
    ///
    /// As for [`lock`](Self::lock).
    pub fn lock_all(&self) -> Operation<LockAll<T>> {
        self.begin(LockRequest { scope: Scope::All, tries: false, target: None })
    }

    #[inline(always)]
    fn request<R: Asked<T>>(&self, rank: usize, is_exclusive: bool, tries: bool) -> Operation<R> {
        let (handle, window) = (self.tenure.handle(), self.tenure.id());
        let target = match handle.member(rank) {
            Ok(target) => target,
            Err(error) => return Operation::refused(error),
        };
        let scope = if is_exclusive { Scope::Exclusive(target) } else { Scope::Shared(target) };
        let Some((hold, mut held)) =
            handle.locked(|driver| driver.windows().lock_at_once::<Held<T>>(window, scope, target))
        else {
            return self.begin(LockRequest { scope, tries, target: Some(target) });
        };

        held.hold = hold;
        R::offer(Lock { held: Some(held) })
    }

    #[inline(always)]
    fn begin<R: FromGranted>(&self, request: LockRequest) -> Operation<R> {
        match self.enter_request(request) {
            Ok(entry) => granted(entry),
            Err(error) => Operation::refused(error),
        }
    }

    #[inline(never)]
    fn enter_request(&self, request: LockRequest) -> Result<Entry> {
        let id = self.tenure.handle().lock().windows().start_lock(self.tenure.id(), request)?;
        Ok(Entry::new(self.tenure.handle(), id))
    }
}

impl<T: Pod> Lock<T> {
    #[inline(always)]
    fn held(&self) -> &Held<T> {
        self.held.as_deref().expect("only its release takes it")
    }

    /// Waits for the operations under this lock, and then releases it.
    ///
    /// # Cancel safety
    ///
    /// The lock is released all the same, and an error is kept for the next flush.
    #[inline(always)]
    pub fn unlock(self) -> Operation<()> {
        ManuallyDrop::new(self).release(Ending::Explicit)
    }

    #[inline(never)]
    fn release_unawaited(&mut self) {
        drop(self.release(Ending::of_drop()));
    }

    #[inline(always)]
    fn release(&mut self, how: Ending) -> Operation<()> {
        let Some(held) = self.held.take() else { return Operation::ready(()) };
        let (window, hold, target) = (held.window, held.hold, held.remote.attachment().peer);
        held.remote.handle().send_held(target..=target);
        // Once the engine has the guard, another thread may drop it.
        let handle = held.remote.handle().clone();
        let held =
            match how != Ending::Panicked && Attachment::is_untouched(held.remote.attachment()) {
                true => handle.locked(
                    #[inline(always)]
                    |driver| driver.windows().unlock_at_once(window, hold, target, held),
                ),
                false => Some(held),
            };
        ended(held.and_then(|held| held.drain(how)))
    }
}

impl<T: Pod> Held<T> {
    #[inline(never)]
    #[expect(clippy::boxed_local, reason = "the inline caller then passes one word")]
    fn drain(self: Box<Self>, how: Ending) -> Option<Entry> {
        let Self { remote, window, hold } = *self;
        let (handle, part) = remote.into_parts();
        enter_end(&handle, how, |driver| {
            driver.windows().unlock(Grant { window, hold, handle: Some(part) }, how)
        })
    }
}

impl<T> LocalLock<T> {
    /// Releases the lock.
    ///
    /// # Cancel safety
    ///
    /// The lock is released all the same.
    pub fn unlock(mut self) -> Operation<()> {
        self.release(Ending::Explicit)
    }

    fn release(&mut self, how: Ending) -> Operation<()> {
        match self.grant.take() {
            Some(grant) => end(&self.handle, how, |driver| driver.windows().unlock(grant, how)),
            None => Operation::ready(()),
        }
    }
}

impl<T: Pod> LockAll<T> {
    /// A handle to the part of `rank`, for as long as this lock is held. The window's first for each
    /// rank costs a round trip.
    ///
    /// # Cancel safety
    ///
    /// Nothing is lost.
    pub fn target(&self, rank: usize) -> Operation<Remote<T>> {
        self.guard.target(rank)
    }

    /// Waits for the operations under this lock, and then releases it.
    ///
    /// # Cancel safety
    ///
    /// The lock is released all the same, and an error is kept for the next flush.
    pub fn unlock(mut self) -> Operation<()> {
        self.guard.end(Ending::Explicit)
    }
}

/// What a request for a lock on one part gives: the lock, or for a try, perhaps the lock.
trait Asked<T: Pod>: FromGranted + From<Lock<T>> + Into<Option<Lock<T>>> {
    /// A lock that the program has never been given has changed nothing, and so is not poisoned by a panic.
    #[inline(always)]
    fn offer(lock: Lock<T>) -> Operation<Self> {
        let give_back = |this: Self| {
            this.into().into_iter().for_each(|mut lock| drop(lock.release(Ending::Dropped)))
        };
        Operation::offering(lock.into(), give_back)
    }
}

impl<T: Pod> Asked<T> for Lock<T> {}

impl<T: Pod> Asked<T> for Option<Lock<T>> {}

impl<T: Pod> FromGranted for Option<Lock<T>> {
    #[inline(always)]
    fn from_granted(granted: Granted, handle: &Arc<Handle>) -> Self {
        (!matches!(granted, Granted::Nothing)).then(|| Lock::from_granted(granted, handle))
    }
}

impl<T: Pod> FromGranted for Lock<T> {
    #[inline(always)]
    fn from_granted(granted: Granted, handle: &Arc<Handle>) -> Self {
        let Granted::Lock(grant) = granted else { unreachable!("it has waited for the lock") };
        let part = grant.handle.expect("a lock on a target has an epoch handle");
        let remote = Remote::whole(handle.clone(), part);
        Self { held: Some(Box::new(Held { remote, window: grant.window, hold: grant.hold })) }
    }
}

impl<T> FromGranted for LocalLock<T> {
    fn from_granted(granted: Granted, handle: &Arc<Handle>) -> Self {
        let Granted::Lock(grant) = granted else { unreachable!("it has waited for the lock") };
        let home = handle.lock().windows().home_of(grant.window);
        Self { handle: handle.clone(), home, grant: Some(grant), element: PhantomData }
    }
}

impl<T> FromGranted for LockAll<T> {
    fn from_granted(granted: Granted, handle: &Arc<Handle>) -> Self {
        Self { guard: Guard::from_granted(granted, handle), element: PhantomData }
    }
}

impl<T: Pod> Deref for Lock<T> {
    type Target = Remote<T>;

    #[inline(always)]
    fn deref(&self) -> &Remote<T> {
        &self.held().remote
    }
}

impl<T: Pod> Drop for Lock<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.held.is_some() {
            self.release_unawaited();
        }
    }
}

impl<T> Drop for LocalLock<T> {
    fn drop(&mut self) {
        drop(self.release(Ending::of_drop()));
    }
}

impl<T: Pod> fmt::Debug for Lock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_shared = !self.held().hold.is_exclusive();
        f.debug_struct("Lock").field("remote", &**self).field("is_shared", &is_shared).finish()
    }
}

impl<T: Pod> fmt::Debug for LocalLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalLock").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for LockAll<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockAll").finish_non_exhaustive()
    }
}
