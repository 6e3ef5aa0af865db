//! The symbols of the library. None calls another, as that call could bind to a real libfabric.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use rma_fabric_sys::*;

use super::counts::Counts;
use super::info::{self, Maker, Parts};
use super::{forward, network, objects, text};
use crate::personality::Personality;

/// That of a named library behind, since callers choose among the tcp providers by it.
fn version() -> u32 {
    forward::named_file().map_or(1 << 16 | 18, |_| forward::real().version.0)
}

#[unsafe(no_mangle)]
extern "C" fn fi_version() -> u32 {
    version()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_getinfo(
    api: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    found: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the arguments by C1, what the hints point to by C4, and the answers are new.
    unsafe {
        *found = null_mut();
        if api > version() {
            return -(FI_ENOSYS as c_int);
        }
        let mut asked = Parts::of(hints);
        let provider = text(asked.fabric.prov_name);
        if forward::serves(&provider) {
            asked.domain.mr_mode = FI_MR_BASIC as c_int;
            let hints = asked.duplicate();
            let code = (forward::real().getinfo)(
                api.min(forward::real().version.0),
                node,
                service,
                flags,
                hints,
                found,
            );
            info::free(hints);
            forward::adopt(*found, true);
            return code;
        }
        for offer in Personality::listed(&provider).into_iter().rev() {
            for nic in offer.nics.iter().rev().filter(|nic| nic.is_present()) {
                if hints.is_null() || asked.admit(offer, nic) {
                    let answer = asked.answer(offer, nic, api);
                    (*answer).next = found.replace(answer);
                }
            }
        }
        if (*found).is_null() { -(FI_ENODATA as c_int) } else { 0 }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_dupinfo(original: *const fi_info) -> *mut fi_info {
    // SAFETY: it is null or known, and so live by C4.
    unsafe {
        if original.is_null() || matches!(info::maker(original), Maker::StandIn) {
            return Parts::of(original).duplicate();
        }
        let copy = (forward::real().dupinfo)(original);
        forward::adopt(copy, false);
        copy
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_freeinfo(mut list: *mut fi_info) {
    while !list.is_null() {
        // SAFETY: the caller gives it up, by C1.
        list = unsafe { info::free(list) };
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_fabric(
    attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: C1.
    unsafe {
        let provider = text((*attr).prov_name);
        if forward::serves(&provider) {
            return (forward::real().fabric)(attr, out, context);
        }
        let Some(personality) = Personality::named(&provider) else { return -libc::ENODEV };
        *out = objects::fabric(personality, (*attr).api_version, context);
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn fi_strerror(code: c_int) -> *const c_char {
    describe(code)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_counts(prefix: *const c_char) -> Counts {
    // SAFETY: C1.
    network().total(&unsafe { text(prefix) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_unplug(nic: *const c_char) {
    // SAFETY: C1.
    network().unplug(unsafe { text(nic) });
}

pub fn describe(code: c_int) -> *const c_char {
    let text = match code as u32 {
        // SAFETY: it takes any number.
        system if system < FI_EOTHER => return unsafe { libc::strerror(code) },
        FI_ETOOSMALL => c"The buffer is too small",
        FI_EAVAIL => c"An error entry is waiting",
        FI_EBADFLAGS => c"Unsupported flags",
        FI_ENOCQ => c"No completion queue is bound",
        FI_ETRUNC => c"The message was truncated",
        FI_ENOKEY => c"The key is taken",
        FI_ENOAV => c"No address vector is bound",
        _ => c"Unknown error",
    };
    text.as_ptr()
}
