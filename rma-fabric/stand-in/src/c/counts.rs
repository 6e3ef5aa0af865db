//! What tests can ask of the loaded stand-in, and do to it. The answers cover the whole process.

use std::ffi::{CStr, CString, c_char, c_void};

/// What has happened on one NIC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counts {
    /// Those that are open now.
    pub open_domains: usize,
    /// All that have ever been made.
    pub registrations: usize,
    /// Of the registrations that are open now.
    pub registered_bytes: usize,
    /// Of the reads and writes that its endpoints have posted.
    pub transferred_bytes: usize,
    /// Reads that the provider would have done with messages, and not with the device.
    pub emulated_reads: usize,
    /// Completion queues that were opened with a wait fd.
    pub wait_fds: usize,
}

/// One of the functions in `c/exports.rs`, from the library that the test has loaded.
fn function(name: &CStr) -> *mut c_void {
    let file =
        CString::new(crate::path().into_os_string().into_encoded_bytes()).expect("it is a path");
    // SAFETY: both strings are terminated, and the library is ours.
    let found = unsafe { libc::dlsym(libc::dlopen(file.as_ptr(), libc::RTLD_NOW), name.as_ptr()) };
    assert!(!found.is_null(), "the stand-in has no {name:?}");
    found
}

/// The sum over the NICs whose names start with `prefix`.
pub fn counts(prefix: &str) -> Counts {
    let prefix = CString::new(prefix).expect("it is a name");
    // SAFETY: that is its signature, and the name is terminated.
    unsafe {
        let call: unsafe extern "C" fn(*const c_char) -> Counts =
            std::mem::transmute(function(c"stand_in_counts"));
        call(prefix.as_ptr())
    }
}

/// From now on nothing passes `nic`, and nothing says so.
pub fn unplug(nic: &str) {
    let nic = CString::new(nic).expect("it is a name");
    // SAFETY: that is its signature, and the name is terminated.
    unsafe {
        let call: unsafe extern "C" fn(*const c_char) =
            std::mem::transmute(function(c"stand_in_unplug"));
        call(nic.as_ptr());
    }
}
