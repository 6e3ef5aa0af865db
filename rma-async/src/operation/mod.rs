//! The future that every operation returns.

mod entry;
mod watching;

use std::fmt;
use std::future::Future;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use futures::future::FusedFuture;
use rma_core::error::Error;
use rma_core::ops::OpId;

pub(crate) use entry::Entry;

use crate::Failed;
use crate::engine::driver::Driver;
use crate::finish::{self, Finish, Wait};
use crate::progress::Handle;

/// An operation that is under way, and the future of its result.
///
/// Like a spawned task, the operation started at the call that returned this future, and goes on whether or not
/// the future is polled. The future runs on any executor. Polling it helps the work along for a short,
/// bounded time, and never blocks. Once it has returned its result, it stays pending for ever.
///
/// The future is [`Unpin`], so to time out without giving up the result, lend it to the timeout:
///
/// ```
/// use std::time::Duration;
/// use tokio::time::timeout;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> rma_async::Result<()> {
/// # let peer = rma_async::World::local(1)?[0].peer(0)?;
/// let mut receive = peer.recv_value::<u32>(7);
/// assert!(timeout(Duration::from_millis(1), &mut receive).await.is_err());
///
/// drop(peer.send_value(7, 42u32)); // it is sent all the same
/// assert_eq!(receive.await?, 42);
/// # Ok(()) }
/// ```
///
/// # Cancel safety
///
/// Dropping the future abandons the answer, not the work. Memory that the operation uses stays alive until the
/// operation ends. If it fails, even at the call, the next [`flush`](crate::World::flush) or `close` reports the
/// error, and so does the end of its epoch or the delivery of its box. An operation that only waits,
/// such as a receive, is cancelled and loses nothing. A dropped [collective](crate::World::barrier) also
/// fails the next one.
#[must_use = "the operation has started; await this for its result, or drop it to let it run on"]
pub struct Operation<T, E = Error> {
    /// Dropped by hand, so that the compiler sees that there is nothing to drop after an await.
    stage: ManuallyDrop<Stage<T, E>>,
    /// The future has already yielded once for tokio's cooperative budget.
    has_yielded: bool,
    /// The future has used up its spin budget. Later polls are mostly caused by other futures in its task.
    has_slept: bool,
    on_drop: OnDrop,
}

/// What dropping an unfinished future does, beside abandoning the answer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OnDrop {
    Nothing,
    Cancel,
    /// The operation is a collective of its handle's world, whose next one then fails.
    FailNextCollective,
}

enum Stage<T, E> {
    /// Completed at the call, without entering the engine.
    Ready(std::result::Result<T, E>),
    Waiting(Entry, Finish<T, E>),
    /// Completed. Holds a resource to release if the future is dropped.
    Offered(Offer<T>),
    /// Failed at the call. If the future is dropped, the entry turns the error into a deferred error.
    Failed(Box<(E, Entry)>),
    Spent,
}

struct Offer<T>(Option<T>, fn(T));

impl<T> Drop for Offer<T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.take().map(self.1);
    }
}

/// An operation that owns a buffer, and gives it back when it ends.
pub type Transfer<B> = Operation<B, Failed<B>>;

impl<T, E> Operation<T, E> {
    #[inline(always)]
    fn at(stage: Stage<T, E>) -> Self {
        Self {
            stage: ManuallyDrop::new(stage),
            has_yielded: false,
            has_slept: false,
            on_drop: OnDrop::Nothing,
        }
    }

    #[inline(always)]
    pub(crate) fn ready(value: T) -> Self {
        Self::at(Stage::Ready(Ok(value)))
    }

    /// A failed future for a call that would only have waited, so no error is deferred. Others use [`Self::failed`].
    #[inline(always)]
    pub(crate) fn refused(error: E) -> Self {
        Self::at(Stage::Ready(Err(error)))
    }

    /// A future for an operation that failed at the call. `entry` has failed with the same error.
    #[cold]
    pub(crate) fn failed(entry: Entry, error: E) -> Self {
        Self::at(Stage::Failed(Box::new((error, entry))))
    }

    /// Marks this as a collective: if it is dropped without having returned its result, the world's next collective fails.
    pub(crate) fn into_collective(mut self) -> Self {
        self.on_drop = OnDrop::FailNextCollective;
        self
    }

    /// A future that is ready with `value`. If it is dropped instead of awaited, it passes `value` to `give_back`.
    #[inline(always)]
    pub(crate) fn offering(value: T, give_back: fn(T)) -> Self {
        Self::at(Stage::Offered(Offer(Some(value), give_back)))
    }

    /// A future that has already returned its result.
    pub(crate) fn spent() -> Self {
        Self::at(Stage::Spent)
    }

    /// A future that waits for `entry`, and then calls `finish` to make its result.
    #[inline(always)]
    pub(crate) fn waiting(entry: Entry, finish: Finish<T, E>) -> Self {
        Self::at(Stage::Waiting(entry, finish))
    }

    #[inline(always)]
    pub(crate) fn start(
        handle: &Arc<Handle>,
        start: impl FnOnce(&mut Driver) -> OpId,
        finish: Finish<T, E>,
    ) -> Self {
        Self::waiting(Entry::start(handle, start), finish)
    }
}

impl<T, B> Operation<T, Failed<B>> {
    /// Whether the operation has ended. Unlike a poll, this takes no result, so the future can still be awaited or dropped.
    ///
    /// A receive that has ended may wait again when an earlier one is dropped, since messages are then matched afresh to keep their order.
    pub fn is_finished(&self) -> bool {
        if let Stage::Waiting(entry, _) = &*self.stage { entry.is_done() } else { true }
    }

    /// Cuts a transfer, a send or a receive short. Await the result to get the buffer back, unless the future has returned it already.
    ///
    /// What has not been sent is not, nor is a notification. The future resolves when no more of the data can land,
    /// so it waits for a stopped peer that has some on its way. It then fails with [`Cancelled`](crate::ErrorKind::Cancelled) and
    /// the buffer, unless the operation has ended first. A put, a get or an accumulate may have moved any part of its data.
    /// No flush or close reports the error, even if the future is dropped, but the end of an epoch or the delivery of a box still does.
    ///
    /// A message that is cancelled before a receive has matched it is never received. If it is being read, that receive fails too, with an error that [names](Error::rank) the sender. A receive that
    /// has matched a message goes on, so that none is lost. Any other operation goes on too.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let worlds = rma_async::World::local(2)?;
    /// # let (world, peer) = (&worlds[0], worlds[0].peer(1)?);
    /// let receive = peer.recv_into(7, world.buf::<u8>(64)?);
    /// let failed = receive.cancel().await.unwrap_err();
    /// assert_eq!(failed.error().kind(), rma_async::ErrorKind::Cancelled);
    /// assert_eq!(failed.into_buffer().unwrap().len(), 64);
    /// # Ok::<(), rma_async::Error>(()) }).unwrap();
    /// ```
    pub fn cancel(self) -> Self {
        if let Stage::Waiting(entry, _) = &*self.stage {
            entry.abort();
        }
        self
    }

    /// Gives up the operation and its buffer. The result resolves once nothing reads or writes the program's own memory in that
    /// buffer. This is for memory that the program can reach in other ways too, such as that of another language.
    ///
    /// A transfer or a send is [cancelled](Self::cancel), and a receive loses no message. A collective fails on this rank and
    /// on those that lack its data, and the next one that this rank starts fails on all. No flush or close reports an error of the operation.
    ///
    /// On shared memory and TCP this waits for no peer, even one that is stopped. Over RDMA it waits for the transfers that the
    /// provider has, and for the answer of a peer that has been offered the memory.
    ///
    /// # Errors
    ///
    /// Fails with [`PeerLost`](crate::ErrorKind::PeerLost) if a lost peer may still reach the memory by RDMA.
    ///
    /// # Cancel safety
    ///
    /// The recall goes on, and pages return to their pool when it ends.
    pub fn recall(mut self) -> Operation<()> {
        let awaited = match std::mem::replace(&mut *self.stage, Stage::Spent) {
            Stage::Waiting(entry, _) => {
                if self.on_drop == OnDrop::FailNextCollective {
                    entry.cancel_collective();
                }
                entry.recall()
            }
            Stage::Failed(failed) => {
                take_failure(*failed);
                None
            }
            _ => None,
        };
        awaited.map_or(Operation::ready(()), |entry| Operation::waiting(entry, finish::recalled))
    }

    /// Has a transfer, a send or a receive [recalled](Self::recall) if this future is dropped, as that of a handler is when its call is cancelled.
    ///
    /// On shared memory and TCP it then lets go of its pages at once, even if the peer is stopped.
    pub fn cancel_on_drop(mut self) -> Self {
        if self.on_drop == OnDrop::Nothing {
            self.on_drop = OnDrop::Cancel;
        }
        self
    }
}

/// Spends a unit of the tokio task's budget. Returns false if none is left, which never happens outside tokio.
#[inline(always)]
fn has_budget() -> bool {
    // We wake the task ourselves: tokio defers its wake-up, which never comes to another executor
    // that is blocking inside one of its tasks.
    match tokio::task::coop::poll_proceed(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(unit) => {
            unit.made_progress();
            true
        }
        Poll::Pending => false,
    }
}

/// Yields to other tasks if the budget is spent, unless the caller `has_yielded` for this result already.
#[inline(always)]
pub(crate) fn poll_budget(has_yielded: &mut bool, cx: &mut Context<'_>) -> Poll<()> {
    if !has_budget() && !std::mem::replace(has_yielded, true) {
        cx.waker().wake_by_ref();
        return Poll::Pending;
    }
    Poll::Ready(())
}

impl<T, E> Future for Operation<T, E> {
    type Output = std::result::Result<T, E>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        ready!(poll_budget(&mut this.has_yielded, cx));
        let stage = &mut *this.stage;
        if let Stage::Waiting(entry, finish) = stage {
            let handle = entry.handle.as_ref().expect("the entry is unclaimed");
            let result =
                ready!(finish(Wait { handle, id: entry.id, has_slept: &mut this.has_slept, cx }));
            // A claimed entry owns nothing but its handle.
            entry.handle = None;
            std::mem::forget(std::mem::replace(stage, Stage::Spent));
            return Poll::Ready(result);
        }
        // Handled apart from the other stages, whose wide copy would stall on the narrow store of this `take`.
        if let Stage::Offered(offer) = stage {
            let offered = offer.0.take();
            std::mem::forget(std::mem::replace(stage, Stage::Spent));
            return offered.map_or(Poll::Pending, |value| Poll::Ready(Ok(value)));
        }
        match std::mem::replace(stage, Stage::Spent) {
            Stage::Ready(result) => Poll::Ready(result),
            Stage::Failed(failed) => Poll::Ready(Err(take_failure(*failed))),
            // The stage owns nothing here, and dropping it would keep the compiler from holding it in registers.
            other => {
                std::mem::forget(other);
                Poll::Pending
            }
        }
    }
}

#[cold]
fn take_failure<E>((error, entry): (E, Entry)) -> E {
    entry.claim_failure();
    error
}

impl<T, E> Unpin for Operation<T, E> {}

impl<T, E> Drop for Operation<T, E> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.is_terminated() {
            match (self.on_drop, &*self.stage) {
                (OnDrop::Cancel, Stage::Waiting(entry, _)) => entry.recall_unawaited(),
                (OnDrop::FailNextCollective, Stage::Waiting(entry, _)) => entry.cancel_collective(),
                _ => {}
            }
            *self.stage = Stage::Spent;
        }
    }
}

impl<T, E> FusedFuture for Operation<T, E> {
    #[inline(always)]
    fn is_terminated(&self) -> bool {
        matches!(*self.stage, Stage::Spent)
    }
}

impl<T, E> fmt::Debug for Operation<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation")
            .field("is_terminated", &self.is_terminated())
            .finish_non_exhaustive()
    }
}
