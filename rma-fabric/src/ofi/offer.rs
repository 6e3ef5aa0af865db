//! What we ask of a provider, and what it answers.

use std::ffi::{CStr, CString};
use std::ptr::{NonNull, null, null_mut};

use rma_core::transport::SHORT_FRAME;
use rma_fabric_sys::*;
use rma_os::signal::Mask;

use super::{Kind, Summary};

/// The modes that `FI_MR_BASIC` stands for.
const BASIC: u32 = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

/// What an offer obliges us to.
#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    pub(super) kind: Kind,
    pub(super) mr_mode: u32,
    pub(super) key_bytes: usize,
    pub(super) inject_size: usize,
    pub(super) max_size: usize,
    pub(super) receives: usize,
    pub(super) transmits: usize,
    /// Its queues grow as needed, whatever sizes it states, and so does its completion queue.
    pub(super) is_elastic: bool,
    /// The kernel copies a transfer, which may have two ranges on each side.
    pub(super) may_rotate: bool,
    /// Both ends of a connection must agree on these.
    pub(super) protocol: [u32; 3],
}

/// A list of `fi_info`. Only the library makes one, since later versions append fields.
struct Info {
    library: &'static Library,
    first: NonNull<fi_info>,
}

// SAFETY: it owns plain memory.
unsafe impl Send for Info {}

impl Info {
    /// # Safety
    ///
    /// `info` is null, or comes from `library`.
    unsafe fn copy(library: &'static Library, info: *const fi_info) -> Option<Self> {
        // SAFETY: as required.
        NonNull::new(unsafe { (library.dupinfo)(info) }).map(|first| Self { library, first })
    }

    /// Offers every mode that is safe and that we can obey, so that no provider is left out for want of one.
    fn hints(library: &'static Library, provider: Option<&CStr>) -> Option<Self> {
        let kind = Kind::of(&provider.unwrap_or_default().to_string_lossy());
        // SAFETY: a copy of null is zeroed, has all its attributes, and is ours alone. The library
        // frees the name with `free`.
        unsafe {
            let hints = Self::copy(library, null())?;
            let info = &mut *hints.first.as_ptr();
            info.caps = (FI_MSG | FI_RMA | FI_SEND | FI_RECV).into();
            info.caps |= u64::from(FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE);
            if kind == Kind::Efa {
                // Otherwise it opens shared memory of its own, and then has no wait fd.
                info.caps |= FI_REMOTE_COMM;
            }
            info.mode = FI_CONTEXT | FI_CONTEXT2;
            (*info.ep_attr).type_ = FI_EP_RDM;
            (*info.tx_attr).op_flags = FI_DELIVERY_COMPLETE.into();
            (*info.fabric_attr).prov_name =
                provider.map_or(null_mut(), |name| libc::strdup(name.as_ptr()));
            let domain = &mut *info.domain_attr;
            // The keys that cxi would choose are addresses in the NIC, which go on working once they are closed.
            let refused = if kind == Kind::Cxi { FI_MR_PROV_KEY } else { 0 };
            domain.mr_mode = ((BASIC | FI_MR_LOCAL | FI_MR_ENDPOINT) & !refused) as _;
            domain.threading = FI_THREAD_SAFE;
            domain.data_progress = FI_PROGRESS_MANUAL;
            domain.resource_mgmt = FI_RM_ENABLED;
            Some(hints)
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: it came from this library, and is ours alone.
        unsafe { (self.library.freeinfo)(self.first.as_ptr()) }
    }
}

pub(crate) struct Offer {
    info: Info,
    pub(crate) summary: Summary,
    pub(super) terms: Terms,
}

impl Offer {
    /// The offers of `provider`, or of all, in libfabric's order.
    pub(crate) fn list(library: &'static Library, provider: Option<&str>) -> Vec<Self> {
        let hints = provider.map(CString::new).transpose().ok();
        let Some(hints) = hints.and_then(|name| Info::hints(library, name.as_deref())) else {
            return Vec::new();
        };
        let _for_its_threads = Mask::block_asynchronous();
        let (mut found, api) = (null_mut(), library.version.api());
        // SAFETY: node and service may be null, and the hints are the library's own.
        let status =
            unsafe { (library.getinfo)(api, null(), null(), 0, hints.first.as_ptr(), &mut found) };
        let Some(first) = NonNull::new(found).filter(|_| status == 0) else { return Vec::new() };
        let list = Info { library, first };
        // SAFETY: every entry of the list comes from the library, and lives as long as `list`.
        let entries =
            std::iter::successors(Some(list.first), |at| NonNull::new(unsafe { at.as_ref().next }));
        // SAFETY: as above.
        entries
            .filter_map(|at| unsafe { Info::copy(library, at.as_ptr()) })
            .map(Self::new)
            .collect()
    }

    fn new(info: Info) -> Self {
        // SAFETY: an answer of `fi_getinfo` has all its attributes, and this copy is ours alone.
        unsafe {
            let raw = info.first.as_ref();
            // Left on, it would make every frame wait for an acknowledgement.
            (*raw.tx_attr).op_flags = 0;
            let (domain, endpoint) = (&*raw.domain_attr, &*raw.ep_attr);
            let summary = Summary::of(raw);
            let mr_mode = domain.mr_mode as u32;
            let terms = Terms {
                kind: summary.kind(),
                mr_mode: if mr_mode & FI_MR_BASIC == 0 { mr_mode } else { mr_mode | BASIC },
                key_bytes: domain.mr_key_size,
                inject_size: (*raw.tx_attr).inject_size,
                max_size: endpoint.max_msg_size,
                receives: (*raw.rx_attr).size,
                transmits: (*raw.tx_attr).size,
                is_elastic: summary.is_native_tcp(),
                may_rotate: summary.is_native_tcp()
                    && (*raw.tx_attr).iov_limit.min((*raw.tx_attr).rma_iov_limit) >= 2,
                protocol: [endpoint.protocol, endpoint.protocol_version, raw.addr_format],
            };
            Self { info, summary, terms }
        }
    }

    /// Whether those who post and poll move the bytes, so that no memory is pinned.
    pub(crate) fn is_software(&self) -> bool {
        self.terms.kind == Kind::Tcp
    }

    /// Whether it can carry our frames, and its keys fit in a locator.
    pub(crate) fn is_enough(&self) -> bool {
        self.terms.max_size >= super::STAMP + SHORT_FRAME && self.terms.key_bytes <= 8
    }

    pub(super) fn library(&self) -> &'static Library {
        self.info.library
    }

    pub(super) fn as_ptr(&self) -> *mut fi_info {
        self.info.first.as_ptr()
    }
}

impl AsRef<Summary> for Offer {
    fn as_ref(&self) -> &Summary {
        &self.summary
    }
}
