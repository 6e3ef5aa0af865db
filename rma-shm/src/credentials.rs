//! Who is at the other end of a Unix socket.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

/// Whether the process at the other end belongs to our user.
pub fn is_same_user(socket: &impl AsFd) -> bool {
    credentials(socket).is_some_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

/// The id of the process at the other end.
pub fn process_at(socket: &impl AsFd) -> Option<u32> {
    credentials(socket).map(|peer| peer.pid as u32)
}

/// The kernel gives process id 0 for one outside our PID namespace, which rustix's `UCred` cannot hold.
fn credentials(socket: &impl AsFd) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the call writes at most `len` bytes to `peer`, for which any bytes are valid.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    (status == 0).then_some(peer)
}
