//! The calls that open, set up and close objects.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use rma_fabric_sys::*;

use super::info::{Parts, maker};
use super::transfers::{CQ, MSG, RMA};
use super::{Memory, call, id, network, status, text};
use crate::model::{Id, Network, Outcome, Registration};
use crate::personality::Personality;

/// `FI_ADDR_NOTAVAIL` and `FI_KEY_NOTAVAIL`.
const NOT_AVAILABLE: u64 = u64::MAX;

/// Defines a table of calls whose other entries are null.
macro_rules! table {
    ($visibility:vis $name:ident: $type:ident { $($call:ident),+ }) => {
        $visibility static $name: LazyLock<$type> = LazyLock::new(|| $type {
            size: size_of::<$type>(),
            $($call: Some($call),)+
            ..Default::default()
        });
    };
}
pub(super) use table;

table!(FID: fi_ops { close, bind, control });
table!(FABRIC: fi_ops_fabric { domain, trywait });
table!(DOMAIN: fi_ops_domain { av_open, cq_open, endpoint });
table!(MR: fi_ops_mr { reg });
table!(AV: fi_ops_av { insert, remove });
table!(CM: fi_ops_cm { getname });

fn entries<T>(table: &'static LazyLock<T>) -> *mut T {
    std::ptr::from_ref::<T>(table).cast_mut()
}

fn header(context: *mut c_void) -> fid {
    fid { fclass: 0, context, ops: entries(&FID) }
}

/// Makes a handle, by C3, and gives it to the caller if `adopt` takes it.
///
/// # Safety
///
/// `out` can be written.
unsafe fn open<P, T>(
    parent: *mut P,
    handle: T,
    out: *mut *mut T,
    adopt: impl FnOnce(&mut Network, Id, *mut T) -> Outcome,
) -> c_int {
    let handle = Box::into_raw(Box::new(handle));
    let code = status(parent, |network, parent| adopt(network, parent, handle));
    if code == 0 {
        // SAFETY: the caller's promise.
        unsafe { *out = handle };
    }
    code
}

pub fn fabric(of: &'static Personality, api_version: u32, context: *mut c_void) -> *mut fid_fabric {
    let handle = fid_fabric { fid: header(context), ops: entries(&FABRIC), api_version };
    let handle = Box::into_raw(Box::new(handle));
    network().open_fabric(id(handle), of);
    handle
}

unsafe extern "C" fn domain(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    maker(info);
    let asked = Parts::of(info);
    let is_thread_safe = asked.domain.threading == FI_THREAD_SAFE;
    let handle = fid_domain { fid: header(context), ops: entries(&DOMAIN), mr: entries(&MR) };
    // SAFETY: C1.
    unsafe {
        open(fabric, handle, out, |network, fabric, new| {
            let of = asked.adapt(network.personality(fabric), asked.fabric.api_version);
            let name = text(asked.domain.name);
            let nic = of.nics.iter().find(|nic| nic.domain(&of) == name).ok_or(FI_EINVAL)?;
            network.open_domain(fabric, id(new), Box::leak(Box::new(of)), nic, is_thread_safe)
        })
    }
}

unsafe extern "C" fn av_open(
    domain: *mut fid_domain,
    _: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    let handle = fid_av { fid: header(context), ops: entries(&AV) };
    // SAFETY: C1.
    unsafe {
        open(domain, handle, out, |network, domain, new| {
            network.open_vector(domain, id(new));
            Ok(())
        })
    }
}

unsafe extern "C" fn cq_open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    let handle = fid_cq { fid: header(context), ops: entries(&CQ) };
    // SAFETY: C1.
    unsafe {
        open(domain, handle, out, |network, domain, new| {
            (*attr).size = network.open_queue(domain, id(new), &*attr)?;
            Ok(())
        })
    }
}

unsafe extern "C" fn endpoint(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    maker(info);
    let (fid, cm, msg, rma) = (header(context), entries(&CM), entries(&MSG), entries(&RMA));
    // SAFETY: C1.
    unsafe {
        open(
            domain,
            fid_ep { fid, cm, msg, rma, ..Default::default() },
            out,
            |network, domain, new| {
                network.open_endpoint(domain, id(new));
                Ok(())
            },
        )
    }
}

unsafe extern "C" fn reg(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    require!(
        offset == 0 && flags & !OFI_MR_NOCACHE == 0,
        "fi_mr_reg with an offset or unknown flags"
    );
    // SAFETY: `out` by C1, the range by C2, and the handle is live by C3.
    unsafe {
        let asked = Registration { memory: Memory::lent(start, len), access, key, flags };
        open(domain, fid_mr::default(), out, |network, domain, new| {
            let key = network.register(domain, id(new), asked)?.unwrap_or(NOT_AVAILABLE);
            *new = fid_mr { fid: header(context), mem_desc: new.cast(), key };
            Ok(())
        })
    }
}

extern "C" fn close(handle: *mut fid) -> c_int {
    status(handle, Network::close)
}

extern "C" fn bind(handle: *mut fid, to: *mut fid, flags: u64) -> c_int {
    status(handle, |network, this| network.bind(this, id(to), flags))
}

unsafe extern "C" fn control(handle: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    status(handle, |network, this| {
        match command as u32 {
            FI_ENABLE => {
                if let Some(key) = network.enable(this)? {
                    // SAFETY: only a region has a key, and its handle is live by C3.
                    unsafe { (*handle.cast::<fid_mr>()).key = key };
                }
            }
            // SAFETY: C1.
            FI_GETWAIT => unsafe { *argument.cast() = network.wait_fd(this)? },
            _ => return Err(FI_ENOSYS),
        }
        Ok(())
    })
}

unsafe extern "C" fn trywait(_: *mut fid_fabric, queues: *mut *mut fid, count: c_int) -> c_int {
    // SAFETY: C1.
    let queues = unsafe { std::slice::from_raw_parts(queues, count as usize) };
    queues.iter().map(|&queue| status(queue, Network::try_wait)).min().unwrap_or(0)
}

unsafe extern "C" fn getname(endpoint: *mut fid, out: *mut c_void, len: *mut usize) -> c_int {
    status(endpoint, |network, endpoint| {
        let address = network.address_of(endpoint);
        // SAFETY: C1.
        let room = unsafe { Memory::lent(out, len.replace(address.len())) };
        room.store(&address[..address.len().min(room.len())]);
        if room.len() < address.len() { Err(FI_ETOOSMALL) } else { Ok(()) }
    })
}

unsafe extern "C" fn insert(
    vector: *mut fid_av,
    address: *const c_void,
    count: usize,
    out: *mut fi_addr_t,
    _flags: u64,
    _context: *mut c_void,
) -> c_int {
    require!(count == 1, "only one address at a time is imitated");
    // SAFETY: C1.
    call(vector, |network, vector| unsafe {
        let address = Memory::lent(address, network.personality(vector).addr_len).load();
        let index = network.insert_address(vector, &address);
        *out = index.unwrap_or(NOT_AVAILABLE);
        Ok(index.is_some().into())
    }) as c_int
}

unsafe extern "C" fn remove(
    vector: *mut fid_av,
    at: *mut fi_addr_t,
    count: usize,
    _: u64,
) -> c_int {
    // SAFETY: C1.
    let indices = unsafe { std::slice::from_raw_parts(at, count) };
    status(vector, |network, vector| {
        indices.iter().for_each(|&index| network.remove_address(vector, index));
        Ok(())
    })
}
