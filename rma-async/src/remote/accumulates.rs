//! Accumulates of contiguous elements.

use super::Remote;
use crate::{Destination, Operation, Reduction, Source, Transfer, Word};

/// An accumulate is atomic for each element, against every other and against the atomics on single
/// words, from every rank and from the owner. It is not atomic as a whole, nor against put and get.
/// One that fails may have been applied to some elements.
///
/// This rank's accumulates and atomics on an element apply in the order of their calls, whatever their sizes, and whether or
/// not they are awaited.
///
/// ```
/// use rma_async::Reduction;
///
/// # futures::executor::block_on(async {
/// # let world = rma_async::World::local(1)?.remove(0);
/// # let forces = world.expose(world.buf_from(&[1.0, 2.0])?)?;
/// forces.accumulate_slice(0, &[10.0, 20.0], Reduction::scaled_sum(0.5)).await?;
/// let before = forces.get_accumulate(0, world.buf_from(&[9.0, 9.0])?, Reduction::MAX).await?;
/// assert_eq!(*before, [6.0, 12.0]);
/// assert_eq!(forces.get_vec(0, 2).await?, [9.0, 12.0]);
/// # Ok::<(), rma_async::Error>(()) }).unwrap();
/// ```
impl<T: Word> Remote<T> {
    /// Combines each element of `buffer` with the one at its place from `offset` on. Resolves when
    /// the target can see the result.
    ///
    /// # Cancel safety
    ///
    /// The accumulate goes on, and the buffer is freed when it ends.
    pub fn accumulate<B: Source<Element = T>>(
        &self,
        offset: usize,
        buffer: B,
        how: Reduction<T>,
    ) -> Transfer<B> {
        self.select_all().accumulate(offset, buffer, how)
    }

    /// An [`accumulate`](Self::accumulate) that leaves in `buffer` what each element held before.
    ///
    /// # Cancel safety
    ///
    /// The accumulate goes on, and the buffer is freed when it ends.
    pub fn get_accumulate<B: Destination<Element = T>>(
        &self,
        offset: usize,
        buffer: B,
        how: Reduction<T>,
    ) -> Transfer<B> {
        self.select_all().get_accumulate(offset, buffer, how)
    }

    /// An [`accumulate`](Self::accumulate) of `data`, which is used or copied during the call.
    ///
    /// # Cancel safety
    ///
    /// The accumulate goes on.
    pub fn accumulate_slice(&self, offset: usize, data: &[T], how: Reduction<T>) -> Operation<()> {
        self.select_all().accumulate_slice(offset, data, how)
    }
}
