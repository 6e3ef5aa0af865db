//! A range that has been taken from the heap, and the quota that it counts against.
//!
//! A delivered box is a *part* of its lease. While the lease lasts, the peer can still reach all of it, so a dropped
//! part returns to the lease, and may be given to the peer again. After the lease ends, each part is an
//! allocation of its own, so a small box that the program keeps holds no more than its size.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use rma_core::holes::Holes;

use super::arena::Arena;
use super::heap::{ALIGN, Heap, offset_of};

/// A range of the heap, which is freed when this is dropped.
pub(super) struct Allocation {
    heap: Arc<Heap>,
    pub(super) arena: Arc<Arena>,
    range: Range<u64>,
    /// Set if a lost peer may still reach the range.
    pub(super) retired: AtomicBool,
    charge: OnceLock<Box<Charge>>,
}

/// The accounting that only a lease and its parts need.
struct Charge {
    account: Account,
    /// The lease, if this is a part.
    whole: Weak<Allocation>,
    is_waived: AtomicBool,
    parts: Mutex<Parts>,
}

/// The live parts of a lease, and how many of their bytes will stop counting when it ends.
#[derive(Default)]
struct Parts {
    ranges: Holes,
    waived: usize,
    /// The ranges of dropped parts, whose bytes nothing can reach any more.
    dropped: Holes,
}

/// The bytes of the allocations that count against one peer's quota.
#[derive(Clone, Default)]
pub(crate) struct Account(Arc<AtomicUsize>);

impl Account {
    /// The heap's lock orders this count with [`Heap::frees`].
    pub(crate) fn held(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Charge {
    fn new(account: &Account, whole: Weak<Allocation>) -> Box<Self> {
        Box::new(Self {
            account: account.clone(),
            whole,
            is_waived: false.into(),
            parts: Mutex::default(),
        })
    }

    fn parts(&self) -> MutexGuard<'_, Parts> {
        self.parts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Allocation {
    pub(super) fn new(heap: Arc<Heap>, arena: Arc<Arena>, range: Range<u64>) -> Self {
        Self { heap, arena, range, retired: false.into(), charge: OnceLock::new() }
    }

    fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    /// The offset of the allocation in its arena.
    pub(super) fn offset(&self) -> usize {
        offset_of(self.range.start)
    }

    /// Makes this allocation a lease that counts against `account`.
    pub(super) fn charge(&self, account: &Account) {
        if self.charge.set(Charge::new(account, Weak::new())).is_ok() {
            account.0.fetch_add(self.len(), Relaxed);
        }
    }

    fn as_lease(&self) -> &Charge {
        self.charge.get().expect("only a lease has parts")
    }

    /// Makes a part of this lease. `offset` must be aligned, and the bytes must be in no other live part.
    pub(super) fn part(self: &Arc<Self>, offset: usize, len: usize) -> Self {
        let start = self.range.start + offset as u64;
        let range = start..start + len.max(1).next_multiple_of(ALIGN) as u64;
        assert!(offset.is_multiple_of(ALIGN) && range.end <= self.range.end);
        self.as_lease().parts().ranges.insert(range.clone());
        let part = Self::new(self.heap.clone(), self.arena.clone(), range);
        part.charge.get_or_init(|| Charge::new(&self.as_lease().account, Arc::downgrade(self)));
        part
    }

    /// Whether [`Self::take_dropped`] would find anything.
    pub(super) fn has_dropped(&self, least: usize) -> bool {
        self.as_lease().parts().dropped.fits(least as u64)
    }

    /// Takes a range of at least `least` bytes that dropped parts have left, and returns its offsets in the lease.
    pub(super) fn take_dropped(&self, least: usize) -> Option<Range<u64>> {
        let dropped = &mut self.as_lease().parts().dropped;
        let hole = dropped.at_least(dropped.largest().max(least as u64)).next()?;
        dropped.take(hole.clone());
        Some(hole.start - self.range.start..hole.end - self.range.start)
    }

    /// Stops counting a part against the quota, now or when its lease ends.
    pub(super) fn waive(&self) {
        if self.heap.is_inherited() {
            return;
        }
        let Some(charge) = self.charge.get().filter(|it| !it.is_waived.swap(true, Relaxed)) else {
            return;
        };
        match charge.whole.upgrade() {
            Some(whole) => whole.as_lease().parts().waived += self.len(),
            None => {
                charge.account.0.fetch_sub(self.len(), Relaxed);
                self.heap.free([], false);
            }
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A thread of the parent may have been changing the parts.
        if self.heap.is_inherited() {
            return std::mem::forget(self.charge.take());
        }
        let (is_retired, range) = (*self.retired.get_mut(), self.range.clone());
        let Some(charge) = self.charge.take() else { return self.heap.free([range], is_retired) };
        let waived = if charge.is_waived.load(Relaxed) { self.len() } else { 0 };
        // A lease that is being dropped right now still lists this part, so the lease does not free its bytes.
        if let Some(whole) = charge.whole.upgrade() {
            whole.retired.fetch_or(is_retired, Relaxed);
            let mut parts = whole.as_lease().parts();
            parts.ranges.take(range.clone());
            parts.waived -= waived;
            if !is_retired {
                parts.dropped.insert(range);
            }
            drop(parts);
            return self.heap.free([], false);
        }
        let (parts, mut rest) = (charge.parts(), Holes::default());
        rest.insert(range);
        parts.ranges.iter().for_each(|part| _ = rest.take(part));
        charge.account.0.fetch_sub(rest.total() as usize + parts.waived - waived, Relaxed);
        self.heap.free(rest.iter(), is_retired);
    }
}
