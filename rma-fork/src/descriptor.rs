//! Descriptors that a child of `fork` does not have, as with POSIX's `FD_CLOFORK`, which Linux lacks.
//!
//! D1. A number is in the registry from when its `CloseOnFork` is made until that closes it. Both
//!     happen under the registry's lock, which a fork holds.
//! D2. A child closes every number in the registry. An inherited `CloseOnFork` never uses its own again.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use crate::Origin;
use crate::handlers::registry;

/// Above the most that `fs.nr_open` can be, so a call with it fails with `EBADF`.
const NEVER_OPEN: RawFd = RawFd::MAX;

#[derive(Debug)]
pub struct CloseOnFork {
    number: RawFd,
    origin: Origin,
}

impl CloseOnFork {
    /// No fork comes between `open` and the registration, so `open` must not block or use this crate.
    pub fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let (origin, mut registry) = (Origin::here(), registry());
        let number = open()?.into_raw_fd();
        registry.descriptors.insert(number);
        Ok(Self { number, origin })
    }
}

/// For a descriptor that came from a call that blocks. A child that was forked meanwhile keeps it.
impl From<OwnedFd> for CloseOnFork {
    fn from(fd: OwnedFd) -> Self {
        let Ok(this) = Self::open(|| Ok::<_, std::convert::Infallible>(fd));
        this
    }
}

impl AsRawFd for CloseOnFork {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        if self.origin.is_inherited() { NEVER_OPEN } else { self.number }
    }
}

impl AsFd for CloseOnFork {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the number is ours (D1), or else one that can name nobody's file.
        unsafe { BorrowedFd::borrow_raw(self.as_raw_fd()) }
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            let mut registry = registry();
            registry.descriptors.remove(&self.number);
            // SAFETY: it is ours (D1), and this is its last use.
            unsafe { libc::close(self.number) };
        }
    }
}

/// # Safety
///
/// `numbers` is the registry's, and this is the child's handler.
pub(crate) unsafe fn close_all(numbers: &BTreeSet<RawFd>) {
    for &number in numbers {
        // SAFETY: it is open (D1), and its owner will not use it again (D2).
        unsafe { libc::close(number) };
    }
}
