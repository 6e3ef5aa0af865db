//! The collectives of a [`World`].

mod blocks;
mod call;
mod reducer;
mod reductions;

use bytemuck::Pod;
use rma_core::collective::{Area, Intent, Kind};
use rma_core::error::{Result, invalid};

use call::Call;
pub use reducer::{CustomReduction, Reducer};

use crate::engine::collective::{Met, NewWorld};
use crate::finish;
use crate::memory::into_raw;
use crate::operation::Entry;
use crate::{Buf, Destination, Operation, Transfer, World};

/// Every rank of a world calls the same collectives in the same order, with the same types and
/// lengths. They run one after another, in the background like any operation, and none succeeds
/// before all ranks have called it. Those of different worlds are independent.
///
/// If ranks disagree, or one has a bad argument, all get an error and the next collective can succeed.
/// If a rank is lost, closes or drops the world instead, all get an error from then on; but if it is
/// lost in the middle, some may already have succeeded. After an error, a buffer that the collective works in
/// comes back with any part of the result in it.
///
/// A collective whose future is dropped without having returned its result still happens, and the world's
/// next collective then fails on every rank, since calling it again would put this rank one ahead of the
/// others. That holds even if the future was never polled. To go on
/// after a timeout or a `select!`, give that `&mut future`, and await the same future again.
///
/// ```
/// use rma_async::{Reduction, Result, World};
///
/// async fn rank(world: World) -> Result<()> {
///     let ours = world.rank() as u64;
///     assert_eq!(world.allreduce_value(ours, Reduction::SUM).await?, 3);
///     assert_eq!(world.broadcast_value(2, ours).await?, 2);
///     assert_eq!(*world.allgather(&[ours, 9]).await?, [0, 9, 1, 9, 2, 9]);
///     world.close().await
/// }
/// # futures::executor::block_on(futures::future::try_join_all(World::local(3)?.into_iter().map(rank)))?;
/// # Ok::<(), rma_async::Error>(())
/// ```
impl World {
    /// Enters a barrier, and waits until every rank has.
    ///
    /// This rank enters once its one-sided operations have ended whose futures were dropped, and those of its
    /// batches and aggregators. Their errors are left to the next [`flush`](Self::flush). The barrier does not
    /// wait for an operation whose future you still hold.
    ///
    /// # Cancel safety
    ///
    /// This rank has entered all the same, and the world's next collective fails. To enter without waiting,
    /// keep the future and await it later.
    pub fn barrier(&self) -> Operation<()> {
        let handle = self.handle();
        handle.send_held_in_job();
        let id = handle.locked(|driver| driver.collectives().start_barrier(handle.context));
        Operation::waiting(Entry::new(handle, id), |wait| wait.map(|Met, _| ())).into_collective()
    }

    /// Fills every rank's `buffer` with what that of `root` holds.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    #[inline]
    pub fn broadcast<B: Destination>(&self, root: usize, buffer: B) -> Transfer<B> {
        let data = into_raw(buffer);
        let (len, mut call) =
            (data.len(), Call::new::<B::Element>(self, Kind::Broadcast, data.len()));
        let root = call.root(root);
        call.set(Area::Data, data);
        call.plan(&[], |planner| planner.broadcast(root, len));
        call.start_for_buffer()
    }

    /// Gives every rank the `value` of `root`.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the world's next collective fails.
    pub fn broadcast_value<T: Pod>(&self, root: usize, value: T) -> Operation<T> {
        let mut call = Call::new::<T>(self, Kind::Broadcast, size_of::<T>());
        let root = call.root(root);
        call.copy(&[value]);
        call.plan(&[], |planner| planner.broadcast(root, size_of::<T>()));
        call.start_for_value()
    }

    /// Checks that all ranks have this `intent`, and that none has failed.
    pub(crate) fn agree(&self, intent: Intent, checked: Result<()>) -> Operation<()> {
        let mut call = Call::new::<u8>(self, Kind::Sync, 0);
        call.intent = intent;
        call.check(checked);
        call.start(|wait| wait.map(|Met, _| ()))
    }

    /// Makes a world of the ranks that pass the same `colour`, numbered in the order of their `key`s,
    /// and for equal keys as they are here.
    ///
    /// It has its own tags, collectives and windows, and shares the endpoint. A rank leaves it by
    /// [`close`](Self::close), or by dropping it and all that came from it. Its errors still name ranks
    /// by [their number in the job](crate::Peer::rank_in_job).
    ///
    /// ```
    /// # use rma_async::{Reduction, Result, World};
    /// # async fn rank(world: World) -> Result<()> {
    /// let row = world.split(world.rank() / 2, world.rank()).await?;
    /// assert_eq!((row.rank(), row.size()), (world.rank() % 2, 2));
    /// assert_eq!(row.allreduce_value(1, Reduction::SUM).await?, 2);
    /// # world.close().await }
    /// # futures::executor::block_on(futures::future::try_join_all(World::local(4)?.into_iter().map(rank)))?;
    /// # Ok::<(), rma_async::Error>(())
    /// ```
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and then leaves the new world. This world's next collective fails.
    pub fn split(&self, colour: usize, key: usize) -> Operation<World> {
        self.plan_gather(Kind::Split, None, &[colour as u64, key as u64], None).start(|wait| {
            wait.then(|outcome, handle| {
                let (NewWorld(context), choices) = finish::with_buffer::<_, Buf<u64>>(outcome)?;
                Ok(World::new(
                    handle.split_off(context, handle.group.split(bytemuck::cast_slice(&choices))),
                ))
            })
        })
    }
}

/// Fails unless `what`, which has `len` bytes, has the bytes that are `needed`.
fn check_len<T>(what: &str, len: usize, needed: usize) -> Result<()> {
    let [len, needed] = [len, needed].map(|bytes| bytes / size_of::<T>());
    match len == needed {
        true => Ok(()),
        false => Err(invalid(format!("{what} has {len} elements, and must have {needed}"))),
    }
}
