//! Which pages of a pool are taken, and the sets that have taken them.
//!
//! P1. A page that is taken belongs to exactly one [`PageSet`] that is not superseded, or is retired.
//! P2. A set frees its pages as it is dropped, unless it is superseded or quarantined.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rma_core::contain::contain;
use rma_core::error::{Cause, Result, invalid};
use rma_core::memory::Memory;
use rma_fork::PerProcess;

pub(super) struct PageTable {
    pub(super) memory: Arc<dyn Memory>,
    pub(super) page_bytes: usize,
    /// Only a taker sets a flag, and only the page's set clears it. So a drop needs no lock, even in a child of `fork`.
    is_taken: Box<[AtomicBool]>,
    /// At least this many flags are clear. A set clears its flags before it counts them, so this can be negative.
    free: AtomicIsize,
    quarantined: AtomicUsize,
    /// Takers hold this in turn. It has the page from which the next search starts.
    next: PerProcess<Mutex<usize>>,
    waiters: PerProcess<Waiters>,
}

/// The first of those who wait for pages has the turn, and hears of each set that is dropped.
#[derive(Default)]
struct Waiters {
    turn: tokio::sync::Mutex<()>,
    drops: tokio::sync::Notify,
}

pub(super) struct PageSet {
    pub(super) table: Arc<PageTable>,
    pub(super) numbers: Vec<usize>,
    /// How many loans of these pages a lost peer may still reach.
    quarantines: AtomicUsize,
    /// Other sets have the pages now.
    is_superseded: AtomicBool,
}

impl PageTable {
    /// `page_bytes` divides the size of `memory`.
    pub(super) fn new(memory: Arc<dyn Memory>, page_bytes: usize) -> Self {
        let pages = memory.size() / page_bytes;
        Self {
            memory,
            page_bytes,
            is_taken: (0..pages).map(|_| false.into()).collect(),
            free: (pages as isize).into(),
            quarantined: 0.into(),
            next: PerProcess::default(),
            waiters: PerProcess::default(),
        }
    }

    pub(super) fn pages(&self) -> usize {
        self.is_taken.len()
    }

    pub(super) fn free(&self) -> usize {
        self.free.load(Acquire).max(0) as usize // pairs with the addition in `drop`
    }

    pub(super) fn quarantined(&self) -> usize {
        self.quarantined.load(Relaxed)
    }

    fn lock(&self) -> MutexGuard<'_, usize> {
        self.next.get().lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns false if the page is taken already.
    fn mark(&self, page: usize) -> bool {
        !self.is_taken[page].swap(true, Acquire) // pairs with the store in `drop`
    }

    pub(super) fn take(self: &Arc<Self>, numbers: Vec<usize>) -> Result<PageSet> {
        if let Some(&page) = numbers.iter().find(|&&page| page >= self.pages()) {
            return Err(Cause::NoSuchPage { page, pages: self.pages() }.into());
        }
        let _turn = self.lock();
        let Some(at) = numbers.iter().position(|&page| !self.mark(page)) else {
            return Ok(self.count_taken(numbers));
        };
        let (marked, page) = (&numbers[..at], numbers[at]);
        marked.iter().for_each(|&page| self.is_taken[page].store(false, Release));
        Err(invalid(match marked.contains(&page) {
            true => format!("page {page} is named twice"),
            false => format!(
                "page {page} is already taken: a set, a transfer or a region has it, or it is quarantined"
            ),
        }))
    }

    pub(super) fn try_alloc(self: &Arc<Self>, wanted: usize) -> Result<PageSet> {
        let (mut next, pages) = (self.lock(), self.pages());
        let free = self.free();
        if wanted > free {
            let quarantined = self.quarantined();
            return Err(Cause::PoolFull { wanted, free, pages, quarantined }.into());
        }
        let all = (*next..pages).chain(0..*next);
        let numbers: Vec<_> = all.filter(|&page| self.mark(page)).take(wanted).collect();
        *next = numbers.last().map_or(*next, |last| last + 1);
        Ok(self.count_taken(numbers))
    }

    pub(super) async fn alloc(self: &Arc<Self>, wanted: usize) -> Result<PageSet> {
        let is_possible = || wanted <= self.pages().saturating_sub(self.quarantined());
        let Waiters { turn, drops } = self.waiters.get();
        let _turn = if is_possible() { Some(turn.lock().await) } else { None };
        loop {
            let next_drop = drops.notified();
            match self.try_alloc(wanted) {
                Err(_) if is_possible() => next_drop.await,
                result => return result,
            }
        }
    }

    fn count_taken(self: &Arc<Self>, numbers: Vec<usize>) -> PageSet {
        self.free.fetch_sub(numbers.len() as isize, Relaxed);
        PageSet::new(self.clone(), numbers)
    }
}

impl PageSet {
    fn new(table: Arc<PageTable>, numbers: Vec<usize>) -> Self {
        Self { table, numbers, quarantines: 0.into(), is_superseded: false.into() }
    }

    /// Hands the pages of `sets` to two new ones, of which the second starts with the page at index `at`.
    pub(super) fn regroup(sets: &[&Self], at: usize) -> [Self; 2] {
        let mut front: Vec<_> = sets.iter().flat_map(|set| &set.numbers).copied().collect();
        let back = front.split_off(at);
        sets.iter().for_each(|set| set.is_superseded.store(true, Relaxed));
        [front, back].map(|numbers| Self::new(sets[0].table.clone(), numbers))
    }

    /// A set of no pages. As it is dropped, those who wait for pages look at the pool again.
    pub(super) fn empty(&self) -> Self {
        Self::new(self.table.clone(), Vec::new())
    }

    pub(super) fn quarantine(&self) {
        if self.quarantines.fetch_add(1, AcqRel) == 0 {
            self.table.quarantined.fetch_add(self.numbers.len(), Relaxed);
        }
    }

    /// Undoes one call of [`Self::quarantine`].
    pub(super) fn lift_quarantine(&self) {
        if self.quarantines.fetch_sub(1, AcqRel) == 1 {
            self.table.quarantined.fetch_sub(self.numbers.len(), Relaxed);
        }
    }

    pub(super) fn is_quarantined(&self) -> bool {
        self.quarantines.load(Acquire) > 0
    }
}

impl Drop for PageSet {
    fn drop(&mut self) {
        if self.is_quarantined() {
            std::mem::forget(self.table.memory.clone());
        } else if !*self.is_superseded.get_mut() {
            self.numbers.iter().for_each(|&page| self.table.is_taken[page].store(false, Release));
            self.table.free.fetch_add(self.numbers.len() as isize, Release);
            contain(|| self.table.waiters.get().drops.notify_waiters());
        }
    }
}
