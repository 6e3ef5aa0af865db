//! Our own registrations, each of which is made on all rails at once.
//!
//! A [span](rma_core::spans) stays registered between transfers. A region is registered for as long as any peer holds it.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rma_core::Rank;
use rma_core::memory::{Extent, Memory};
use rma_core::spans::Registered;
use rma_core::transport::Locator;
use rma_fabric_sys::{FI_EMSGSIZE, FI_READ, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_WRITE};
use rustix::process::{Resource, getrlimit};

use super::domain::Domain;
use super::{Code, Port, Registration};

/// The spans that stay registered, besides pools. A cxi NIC holds 16,384 registrations for all its ranks.
const MOST_SPANS: usize = 4096;
/// The bytes of frozen memory that stay registered. That may be a file, whose pages the system must be able to take back.
const MOST_FROZEN: usize = 1 << 30;

/// The same bytes, registered on each rail.
pub(super) struct Keys {
    rails: Vec<Registration>,
    /// Of the first byte, which is at `start` in its memory.
    locator: Locator,
    start: usize,
    _tally: Arc<()>,
}

impl Keys {
    pub(super) fn descriptor(&self, rail: usize) -> *mut c_void {
        self.rails[rail].descriptor()
    }
}

/// What a span is registered for. Each includes those before it. Peers get no right until one needs it, since a key can be guessed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rights {
    Local,
    RemoteRead,
    RemoteWrite,
}

impl Rights {
    const ALL: [Self; 3] = [Self::Local, Self::RemoteRead, Self::RemoteWrite];

    fn remote_access(self) -> u32 {
        [0, FI_REMOTE_READ, FI_REMOTE_READ | FI_REMOTE_WRITE][self as usize]
    }
}

/// The memory and the registry can each close this. Transfers and exposures that have the keys keep them until they end.
struct Closable {
    keys: Mutex<Option<Arc<Keys>>>,
    /// A domain may be the last to hold the memory, whose drop closes this. So none may go while the lock is held.
    _domains: Vec<Arc<Domain>>,
}

impl Closable {
    fn lock(&self) -> MutexGuard<'_, Option<Arc<Keys>>> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Registered for Closable {
    /// The lock is held throughout, so that the other closer waits for the end (F2).
    fn close(&self) {
        *self.lock() = None;
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    Heap,
    Pool,
    Frozen,
}

impl Owner {
    fn of(extent: Extent<'_>) -> Self {
        match extent.segment {
            Some(_) => Self::Heap,
            None if extent.memory.is_pool() => Self::Pool,
            None => Self::Frozen,
        }
    }
}

struct Span {
    range: Range<usize>,
    keys: Arc<Closable>,
    owner: Owner,
    last_use: u64,
    /// Reserves the address by which the span is found.
    _memory: Weak<dyn Memory>,
}

impl Drop for Span {
    fn drop(&mut self) {
        self.keys.close();
    }
}

/// The bytes of a region by their address and length, its rights, and its peer if it has a key for each.
type Region = (usize, usize, Rights, Option<Rank>);

/// The keys that a peer has been given, and their region unless they are of a span.
type Exposure = (Arc<Keys>, Option<Region>);

#[derive(Default)]
pub(super) struct Registry {
    /// By memory, rights and start. No span lies within another of the same memory and rights.
    spans: BTreeMap<(usize, Rights, usize), Span>,
    regions: BTreeMap<Region, Weak<Keys>>,
    /// By peer, key, address and number.
    exposures: BTreeMap<(Rank, [u64; 3]), Exposure>,
    /// Numbers the exposures, and the uses of spans.
    clock: u64,
    /// Every `Keys` has a clone.
    tally: Arc<()>,
}

/// Whether a registration has failed for want of something that closing others gives back.
fn is_shortage(Code(code): Code) -> bool {
    [libc::ENOMEM, libc::EPERM, libc::ENOSPC, libc::EAGAIN].contains(&(code as i32))
}

impl Registry {
    /// The registrations on each rail.
    pub(super) fn count(&self) -> usize {
        Arc::strong_count(&self.tally) - 1
    }

    fn register(&self, ports: &[Port], extent: Extent<'_>, access: u32) -> Result<Arc<Keys>, Code> {
        let rails = ports.iter().map(|port| port.register(extent, access));
        let rails = rails.collect::<Result<Vec<_>, _>>()?;
        let mut locator = rails[0].locator;
        let is_exposed = access & FI_REMOTE_READ != 0;
        for (key, rail) in locator.rail_keys.iter_mut().zip(&rails).skip(1).filter(|_| is_exposed) {
            *key = rail.locator.key.try_into().map_err(|_| Code(FI_EMSGSIZE))?;
        }
        Ok(Arc::new(Keys { rails, locator, start: extent.offset, _tally: self.tally.clone() }))
    }

    /// As `register`. If there is a shortage, it closes the spans and tries again.
    fn insist(
        &mut self,
        ports: &[Port],
        extent: Extent<'_>,
        access: u32,
    ) -> Result<Arc<Keys>, Code> {
        match self.register(ports, extent, access) {
            Err(code) if is_shortage(code) => {
                self.spans.retain(|_, span| span.owner == Owner::Pool);
                self.register(ports, extent, access)
            }
            outcome => outcome,
        }
    }

    /// The keys of a span that has all of `extent`.
    #[inline]
    pub(super) fn span(
        &mut self,
        ports: &[Port],
        extent: Extent<'_>,
        rights: Rights,
    ) -> Result<Arc<Keys>, Code> {
        let (memory, end) = (Arc::as_ptr(extent.memory).addr(), extent.offset + extent.len);
        self.clock += 1;
        let known = Rights::ALL[rights as usize..].iter().find_map(|&rights| {
            let mut before =
                self.spans.range_mut((memory, rights, 0)..=(memory, rights, extent.offset));
            let (_, span) = before.next_back().filter(|(_, span)| end <= span.range.end)?;
            span.last_use = self.clock;
            span.keys.lock().clone()
        });
        known.map_or_else(|| self.add_span(ports, extent, rights), Ok)
    }

    #[cold]
    fn add_span(
        &mut self,
        ports: &[Port],
        extent: Extent<'_>,
        rights: Rights,
    ) -> Result<Arc<Keys>, Code> {
        let (owner, needed) = (Owner::of(extent), extent.offset..extent.offset + extent.len);
        // Frozen memory may be mapped read-only, and is never the destination of a read.
        let access =
            FI_WRITE | rights.remote_access() | if owner == Owner::Frozen { 0 } else { FI_READ };
        // The provider's own buffers, regions and pools have the other half.
        let budget = getrlimit(Resource::Memlock)
            .current
            .map_or(usize::MAX, |limit| limit as usize / 2 / ports.len());
        let (memory, mut outcome) = (Arc::as_ptr(extent.memory).addr(), None);
        extent.memory.register_span(needed.clone(), &mut |whole| {
            let part =
                |range: &Range<usize>| Extent { offset: range.start, len: range.len(), ..extent };
            let mut range =
                if owner == Owner::Pool || whole.len() <= budget { whole } else { needed.clone() };
            self.make_room(if owner == Owner::Pool { 0 } else { range.len() }, budget);
            let mut keys = self.insist(ports, part(&range), access);
            if keys.as_ref().is_err_and(|&code| is_shortage(code))
                && owner != Owner::Pool
                && range != needed
            {
                range = needed.clone();
                keys = self.register(ports, part(&range), access);
            }
            let keys = Arc::new(Closable {
                keys: Mutex::new(Some(outcome.insert(keys).clone().ok()?)),
                _domains: ports.iter().map(|port| port.domain.clone()).collect(),
            });
            let within = (memory, rights, range.start)..(memory, rights, range.end);
            self.spans.extract_if(within, |_, span| span.range.end <= range.end).for_each(drop);
            let (kept, _memory) = (Arc::downgrade(&keys), Arc::downgrade(extent.memory));
            let (key, last_use) = ((memory, rights, range.start), self.clock);
            self.spans.insert(key, Span { range, keys, owner, last_use, _memory });
            Some(kept)
        });
        outcome.expect("every memory has spans")
    }

    /// Forgets the spans that are closed, and closes those that were used longest ago until `len` more bytes are within the limits.
    fn make_room(&mut self, len: usize, budget: usize) {
        self.spans.retain(|_, span| span.keys.lock().is_some());
        let mut spans: Vec<_> =
            self.spans.iter().filter(|(_, span)| span.owner != Owner::Pool).collect();
        spans.sort_unstable_by_key(|(_, span)| std::cmp::Reverse(span.last_use));
        let (mut count, mut bytes, mut frozen) = (1, len, 0);
        spans.retain(|(_, span)| {
            let is_frozen = span.owner == Owner::Frozen;
            (count, bytes) = (count + 1, bytes + span.range.len());
            frozen += if is_frozen { span.range.len() } else { 0 };
            count > MOST_SPANS || bytes > budget || (is_frozen && frozen > MOST_FROZEN)
        });
        for key in spans.into_iter().map(|(&key, _)| key).collect::<Vec<_>>() {
            self.spans.remove(&key);
        }
    }

    fn add_exposure(
        &mut self,
        peer: Rank,
        extent: Extent<'_>,
        keys: Arc<Keys>,
        region: Option<Region>,
    ) -> Locator {
        let locator = keys.locator.plus(extent.offset - keys.start);
        self.clock += 1;
        self.exposures.insert((peer, [locator.key, locator.address, self.clock]), (keys, region));
        locator
    }

    /// Lets `peer` reach `extent` by the key of its span.
    pub(super) fn expose_span(
        &mut self,
        ports: &[Port],
        peer: Rank,
        extent: Extent<'_>,
        rights: Rights,
    ) -> Result<Locator, Code> {
        self.span(ports, extent, rights).map(|keys| self.add_exposure(peer, extent, keys, None))
    }

    /// Lets `peer` reach `extent` and no more. Unless the key `is_its_own`, the region's other peers have the same.
    pub(super) fn expose_region(
        &mut self,
        ports: &[Port],
        peer: Rank,
        extent: Extent<'_>,
        rights: Rights,
        is_its_own: bool,
    ) -> Result<Locator, Code> {
        let start = extent.memory.base().addr().get() + extent.offset;
        let region = (start, extent.len, rights, is_its_own.then_some(peer));
        let known = self
            .regions
            .get(&region)
            .and_then(Weak::upgrade)
            .filter(|keys| keys.start == extent.offset);
        let keys = known.map_or_else(|| self.insist(ports, extent, rights.remote_access()), Ok)?;
        self.regions.insert(region, Arc::downgrade(&keys));
        Ok(self.add_exposure(peer, extent, keys, Some(region)))
    }

    /// Ends at most `count` exposures to `peer`, from `first` to `last` by key and address.
    fn end_exposures(&mut self, peer: Rank, [first, last]: [[u64; 2]; 2], count: usize) {
        let range = (peer, [first[0], first[1], 0])..=(peer, [last[0], last[1], u64::MAX]);
        for (_, (keys, region)) in self.exposures.extract_if(range, |_, _| true).take(count) {
            region
                .filter(|_| Arc::strong_count(&keys) == 1)
                .map(|region| self.regions.remove(&region));
        }
    }

    pub(super) fn withdraw(&mut self, peer: Rank, Locator { key, address, .. }: Locator) {
        self.end_exposures(peer, [[key, address]; 2], 1);
    }

    pub(super) fn withdraw_all(&mut self, peer: Rank) {
        self.end_exposures(peer, [[0; 2], [u64::MAX; 2]], usize::MAX);
    }
}
