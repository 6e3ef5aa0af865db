//! Who is at the other end of a Unix socket.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

/// Whether the process at the other end belongs to our user.
///
/// The kernel gives process id 0 for one outside our PID namespace, which rustix's `UCred` cannot hold.
pub fn is_same_user(socket: &impl AsFd) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the call writes at most `len` bytes to `peer`, for which any bytes are valid.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    status == 0 && peer.uid == rustix::process::geteuid().as_raw()
}
