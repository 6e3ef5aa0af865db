//! The collectives that move one block for each rank.

use bytemuck::{Pod, cast_slice};
use rma_core::Rank;
use rma_core::collective::{Area, Kind};
use rma_core::error::{Result, invalid};

use super::call::Call;
use super::check_len;
use crate::memory::{Raw, bytes_of, into_raw};
use crate::{Buf, Destination, Operation, Transfer, World};

/// The collectives that move one block for each rank. Blocks lie in the order of the ranks, with no gaps. A slice
/// that is passed is copied during the call.
impl World {
    /// Gives every rank the `ours` of all.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the world's next collective fails.
    pub fn allgather<T: Pod>(&self, ours: &[T]) -> Operation<Buf<T>> {
        self.plan_gather(Kind::Allgather, None, ours, None).start_for_new()
    }

    /// An [`allgather`](Self::allgather) that copies nothing at the call. `buffer` has one block of equal length for each rank,
    /// of which this rank has filled its own.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    #[inline]
    pub fn allgather_in_place<B: Destination>(&self, buffer: B) -> Transfer<B> {
        let data = into_raw(buffer);
        let (len, mut call) = self.divide::<B::Element>(Kind::Allgather, "an allgather", &data);
        call.set(Area::Data, data);
        call.plan(&[], |planner| planner.gather(None, |place| place as usize * len));
        call.start_for_buffer()
    }

    /// Gives `root` what an [`allgather`](Self::allgather) would, and the other ranks `None`. All
    /// pass the same length.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the world's next collective fails.
    pub fn gather<T: Pod>(&self, root: usize, ours: &[T]) -> Operation<Option<Buf<T>>> {
        self.plan_gather(Kind::Gather, Some(root), ours, None).start_for_root(root)
    }

    /// A [`gather`](Self::gather) into the root's `buffer`, which has one block for each rank. The other ranks get their
    /// buffers back as they were, and may pass empty ones.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    pub fn gather_into<B: Destination>(
        &self,
        root: usize,
        ours: &[B::Element],
        buffer: B,
    ) -> Transfer<B> {
        self.plan_gather(Kind::Gather, Some(root), ours, Some(into_raw(buffer))).start_for_buffer()
    }

    /// Fills `buffer` with the `ours` of all ranks, which have `counts[rank]` elements. Every rank passes the same
    /// `counts`, which add up to the length of `buffer`.
    ///
    /// ```
    /// # use rma_async::{Result, World};
    /// # async fn rank(world: World) -> Result<()> {
    /// let ours = vec![world.rank() as u8; world.rank() + 1];
    /// let counts = world.allgather(&[ours.len()]).await?;
    /// let all = world.allgather_uneven(&ours, &counts, world.buf(counts.iter().sum())?).await?;
    /// assert_eq!(*all, [0, 1, 1, 2, 2, 2]);
    /// # world.close().await }
    /// # futures::executor::block_on(futures::future::try_join_all(World::local(3)?.into_iter().map(rank)))?;
    /// # Ok::<(), rma_async::Error>(())
    /// ```
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    pub fn allgather_uneven<B: Destination>(
        &self,
        ours: &[B::Element],
        counts: &[usize],
        buffer: B,
    ) -> Transfer<B> {
        self.plan_uneven_gather(None, ours, counts, into_raw(buffer)).start_for_buffer()
    }

    /// An [`allgather_uneven`](Self::allgather_uneven) for `root` alone. Every rank passes the same `counts`. The other ranks
    /// get their buffers back as they were, and may pass empty ones.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    pub fn gather_uneven<B: Destination>(
        &self,
        root: usize,
        ours: &[B::Element],
        counts: &[usize],
        buffer: B,
    ) -> Transfer<B> {
        self.plan_uneven_gather(Some(root), ours, counts, into_raw(buffer)).start_for_buffer()
    }

    /// Takes the root's `all` as one block for each rank, each as long as `buffer`, and fills `buffer` with that of this
    /// rank. The other ranks' `all` is ignored, and may be empty.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    pub fn scatter<B: Destination>(
        &self,
        root: usize,
        all: &[B::Element],
        buffer: B,
    ) -> Transfer<B> {
        let out = into_raw(buffer);
        let (len, mut call) = (out.len(), Call::new::<B::Element>(self, Kind::Scatter, out.len()));
        let (place, whole) = (call.root(root), len.saturating_mul(self.size()));
        call.set(Area::Out, out);
        call.check(bytes_of::<u8>(whole));
        if root == self.rank() {
            call.check(check_len::<B::Element>("the input of a scatter", size_of_val(all), whole));
        }
        call.plan(cast_slice(all), |planner| planner.scatter(place, len));
        call.start_for_buffer()
    }

    /// Takes `buffer` as one block of equal length for each rank, and swaps each with the block that
    /// its rank has for this one. It connects to every rank, unless the blocks have at most 256 bytes.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    #[inline]
    pub fn alltoall<B: Destination>(&self, buffer: B) -> Transfer<B> {
        let data = into_raw(buffer);
        let (len, mut call) = self.divide::<B::Element>(Kind::Alltoall, "an alltoall", &data);
        if rma_core::collective::is_relayed(len, self.size()) {
            call.plan_from(data, |planner| planner.relayed_alltoall(len));
        } else {
            call.set(Area::Data, data);
            call.plan(&[], |planner| planner.alltoall(len));
        }
        call.start_for_buffer()
    }

    /// Sends each rank the next `sent[rank]` elements of `ours`, and fills `buffer` with `expected[rank]` elements from each.
    /// The counts add up to the lengths of `ours` and of `buffer`. Ranks that have nothing for each other do not connect.
    ///
    /// ```
    /// # use rma_async::{Result, World};
    /// # async fn rank(world: World) -> Result<()> {
    /// let (ours, sent) = ([world.rank() as u8; 3], [2, 0, 1]);
    /// let expected = world.alltoall(world.buf_from(&sent)?).await?;
    /// let buffer = world.buf(expected.iter().sum())?;
    /// let received = world.alltoall_uneven(&ours, &sent, buffer, &expected).await?;
    /// assert_eq!(*received, *[&[0, 0, 1, 1, 2, 2][..], &[], &[0, 1, 2]][world.rank()]);
    /// # world.close().await }
    /// # futures::executor::block_on(futures::future::try_join_all(World::local(3)?.into_iter().map(rank)))?;
    /// # Ok::<(), rma_async::Error>(())
    /// ```
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends. The world's next
    /// collective fails.
    pub fn alltoall_uneven<B: Destination>(
        &self,
        ours: &[B::Element],
        sent: &[usize],
        buffer: B,
        expected: &[usize],
    ) -> Transfer<B> {
        let (out, mut call) =
            (into_raw(buffer), Call::new::<B::Element>(self, Kind::AlltoallUneven, 0));
        call.intent = call.intent.balanced(self.rank() as Rank, sent, expected);
        let from =
            call.check(self.starts::<B::Element>(sent, Some(("the input", size_of_val(ours)))));
        let to = call.check(self.starts::<B::Element>(expected, Some(("the buffer", out.len()))));
        call.set(Area::Out, out);
        if let Some((from, to)) = from.zip(to) {
            call.plan(cast_slice(ours), |planner| planner.uneven_alltoall(&from, &to));
        }
        call.start_for_buffer()
    }

    /// Begins a call on `buffer`, which must have one block of equal length for each rank. Gives the bytes of a block.
    #[inline(always)]
    fn divide<T: Pod>(&self, kind: Kind, name: &str, buffer: &Raw) -> (usize, Call<'_>) {
        let (count, size) = (buffer.len() / size_of::<T>(), self.size());
        let len = count / size * size_of::<T>();
        let mut call = Call::new::<T>(self, kind, len);
        if len * size != buffer.len() {
            call.fail(invalid(format!("{name} cannot divide {count} elements among {size} ranks")));
        }
        (len, call)
    }

    /// Where the block of each rank starts and where the last ends, in bytes. They must fill the memory that is `named`.
    fn starts<T: Pod>(&self, counts: &[usize], named: Option<(&str, usize)>) -> Result<Vec<usize>> {
        if counts.len() != self.size() {
            return Err(invalid(format!(
                "there are {} counts for {} ranks",
                counts.len(),
                self.size()
            )));
        }
        let total = counts.iter().fold(0, |total: usize, &count| total.saturating_add(count));
        match named {
            Some((name, len)) if len / size_of::<T>() != total => {
                let len = len / size_of::<T>();
                return Err(invalid(format!(
                    "the counts add up to {total}, but {name} has {len} elements"
                )));
            }
            _ => bytes_of::<T>(total)?,
        };
        let ends = counts.iter().scan(0, |end, count| {
            *end += count * size_of::<T>();
            Some(*end)
        });
        Ok([0].into_iter().chain(ends).collect())
    }

    /// Without a `buffer`, the result is a new one.
    pub(super) fn plan_gather<T: Pod>(
        &self,
        kind: Kind,
        root: Option<usize>,
        ours: &[T],
        buffer: Option<Raw>,
    ) -> Call<'_> {
        let (len, mut call) = (size_of_val(ours), Call::new::<T>(self, kind, size_of_val(ours)));
        let (place, whole) = (root.map(|root| call.root(root)), len.saturating_mul(self.size()));
        call.check(bytes_of::<u8>(whole));
        match buffer {
            Some(buffer) if root == Some(self.rank()) => {
                call.check(check_len::<T>("the buffer of a gather", buffer.len(), whole));
                call.set(Area::Data, buffer);
            }
            Some(buffer) => call.set(Area::Out, buffer),
            None => {}
        }
        call.plan(cast_slice(ours), |planner| planner.gather(place, |place| place as usize * len));
        call
    }

    fn plan_uneven_gather<T: Pod>(
        &self,
        root: Option<usize>,
        ours: &[T],
        counts: &[usize],
        buffer: Raw,
    ) -> Call<'_> {
        let kind = if root.is_some() { Kind::GatherUneven } else { Kind::AllgatherUneven };
        let (mut call, is_filled) =
            (Call::new::<T>(self, kind, 0), root.is_none_or(|root| root == self.rank()));
        call.intent = call.intent.counted(counts);
        let place = root.map(|root| call.root(root));
        let starts =
            call.check(self.starts::<T>(counts, is_filled.then_some(("the buffer", buffer.len()))));
        call.set(if is_filled { Area::Data } else { Area::Out }, buffer);
        if let Some(starts) = starts {
            let own = starts[self.rank() + 1] - starts[self.rank()];
            call.check(check_len::<T>("this rank's block", size_of_val(ours), own));
            call.plan(cast_slice(ours), |planner| {
                planner.gather(place, |place| starts[place as usize])
            });
        }
        call
    }
}
