//! A domain, and memory registered with it in whichever mode the provider demands.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::hash::{BuildHasher, RandomState};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rma_core::memory::{Extent, Memory};
use rma_core::transport::Locator;
use rma_fabric_sys::*;

use super::offer::Terms;
use super::slots::Slots;
use super::{Code, Kind, Object, Offer, Summary};

/// Tries at a key that is not taken. With two-byte keys and half of them taken, that fails once in 2^64.
const KEY_TRIES: usize = 64;

/// cxi gives keys below this a kind of region that it has few of, and recycles.
const LEAST_KEY: u64 = 100;

struct Opened {
    domain: Object<fid_domain>,
    fabric: Object<fid_fabric>,
}

pub(crate) struct Domain {
    opened: Arc<Opened>,
    shown: Mutex<Shown>,
    pub(super) terms: Terms,
    /// A keyed hash of a counter makes keys that cannot be guessed from one another.
    keys: RandomState,
    count: AtomicU64,
}

/// The memory that the provider has been shown (F4).
#[derive(Default)]
struct Shown {
    segments: BTreeMap<u32, Arc<dyn Memory>>,
    /// Those of ports that have closed.
    slots: Vec<Slots>,
}

/// Registered bytes.
pub(super) struct Registration {
    region: Object<fid_mr>,
    pub(super) locator: Locator,
    _domain: Arc<Domain>,
}

impl Registration {
    pub(super) fn descriptor(&self) -> *mut c_void {
        // SAFETY: it is open (F1).
        unsafe { (*self.region.as_ptr()).mem_desc }
    }
}

impl Opened {
    /// A registration cache rewrites the first bytes of libc's `munmap` and its like as the first domain opens, and again as
    /// the last closes. A thread that is inside one then crashes. So the first domain stays open for good, and that
    /// happens once. It is used again when it is free, since a cxi NIC has only 255.
    fn get(offer: &Offer) -> Result<Arc<Self>, Code> {
        static KEPT: Mutex<Vec<(usize, Summary, Arc<Opened>)>> = Mutex::new(Vec::new());
        if offer.is_software() {
            return Self::open(offer);
        }
        let (library, ours) = (std::ptr::from_ref(offer.library()).addr(), &offer.summary);
        let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
        match kept
            .iter()
            .find(|(at, theirs, _)| (*at, &theirs.provider) == (library, &ours.provider))
        {
            Some((_, theirs, first)) if theirs == ours && Arc::strong_count(first) == 1 => {
                Ok(first.clone())
            }
            Some(_) => Self::open(offer),
            None => {
                Self::open(offer).inspect(|first| kept.push((library, ours.clone(), first.clone())))
            }
        }
    }

    fn open(offer: &Offer) -> Result<Arc<Self>, Code> {
        let info = offer.as_ptr();
        // SAFETY: these are `fi_fabric` and `fi_domain`, on an answer of the same library.
        let (fabric, domain) = unsafe {
            let fabric =
                Object::open(|out| (offer.library().fabric)((*info).fabric_attr, out, null_mut()))?;
            let at = fabric.as_ptr();
            let domain = Object::open(|out| call!((*at).ops, domain(at, info, out, null_mut())))?;
            (fabric, domain)
        };
        Ok(Arc::new(Self { domain, fabric }))
    }
}

impl Domain {
    pub(super) fn open(offer: &Offer) -> Result<Arc<Self>, Code> {
        let (shown, keys, count) = Default::default();
        Ok(Arc::new(Self { opened: Opened::get(offer)?, shown, terms: offer.terms, keys, count }))
    }

    pub(super) fn as_ptr(&self) -> *mut fid_domain {
        self.opened.domain.as_ptr()
    }

    pub(super) fn fabric(&self) -> *mut fid_fabric {
        self.opened.fabric.as_ptr()
    }

    fn shown(&self) -> MutexGuard<'_, Shown> {
        self.shown.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn has_mode(&self, mode: u32) -> bool {
        self.terms.mr_mode & mode != 0
    }

    /// Where `extent` starts. A segment stays mapped from now on (F4).
    pub(super) fn hold(&self, extent: Extent<'_>) -> *mut u8 {
        let Extent { memory, segment, pages, offset, .. } = extent;
        assert!(extent.is_in_bounds() && pages.is_none());
        if let Some(segment) = segment {
            self.shown().segments.entry(segment).or_insert_with(|| memory.clone());
        }
        memory.base().as_ptr().wrapping_add(offset)
    }

    pub(super) fn hold_slots(&self, slots: Slots) {
        self.shown().slots.push(slots);
    }

    /// A key of our own choice has at most `key_bytes`.
    ///
    /// # Safety
    ///
    /// The bytes stay mapped as F4 asks, and `endpoint` is of this domain.
    pub(super) unsafe fn register(
        self: &Arc<Self>,
        endpoint: &Object<fid_ep>,
        start: *mut u8,
        len: usize,
        access: u32,
        key_bytes: usize,
    ) -> Result<Registration, Code> {
        let at = self.as_ptr();
        // The cache of verbs would keep a closed key working, and its pages pinned.
        let flags = if self.terms.kind == Kind::Verbs { OFI_MR_NOCACHE } else { 0 };
        let attempt = || {
            let key = self.next_key(key_bytes);
            // SAFETY: this is `fi_mr_reg` on an open domain, for memory that outlives its use (F4).
            unsafe {
                Object::open(|out| {
                    call!(
                        (*at).mr,
                        reg(
                            at.cast(),
                            start.cast(),
                            len,
                            access.into(),
                            0,
                            key,
                            flags,
                            out,
                            null_mut()
                        )
                    )
                })
            }
        };
        let region = (0..KEY_TRIES)
            .map(|_| attempt())
            .find(|outcome| !matches!(outcome, Err(Code(FI_ENOKEY))));
        let region: Object<fid_mr> = region.unwrap_or(Err(Code(FI_ENOKEY)))?;
        if self.has_mode(FI_MR_ENDPOINT) {
            // SAFETY: with this mode a port closes its registrations first, and enabling takes no argument.
            unsafe {
                region.bind(endpoint, 0)?;
                region.control(FI_ENABLE, null_mut())?;
            }
        }
        // SAFETY: it is open (F1). A provider may choose the key as late as the enabling.
        let key = unsafe { (*region.as_ptr()).key };
        let address = if self.has_mode(FI_MR_VIRT_ADDR) { start.addr() as u64 } else { 0 };
        Ok(Registration { region, locator: Locator::new(key, address), _domain: self.clone() })
    }

    fn next_key(&self, bytes: usize) -> u64 {
        if self.has_mode(FI_MR_PROV_KEY) {
            return 0;
        }
        let count = self.count.fetch_add(1, Relaxed);
        // The top bit stays clear, since all ones means no key.
        (self.keys.hash_one(count) >> (64 - 8 * self.terms.key_bytes.clamp(1, bytes)).max(1))
            .max(LEAST_KEY)
    }
}
