//! The C boundary.
//!
//! C1. A pointer argument is valid for what the manual says the call does with it.
//! C2. A buffer, context or registered range stays valid for as long as the manual lets a provider
//!     use it, and the model drops its `Memory` no later.
//! C3. A handle is never freed, so its address names one object for good and a stale one is caught.
//! C4. A known `fi_info` and all that it points to come from `malloc`, and its strings are terminated.

pub mod counts;
mod exports;
mod forward;
mod info;
mod memory;
mod objects;
mod transfers;

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::os::fd::FromRawFd;
use std::sync::{LazyLock, Mutex, MutexGuard};

use crate::model::{Id, Network, Outcome};
pub use memory::Memory;

fn network() -> MutexGuard<'static, Network> {
    static NETWORK: LazyLock<Mutex<Network>> = LazyLock::new(Mutex::default);
    NETWORK.lock().expect("a panic here aborts")
}

fn id<T>(handle: *mut T) -> Id {
    Id(handle.addr())
}

/// Makes a call on `handle`, and gives what C returns for it.
fn call<T>(handle: *mut T, body: impl FnOnce(&mut Network, Id) -> Outcome<usize>) -> isize {
    // The lock is released in between, or no thread could ever find another inside its domain.
    let domain = network().enter(id(handle));
    let outcome = body(&mut network(), id(handle));
    network().leave(domain);
    outcome.map_or_else(|code| -(code as isize), |count| count as isize)
}

/// A `call` that returns 0 on success.
fn status<T>(handle: *mut T, body: impl FnOnce(&mut Network, Id) -> Outcome) -> c_int {
    call(handle, |network, id| body(network, id).map(|()| 0)) as c_int
}

/// # Safety
///
/// `string` is null, which counts as empty, or terminated.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let string = (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) });
    string.unwrap_or_default().to_string_lossy().into()
}

pub fn eventfd() -> Outcome<File> {
    // SAFETY: it takes no pointers.
    match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) } {
        -1 => Err(libc::EMFILE as u32),
        // SAFETY: it is new, so nothing else owns it.
        fd => Ok(unsafe { File::from_raw_fd(fd) }),
    }
}
