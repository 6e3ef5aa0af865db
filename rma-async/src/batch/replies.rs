//! [`Ticket`] and [`Replies`].

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use rma_core::error::{Cause, Result, invalid};
use rma_core::packet::copy_short;

use super::Batch;
use super::sending::next_round;

/// A claim on what one operation of a [`Batch`] fetches: an element, or a slice of them. Hand it to
/// the [`Replies`] that the batch gives when it is finished.
#[must_use]
pub struct Ticket<T: ?Sized> {
    round: u64,
    at: usize,
    len: usize,
    element: PhantomData<fn(&T)>,
}

/// What a finished [`Batch`] has fetched for its [`Ticket`]s, and the way to use the batch again.
pub struct Replies {
    batch: Batch,
    round: u64,
    bytes: Vec<u8>,
}

impl<T: ?Sized> Ticket<T> {
    #[inline(always)]
    pub(super) fn new(round: u64, at: usize, len: usize) -> Self {
        Self { round, at, len, element: PhantomData }
    }
}

impl Replies {
    /// Empties `batch` for its next round. `bytes` is what it has fetched, if the engine had that.
    pub(super) fn new(batch: Batch, bytes: Option<Vec<u8>>) -> Self {
        let mut load = batch.shared().load.lock();
        let (round, bytes) =
            (load.round, bytes.unwrap_or_else(|| std::mem::take(&mut load.replies)));
        (load.replied, load.round) = (0, next_round(round));
        drop(load);
        Self { batch, round, bytes }
    }

    #[inline(always)]
    fn bytes<T: ?Sized>(&self, ticket: Ticket<T>, size: usize) -> Result<&[u8]> {
        let bytes = self.bytes.get(ticket.at..ticket.at + ticket.len * size);
        bytes.filter(|_| self.round == ticket.round).ok_or_else(|| {
            invalid("this ticket is from another batch, or from another round of this one")
        })
    }

    /// The element that was fetched.
    ///
    /// # Errors
    ///
    /// If `ticket` is not from this round of this batch.
    #[inline(always)]
    pub fn value<T: Pod>(&self, ticket: Ticket<T>) -> Result<T> {
        self.bytes(ticket, size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    /// Copies the elements that were fetched.
    ///
    /// # Errors
    ///
    /// If `ticket` is not from this round of this batch, or `into` has another length.
    #[inline(always)]
    pub fn read<T: Pod>(&self, ticket: Ticket<[T]>, into: &mut [T]) -> Result<()> {
        if into.len() != ticket.len {
            return Err(Cause::Unequal { local: into.len(), remote: ticket.len }.into());
        }
        copy_short(bytemuck::cast_slice_mut(into), self.bytes(ticket, size_of::<T>())?);
        Ok(())
    }

    /// The batch, empty. It keeps its memory, so a round like the last allocates nothing.
    #[inline]
    pub fn into_batch(mut self) -> Batch {
        self.bytes.clear();
        self.batch.shared().load.lock().replies = self.bytes;
        self.batch
    }
}

impl<T: ?Sized> Clone for Ticket<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: ?Sized> Copy for Ticket<T> {}

impl<T: ?Sized> fmt::Debug for Ticket<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").field("len", &self.len).finish_non_exhaustive()
    }
}

impl fmt::Debug for Replies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replies").finish_non_exhaustive()
    }
}
