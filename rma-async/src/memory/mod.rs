//! The heap and the program's pools, the buffers that come from them, and direct access to mapped regions.
//!
//! This crate's `unsafe` is here, except for a window's slices and the few calls that
//! vouch that a loan has begun or ended.

mod allocation;
mod arena;
mod buf;
mod buffer;
mod counters;
mod foreign;
mod frozen;
mod heap;
mod lent;
mod limit;
mod mapped;
mod page_table;
mod pages;
mod pool;
mod raw;
mod ring;
mod slot;
mod view;

pub(crate) use allocation::Account;
pub use buf::Buf;
pub use buffer::{Destination, Source};
pub(crate) use buffer::{from_raw, into_raw};
pub(crate) use counters::Counters;
pub use frozen::Frozen;
pub(crate) use heap::{Claim, Fill, Heap};
pub(crate) use lent::{Chunk, Lent};
pub(crate) use limit::{MemoryLimit, default_heap_limit, heap_share};
pub(crate) use mapped::{Entry, Mapped, Neighbour, Pinning, fence_all_processes};
pub use pages::{FrozenPages, Pages};
pub use pool::Pool;
pub(crate) use raw::Raw;
pub(crate) use ring::{Ring, RingReader, RingWriter, Slice};
pub(crate) use slot::{slots_in_use, thread_number, with_slot};
pub(crate) use view::{Near, Place, Stop, Stripes, View};

use rma_core::error::{Cause, Result};

/// The size in bytes of `len` elements.
pub(crate) fn bytes_of<T>(len: usize) -> Result<usize> {
    let size = size_of::<T>();
    len.checked_mul(size)
        .filter(|&bytes| bytes <= isize::MAX as usize)
        .ok_or_else(|| Cause::Overflow { len, size }.into())
}

/// The start and length of `range` among `limit` elements.
pub(crate) fn resolve(
    range: impl std::ops::RangeBounds<usize>,
    limit: usize,
) -> Result<(usize, usize)> {
    use std::ops::Bound::{Excluded, Included, Unbounded};
    let start = match range.start_bound() {
        Included(&start) => start,
        Excluded(&start) => start.saturating_add(1),
        Unbounded => 0,
    };
    let end = match range.end_bound() {
        Included(&end) => end.saturating_add(1),
        Excluded(&end) => end,
        Unbounded => limit.max(start),
    };
    let len = end.checked_sub(start);
    let len = len.ok_or_else(|| {
        rma_core::error::invalid(format!("the range {start}..{end} ends before it starts"))
    })?;
    rma_core::error::within(limit, start, len).map(|()| (start, len))
}
