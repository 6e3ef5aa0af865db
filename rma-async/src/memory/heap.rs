//! The heap: shared segments that grow on demand, and the free ranges within them.
//!
//! A free range is *warm* if it has pages behind it and *cold* if not. The limit bounds the bytes that have pages.
//! Segments live as long as the heap, since peers map them too; only their pages go back to the system.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use rma_core::error::{Cause, Error, Result};
use rma_core::holes::Holes;
use rma_core::matching::{Tag, world};
use rma_core::memory::Memory;
use rma_fork::PerProcess;
use rma_shm::Segment;

use super::Raw;
use super::allocation::Allocation;
use super::arena::Arena;

pub(super) const ALIGN: usize = 64;
/// Memory is backed in multiples of this, which is itself a multiple of every page size.
const GRANULE: usize = 64 << 10;
const FIRST_SEGMENT: usize = 16 << 20;
/// The heap keeps at most this much more warm memory than it has in use.
const SLACK: usize = 128 << 20;
const SMALL_CALL: usize = 4096;
/// A heap address has this many low bits of offset, and the segment's index above them.
const OFFSET_BITS: u32 = 48;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fill {
    Zeros,
    /// The caller overwrites every byte before anyone else sees them.
    Anything,
    /// As `Anything`, but may exceed the limit. For memory that replaces retired memory,
    /// or that is small and indispensable.
    Replacement,
}

impl Fill {
    /// The fill for a copy of a message. A server with a full heap must still take requests, to reply that they fail.
    #[inline]
    pub(crate) fn for_message(tag: Tag, len: usize) -> Self {
        if tag.world == world::CALLS && len <= SMALL_CALL {
            Self::Replacement
        } else {
            Self::Anything
        }
    }
}

pub(crate) struct Heap {
    limit: usize,
    /// A child of `fork` finds the pools empty, and neither allocates nor frees.
    pools: PerProcess<Mutex<Pools>>,
}

#[derive(Default)]
struct Pools {
    arenas: Vec<Arc<Arena>>,
    warm: Holes,
    cold: Holes,
    /// Retired bytes that share their pages with others, and so are still backed.
    remnants: Holes,
    /// The total of all retired bytes.
    retired: u64,
    backed: usize,
    /// How often memory has been freed, and the wakers that wait for the next free.
    frees: u64,
    watcher: Option<Waker>,
}

/// Counts memory that lies outside the heap against its limit.
pub(crate) struct Claim {
    heap: Arc<Heap>,
    bytes: usize,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.heap.on_free(|pools| pools.backed -= self.bytes);
    }
}

pub(super) fn offset_of(address: u64) -> usize {
    (address & ((1 << OFFSET_BITS) - 1)) as usize
}

fn offsets(range: &Range<u64>) -> Range<usize> {
    offset_of(range.start)..offset_of(range.end)
}

/// The whole `unit`s within `range`.
fn interior(range: &Range<u64>, unit: usize) -> Range<u64> {
    range.start.next_multiple_of(unit as u64)..range.end / unit as u64 * unit as u64
}

impl Heap {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, pools: PerProcess::default() })
    }

    /// Whether this process is a forked child of the process that made the heap.
    pub(super) fn is_inherited(&self) -> bool {
        self.pools.is_inherited()
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    /// Bytes that are handed out.
    pub(crate) fn used(&self) -> usize {
        self.lock().used()
    }

    pub(crate) fn retired(&self) -> u64 {
        self.lock().retired
    }

    /// The bytes that have pages behind them, and the number of segments.
    pub(crate) fn backing(&self) -> (usize, usize) {
        let pools = self.lock();
        (pools.backed, pools.arenas.len())
    }

    fn lock(&self) -> MutexGuard<'_, Pools> {
        self.pools.get().lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn allocate(self: &Arc<Self>, len: usize, fill: Fill) -> Result<Raw> {
        let mut pools = self.lock();
        if len >= 1 << (OFFSET_BITS - 1) {
            return Err(self.full(&pools, len));
        }
        let size = len.max(1).next_multiple_of(ALIGN) as u64;
        let warm = pools.warm.best_fit(size);
        let start = match warm {
            Some(start) => start,
            None => {
                let start;
                (pools, start) = self.warm_up(pools, len, size, fill)?;
                start
            }
        };
        let arena = pools.arena(start).clone();
        drop(pools);
        let allocation = Allocation::new(self.clone(), arena, start..start + size);
        let mut raw = Raw::new(allocation, len);
        // Cold memory is zero already.
        if fill == Fill::Zeros && warm.is_some() {
            raw.bytes_mut().fill(0);
        }
        Ok(raw)
    }

    pub(crate) fn copy_of(self: &Arc<Self>, bytes: &[u8]) -> Result<Raw> {
        self.copy_as(bytes, Fill::Anything)
    }

    pub(crate) fn copy_as(self: &Arc<Self>, bytes: &[u8], fill: Fill) -> Result<Raw> {
        let mut raw = self.allocate(bytes.len(), fill)?;
        raw.bytes_mut().copy_from_slice(bytes);
        Ok(raw)
    }

    pub(crate) fn claim(self: &Arc<Self>, bytes: usize) -> Result<Claim> {
        let mut pools = self.lock();
        if !self.make_room(&mut pools, bytes) {
            return Err(self.full(&pools, bytes));
        }
        pools.backed += bytes;
        Ok(Claim { heap: self.clone(), bytes })
    }

    /// Returns true if `bytes` more can be backed within the limit.
    fn make_room(&self, pools: &mut Pools, bytes: usize) -> bool {
        let limit = self.limit.saturating_add(GRANULE - 1) / GRANULE * GRANULE;
        if pools.backed + bytes > limit {
            pools.trim();
        }
        pools.backed + bytes <= limit
    }

    /// A number that changes whenever memory is freed. The next free wakes `watcher`.
    pub(crate) fn frees(&self, watcher: Option<&Waker>) -> u64 {
        let mut pools = self.lock();
        if pools.watcher.is_none() {
            pools.watcher = watcher.cloned();
        }
        pools.frees
    }

    /// Frees `ranges`, or retires them if `is_retired`, and wakes whoever waits for room.
    pub(super) fn free(&self, ranges: impl IntoIterator<Item = Range<u64>>, is_retired: bool) {
        self.on_free(|pools| {
            ranges.into_iter().for_each(|range| match is_retired {
                true => pools.retire(&range),
                false => pools.recycle(range),
            })
        });
    }

    fn on_free(&self, free: impl FnOnce(&mut Pools)) {
        if self.is_inherited() {
            return;
        }
        let mut pools = self.lock();
        free(&mut pools);
        pools.frees += 1;
        let watcher = pools.watcher.take();
        drop(pools);
        watcher.into_iter().for_each(Waker::wake);
    }

    fn full(&self, pools: &Pools, wanted: usize) -> Error {
        Cause::HeapFull { wanted, used: pools.used(), limit: self.limit }.into()
    }

    /// Takes `size` bytes of cold memory and backs them, with the lock released meanwhile.
    fn warm_up<'a>(
        &'a self,
        mut pools: MutexGuard<'a, Pools>,
        wanted: usize,
        size: u64,
        fill: Fill,
    ) -> Result<(MutexGuard<'a, Pools>, u64)> {
        if self.is_inherited() {
            return Err(Cause::Inherited.into());
        }
        let span = (size as usize).next_multiple_of(GRANULE);
        if !self.make_room(&mut pools, span) && fill != Fill::Replacement {
            return Err(self.full(&pools, wanted));
        }
        let start = pools.take_cold(span, self.limit)?;
        let range = start..start + span as u64;
        pools.backed += span;
        let arena = pools.arena(start).clone();
        drop(pools);
        let backing = arena.back(offsets(&range));
        pools = self.lock();
        if let Err(error) = backing {
            // Nothing was written, so it is still zero even if its pages cannot be given back.
            pools.discard(&range);
            pools.backed -= span;
            pools.cold.insert(range);
            return Err(error);
        }
        if size < span as u64 {
            pools.warm.insert(start + size..range.end);
        }
        Ok((pools, start))
    }
}

impl Pools {
    fn used(&self) -> usize {
        self.backed - self.warm.total() as usize
    }

    fn arena(&self, address: u64) -> &Arc<Arena> {
        &self.arenas[(address >> OFFSET_BITS) as usize]
    }

    fn take_cold(&mut self, span: usize, limit: usize) -> Result<u64> {
        if let Some(start) = self.cold.best_fit(span as u64) {
            return Ok(start);
        }
        // Warm and cold neighbours may have room together.
        self.trim();
        if let Some(start) = self.cold.best_fit(span as u64) {
            return Ok(start);
        }
        let mapped: usize = self.arenas.iter().map(|arena| arena.memory.size()).sum();
        // Retired addresses are never reused. Allow for them, or each limit's worth would cost another file.
        let most = limit.saturating_add(self.retired as usize);
        let doubling = mapped.max(FIRST_SEGMENT).min(most).next_multiple_of(GRANULE).max(span);
        let segment =
            Segment::create("rma-heap", doubling).or_else(|_| Segment::create("rma-heap", span))?;
        let start = (self.arenas.len() as u64) << OFFSET_BITS;
        if segment.size() > span {
            self.cold.insert(start + span as u64..start + segment.size() as u64);
        }
        self.arenas.push(Arena::new(segment));
        Ok(start)
    }

    /// Gives the pages of an unowned range back to the system. Returns true on success.
    fn discard(&self, range: &Range<u64>) -> bool {
        // SAFETY: every caller passes a range that is free or was just freed, so no reference covers it.
        let outcome = unsafe { self.arena(range.start).discard(offsets(range)) };
        outcome
            .inspect_err(|error| rma_core::log!(warn, %error, "cannot return memory to the system"))
            .is_ok()
    }

    fn retire(&mut self, range: &Range<u64>) {
        self.retired += range.end - range.start;
        let pages = interior(&self.remnants.insert(range.clone()), rustix::param::page_size());
        if !pages.is_empty() && self.discard(&pages) {
            self.backed -= self.remnants.take_within(pages) as usize;
        }
    }

    fn recycle(&mut self, range: Range<u64>) {
        let hole = self.warm.insert(range);
        // Only a free that makes a whole granule available can give trimming anything new to do.
        if self.warm.total() as usize > self.used() + SLACK && !interior(&hole, GRANULE).is_empty()
        {
            self.trim();
        }
    }

    /// Gives back the pages of as much warm memory as possible, which makes it cold.
    fn trim(&mut self) {
        let whole = self
            .warm
            .at_least(GRANULE as u64)
            .map(|hole| interior(&hole, GRANULE))
            .filter(|range| !range.is_empty());
        for range in whole.collect::<Vec<_>>() {
            if self.discard(&range) {
                self.backed -= self.warm.take_within(range.clone()) as usize;
                self.cold.insert(range);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_whole_limit_can_be_had_in_any_shape_and_no_more() {
        let heap = Heap::new(4 << 20);
        for size in [64, 4 << 20, 1 << 10, 1 << 20, 4 << 20] {
            let mut all: Vec<_> =
                (0..(4 << 20) / size).map(|_| heap.allocate(size, Fill::Zeros).unwrap()).collect();
            assert!(
                heap.allocate(1, Fill::Zeros).err().unwrap().to_string().contains("RMA_HEAP_LIMIT")
            );
            for raw in &mut all {
                assert!(raw.bytes().iter().all(|&byte| byte == 0));
                raw.bytes_mut().fill(0xff);
            }
        }
        assert_eq!(heap.used(), 0);
    }

    #[test]
    fn freed_memory_beyond_the_slack_goes_back_to_the_system() {
        let heap = Heap::new(1 << 30);
        drop(heap.allocate(SLACK + GRANULE, Fill::Anything).unwrap());
        let pools = heap.lock();
        assert_eq!(pools.backed, 0);
        assert_eq!(rustix::fs::fstat(pools.arenas[0].memory.file().unwrap()).unwrap().st_blocks, 0);
    }

    #[test]
    fn retired_allocations_that_share_pages_stop_counting_too() {
        let heap = Heap::new(1 << 20);
        (0..10_000)
            .for_each(|round| heap.allocate(64 + round % 3000, Fill::Anything).unwrap().retire());
        assert!(heap.used() < 1 << 19, "{}", heap.used());
    }

    #[test]
    fn retired_addresses_are_never_used_again_and_stop_counting() {
        let heap = Heap::new(1 << 20);
        let mut seen = std::collections::HashSet::new();
        for _ in 0..20 {
            let raw = heap.allocate(1 << 20, Fill::Anything).unwrap();
            assert!(seen.insert(raw.bytes().as_ptr()));
            raw.retire();
        }
    }
}
