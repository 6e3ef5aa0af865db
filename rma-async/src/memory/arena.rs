//! One segment of the heap, which knows where it has pages, and closes the registrations of those that it gives back.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rma_core::error::Result;
use rma_core::memory::Memory;
use rma_core::spans::{Backed, Register, Registrations};
use rma_fork::PerProcess;
use rma_shm::Segment;

pub(super) struct Arena {
    own: Arc<HeapSegment>,
    pub(super) memory: Arc<dyn Memory>,
    /// Unique in the process, so that a buffer can be used with any endpoint.
    pub(super) id: u32,
}

/// The fields are in the order in which they must be dropped.
struct HeapSegment {
    spans: PerProcess<Mutex<(Backed, Registrations)>>,
    segment: Segment,
}

impl HeapSegment {
    fn spans(&self) -> MutexGuard<'_, (Backed, Registrations)> {
        self.spans.get().lock().unwrap_or_else(PoisonError::into_inner)
    }
}

// SAFETY: these are the answers of a `Segment`.
unsafe impl Memory for HeapSegment {
    fn base(&self) -> NonNull<u8> {
        self.segment.base()
    }

    fn size(&self) -> usize {
        self.segment.size()
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        self.segment.file()
    }

    /// The lock is held throughout, so that no page of the span goes meanwhile.
    fn register_span(&self, range: Range<usize>, register: &mut Register<'_>) {
        let (backed, registrations) = &mut *self.spans();
        registrations.add(backed.span(range), register);
    }
}

impl Arena {
    pub(super) fn new(segment: Segment) -> Arc<Self> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let own = Arc::new(HeapSegment { spans: PerProcess::default(), segment });
        Arc::new(Self { memory: own.clone(), own, id: NEXT_ID.fetch_add(1, Relaxed) })
    }

    pub(super) fn back(&self, range: Range<usize>) -> Result<()> {
        self.own.segment.back(range.clone()).map(|()| self.own.spans().0.insert(range))
    }

    /// Gives the pages of `range` back to the system. It reads as zeros afterwards.
    ///
    /// # Safety
    ///
    /// No live reference covers any of `range`.
    pub(super) unsafe fn discard(&self, range: Range<usize>) -> std::io::Result<()> {
        let (backed, registrations) = &mut *self.own.spans();
        registrations.close(&range);
        backed.remove(&range);
        // SAFETY: the caller's promise.
        unsafe { self.own.segment.discard(range) }
    }
}
