//! The collectives of a [`World`].

use std::ops::Range;

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::collective::{Call, INLINE, Kind};
use rma_core::doubling::Doubling;
use rma_core::element::Element;
use rma_core::error::{Error, Result, invalid};
use rma_core::reduce::Reduce;

use crate::engine::collective::{Buffers, NewWorld};
use crate::engine::driver::Driver;
use crate::finish::{self, Finish};
use crate::memory::{Fill, Raw, bytes_of, into_raw};
use crate::operation::Entry;
use crate::{Buf, Destination, Operation, Reduction, Transfer, Word, World};

/// Every rank of a world calls the same collectives in the same order, with the same types and
/// lengths. They run one after another, in the background like any operation, and none succeeds
/// before all ranks have called it. Those of different worlds are independent.
///
/// If ranks disagree, or one has a bad argument, all get an error and the next collective can succeed.
/// If a rank is lost, closes or drops the world instead, all get an error from then on; but if it is
/// lost in the middle, some may already have succeeded. One that cannot get the memory to take its
/// partner's data disconnects that partner, which would otherwise wait.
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
        let context = self.handle().context;
        self.handle().send_held_in_job();
        let start = |driver: &mut Driver| driver.collectives().start_barrier(context);
        Operation::start(self.handle(), start, finish::done).into_collective()
    }

    /// Fills every rank's `buffer` with what that of `root` holds.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    pub fn broadcast<B: Destination>(&self, root: usize, buffer: B) -> Transfer<B> {
        let data = into_raw(buffer);
        let entry = self.enter_broadcast::<B::Element>(root, data.len(), Ok(data));
        collective(entry, finish::buffer)
    }

    /// Gives every rank the `value` of `root`.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the world's next collective fails.
    pub fn broadcast_value<T: Pod>(&self, root: usize, value: T) -> Operation<T> {
        let data = self.handle().heap.copy_of(bytemuck::bytes_of(&value));
        collective(self.enter_broadcast::<T>(root, size_of::<T>(), data), finish::value)
    }

    /// Replaces each element of `buffer` with the reduction of those that the ranks have there. Every
    /// rank gets the same bits, and so does every run with that many ranks.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    pub fn allreduce<T: Word, B: Destination<Element = T>>(
        &self,
        buffer: B,
        how: Reduction<T>,
    ) -> Transfer<B> {
        let data = into_raw(buffer);
        collective(
            self.enter_reduce(Kind::Allreduce, data.len(), Ok(data), how, Ok(())),
            finish::buffer,
        )
    }

    /// An [`allreduce`](Self::allreduce) of one element.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the world's next collective fails.
    pub fn allreduce_value<T: Word>(&self, value: T, how: Reduction<T>) -> Operation<T> {
        let data = self.handle().heap.copy_of(bytemuck::bytes_of(&value));
        collective(
            self.enter_reduce(Kind::Allreduce, size_of::<T>(), data, how, Ok(())),
            finish::value,
        )
    }

    /// Gives `root` what an [`allreduce`](Self::allreduce) would, and the other ranks `None`. `ours`
    /// is copied during the call.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the world's next collective fails.
    pub fn reduce<T: Word>(
        &self,
        root: usize,
        ours: &[T],
        how: Reduction<T>,
    ) -> Operation<Option<Buf<T>>> {
        let data = self.handle().heap.copy_of(bytemuck::cast_slice(ours));
        let (place, checked) = self.root(root);
        let kind = |reduce| Kind::Reduce { root: place, reduce };
        self.for_root(root, self.enter_reduce(kind, size_of_val(ours), data, how, checked))
    }

    /// Gives every rank the `ours` of all, in the order of the ranks. It is copied during the call.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the world's next collective fails.
    pub fn allgather<T: Pod>(&self, ours: &[T]) -> Operation<Buf<T>> {
        let entry = self.enter_gather(Kind::Allgather, ours, 0..self.size(), Ok(()));
        collective(entry, |wait| finish::buffer(wait).map_err(Into::into))
    }

    /// Gives `root` what an [`allgather`](Self::allgather) would, and the other ranks `None`. All
    /// pass the same length.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the world's next collective fails.
    pub fn gather<T: Pod>(&self, root: usize, ours: &[T]) -> Operation<Option<Buf<T>>> {
        let (group, (place, checked)) = (&self.handle().group, self.root(root));
        let held = Doubling::new(group.place, group.size).gathered(place);
        let held = held.start as usize..held.end as usize;
        self.for_root(root, self.enter_gather(Kind::Gather { root: place }, ours, held, checked))
    }

    /// Takes `buffer` as one block of equal length for each rank, and swaps each with the block that
    /// its rank has for this one. It connects to every rank.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    pub fn alltoall<B: Destination>(&self, buffer: B) -> Transfer<B> {
        let (data, size) = (into_raw(buffer), self.size());
        let len = data.len() / size_of::<B::Element>();
        let block = len / size * size_of::<B::Element>();
        let scratch = match len % size {
            0 => self.scratch(block),
            _ => {
                Err(invalid(format!("an alltoall cannot divide {len} elements among {size} ranks")))
            }
        };
        collective(
            self.enter::<B::Element>(Kind::Alltoall, block, Ok(data), scratch),
            finish::buffer,
        )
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
        let entry =
            self.enter_gather(Kind::Split, &[colour as u64, key as u64], 0..self.size(), Ok(()));
        collective(entry, |wait| {
            wait.then(|outcome, handle| {
                let (NewWorld(context), choices) = finish::with_buffer::<_, Buf<u64>>(outcome)?;
                Ok(World::new(
                    handle.split_off(context, handle.group.split(bytemuck::cast_slice(&choices))),
                ))
            })
        })
    }

    /// A root that does not exist is an error, and the call takes its turn with the first rank instead.
    fn root(&self, root: usize) -> (Rank, Result<()>) {
        self.handle().member(root).map_or_else(|error| (0, Err(error)), |_| (root as Rank, Ok(())))
    }

    fn for_root<T: Pod>(&self, root: usize, entry: Entry) -> Operation<Option<Buf<T>>> {
        match root == self.rank() {
            true => collective(entry, |wait| finish::buffer(wait).map(|buffer| Ok(Some(buffer?)))),
            false => collective(entry, |wait| finish::done(wait).map_ok(|()| None)),
        }
    }

    /// Room for `len` bytes that cannot land in place, if they will not travel inline.
    fn scratch(&self, len: usize) -> Result<Option<Raw>> {
        (len > INLINE && self.size() > 1)
            .then(|| self.handle().heap.allocate(len, Fill::Anything))
            .transpose()
    }

    fn enter_broadcast<T: Pod>(&self, root: usize, len: usize, data: Result<Raw>) -> Entry {
        let (root, checked) = self.root(root);
        self.enter::<T>(Kind::Broadcast { root }, len, data, checked.map(|()| None))
    }

    fn enter_reduce<T: Word>(
        &self,
        kind: impl FnOnce(Reduce) -> Kind,
        len: usize,
        mut data: Result<Raw>,
        how: Reduction<T>,
        checked: Result<()>,
    ) -> Entry {
        let runs = data.iter_mut().flat_map(|data| data.runs_mut(0..len));
        runs.for_each(|run| _ = how.reduce.scale(run));
        let reduce = how.reduce.scale(&mut []);
        self.enter::<T>(kind(reduce), len, data, checked.and_then(|()| self.scratch(len)))
    }

    /// This rank comes to hold the data of the ranks `held`.
    fn enter_gather<T: Pod>(
        &self,
        kind: Kind,
        ours: &[T],
        held: Range<usize>,
        checked: Result<()>,
    ) -> Entry {
        let (len, all) = (size_of_val(ours), bytes_of::<T>(ours.len().saturating_mul(held.len())));
        let mut data = all.and_then(|all| self.handle().heap.allocate(all, Fill::Anything));
        if let Ok(data) = &mut data {
            data.bytes_mut()[(self.rank() - held.start) * len..][..len]
                .copy_from_slice(bytemuck::cast_slice(ours));
        }
        self.enter::<T>(kind, len, data, checked.map(|()| None))
    }

    fn enter<T: Pod>(
        &self,
        kind: Kind,
        len: usize,
        data: Result<Raw>,
        scratch: Result<Option<Raw>>,
    ) -> Entry {
        let failed: Option<Error> = data.as_ref().err().or(scratch.as_ref().err()).cloned();
        let buffers = Buffers { data: data.ok(), scratch: scratch.ok().flatten() };
        let (context, call) =
            (self.handle().context, Call { kind, element: Element::of::<T>(), len });
        Entry::start(self.handle(), |driver| {
            driver.collectives().start_collective(context, call, buffers, failed)
        })
    }
}

fn collective<T, E>(entry: Entry, finish: Finish<T, E>) -> Operation<T, E> {
    Operation::waiting(entry, finish).into_collective()
}
