//! The memory of a [pipe](rma_core::pipe), and the slices of it that each end may hold.
//!
//! P1. A ring is a segment of its own. Its pages are never discarded and its addresses never reused: each
//!     process just unmaps it once nothing there refers to it. So losing a peer never changes a slice.
//! P2. Its first words are only ever accessed atomically, and its cells follow them.
//! P3. It has one `RingReader` and one `RingWriter`, in all processes together.
//! P4. Free cells are the writer's alone. From when their entry is sent until it is freed, nobody writes
//!     them. The queues order both hand-overs.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::AcqRel;

use rma_core::error::{Result, Violation};
use rma_core::memory::Memory;
use rma_core::pipe::{Bell, Budget, CELL, Entry, Kind, Queues, Space, cells_for};
use rma_core::racy;
use rma_shm::Segment;

use super::{Claim, Heap};

/// A message's first cache line is in the other end's cache, and the fences keep the misses of two messages from
/// overlapping. So each end prefetches the first lines of this many messages at once.
const PREFETCHED: u64 = 64;

type Checked<T = ()> = std::result::Result<T, Violation>;

#[derive(Clone)]
struct Control {
    base: NonNull<AtomicU64>,
    len: usize,
    _memory: Arc<dyn Memory>,
}

impl Deref for Control {
    type Target = [AtomicU64];

    #[inline(always)]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: mapped while `_memory` lives, aligned as a page is, and atomic by P2.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr(), self.len) }
    }
}

#[derive(Clone)]
struct Mapping {
    queues: Queues<Control>,
    data: NonNull<u8>,
    cells: usize,
}

// SAFETY: its words are atomic, and P4 says who may use its cells, whichever thread that is.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

fn size_for(cells: usize) -> usize {
    Queues::words(cells) * 8 + cells * CELL
}

impl Mapping {
    fn new(memory: Arc<dyn Memory>, cells: usize) -> Checked<Self> {
        if memory.size() != size_for(cells) {
            return Err(Violation("it gave a ring of the wrong size"));
        }
        let (base, len) = (memory.base(), Queues::words(cells));
        let queues = Queues::new(Control { base: base.cast(), len, _memory: memory }, cells);
        // SAFETY: in bounds, as just checked.
        Ok(Self { queues, data: unsafe { base.add(len * 8) }, cells })
    }

    /// `None` if the bytes do not lie in the ring.
    #[inline(always)]
    fn locate(&self, cell: usize, len: usize) -> Option<*mut u8> {
        (cell + cells_for(len) <= self.cells).then(|| self.data.as_ptr().wrapping_add(cell * CELL))
    }
}

/// A new ring that has no writer yet.
pub(crate) struct Ring {
    mapping: Mapping,
    /// A second mapping, which alone keeps the file open.
    pub(crate) file: Arc<dyn Memory>,
}

impl Ring {
    /// `wake_writer` is called when a message is freed and the writer has asked to be told.
    pub(crate) fn create(
        heap: &Arc<Heap>,
        cells: usize,
        wake_writer: impl Fn() + Send + Sync + 'static,
    ) -> Result<(Self, RingReader)> {
        let (claim, file) =
            (heap.claim(size_for(cells))?, Segment::create("rma-pipe", size_for(cells))?);
        file.back(0..size_for(cells))?;
        let memory = Arc::new(file.remap(Queues::words(cells) * 8)?);
        let mapping = Mapping::new(memory, cells).expect("it has that size");
        let shared = Shared {
            mapping: mapping.clone(),
            freed: 0.into(),
            wake_writer: Box::new(wake_writer),
            _claim: claim,
        };
        Ok((
            Self { mapping, file: Arc::new(file) },
            RingReader { shared: Arc::new(shared), position: 0, prefetched: 0 },
        ))
    }

    /// Makes the writer's end in this process. The ring's file must not have been given to a peer.
    pub(crate) fn into_stand_in(self) -> RingWriter {
        self.mapping.queues.mark_stand_in();
        RingWriter::with(self.mapping)
    }
}

pub(crate) struct RingWriter {
    mapping: Mapping,
    space: Space,
    sent: u64,
    reaped: u64,
}

impl RingWriter {
    fn with(mapping: Mapping) -> Self {
        Self { space: Space::new(mapping.cells), mapping, sent: 0, reaped: 0 }
    }

    /// # Safety
    ///
    /// `memory` is the file of a [`Ring`] that its reader has given to us alone (P3).
    pub(crate) unsafe fn claim(memory: Arc<dyn Memory>, cells: usize) -> Checked<Self> {
        Mapping::new(memory, cells).map(Self::with)
    }

    #[inline(always)]
    pub(crate) fn budget(&self) -> &Budget {
        &self.space.budget
    }

    /// The number of entries that have been sent.
    pub(crate) fn position(&self) -> u64 {
        self.sent
    }

    #[inline(always)]
    pub(crate) fn is_reader_gone(&self) -> bool {
        self.mapping.queues.is_reader_gone()
    }

    /// How many messages the reader had taken, once it is gone.
    pub(crate) fn taken_by_gone_reader(&self) -> Option<u64> {
        self.mapping.queues.taken_by_gone_reader()
    }

    pub(crate) fn arm(&self) {
        self.mapping.queues.arm(Bell::Writer);
    }

    /// Takes back what the reader has freed.
    #[inline]
    pub(crate) fn reap(&mut self) -> Checked {
        let soon = self.reaped + PREFETCHED;
        while let Some(entry) = self.mapping.queues.freed(self.reaped) {
            self.space.free(entry)?;
            if self.reaped < soon {
                racy::prefetch_to_write(
                    self.mapping.data.as_ptr().wrapping_add(entry.cell() * CELL),
                );
            }
            self.reaped += 1;
        }
        Ok(())
    }

    /// Returns true if a hole has room for `len` bytes. The next message then starts at that hole.
    #[inline(always)]
    pub(crate) fn find_hole(&mut self, len: usize) -> Checked<bool> {
        Ok(self.space.at_hand(cells_for(len)).is_some() || self.search(len)?)
    }

    #[inline(never)]
    fn search(&mut self, len: usize) -> Checked<bool> {
        self.reap()?;
        Ok(cells_for(len) <= self.mapping.cells && self.space.find(cells_for(len))?.is_some())
    }

    #[inline(always)]
    fn next_cell(&self, len: usize) -> usize {
        self.space.at_hand(cells_for(len)).expect("a hole has been found")
    }

    #[inline(always)]
    fn start(&self, len: usize) -> *mut u8 {
        self.mapping.locate(self.next_cell(len), len).expect("holes lie in the ring")
    }

    /// The bytes of the next message, for which a hole has been found.
    #[inline(always)]
    pub(crate) fn draft(&self, len: usize) -> &[u8] {
        // SAFETY: mapped (P1), and free, so only we write them (P4), which takes `&mut self`.
        unsafe { std::slice::from_raw_parts(self.start(len), len) }
    }

    #[inline(always)]
    pub(crate) fn draft_mut(&mut self, len: usize) -> &mut [u8] {
        // SAFETY: mapped (P1), and free, so ours alone (P4) until a send, which takes `&mut self`.
        unsafe { std::slice::from_raw_parts_mut(self.start(len), len) }
    }

    /// Copies `bytes` into the draft.
    #[inline(always)]
    pub(crate) fn fill_draft(&mut self, bytes: &[u8]) {
        // SAFETY: as in `draft_mut`.
        let draft = unsafe { std::slice::from_raw_parts_mut(self.start(bytes.len()), bytes.len()) };
        draft.copy_from_slice(bytes);
        // The free cells that follow are written next. Fetching their lines now overlaps with the send.
        let taken = cells_for(bytes.len());
        for cell in (taken..self.space.room()).take((bytes.len() / CELL).min(PREFETCHED as usize)) {
            racy::prefetch_to_write(draft.as_ptr().wrapping_add(cell * CELL));
        }
    }

    /// Sends the first `len` bytes of the draft; the budget must have room for them. Like the other sends,
    /// returns true if the reader must be woken.
    #[inline(always)]
    #[must_use]
    pub(crate) fn send_draft(&mut self, len: usize) -> bool {
        let entry = Entry::new(Kind::InRing, self.next_cell(len), len);
        self.spend(cells_for(len), |space| space.take(cells_for(len)));
        self.send(entry)
    }

    #[must_use]
    pub(crate) fn send_spilled(&mut self, cells: usize) -> bool {
        self.spend(cells, |space| space.budget.spend(cells));
        self.send(Entry::new(Kind::Spilled, 0, cells * CELL))
    }

    /// A queue that overflowed would give the reader an entry twice, against P4.
    #[inline(always)]
    fn spend(&mut self, cells: usize, spend: impl FnOnce(&mut Space)) {
        assert!(self.space.budget.has(cells));
        spend(&mut self.space);
    }

    /// The other end hears of this by a frame.
    pub(crate) fn end(mut self, is_broken: bool) {
        _ = self.send(Entry::new(Kind::End, 0, is_broken.into()));
    }

    #[inline(always)]
    fn send(&mut self, entry: Entry) -> bool {
        self.sent += 1;
        self.mapping.queues.send(self.sent - 1, entry)
    }
}

/// What the reader and its messages have in common.
struct Shared {
    mapping: Mapping,
    /// How many places in the queue of freed entries have been taken.
    freed: AtomicU64,
    wake_writer: Box<dyn Fn() + Send + Sync>,
    _claim: Claim,
}

pub(crate) struct RingReader {
    shared: Arc<Shared>,
    position: u64,
    prefetched: u64,
}

impl RingReader {
    /// The number of entries that have been taken.
    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    #[inline(always)]
    pub(crate) fn peek(&self) -> Option<Kind> {
        self.shared.mapping.queues.sent(self.position).map(Entry::kind)
    }

    /// Takes the message that `peek` has found. A spilled message has no bytes in the ring.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Checked<Slice> {
        const STRAY: Violation = Violation("it sent a message that lies outside its pipe");
        let Mapping { queues, .. } = &self.shared.mapping;
        let entry = queues.sent(self.position).ok_or(STRAY)?;
        let len = if entry.kind() == Kind::InRing { entry.bytes() } else { 0 };
        let start =
            self.shared.mapping.locate(entry.cell(), len).and_then(NonNull::new).ok_or(STRAY)?;
        self.position += 1;
        Ok(Slice { start, len, entry, shared: self.shared.clone() })
    }

    /// Whether the reader has taken every entry that it has prefetched.
    #[inline(always)]
    pub(crate) fn has_caught_up(&self) -> bool {
        self.position >= self.prefetched
    }

    #[inline]
    pub(crate) fn prefetch(&mut self) {
        let Mapping { queues, data, .. } = &self.shared.mapping;
        let entries = (self.position..self.position + PREFETCHED).map_while(|at| queues.sent(at));
        let fetch = |entry: &Entry| racy::prefetch(data.as_ptr().wrapping_add(entry.cell() * CELL));
        self.prefetched = self.position + entries.inspect(fetch).count() as u64;
    }

    pub(crate) fn arm(&self) {
        self.shared.mapping.queues.arm(Bell::Reader);
    }

    /// Whether the writer is a stand-in, so that entries arrive only as this process handles frames.
    pub(crate) fn has_stand_in(&self) -> bool {
        self.shared.mapping.queues.has_stand_in()
    }

    /// Whether the end that `peek` has found comes from a writer that was dropped.
    pub(crate) fn is_broken(&self) -> bool {
        self.shared.mapping.queues.sent(self.position).is_some_and(|end| end.bytes() != 0)
    }

    pub(crate) fn leave(&self, taken: u64) {
        self.shared.mapping.queues.mark_reader_gone(taken);
    }
}

/// An entry that has been taken, and its bytes. Dropping it frees them.
pub(crate) struct Slice {
    start: NonNull<u8>,
    len: usize,
    entry: Entry,
    shared: Arc<Shared>,
}

// SAFETY: by P4 it acts as an `Arc<[u8]>` does.
unsafe impl Send for Slice {}
// SAFETY: as above.
unsafe impl Sync for Slice {}

impl Slice {
    #[inline(always)]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: in the ring, which `shared` keeps mapped (P1), and sent but not freed (P4).
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Slice {
    #[inline(always)]
    fn drop(&mut self) {
        let Shared { mapping, freed, wake_writer, .. } = &*self.shared;
        // Acquire and release, so that the slot's last entry has been reaped: one of the earlier frees
        // was of a message that the writer could send only after reaping that entry.
        if mapping.queues.free(freed.fetch_add(1, AcqRel), self.entry) {
            wake_writer();
        }
    }
}
