//! Puts, gets, accumulates and atomics on memory that is within reach, with or without layouts.
//!
//! V1. A [`View`] covers mapped bytes that no mutable reference covers, and no reference at all if it is writable.
//!     The same holds for a [`Near`], except for the reference that it was made from. The view of a lease
//!     also spans its delivered boxes. The bounds of a `Remote` keep a rank from targeting those, and they are
//!     barred to a connection, unless that reaches the lease by RDMA.
//! V2. A writable `View` or `Near` shares no byte with the other side, since its bytes have one owner.
//! V3. Every offset is checked here against those bounds: a cursor stays within its shape's extent.
//! V4. If a side is scattered, its offsets are positions in its `pages`, whose size is its length.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic::AtomicU64;

use rma_core::amo::{Amo, Code, Number};
use rma_core::holes::Holes;
use rma_core::layout::{Cursor, Shape, locate};
use rma_core::packet::{Action, Item, Part, Plain};
use rma_core::racy;
use rma_core::reduce::Reduce;
use rma_core::stripe::{Locked, Obstacle, STRIPE, StripeId, StripeLocks};

/// Taking a stripe lock costs about as much as this many bytes of atomics.
const WORTH_A_LOCK: usize = 64;
/// A region of this many bytes is unlikely to be in a core's own caches.
const WORTH_A_PREFETCH: usize = 2 << 20;

/// Why an access has not been done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// It is out of bounds or not allowed, or the region is out of reach.
    Refused,
    /// The number of bytes done, and the stripe whose lock stayed taken. The region's owner can do the rest.
    Blocked(usize, StripeId),
}

/// The bytes from `position` on in `shape`, which starts at `offset`. With no shape, all bytes are selected.
#[derive(Clone, Copy, Default)]
pub(crate) struct Place<'a> {
    pub(crate) shape: Option<&'a Shape>,
    pub(crate) offset: usize,
    pub(crate) position: usize,
}

impl<'a> Place<'a> {
    #[inline(always)]
    fn fits(&self, len: usize, limit: usize) -> Option<()> {
        let end = self.position.checked_add(len)?;
        let (size, extent) = self.shape.map_or((end, end), |shape| (shape.size(), shape.extent()));
        (end <= size && self.offset.checked_add(extent)? <= limit).then_some(())
    }

    fn is_aligned(&self, size: usize) -> bool {
        (self.offset | self.position).is_multiple_of(size)
            && self.shape.is_none_or(|shape| shape.is_aligned(size))
    }

    #[inline(always)]
    pub(crate) fn cursor(&self) -> Cursor<'a> {
        Cursor::new(self.shape, self.offset, self.position)
    }
}

/// The local side of an access.
pub(crate) struct Near<'a> {
    base: *mut u8,
    len: usize,
    pages: Option<&'a Shape>,
    writable: bool,
    place: Place<'a>,

    bytes: PhantomData<&'a mut [u8]>,
}

impl<'a> Near<'a> {
    /// # Safety
    ///
    /// The bytes meet V1, V2 and V4 for `'a`.
    #[inline(always)]
    pub(super) unsafe fn new(
        base: *mut u8,
        len: usize,
        pages: Option<&'a Shape>,
        writable: bool,
    ) -> Self {
        Self { base, len, pages, writable, place: Place::default(), bytes: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn source(bytes: &'a [u8]) -> Self {
        // SAFETY: they are borrowed, and only read.
        unsafe { Self::new(bytes.as_ptr().cast_mut(), bytes.len(), None, false) }
    }

    #[inline(always)]
    pub(crate) fn destination(bytes: &'a mut [u8]) -> Self {
        // SAFETY: they are borrowed exclusively.
        unsafe { Self::new(bytes.as_mut_ptr(), bytes.len(), None, true) }
    }

    #[inline(always)]
    pub(crate) fn at(self, shape: Option<&'a Shape>, position: usize) -> Self {
        Self { place: Place { shape, offset: 0, position }, ..self }
    }
}

/// The locks that atomics and accumulates on a region use.
pub(crate) struct Stripes<'a> {
    pub(crate) locks: StripeLocks<'a, AtomicU64>,
    pub(crate) region: usize,
    pub(crate) thread: usize,
}

pub(crate) struct View<'a> {
    base: *mut u8,
    len: usize,
    pages: Option<&'a Shape>,
    writable: bool,
    /// `None` if the bytes are not a region.
    stripes: Option<Stripes<'a>>,
    /// The offsets that no access may span.
    barred: Option<&'a Holes>,
}

impl<'a> View<'a> {
    pub(crate) fn of(bytes: &'a mut [u8]) -> Self {
        // SAFETY: they are borrowed exclusively.
        unsafe { Self::new(bytes.as_mut_ptr(), bytes.len(), None, true, None) }
    }

    /// The same view, which refuses to write unless it `may_write`.
    pub(crate) fn writable_if(self, may_write: bool) -> Self {
        Self { writable: self.writable && may_write, ..self }
    }

    /// The same view, which refuses any access that spans one of the `barred` offsets.
    pub(crate) fn without(self, barred: Option<&'a Holes>) -> Self {
        Self { barred, ..self }
    }

    /// Checks that `len` bytes at `far` are in bounds and not barred.
    #[inline(always)]
    fn has(&self, far: &Place<'_>, len: usize) -> Option<()> {
        far.fits(len, self.len)?;
        let Some(barred) = self.barred else { return Some(()) };
        let (start, end) =
            far.shape.map_or((far.position, far.position + len), |it| (0, it.extent()));
        (!barred.overlaps((far.offset + start) as u64..(far.offset + end) as u64)).then_some(())
    }

    /// # Safety
    ///
    /// The bytes meet V1, V2 and V4 for `'a`.
    #[inline(always)]
    pub(super) unsafe fn new(
        base: *mut u8,
        len: usize,
        pages: Option<&'a Shape>,
        writable: bool,
        stripes: Option<Stripes<'a>>,
    ) -> Self {
        Self { base, len, pages, writable, stripes, barred: None }
    }

    /// Does `action` to `len` bytes at `far`, with those of `near`.
    #[inline(always)]
    pub(crate) fn perform(
        &self,
        action: Action,
        far: Place<'_>,
        near: Near<'_>,
        len: usize,
    ) -> Result<(), Stop> {
        let is_allowed =
            (self.writable || !action.writes()) && (near.writable || !action.fetches());
        let fits = self.has(&far, len).and(near.place.fits(len, near.len));
        fits.filter(|()| is_allowed).ok_or(Stop::Refused)?;
        if let Some(reduce) = action.reduce() {
            return self.accumulate(reduce, action.fetches(), far, near, len);
        } else if self.pages.is_some() || near.pages.is_some() {
            // SAFETY: all that the call needs has just been checked.
            return unsafe { self.copy_pages(action.writes(), far, &near, len) };
        }
        let (from, to) = match action.writes() {
            true => ((near.base, near.place), (self.base, far)),
            false => ((self.base, far), (near.base, near.place)),
        };
        // SAFETY: V1 to V3, and the side that is written is writable.
        unsafe {
            if far.shape.is_none() && near.place.shape.is_none() {
                let start =
                    |(base, place): (*mut u8, Place<'_>)| base.add(place.offset + place.position);
                racy::copy(start(from), start(to), len);
            } else {
                copy_runs(from, to, len);
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// Both sides have `len` bytes at their places, and the side that is written is writable.
    #[inline(never)]
    unsafe fn copy_pages(
        &self,
        writes: bool,
        far: Place<'_>,
        near: &Near<'_>,
        len: usize,
    ) -> Result<(), Stop> {
        self.zip(far, near, len, usize::MAX, |_, far, near, run| {
            let (from, to) = if writes { (near, far) } else { (far, near) };
            // SAFETY: V1 to V4.
            unsafe { racy::copy(from, to, run) };
            Ok(())
        })
    }

    /// Calls `visit` for each run that is contiguous on both sides and crosses no multiple of `block` here. It
    /// gets the run's offset here, its address on each side, and its length.
    #[inline(always)]
    fn zip(
        &self,
        far: Place<'_>,
        near: &Near<'_>,
        mut len: usize,
        block: usize,
        mut visit: impl FnMut(usize, *mut u8, *mut u8, usize) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        let (mut here, mut there) = (far.cursor(), near.place.cursor());
        while len > 0 {
            let run = len.min(here.run()).min(there.run());
            let (offset, near_offset) = (here.take(0), there.take(0));
            let (ours, theirs) = (locate(self.pages, offset), locate(near.pages, near_offset));
            let run = run.min(ours.1).min(theirs.1).min(block - offset % block);
            visit(offset, self.base.wrapping_add(ours.0), near.base.wrapping_add(theirs.0), run)?;
            _ = (here.take(run), there.take(run));
            len -= run;
        }
        Ok(())
    }

    pub(crate) fn is_poisoned(&self, stripe: StripeId) -> bool {
        self.stripes.as_ref().is_some_and(|stripes| stripes.locks.is_poisoned(stripe))
    }

    /// Applies `amo` to the word at `offset`, and returns the bits that the word held.
    #[inline(always)]
    pub(crate) fn apply(&self, offset: usize, amo: Amo) -> Result<u64, Stop> {
        let at = self.word(offset, amo).ok_or(Stop::Refused)?;
        let stripes = self.stripes.as_ref().ok_or(Stop::Refused)?;
        let stripe = StripeId::of(stripes.region, offset);
        let _slot = stripes.locks.enter(stripe, stripes.thread).ok_or(Stop::Blocked(0, stripe))?;
        // SAFETY: `word` has checked it; and V1.
        Ok(unsafe { racy::apply(at, amo) })
    }

    /// The bits of the word at `offset`, which may be torn if an accumulate is writing it. It writes to no cache line.
    #[inline(always)]
    pub(crate) fn peek(&self, offset: usize, number: Number) -> Option<u64> {
        let load = Amo { code: Code::Load, number, operand: 0, expected: 0 };
        // SAFETY: as in `apply`.
        self.word(offset, load).map(|at| unsafe { racy::apply(at, load) })
    }

    /// The address of the word at `offset`, if that is in bounds and aligned, and `amo` is allowed.
    #[inline(always)]
    fn word(&self, offset: usize, amo: Amo) -> Option<*mut u8> {
        let size = amo.number.size();
        self.has(&Place { offset, ..Place::default() }, size)?;
        let (at, run) = locate(self.pages, offset);
        let at = self.base.wrapping_add(at);
        (run >= size && at.addr().is_multiple_of(size) && (self.writable || !amo.writes()))
            .then_some(at)
    }

    #[inline(never)]
    fn accumulate(
        &self,
        reduce: Reduce,
        fetches: bool,
        far: Place<'_>,
        near: Near<'_>,
        len: usize,
    ) -> Result<(), Stop> {
        let size = reduce.number.size();
        let is_aligned = (self.base.addr() | len).is_multiple_of(size)
            && far.is_aligned(size)
            && near.place.is_aligned(size)
            && self.pages.iter().chain(&near.pages).all(|pages| pages.is_aligned(size));
        let stripes = self.stripes.as_ref().filter(|_| is_aligned).ok_or(Stop::Refused)?;
        let is_dense = len >= WORTH_A_LOCK && far.shape.is_some_and(|s| s.is_dense(STRIPE / 16));
        // The latest stripe and its lock, which is `None` if atomics have kept us from taking it.
        let (mut latest, mut done) = (None::<(StripeId, Option<Locked<'_, AtomicU64>>)>, 0);
        self.zip(far, &near, len, STRIPE, |offset, target, operands, run| {
            let stripe = StripeId::of(stripes.region, offset);
            latest.take_if(|(latest, _)| *latest != stripe);
            if latest.is_none() && (run >= WORTH_A_LOCK || is_dense) {
                latest = match stripes.locks.lock(stripe) {
                    Err(Obstacle::Locked) => return Err(Stop::Blocked(done, stripe)),
                    locked => Some((stripe, locked.ok())),
                };
            }
            let _slot = match latest {
                Some((_, Some(_))) => None,
                _ => Some(
                    stripes
                        .locks
                        .enter(stripe, stripes.thread)
                        .ok_or(Stop::Blocked(done, stripe))?,
                ),
            };
            let sweep = if _slot.is_none() { racy::accumulate } else { by_atomics };
            // SAFETY: V1 to V4. A run is whole, aligned elements, and `perform` has checked the rights.
            unsafe { sweep(reduce, target, operands, run, fetches) };
            done += run;
            Ok(())
        })
    }

    /// Prefetches for the section that `items` starts with. An atomic waits for all earlier accesses, so
    /// without this a run of atomics would take its cache misses one at a time.
    #[inline]
    pub(crate) fn prefetch(&self, mut items: &[u8]) {
        if self.len < WORTH_A_PREFETCH || self.pages.is_some() || Plain::read(items).is_some() {
            return;
        }
        while let Some(
            Item::Atomic { offset, .. } | Item::Transfer { part: Part { offset, .. }, .. },
        ) = Item::read_in_section(&mut items)
        {
            racy::prefetch(self.base.wrapping_add(offset));
        }
    }

    /// Applies the plain puts and gets at the start of `items`, and advances `items` past them and `answers` past
    /// what they fetch. Stops at any other item, and at an item that could be refused.
    #[inline(never)]
    pub(crate) fn unpack_plain(&self, items: &mut &[u8], answers: &mut &mut [u8]) {
        let (&Self { base, len: limit, pages: None, writable, barred: None, .. }, mut rest) =
            (self, *items)
        else {
            return;
        };
        let mut room = std::mem::take(answers);
        while let Some((Plain { is_put, offset, len }, after)) = Plain::read(rest) {
            let is_possible =
                if is_put { writable && len <= after.len() } else { len <= room.len() };
            if !is_possible || offset.checked_add(len).is_none_or(|end| end > limit) {
                break;
            }
            // SAFETY: V1 to V3, and it is allowed, as just checked.
            unsafe {
                if is_put {
                    racy::copy(after.as_ptr(), base.add(offset), len);
                    rest = &after[len..];
                } else {
                    racy::copy(base.add(offset), room.as_mut_ptr(), len);
                    (rest, room) = (after, &mut room[len..]);
                }
            }
            // Single words mostly come in long runs, which are worth a tighter loop.
            if len == 8 {
                let word_at = |head| Plain::word_at(head, is_put).filter(|&at| at <= limit - 8);
                let mut words = 0;
                if is_put {
                    for item in rest.as_chunks::<{ Plain::HEAD + 8 }>().0 {
                        let Some(at) = item.first_chunk().and_then(word_at) else { break };
                        // SAFETY: as for the put before it.
                        unsafe { racy::copy(item[Plain::HEAD..].as_ptr(), base.add(at), 8) };
                        words += 1;
                    }
                    rest = &rest[words * (Plain::HEAD + 8)..];
                } else {
                    for (head, word) in rest.as_chunks().0.iter().zip(room.as_chunks_mut::<8>().0) {
                        let Some(at) = word_at(head) else { break };
                        // SAFETY: as for the get before it.
                        unsafe { racy::copy(base.add(at), word.as_mut_ptr(), 8) };
                        words += 1;
                    }
                    (rest, room) = (&rest[words * Plain::HEAD..], &mut room[words * 8..]);
                }
            }
        }
        (*items, *answers) = (rest, room);
    }

    /// Applies an item of a packet from byte `done` on. `answer` is as long as what it fetches.
    #[inline(always)]
    pub(crate) fn unpack(
        &self,
        item: Item<'_>,
        shape: Option<&Shape>,
        done: usize,
        answer: &mut [u8],
    ) -> Result<(), Stop> {
        match item {
            Item::Transfer { action: Action::Accumulate(how), part, data }
                if data.len() == how.number.size() && part.slot == 0 =>
            {
                let narrow = || data.try_into().map_or(0, u32::from_le_bytes).into();
                let operand = data.try_into().map_or_else(|_| narrow(), u64::from_le_bytes);
                self.apply(part.offset, how.on_word(operand)).map(drop)
            }
            Item::Transfer { action, part, data } => {
                if let Action::GetAccumulate(_) = action {
                    answer[done..].copy_from_slice(&data[done..]);
                }
                let near =
                    if action.fetches() { Near::destination(answer) } else { Near::source(data) };
                let position = part.position.saturating_add(done);
                let far = Place { shape, offset: part.offset, position };
                self.perform(action, far, near.at(None, done), part.len - done)
            }
            Item::Atomic { offset, amo } => {
                self.apply(offset, amo).map(|old| answer.copy_from_slice(&old.to_le_bytes()))
            }
            _ => Err(Stop::Refused),
        }
    }
}

/// # Safety
///
/// As for [`racy::copy`], of `len` bytes at each place.
#[inline(never)]
unsafe fn copy_runs(from: (*mut u8, Place<'_>), to: (*mut u8, Place<'_>), mut len: usize) {
    let (mut source, mut destination) = (from.1.cursor(), to.1.cursor());
    while len > 0 {
        let row = source.take_row(&mut destination, len);
        // SAFETY: the caller vouches for every run.
        unsafe { racy::copy_row(from.0, to.0, &row) };
        len -= row.len * row.count;
    }
}

/// # Safety
///
/// As for [`racy::accumulate`], and `target` is aligned.
unsafe fn by_atomics(
    reduce: Reduce,
    target: *mut u8,
    operands: *mut u8,
    len: usize,
    fetches: bool,
) {
    let size = reduce.number.size();
    for at in (0..len).step_by(size) {
        let mut word = 0u64;
        // SAFETY: an element of each side, and the low bytes of a little-endian word.
        unsafe {
            racy::copy(operands.add(at), (&raw mut word).cast(), size);
            word = racy::apply(target.add(at), reduce.on_word(word));
            if fetches {
                racy::copy((&raw const word).cast(), operands.add(at), size);
            }
        }
    }
}
