//! The collectives of a [`World`].

use std::sync::Arc;

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::collective::{Call, INLINE, Kind};
use rma_core::element::Element;
use rma_core::error::{Error, Result};

use crate::engine::{Buffers, Handle, Outcome};
use crate::memory::{Fill, Raw, bytes_of, into_raw};
use crate::operation::Entry;
use crate::{Buf, Destination, Operation, Reduction, Transfer, Word, World};

/// Every rank calls the same collectives in the same order, with the same types and lengths. They
/// run one after another, in the background like any operation, and none ends before all ranks have
/// called it. If ranks disagree, or one is lost, has closed or has a bad argument, all get an error.
///
/// If a rank is lost in the middle, those that already have all they need succeed. One that cannot
/// get the memory to take its partner's data disconnects that partner, which would otherwise wait.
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
    /// Fills every rank's `buffer` with what that of `root` holds.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends.
    pub fn broadcast<B: Destination>(&self, root: usize, buffer: B) -> Transfer<B> {
        let data = into_raw(buffer);
        let entry = self.enter_broadcast::<B::Element>(root, data.len(), Ok(data));
        Operation::waiting(entry, Outcome::into_buffer)
    }

    /// Gives every rank the `value` of `root`.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same.
    pub fn broadcast_value<T: Pod>(&self, root: usize, value: T) -> Operation<T> {
        let data = self.handle().heap.copy_of(bytemuck::bytes_of(&value));
        Operation::waiting(self.enter_broadcast::<T>(root, size_of::<T>(), data), into_value)
    }

    /// Replaces each element of `buffer` with the reduction of those that the ranks have there. Every
    /// rank gets the same bits, and so does every run with that many ranks.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same, and the buffer is freed when that ends.
    pub fn allreduce<T: Word, B: Destination<Element = T>>(
        &self,
        buffer: B,
        how: Reduction<T>,
    ) -> Transfer<B> {
        let data = into_raw(buffer);
        Operation::waiting(self.enter_allreduce(data.len(), Ok(data), how), Outcome::into_buffer)
    }

    /// An [`allreduce`](Self::allreduce) of one element.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same.
    pub fn allreduce_value<T: Word>(&self, value: T, how: Reduction<T>) -> Operation<T> {
        let data = self.handle().heap.copy_of(bytemuck::bytes_of(&value));
        Operation::waiting(self.enter_allreduce(size_of::<T>(), data, how), into_value)
    }

    /// Gives every rank the `ours` of all, in the order of the ranks. It is copied during the call.
    ///
    /// # Cancel safety
    ///
    /// This rank does its part all the same.
    pub fn allgather<T: Pod>(&self, ours: &[T]) -> Operation<Buf<T>> {
        let (len, all) = (size_of_val(ours), bytes_of::<T>(ours.len().saturating_mul(self.size())));
        let mut data = all.and_then(|all| self.handle().heap.allocate(all, Fill::Anything));
        if let Ok(data) = &mut data {
            data.bytes_mut()[self.rank() * len..][..len]
                .copy_from_slice(bytemuck::cast_slice(ours));
        }
        let entry = self.enter::<T>(Kind::Allgather, len, data, Ok(None));
        Operation::waiting(entry, |outcome, handle| Ok(outcome.into_buffer(handle)?))
    }

    fn enter_broadcast<T: Pod>(&self, root: usize, len: usize, data: Result<Raw>) -> Entry {
        let kind = Kind::Broadcast { root: root as Rank };
        self.enter::<T>(kind, len, data, self.peer(root).map(|_| None))
    }

    fn enter_allreduce<T: Word>(
        &self,
        len: usize,
        mut data: Result<Raw>,
        how: Reduction<T>,
    ) -> Entry {
        let needs_scratch = len > INLINE && self.size() > 1;
        let scratch = needs_scratch.then(|| self.handle().heap.allocate(len, Fill::Anything));
        let reduce = how.reduce.scale(data.as_mut().map_or(&mut [], Raw::bytes_mut));
        self.enter::<T>(Kind::Allreduce(reduce), len, data, scratch.transpose())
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
        let call = Call { kind, element: Element::of::<T>(), len };
        Entry::start(self.handle(), |state| state.start_collective(call, buffers, failed))
    }
}

fn into_value<T: Pod>(outcome: Outcome, _: &Arc<Handle>) -> Result<T> {
    outcome.into_raw().map(|data| bytemuck::pod_read_unaligned(data.bytes()))
}
