//! Direct access to a region that this process has mapped.
//!
//! A1. `base..base + len` lies within `_memory`, which keeps it mapped.
//! A2. Every access happens inside a hazard, entered while the region had `generation`. Its owner
//!     holds the bytes as a `Lent` until all such hazards are gone, so no reference covers them,
//!     unless they are frozen; and those are never written. In a lease, this holds for the bytes of the
//!     boxes that have a handle or an operation, and no access targets any other bytes.
//!     An owner that has cut us off waits for no hazard: it retires the bytes, and never uses them again.
//! A3. `slots` and `word` point into the two control segments, which `neighbour` keeps mapped.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, compiler_fence, fence};

use rma_core::Rank;
use rma_core::amo::Amo;
use rma_core::control::{ControlSegment, SLOTS, Slot, region_bit};
use rma_core::memory::Flag;
use rma_core::memory::Memory;
use rma_core::racy;
use rma_core::transport::Mappable;
use rma_core::wire::Descriptor;
use rma_core::word::LINE;
use rustix::thread::{MembarrierCommand, membarrier};

use super::slot::{slots_in_use, with_slot};
use super::{Stop, Stripes, View};

/// A rank of the job whose memory we can map.
pub(crate) struct Neighbour {
    /// Our rank, and our control segment.
    rank: Rank,
    ours: ControlSegment,
    pub(crate) theirs: ControlSegment,
    /// A dead peer's memory stays mapped, so without this a put to it would seem to succeed.
    we_cut: Flag,
    they_cut: Flag,
    /// Set when the link is cut, and as soon as we begin to close. Work that has already begun ignores it.
    refuses_new: AtomicBool,
    /// A hint that our queue for the peer may be full of operations that the peer had to finish for us.
    pub(crate) is_backed_up: AtomicBool,
    /// The [bits](region_bit) of the regions on which the engine has atomics or accumulates. Later ones must follow those.
    pub(crate) ordered: AtomicU64,
}

impl Neighbour {
    pub(crate) fn new(rank: Rank, ours: ControlSegment, peer: Mappable) -> Arc<Self> {
        let (Mappable { control: theirs, we_cut, they_cut }, (refuses_new, is_backed_up, ordered)) =
            (peer, Default::default());
        Arc::new(Self { rank, ours, theirs, we_cut, they_cut, refuses_new, is_backed_up, ordered })
    }

    #[inline(always)]
    pub(crate) fn has_cut_us_off(&self) -> bool {
        self.they_cut.is_raised()
    }

    pub(crate) fn cut(&self) {
        self.we_cut.raise();
        self.refuse_new();
    }

    pub(crate) fn refuse_new(&self) {
        self.refuses_new.store(true, Relaxed);
        // Pairs with the fence in `enter`: an access sees the flag, or whoever we tell sees its hazard.
        fence(SeqCst);
    }

    #[inline(always)]
    pub(crate) fn is_refusing(&self) -> bool {
        self.refuses_new.load(Relaxed)
    }
}

/// Call this before copying and retiring memory that a peer we have cut off is still accessing. Afterwards, every
/// access of that peer that ended without seeing our flag is visible here.
///
/// This spares every access a fence of its own.
#[cold]
pub(crate) fn fence_all_processes() {
    // `nohz_full` kernels refuse the call. A processor drains its stores within microseconds, so waiting does as well.
    if membarrier(MembarrierCommand::Global).is_err() {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

/// Whether an access is an operation of its own, or part of one that the engine has admitted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Entry {
    New,
    Admitted,
}

pub(crate) struct Mapped {
    base: NonNull<u8>,
    len: usize,
    writable: bool,
    region: usize,
    generation: u64,
    /// Our hazard slots, and the owner's word for the generation.
    slots: NonNull<[[AtomicU64; LINE]; SLOTS]>,
    word: NonNull<AtomicU64>,
    /// Set when the window epoch that this mapping serves has ended.
    is_shut: AtomicBool,
    neighbour: Arc<Neighbour>,
    _memory: Arc<dyn Memory>,
}

// SAFETY: the pointers are used only for racy and atomic access, which any thread may make.
unsafe impl Send for Mapped {}
// SAFETY: as above.
unsafe impl Sync for Mapped {}

/// Each access returns false or `None`, and touches nothing, if it is out of bounds or not
/// allowed, if the region is revoked, if this is shut, or if the peer is lost. The engine works out which.
/// An access also fails if the owner cuts us off meanwhile, for the owner may then have taken its copy before
/// the access ended, and may have given the pages back, which then read as zeros.
impl Mapped {
    /// `None` if the descriptor does not lie within `memory`.
    pub(crate) fn new(
        neighbour: Arc<Neighbour>,
        memory: Arc<dyn Memory>,
        region: &Descriptor,
    ) -> Option<Self> {
        let (offset, len) = (region.locator.address as usize, region.len as usize);
        let word = neighbour.theirs.generation(region.id.index as usize)?.into();
        // A withdrawn region's generation is zero, so zero must match nothing.
        (offset.checked_add(len)? <= memory.size() && region.id.generation != 0).then(|| Self {
            // SAFETY: in bounds, as just checked.
            base: unsafe { memory.base().add(offset) },
            len,
            writable: region.writable != 0,
            region: region.id.index as usize,
            generation: region.id.generation,
            slots: neighbour.ours.slots().into(),
            word,
            is_shut: false.into(),
            neighbour,
            _memory: memory,
        })
    }

    /// Calls `access` inside a hazard, with the address of `offset` and the thread's slot. If it succeeds
    /// and is `counted`, it counts as one operation of so many bytes.
    #[inline(always)]
    fn access<R>(
        &self,
        entry: Entry,
        offset: usize,
        len: usize,
        writes: bool,
        counted: Option<usize>,
        access: impl FnOnce(*mut u8, usize) -> Option<R>,
    ) -> Option<R> {
        if offset.checked_add(len)? > self.len || (writes && !self.writable) {
            return None;
        }
        with_slot(
            #[inline(always)]
            move |thread| {
                let neighbour = &*self.neighbour;
                let (slot, far) = (self.slot(thread), self.base.as_ptr().wrapping_add(offset));
                slot.name_handle(self.name());
                let _hazard = slot.enter(self.word(), self.generation)?;
                // After the fence in `enter`: we see these set, or whoever set them sees us.
                let is_barred = match entry {
                    Entry::New => neighbour.is_refusing() || self.is_shut.load(Relaxed),
                    Entry::Admitted => neighbour.we_cut.is_raised(),
                };
                if is_barred || neighbour.has_cut_us_off() {
                    return None;
                }
                let result = access(far, thread)?;
                // The fences keep the access before the load. Reads need no more; writes also need `fence_all_processes`.
                fence(Acquire);
                compiler_fence(SeqCst);
                if neighbour.has_cut_us_off() {
                    return None;
                }
                if let Some(bytes) = counted {
                    slot.count(1, bytes);
                }
                Some(result)
            },
        )
    }

    #[inline(always)]
    fn slot(&self, thread: usize) -> Slot<'_, AtomicU64> {
        // SAFETY: A3.
        Slot(&unsafe { self.slots.as_ref() }[thread])
    }

    #[inline(always)]
    fn word(&self) -> &AtomicU64 {
        // SAFETY: A3.
        unsafe { self.word.as_ref() }
    }

    #[inline(always)]
    fn name(&self) -> u64 {
        std::ptr::from_ref(self).addr() as u64
    }

    pub(crate) fn shut(&self) {
        self.is_shut.store(true, Relaxed);
    }

    /// Whether a thread may be inside an access. Once this is false after `shut`, no new one gets in.
    pub(crate) fn is_entered(&self) -> bool {
        self.neighbour.ours.is_using_handle(self.name(), slots_in_use)
    }

    #[inline(always)]
    pub(crate) fn is_backed_up(&self) -> bool {
        self.neighbour.is_backed_up.load(Relaxed)
    }

    /// Whether an atomic or an accumulate that is done now overtakes none of ours.
    #[inline(always)]
    pub(crate) fn is_in_order(&self) -> bool {
        // Acquire pairs with the store that follows the end of the last of those.
        self.neighbour.ordered.load(Acquire) & region_bit(self.region as u64) == 0
    }

    /// Call this after an atomic. Returns true if the owner may be asleep until a word here changes, and must be poked.
    #[inline(always)]
    pub(crate) fn must_poke(&self) -> bool {
        self.neighbour.theirs.is_watched(self.region as u64) && self.neighbour.theirs.take_watch()
    }

    /// As `must_poke`, after an accumulate.
    pub(crate) fn must_poke_after_stores(&self) -> bool {
        fence(SeqCst);
        self.must_poke()
    }

    /// Pins the region, if it is read-only and within reach. Its owner then never reuses or clears the bytes behind our back.
    pub(crate) fn pin(&self) -> Option<Pinning> {
        let (owner, generation) = (self.neighbour.theirs.clone(), self.generation);
        let number = (!self.writable).then(|| owner.pin(generation))??;
        let (base, len, _memory) = (self.base, self.len, self._memory.clone());
        Some(Pinning { owner, number, generation, base, len, _memory })
            .filter(|_| self.is_within_reach())
    }

    /// Whether the region is still there, and its owner has not cut us off.
    pub(crate) fn is_within_reach(&self) -> bool {
        self.word().load(Acquire) == self.generation && !self.neighbour.has_cut_us_off()
    }

    /// `write`, `read` and `apply` are whole operations, and are counted if they succeed.
    #[inline(always)]
    pub(crate) fn write(&self, offset: usize, from: &[u8]) -> bool {
        let copy = move |far, _| {
            // SAFETY: A1 and A2. No reference covers the bytes that are written, so they are not `from`.
            unsafe { racy::copy(from.as_ptr(), far, from.len()) };
            Some(())
        };
        self.access(Entry::New, offset, from.len(), true, Some(from.len()), copy).is_some()
    }

    #[inline(always)]
    pub(crate) fn read(&self, offset: usize, to: &mut [u8]) -> bool {
        let (len, to) = (to.len(), to.as_mut_ptr());
        let copy = move |far: *mut u8, _| {
            // SAFETY: A1 and A2, and `to` is ours to write.
            unsafe { racy::copy(far, to, len) };
            Some(())
        };
        self.access(Entry::New, offset, len, false, Some(len), copy).is_some()
    }

    /// Copies from the start of a region that has been announced.
    #[inline(always)]
    pub(crate) fn read_message(&self, to: &mut [u8]) -> bool {
        let (len, to) = (to.len(), to.as_mut_ptr());
        let copy = move |far: *mut u8, _| {
            // SAFETY: A1 and A2, and `to` is ours to write.
            unsafe { racy::copy(far, to, len) };
            Some(())
        };
        self.access(Entry::Admitted, 0, len, false, None, copy).is_some()
    }

    #[inline(always)]
    pub(crate) fn apply(&self, offset: usize, amo: Amo) -> Option<u64> {
        self.is_in_order().then_some(())?;
        self.in_view(
            Entry::New,
            Some(amo.number.size()),
            #[inline(always)]
            move |view| view.apply(offset, amo).ok(),
        )
    }

    pub(crate) fn zero(&self, offset: usize, len: usize) -> bool {
        let clear = |far, _| {
            // SAFETY: A1 and A2.
            unsafe { racy::zero(far, len) };
            Some(())
        };
        self.access(Entry::Admitted, offset, len, true, None, clear).is_some()
    }

    /// Does any number of accesses inside one hazard.
    #[inline(always)]
    pub(crate) fn with_view<R>(
        &self,
        entry: Entry,

        accesses: impl FnOnce(&View<'_>) -> Result<R, Stop>,
    ) -> Result<R, Stop> {
        self.in_view(entry, None, |view| Some(accesses(view))).unwrap_or(Err(Stop::Refused))
    }

    #[inline(always)]
    fn in_view<R>(
        &self,
        entry: Entry,
        counted: Option<usize>,
        accesses: impl FnOnce(&View<'_>) -> Option<R>,
    ) -> Option<R> {
        self.access(
            entry,
            0,
            0,
            false,
            counted,
            #[inline(always)]
            move |base, thread| {
                let locks = self.neighbour.theirs.locks(self.neighbour.rank);
                let stripes = Stripes { locks, region: self.region, thread };
                // SAFETY: A1 and A2, for as long as the hazard lasts, which the view does not outlive.
                accesses(&unsafe { View::new(base, self.len, None, self.writable, Some(stripes)) })
            },
        )
    }
}

/// A pin on a peer's region, which also keeps that mapped.
pub(crate) struct Pinning {
    owner: ControlSegment,
    number: usize,
    generation: u64,
    base: NonNull<u8>,
    len: usize,
    _memory: Arc<dyn Memory>,
}

// SAFETY: it gives only shared access.
unsafe impl Send for Pinning {}
// SAFETY: as above.
unsafe impl Sync for Pinning {}

impl Pinning {
    /// # Safety
    ///
    /// Nobody writes the region while the reference lives, for as long as the region is not revoked.
    pub(crate) unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: mapped by A1. A revoke finds the pin, and then nobody writes the bytes or gives their pages back.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr(), self.len) }
    }
}

impl Drop for Pinning {
    fn drop(&mut self) {
        self.owner.unpin(self.number, self.generation);
    }
}
