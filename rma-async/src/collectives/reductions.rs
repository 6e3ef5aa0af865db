//! The collectives that reduce.

use bytemuck::Pod;
use rma_core::collective::{Area, Kind};

use super::call::Call;
use super::reducer::{Reducer, identity_of, scale};
use crate::memory::{Raw, into_raw};
use crate::{Buf, Destination, Operation, Transfer, World};

/// The collectives that reduce. They combine the ranks in an order that depends only on the size of the world, so
/// results repeat bit for bit from run to run, on any hosts and for any length.
impl World {
    /// Replaces each element of `buffer` with the reduction of those that the ranks have there. Every
    /// rank gets the same bits.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    #[inline]
    pub fn allreduce<T: Pod, B: Destination<Element = T>>(
        &self,
        buffer: B,
        how: impl Reducer<T>,
    ) -> Transfer<B> {
        let data = into_raw(buffer);
        let (len, mut call) = (data.len(), Call::new::<T>(self, Kind::Allreduce, data.len()));
        call.set(Area::Data, data);
        plan_reduce(&mut call, None, len, &how);
        call.start_for_buffer()
    }

    /// An [`allreduce`](Self::allreduce) of one element.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the world's next collective fails.
    pub fn allreduce_value<T: Pod>(&self, value: T, how: impl Reducer<T>) -> Operation<T> {
        let mut call = Call::new::<T>(self, Kind::Allreduce, size_of::<T>());
        call.copy(&[value]);
        plan_reduce(&mut call, None, size_of::<T>(), &how);
        call.start_for_value()
    }

    /// Gives `root` what an [`allreduce`](Self::allreduce) would, and the other ranks `None`. `ours`
    /// is copied during the call.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the world's next collective fails.
    pub fn reduce<T: Pod>(
        &self,
        root: usize,
        ours: &[T],
        how: impl Reducer<T>,
    ) -> Operation<Option<Buf<T>>> {
        let mut call = Call::new::<T>(self, Kind::Reduce, size_of_val(ours));
        call.copy(ours);
        plan_reduce(&mut call, Some(root), size_of_val(ours), &how);
        call.start_for_root(root)
    }

    /// A [`reduce`](Self::reduce) into the root's `buffer`, which is as long as `ours`. The other ranks get their
    /// buffers back as they were, and may pass empty ones.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    pub fn reduce_into<T: Pod, B: Destination<Element = T>>(
        &self,
        root: usize,
        ours: &[T],
        buffer: B,
        how: impl Reducer<T>,
    ) -> Transfer<B> {
        let (mut call, buffer) =
            (Call::new::<T>(self, Kind::Reduce, size_of_val(ours)), into_raw(buffer));
        if root == self.rank() {
            call.check(super::check_len::<T>(
                "the buffer of a reduce",
                buffer.len(),
                size_of_val(ours),
            ));
            call.set(Area::Data, buffer);
            call.area(Area::Data)
                .into_iter()
                .for_each(|data| data.write(0, bytemuck::cast_slice(ours)));
        } else {
            call.set(Area::Out, buffer);
            call.copy(ours);
        }
        plan_reduce(&mut call, Some(root), size_of_val(ours), &how);
        call.start_for_buffer()
    }

    /// Takes `all` as one block for each rank, each as long as `buffer`, and fills `buffer` with the reduction of
    /// the blocks that the ranks have for this one. `all` is copied during the call.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    pub fn reduce_scatter<T: Pod, B: Destination<Element = T>>(
        &self,
        all: &[T],
        buffer: B,
        how: impl Reducer<T>,
    ) -> Transfer<B> {
        let out = into_raw(buffer);
        let (len, mut call) = (out.len(), Call::new::<T>(self, Kind::ReduceScatter, out.len()));
        call.set(Area::Out, out);
        call.check(super::check_len::<T>(
            "the input of a reduce_scatter",
            size_of_val(all),
            len.saturating_mul(self.size()),
        ));
        call.reduce_by(&how);
        call.plan(bytemuck::cast_slice(all), |planner| planner.reduce_scatter(len));
        scale(&how, call.area(Area::Data));
        call.start_for_buffer()
    }

    /// Replaces each element of `buffer` with the reduction of those that the ranks up to and including this one have there.
    ///
    /// ```
    /// # use rma_async::{Reduction, Result, World};
    /// # async fn rank(world: World) -> Result<()> {
    /// let ours = [5, 1, 2][world.rank()];
    /// let sums = world.scan(world.buf_from(&[ours])?, Reduction::SUM).await?;
    /// assert_eq!(sums[0], [5, 6, 8][world.rank()]);
    /// let offset = world.exclusive_scan_value(ours, Reduction::SUM).await?;
    /// assert_eq!(offset, [0, 5, 6][world.rank()]);
    /// # world.close().await }
    /// # futures::executor::block_on(futures::future::try_join_all(World::local(3)?.into_iter().map(rank)))?;
    /// # Ok::<(), rma_async::Error>(())
    /// ```
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    pub fn scan<T: Pod, B: Destination<Element = T>>(
        &self,
        buffer: B,
        how: impl Reducer<T>,
    ) -> Transfer<B> {
        self.plan_scan(Kind::Scan, into_raw(buffer), &how).start_for_buffer()
    }

    /// A [`scan`](Self::scan) that leaves out this rank. The first rank gets the identity of the reduction: zero for a sum,
    /// one for a product, the greatest value for a minimum, and so on. For `REPLACE` it gets zero.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    pub fn exclusive_scan<T: Pod, B: Destination<Element = T>>(
        &self,
        buffer: B,
        how: impl Reducer<T>,
    ) -> Transfer<B> {
        self.plan_scan(Kind::ExclusiveScan, into_raw(buffer), &how).start_for_buffer()
    }

    /// A [`scan`](Self::scan) of one element.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the world's next collective fails.
    pub fn scan_value<T: Pod>(&self, value: T, how: impl Reducer<T>) -> Operation<T> {
        self.scan_one(Kind::Scan, value, &how)
    }

    /// An [`exclusive_scan`](Self::exclusive_scan) of one element.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the world's next collective fails.
    pub fn exclusive_scan_value<T: Pod>(&self, value: T, how: impl Reducer<T>) -> Operation<T> {
        self.scan_one(Kind::ExclusiveScan, value, &how)
    }

    fn scan_one<T: Pod>(&self, kind: Kind, value: T, how: &impl Reducer<T>) -> Operation<T> {
        match self.handle().heap.copy_of(bytemuck::bytes_of(&value)) {
            Ok(out) => self.plan_scan(kind, out, how).start_for_value(),
            Err(error) => {
                let mut call = Call::new::<T>(self, kind, size_of::<T>());
                call.reduce_by(how);
                call.fail(error);
                call.start_for_value()
            }
        }
    }

    fn plan_scan<T: Pod>(&self, kind: Kind, mut out: Raw, how: &impl Reducer<T>) -> Call<'_> {
        let (len, mut call) = (out.len(), Call::new::<T>(self, kind, out.len()));
        scale(how, Some(&mut out));
        call.reduce_by(how);
        call.plan_from(out, |planner| planner.scan(len, kind == Kind::Scan));
        if let Some(out) = call.area(Area::Out).filter(|_| kind != Kind::Scan && self.rank() == 0) {
            let identity = identity_of(how);
            out.runs_mut(0..len).for_each(|run| bytemuck::cast_slice_mut(run).fill(identity));
        }
        call
    }
}

/// Plans the reduction of the `len` bytes in `Data`.
#[inline(always)]
fn plan_reduce<T: Pod>(
    call: &mut Call<'_>,
    root: Option<usize>,
    len: usize,
    how: &impl Reducer<T>,
) {
    let root = root.map(|root| call.root(root));
    call.reduce_by(how);
    call.plan(&[], |planner| planner.reduce(root, len, size_of::<T>()));
    scale(how, call.area(Area::Data));
}
