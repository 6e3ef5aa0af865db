//! libfabric behind a safe interface. The crate's only other `unsafe` passes a transfer's loan on.
//!
//! F1. An [`Object`] is open until it is dropped. The provider fills in the tables of an open
//!     object, and takes the arguments that its manual gives them.
//! F2. Children are closed before their parents, by the order of the fields that hold them, or by holding the parent.
//! F3. Ports may share a domain, which is `FI_THREAD_SAFE`. So any thread may close a registration. All else belongs to one [`Port`].
//! F4. Closing a registration does not stop a transfer that has begun. So a segment that the provider has ever been
//!     shown stays mapped until the domain's endpoints are closed. The program's own memory is shown only to transfers of ours and
//!     of trusted peers, and the engine keeps it until those have ended, or else for ever.
#![allow(unsafe_code)]

/// Calls an entry of one of an object's tables, as the inline functions of the headers do.
macro_rules! call {
    ($table:expr, $entry:ident($($argument:expr),* $(,)?)) => {
        match (*$table).$entry {
            Some(entry) => entry($($argument),*),
            None => -(rma_fabric_sys::FI_ENOSYS as i32) as _,
        }
    };
}

mod domain;
mod offer;
#[cfg(test)]
pub(crate) mod pages;
mod port;
mod queue;
mod rails;
mod registry;
mod slots;
mod sockets;
mod summary;

use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut};

use rma_fabric_sys::{FI_EIO, fid};

pub(crate) use domain::Domain;
use domain::Registration;
pub(crate) use offer::Offer;
pub(crate) use port::{Address, Completion, MAX_NAME, Port, Refused, STAMP, Work};
pub(crate) use rails::Rails;
pub(crate) use sockets::{tend_dialled, tend_listener};
pub(crate) use summary::Kind;
pub use summary::Summary;

/// How far into a page we prefer the bytes of a send to start. The kernel copies them to just behind a header at
/// the start of another, and on AMD's Zen 3 its `rep movsb` takes twelve times as long if that is 1 to 31 bytes further in.
const SKEW: usize = 1024;

/// One of libfabric's error numbers, which is positive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Code(u32);

fn check(status: isize) -> Result<usize, Code> {
    usize::try_from(status).map_err(|_| Code(status.unsigned_abs() as u32))
}

/// An open object, whose first field is a `fid`.
struct Object<T>(NonNull<T>);

// SAFETY: libfabric ties no object to a thread.
unsafe impl<T> Send for Object<T> {}
// SAFETY: by F3 the provider does its own locking.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// # Safety
    ///
    /// If `open` returns zero, it has stored an open object whose first field is a `fid`.
    unsafe fn open(open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self, Code> {
        let mut object = null_mut();
        check(open(&mut object) as isize)?;
        NonNull::new(object).map(Self).ok_or(Code(FI_EIO))
    }

    fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    fn fid(&self) -> *mut fid {
        self.as_ptr().cast()
    }

    /// # Safety
    ///
    /// This object is closed before `other` is.
    unsafe fn bind<U>(&self, other: &Object<U>, flags: u32) -> Result<(), Code> {
        // SAFETY: both are open (F1).
        check(unsafe { call!((*self.fid()).ops, bind(self.fid(), other.fid(), flags.into())) }
            as isize)
        .map(drop)
    }

    /// # Safety
    ///
    /// `argument` is what `command` takes.
    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Result<(), Code> {
        // SAFETY: it is open (F1).
        check(unsafe { call!((*self.fid()).ops, control(self.fid(), command as c_int, argument)) }
            as isize)
        .map(drop)
    }

    /// Gives the object back if the provider refuses, as it does while another is bound to it.
    fn close(self) -> Result<(), Self> {
        // SAFETY: it is open (F1), and is forgotten once it is not.
        match unsafe { call!((*self.fid()).ops, close(self.fid())) } {
            0 => {
                std::mem::forget(self);
                Ok(())
            }
            _ => Err(self),
        }
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        if let Err(object) = Self(self.0).close() {
            rma_core::log!(
                debug,
                kind = std::any::type_name::<T>(),
                "libfabric would not close an object"
            );
            std::mem::forget(object);
        }
    }
}
