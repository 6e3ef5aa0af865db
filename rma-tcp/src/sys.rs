//! The socket calls that rustix lacks, or offers only for slices.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};

use rma_core::stream::{Sink, Source};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

fn checked(result: isize) -> Result<usize> {
    usize::try_from(result)
        .map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}

fn message<T>(buffers: &[T]) -> libc::msghdr {
    // SAFETY: a `msghdr` is integers and pointers, for which zero is valid.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) =
        (buffers.as_ptr().cast_mut().cast(), buffers.len() as _);
    message
}

pub(crate) fn send(fd: BorrowedFd<'_>, sources: &[Source<'_>]) -> Result<usize> {
    // SAFETY: the kernel only reads the message and its sources, which are readable iovecs (S4).
    checked(unsafe { libc::sendmsg(fd.as_raw_fd(), &message(sources), libc::MSG_NOSIGNAL) })
}

pub(crate) fn receive(fd: BorrowedFd<'_>, sinks: &[Sink<'_>]) -> Result<usize> {
    // SAFETY: the kernel writes the message, which is ours, and the sinks, which are writable iovecs (S4).
    checked(unsafe { libc::recvmsg(fd.as_raw_fd(), &mut message(sinks), 0) })
}

/// The socket refuses more bytes while it holds this many that it has not sent.
pub(crate) const TCP_NOTSENT_LOWAT: i32 = libc::TCP_NOTSENT_LOWAT;
/// The longest wait between retransmissions, or between probes of a full window. Linux has it from 6.15 on.
pub(crate) const TCP_RTO_MAX_MS: i32 = 44;

pub(crate) fn set_tcp_option(fd: BorrowedFd<'_>, name: i32, value: u32) -> Result<()> {
    let value = &raw const value;
    // SAFETY: the kernel reads the four bytes of `value`.
    let result =
        unsafe { libc::setsockopt(fd.as_raw_fd(), libc::IPPROTO_TCP, name, value.cast(), 4) };
    checked(result as isize).map(drop)
}

/// The fields of Linux's `struct tcp_info` that we use.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct TcpInfo {
    _before_unacked: [u32; 6],
    /// Segments that are in flight.
    pub(crate) unacked: u32,
    _before_bytes_acked: [u32; 23],
    pub(crate) bytes_acked: u64,
    _before_segs_in: [u32; 3],
    pub(crate) segs_in: u32,
    pub(crate) notsent_bytes: u32,
    _before_snd_wnd: [u32; 20],
    /// The window that the peer offers. A kernel before 5.4 does not report it.
    pub(crate) snd_wnd: u32,
}

const _: () =
    assert!(std::mem::offset_of!(TcpInfo, bytes_acked) == 120 && size_of::<TcpInfo>() == 232);

impl TcpInfo {
    /// A socket that has failed reads as one with nothing to send.
    pub(crate) fn of(fd: BorrowedFd<'_>) -> Self {
        let mut info = Self { snd_wnd: u32::MAX, ..Self::new_zeroed() };
        let (room, mut len) = (info.as_mut_bytes().as_mut_ptr(), size_of::<Self>() as u32);
        // SAFETY: the kernel writes at most `len` bytes, and any bytes are a valid `TcpInfo`.
        unsafe {
            libc::getsockopt(
                fd.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                room.cast(),
                &mut len,
            )
        };
        info
    }

    /// Whether the peer's kernel has all that was written.
    pub(crate) fn is_delivered(&self) -> bool {
        self.unacked == 0 && self.notsent_bytes == 0
    }
}
