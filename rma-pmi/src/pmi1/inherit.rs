//! Takes over the socket that `PMI_FD` names.
//!
//! I1. A descriptor that came through `exec` is not close-on-exec, while those that the standard
//!     library opens are. A stream socket without the flag, at the number that the launcher gave, is
//!     taken to be the launcher's and to have no owner in this process. The variable is trusted that far.
//! I2. Claiming sets the flag, and `Client::from_env` claims under a lock, so it happens once.

#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{SocketType, sockopt};

use crate::PmiError;

/// A child of a rank has the variable, but may have nothing or something else at that number.
pub fn claim(fd: RawFd) -> Result<OwnedFd, PmiError> {
    // SAFETY: `F_GETFD` accepts any number and touches no memory.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFD) };
    if flags == -1 || flags & libc::FD_CLOEXEC != 0 {
        return Err(PmiError::NotInherited { fd });
    }
    // SAFETY: it is open, and by I1 was inherited, so nothing here is about to close it.
    let borrowed = unsafe { BorrowedFd::borrow_raw(fd) };
    if sockopt::socket_type(borrowed) != Ok(SocketType::STREAM)
        || fcntl_setfd(borrowed, FdFlags::CLOEXEC).is_err()
    {
        return Err(PmiError::NotInherited { fd });
    }
    // SAFETY: it has no other owner by I1, and will get none by I2.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
