//! [`Batch`].

mod aggregator;
mod replies;
mod sending;

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::amo::{Amo, Code};
use rma_core::error::{Cause, Result, within};
use rma_core::packet::{Action, Part, copy_short};

pub use aggregator::Aggregator;
pub use replies::{Replies, Ticket};

use crate::engine::rma::SharedLoad;
use crate::progress::Handle;
use crate::word::{amo, to_bits};
use crate::{Integer, Reduction, Remote, Word};

/// A put of at least this many bytes to mapped memory is done at the call, and so is copied only once.
const WORTH_A_HAZARD: usize = 256;
/// The bytes of one call, which are copied outside the heap and queued whatever the queue holds.
const LONGEST: usize = 64 << 20;

/// Many small operations on one peer under one future, from [`Peer::batch`](crate::Peer::batch).
///
/// Each call copies its data into the batch, which sends itself whenever it has filled a message, and
/// the rest at [`finish`](Self::finish). The operations may be aimed at any regions of that peer.
/// Its accumulates and atomics on an element apply in the order in which they were added, and its other operations are unordered.
/// Against operations outside the batch, each counts as started when the batch sends it, unless the batch has
/// taken a thread's own [lane](crate::Lane) because the first message that it filled had no atomics. A [`flush`](crate::Peer::flush), a barrier, a
/// close, a [delivery](crate::RemoteBox::deliver) or the end of an epoch first sends what the batch holds.
///
/// A call fails, and adds nothing, if it is out of bounds, would write a read-only region, names
/// another peer's, is longer than 64 MiB, or finds the peer's [queue](crate::Peer::ready) full. Any
/// other failure is that of the whole batch, some of which may have been done.
///
/// ```
/// # futures::executor::block_on(async {
/// # let worlds = rma_async::World::local(2)?;
/// # let peer = worlds[0].peer(1)?;
/// let table = peer.alloc::<u64>(100).await?;
/// let mut batch = peer.batch();
/// for round in 0..3 {
///     batch.put(&table, 10 + round, &[7, 8])?;
///     let ticket = batch.fetch_add(&table, 0, 1)?;
///     let replies = batch.finish().await?;
///     assert_eq!(replies.value(ticket)?, round as u64);
///     batch = replies.into_batch(); // empty again, with its memory
/// }
/// # Ok::<(), rma_async::Error>(()) }).unwrap();
/// ```
#[must_use = "a batch does nothing until it is given operations"]
pub struct Batch {
    handle: Arc<Handle>,
    /// Taken only by `finish`.
    shared: Option<Arc<SharedLoad>>,
}

macro_rules! fetching {
    ($($name:ident: $code:ident;)*) => {$(
        #[doc = concat!("Adds a [`Remote::", stringify!($name), "`].")]
        #[inline]
        pub fn $name<T: Word>(&mut self, remote: &Remote<T>, offset: usize, value: T) -> Result<Ticket<T>> {
            self.atomic(remote, offset, amo::<T>(Code::$code, to_bits(value), 0))
        }
    )*};
    ($($name:ident: $code:ident, bitwise;)*) => {$(
        #[doc = concat!("Adds a [`Remote::", stringify!($name), "`].")]
        #[inline]
        pub fn $name<T: Integer>(&mut self, remote: &Remote<T>, offset: usize, value: T) -> Result<Ticket<T>> {
            self.atomic(remote, offset, amo::<T>(Code::$code, to_bits(value), 0))
        }
    )*};
}

impl Batch {
    /// Adds a put of `data` at `offset`.
    #[inline(always)]
    pub fn put<T: Pod>(&mut self, remote: &Remote<T>, offset: usize, data: &[T]) -> Result<()> {
        if (WORTH_A_HAZARD..=LONGEST).contains(&size_of_val(data))
            && self.is_for(remote)
            && remote.write_inline(offset, data)
        {
            return Ok(());
        }
        self.transfer::<T, ()>(Action::Put, remote, offset, data.len(), data).map(drop)
    }

    /// Adds a get of `len` elements from `offset`.
    #[inline(always)]
    pub fn get<T: Pod>(
        &mut self,
        remote: &Remote<T>,
        offset: usize,
        len: usize,
    ) -> Result<Ticket<[T]>> {
        self.transfer(Action::Get, remote, offset, len, &[])
    }

    /// Adds a get of the element at `offset`.
    #[inline(always)]
    pub fn get_value<T: Pod>(&mut self, remote: &Remote<T>, offset: usize) -> Result<Ticket<T>> {
        self.transfer(Action::Get, remote, offset, 1, &[])
    }

    /// Adds a [`Remote::accumulate`] of `data`. With one element it is an atomic that needs no reply.
    #[inline(always)]
    pub fn accumulate<T: Word>(
        &mut self,
        remote: &Remote<T>,
        offset: usize,
        data: &[T],
        how: Reduction<T>,
    ) -> Result<()> {
        self.transfer::<T, ()>(Action::Accumulate(how.reduce), remote, offset, data.len(), data)
            .map(drop)
    }

    /// Adds a [`Remote::get_accumulate`] of `data`.
    #[inline]
    pub fn get_accumulate<T: Word>(
        &mut self,
        remote: &Remote<T>,
        offset: usize,
        data: &[T],
        how: Reduction<T>,
    ) -> Result<Ticket<[T]>> {
        self.transfer(Action::GetAccumulate(how.reduce), remote, offset, data.len(), data)
    }

    /// Adds a [`Remote::load`].
    #[inline]
    pub fn load<T: Word>(&mut self, remote: &Remote<T>, offset: usize) -> Result<Ticket<T>> {
        self.atomic(remote, offset, amo::<T>(Code::Load, 0, 0))
    }

    /// Adds a [`Remote::compare_exchange`]. The reply is the value that was there before, which has
    /// the bits of `current` if it was replaced.
    #[inline]
    pub fn compare_exchange<T: Word>(
        &mut self,
        remote: &Remote<T>,
        offset: usize,
        current: T,
        new: T,
    ) -> Result<Ticket<T>> {
        self.atomic(remote, offset, amo::<T>(Code::CompareExchange, to_bits(new), to_bits(current)))
    }

    fetching! {
        swap: Swap;
        fetch_add: Add;
        fetch_min: Min;
        fetch_max: Max;
    }

    fetching! {
        fetch_and: And, bitwise;
        fetch_or: Or, bitwise;
        fetch_xor: Xor, bitwise;
    }

    #[inline(always)]
    fn shared(&self) -> &Arc<SharedLoad> {
        self.shared.as_ref().expect("it is taken only by `finish`")
    }

    /// The byte offset in the region, if the operation may be added.
    #[inline(always)]
    fn check<T: Pod>(remote: &Remote<T>, offset: usize, len: usize, writes: bool) -> Result<usize> {
        within(remote.len(), offset, len)?;
        if writes && !remote.is_writable() {
            return Err(Cause::ReadOnly { rank: remote.attachment().peer }.into());
        }
        Ok(remote.byte_offset(offset))
    }

    #[inline(always)]
    fn transfer<T: Pod, R: ?Sized>(
        &mut self,
        action: Action,
        remote: &Remote<T>,
        offset: usize,
        len: usize,
        data: &[T],
    ) -> Result<Ticket<R>> {
        let offset = Self::check(remote, offset, len, action.writes())?;
        let (bytes, data) = (len * size_of::<T>(), bytemuck::cast_slice(data));
        let load = &mut *self.shared().load.lock();
        if !load.takes(remote.identity(), bytes) {
            let at = self.transfer_in_parts(load, action, remote, offset..offset + bytes, data)?;
            return Ok(Ticket::new(load.round, at, len));
        }
        let reply = Ticket::new(load.round, load.next_reply(), len);
        load.count_in(bytes);
        copy_short(
            load.packet.transfer(action, Part { offset, len: bytes, ..Part::default() }),
            data,
        );
        Ok(reply)
    }

    #[inline(always)]
    fn atomic<T: Word>(
        &mut self,
        remote: &Remote<T>,
        offset: usize,
        amo: Amo,
    ) -> Result<Ticket<T>> {
        let offset = Self::check(remote, offset, 1, amo.writes())?;
        let load = &mut *self.shared().load.lock();
        if !load.takes(remote.identity(), 8) {
            self.turn_to(load, remote, 8, false)?;
        }
        let reply = Ticket::new(load.round, load.next_reply(), 1);
        load.packet.atomic(offset, amo);
        load.count_in(size_of::<T>());
        Ok(reply)
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("held", &self.shared().load.lock().count)
            .finish_non_exhaustive()
    }
}
