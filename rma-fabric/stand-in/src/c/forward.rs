//! The real libfabric, behind the tcp providers.
//!
//! Both libraries are loaded with local symbols, so the real one's calls to itself never come here.
//! The stand-in must therefore not be preloaded, or installed under the name of the real one.

use std::ffi::OsString;
use std::sync::LazyLock;

use rma_fabric_sys::*;

use super::info::{Maker, Parts, known};

pub fn named_file() -> Option<OsString> {
    std::env::var_os("STAND_IN_BEHIND")
}

pub fn real() -> &'static Library {
    static REAL: LazyLock<&Library> = LazyLock::new(|| {
        let file = named_file().unwrap_or_else(|| "libfabric.so.1".into());
        Library::load(file.as_ref()).unwrap_or_else(|error| {
            panic!("cannot load {file:?}: {error}; name a libfabric in STAND_IN_BEHIND")
        })
    });
    &REAL
}

pub fn serves(provider: &str) -> bool {
    matches!(provider, "tcp" | "tcp;ofi_rxm")
}

/// Notes who has to free each of `list`, and checks that it enforces what it was asked to.
///
/// # Safety
///
/// `list` is null or fresh from the real library.
pub unsafe fn adopt(mut list: *mut fi_info, must_be_basic: bool) {
    while !list.is_null() {
        known().insert(list.addr(), Maker::Real);
        let mode = Parts::of(list).domain.mr_mode as u32;
        assert!(!must_be_basic || mode == FI_MR_BASIC, "FI_MR_BASIC came back as {mode:#x}");
        // SAFETY: the caller's promise.
        list = unsafe { (*list).next };
    }
}
