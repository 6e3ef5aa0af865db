//! Makes, copies and frees `fi_info`.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard};

use rma_fabric_sys::*;

use super::{forward, text};
use crate::nic::Nic;
use crate::personality::{IOV_LIMIT, Personality};

/// Zeros after each structure, where a later libfabric reads the fields that it has appended.
const SPARE: usize = 128;

const CAPS: u64 = FI_LOCAL_COMM
    | FI_REMOTE_COMM
    | (FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_READ | FI_WRITE) as u64
    | (FI_REMOTE_READ | FI_REMOTE_WRITE) as u64;

#[derive(Clone, Copy)]
pub enum Maker {
    StandIn,
    Real,
}

pub fn known() -> MutexGuard<'static, BTreeMap<usize, Maker>> {
    static KNOWN: Mutex<BTreeMap<usize, Maker>> = Mutex::new(BTreeMap::new());
    KNOWN.lock().expect("a panic here aborts")
}

pub fn maker(info: *const fi_info) -> Maker {
    let maker = known().get(&info.addr()).copied();
    maker.unwrap_or_else(|| violation!("an fi_info that is freed or not from fi_dupinfo"))
}

/// Null gives null.
///
/// # Safety
///
/// `from` is null or has `len` bytes.
unsafe fn copy<T>(from: *const T, len: usize) -> *mut T {
    if from.is_null() {
        return null_mut();
    }
    // SAFETY: the source by the caller's promise, and the destination is new and longer.
    unsafe {
        let to = libc::calloc(1, len + SPARE);
        assert!(!to.is_null(), "out of memory");
        libc::memcpy(to, from.cast(), len).cast()
    }
}

fn allocate<T: Copy>(value: T) -> *mut T {
    // SAFETY: a value has its size.
    unsafe { copy(&value, size_of::<T>()) }
}

fn string(text: &str) -> *mut c_char {
    // SAFETY: a string has its length. The spare zeros terminate it.
    unsafe { copy(text.as_ptr().cast(), text.len()) }
}

/// An `fi_info` by value, whose strings and addresses are borrowed.
#[derive(Clone, Copy, Default)]
pub struct Parts {
    top: fi_info,
    tx: fi_tx_attr,
    rx: fi_rx_attr,
    ep: fi_ep_attr,
    pub domain: fi_domain_attr,
    pub fabric: fi_fabric_attr,
}

impl Parts {
    /// Null gives zeros.
    pub fn of(info: *const fi_info) -> Self {
        if info.is_null() {
            return Self::default();
        }
        maker(info);
        // SAFETY: it is known, so it is live by C4, as are its parts unless null.
        unsafe {
            let top = *info;
            Self {
                top,
                tx: top.tx_attr.as_ref().copied().unwrap_or_default(),
                rx: top.rx_attr.as_ref().copied().unwrap_or_default(),
                ep: top.ep_attr.as_ref().copied().unwrap_or_default(),
                domain: top.domain_attr.as_ref().copied().unwrap_or_default(),
                fabric: top.fabric_attr.as_ref().copied().unwrap_or_default(),
            }
        }
    }

    /// # Safety
    ///
    /// What it borrows is still live.
    pub unsafe fn duplicate(mut self) -> *mut fi_info {
        // SAFETY: the caller's promise; each is null or of the length given.
        unsafe {
            for name in [&mut self.domain.name, &mut self.fabric.name, &mut self.fabric.prov_name] {
                *name = if name.is_null() { null_mut() } else { string(&text(*name)) };
            }
            self.top.src_addr = copy(self.top.src_addr, self.top.src_addrlen);
            self.top.dest_addr = copy(self.top.dest_addr, self.top.dest_addrlen);
        }
        self.into_info()
    }

    /// It takes over the strings and addresses.
    fn into_info(self) -> *mut fi_info {
        let info = allocate(fi_info {
            next: null_mut(),
            tx_attr: allocate(self.tx),
            rx_attr: allocate(self.rx),
            ep_attr: allocate(self.ep),
            domain_attr: allocate(self.domain),
            fabric_attr: allocate(self.fabric),
            ..self.top
        });
        known().insert(info.addr(), Maker::StandIn);
        info
    }

    /// Whether these hints accept what `offer` needs, and ask for no more than it has.
    ///
    /// # Safety
    ///
    /// What it borrows is still live.
    pub unsafe fn admit(&self, offer: &Personality, nic: &Nic) -> bool {
        // SAFETY: the caller's promise.
        let (fabric, domain) = unsafe { (text(self.fabric.name), text(self.domain.name)) };
        offer.mode & !self.top.mode == 0
            && offer.mr_mode & !(self.domain.mr_mode as u32) == 0
            && self.top.caps & !CAPS == 0
            && [FI_EP_UNSPEC, FI_EP_RDM].contains(&self.ep.type_)
            && [FI_FORMAT_UNSPEC, offer.addr_format].contains(&self.top.addr_format)
            && (fabric.is_empty() || fabric == nic.fabric.unwrap_or(offer.name))
            && (domain.is_empty() || domain == nic.domain(offer))
            && !(offer.reorders && self.tx.msg_order | self.rx.msg_order != 0)
            && self.domain.data_progress != FI_PROGRESS_AUTO
            && self.tx.size.max(self.rx.size) <= offer.queue_size
            && self.tx.iov_limit.max(self.rx.iov_limit).max(self.tx.rma_iov_limit) <= IOV_LIMIT
            && self.tx.inject_size <= offer.inject_size
            && self.ep.max_msg_size <= offer.max_msg_size
    }

    /// What `offer` is to these hints, or to this answer.
    pub fn adapt(&self, offer: &Personality, api_version: u32) -> Personality {
        offer.adapted(api_version, self.domain.mr_mode as u32, self.top.caps)
    }

    /// What `offer` answers to these hints.
    pub fn answer(&self, offer: &Personality, nic: &'static Nic, api_version: u32) -> *mut fi_info {
        let offer = &self.adapt(offer, api_version);
        let Self { mut top, mut tx, mut rx, mut ep, mut domain, mut fabric } = Self::default();
        let socket_address = |ip: std::net::Ipv4Addr| {
            [&(libc::AF_INET as u16).to_ne_bytes()[..], &[0; 2], &ip.octets(), &[0; 8]].concat()
        };
        let (address, format) = nic.ip.map_or((offer.address(0), offer.addr_format), |ip| {
            (socket_address(ip), FI_SOCKADDR_IN)
        });
        let is_remote_only = self.top.caps & (FI_REMOTE_COMM | FI_LOCAL_COMM) == FI_REMOTE_COMM;
        top.caps = if is_remote_only { CAPS & !FI_LOCAL_COMM } else { CAPS };
        (top.mode, top.addr_format, top.nic) = (offer.mode, format, describe(nic));
        // SAFETY: a vector has its length.
        top.src_addr = unsafe { copy(address.as_ptr().cast(), address.len()) };
        top.src_addrlen = address.len();
        (tx.caps, tx.mode, tx.msg_order) = (CAPS, offer.mode, self.tx.msg_order);
        (rx.caps, rx.mode, rx.msg_order) = (CAPS, offer.mode, self.rx.msg_order);
        (tx.size, rx.size, tx.inject_size) =
            (offer.queue_size, offer.queue_size, offer.inject_size);
        (tx.iov_limit, tx.rma_iov_limit, rx.iov_limit) = (IOV_LIMIT, IOV_LIMIT, IOV_LIMIT);
        (ep.type_, ep.max_msg_size) = (FI_EP_RDM, offer.max_msg_size);
        (ep.tx_ctx_cnt, ep.rx_ctx_cnt) = (1, 1);
        domain.name = string(&nic.domain(offer));
        let wants_safety = self.domain.threading == FI_THREAD_SAFE;
        domain.threading = if wants_safety { FI_THREAD_SAFE } else { FI_THREAD_DOMAIN };
        (domain.control_progress, domain.data_progress) = (FI_PROGRESS_MANUAL, FI_PROGRESS_MANUAL);
        (domain.av_type, domain.mr_iov_limit) = (FI_AV_TABLE, IOV_LIMIT);
        (domain.mr_mode, domain.mr_key_size) = (offer.mr_mode as c_int, offer.key_size);
        (fabric.name, fabric.prov_name) =
            (string(nic.fabric.unwrap_or(offer.name)), string(offer.name));
        (fabric.prov_version, fabric.api_version) = (1 << 16, api_version);
        Self { top, tx, rx, ep, domain, fabric }.into_info()
    }
}

/// All answers for a NIC share one description, which is never freed.
fn describe(nic: &'static Nic) -> *mut fid_nic {
    static KNOWN: Mutex<BTreeMap<&str, usize>> = Mutex::new(BTreeMap::new());
    let make = || {
        let link = fi_link_attr {
            speed: nic.gigabits * 1_000_000_000,
            state: if nic.is_up { FI_LINK_UP } else { FI_LINK_DOWN },
            network_type: string(nic.link),
            ..Default::default()
        };
        allocate(fid_nic { link_attr: allocate(link), ..Default::default() }).expose_provenance()
    };
    std::ptr::with_exposed_provenance_mut(
        *KNOWN.lock().expect("a panic here aborts").entry(nic.name).or_insert_with(make),
    )
}

/// Frees one, and gives the next in its list.
///
/// # Safety
///
/// It is not used again.
pub unsafe fn free(info: *mut fi_info) -> *mut fi_info {
    let (Parts { top, domain, fabric, .. }, maker) = (Parts::of(info), maker(info));
    known().remove(&info.addr());
    let blocks: [*mut c_void; _] = [
        domain.name.cast(),
        fabric.name.cast(),
        fabric.prov_name.cast(),
        top.src_addr,
        top.dest_addr,
        top.tx_attr.cast(),
        top.rx_attr.cast(),
        top.ep_attr.cast(),
        top.domain_attr.cast(),
        top.fabric_attr.cast(),
        info.cast(),
    ];
    // SAFETY: it was known, so its maker can free it by C4, and the caller has given it up.
    unsafe {
        (*info).next = null_mut();
        match maker {
            Maker::StandIn => blocks.into_iter().for_each(|block| libc::free(block)),
            Maker::Real => (forward::real().freeinfo)(info),
        }
    }
    top.next
}
