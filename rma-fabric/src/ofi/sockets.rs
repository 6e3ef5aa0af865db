//! Sets the options that the tcp providers leave off their sockets.
//!
//! They never probe an open connection, and the native one has no call that closes it. So one whose
//! other host has gone would keep its descriptor, and a receive that it has half filled, for good.
//! libfabric does not give its sockets out, so they are found by their addresses.

use std::ffi::c_int;
use std::time::Duration;

use libc::{sockaddr, socklen_t};

use super::MAX_NAME;

/// The probes of one timeout. A connection outlives any silence that its control connection does.
const PROBES: c_int = 4;
/// The most that the kernel takes.
const MOST_SECONDS: u64 = 32_767;

type GetName = unsafe extern "C" fn(c_int, *mut sockaddr, *mut socklen_t) -> c_int;

/// Tends the socket that listens at `name`. Those that it accepts inherit its keep-alive.
pub(crate) fn tend_listener(name: &[u8; MAX_NAME], timeout: Duration) {
    find(libc::getsockname, name).for_each(|fd| tend(fd, timeout));
}

/// Tends the sockets that have dialled the endpoint `name`. That takes a call for each open descriptor.
pub(crate) fn tend_dialled(name: &[u8; MAX_NAME], timeout: Duration) {
    find(libc::getpeername, name).for_each(|fd| tend(fd, timeout));
}

/// With no `/proc` it finds none, and the sockets stay as the provider made them.
fn find(get_name: GetName, name: &[u8; MAX_NAME]) -> impl Iterator<Item = c_int> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten();
    let fds = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    fds.filter(move |&fd| {
        let (mut found, mut len) = ([0; MAX_NAME], MAX_NAME as socklen_t);
        // SAFETY: the call writes at most `len` bytes, and changes nothing about the descriptor.
        let status = unsafe { get_name(fd, found.as_mut_ptr().cast(), &mut len) };
        status == 0 && found == *name
    })
}

fn tend(fd: c_int, timeout: Duration) {
    let idle = timeout.as_secs().saturating_add(1).min(MOST_SECONDS) as c_int;
    for (level, option, value) in [
        (libc::IPPROTO_TCP, libc::TCP_KEEPIDLE, idle),
        (libc::IPPROTO_TCP, libc::TCP_KEEPINTVL, (idle + PROBES - 1) / PROBES),
        (libc::IPPROTO_TCP, libc::TCP_KEEPCNT, PROBES + 1),
        (libc::SOL_SOCKET, libc::SO_KEEPALIVE, 1),
    ] {
        let len = size_of::<c_int>() as socklen_t;
        // SAFETY: each option is one int, and none changes what the socket reads or writes.
        unsafe { libc::setsockopt(fd, level, option, (&raw const value).cast(), len) };
    }
    // SAFETY: the call takes no pointer, and the descriptor stays open in this process.
    unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
}
