//! Packet sockets. Their descriptors block; each call says whether it may wait.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

#[derive(Clone, Copy)]
pub enum Wait {
    Yes,
    No,
}

pub enum Received<'a> {
    Packet(&'a [u8]),
    Nothing,
    Closed,
}

pub fn pair() -> Result<(OwnedFd, OwnedFd)> {
    rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
}

pub fn send(socket: &impl AsFd, packet: &[u8], wait: Wait) -> Result<()> {
    let flags = match wait {
        Wait::Yes => SendFlags::NOSIGNAL,
        Wait::No => SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
    };
    retry_on_intr(|| rustix::net::send(socket, packet, flags)).map(drop)
}

/// A packet too long for `buffer` comes back empty, which no decoder accepts.
pub fn receive<'a>(socket: &impl AsFd, buffer: &'a mut [u8], wait: Wait) -> Received<'a> {
    let flags = match wait {
        Wait::Yes => RecvFlags::TRUNC,
        Wait::No => RecvFlags::TRUNC | RecvFlags::DONTWAIT,
    };
    match past_reset(|| rustix::net::recv(socket, &mut *buffer, flags)) {
        Err(Errno::AGAIN) => Received::Nothing,
        Ok((_, 0)) | Err(_) => Received::Closed,
        Ok((_, len)) => Received::Packet(buffer.get(..len).unwrap_or_default()),
    }
}

/// Never waits for the receiver. While the user has more descriptors in flight than `ulimit -n`, as
/// when another job starts, it tries again for ten seconds.
pub fn send_fds(socket: &OwnedFd, fds: [BorrowedFd<'_>; 2]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    let mut send = || rustix::net::sendmsg(socket, &[IoSlice::new(b"F")], &mut control, flags);
    for _ in 0..1000 {
        match send() {
            Err(Errno::TOOMANYREFS) => std::thread::sleep(std::time::Duration::from_millis(10)),
            result => return result.map(drop),
        }
    }
    send().map(drop)
}

/// Waits for what [`send_fds`] sent; `None` if the peer closed the socket instead.
pub fn receive_fds(socket: &OwnedFd) -> Result<Option<[OwnedFd; 2]>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let message = past_reset(|| {
        let flags = RecvFlags::CMSG_CLOEXEC;
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)
    })?;
    if message.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE);
    }
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(fds) => fds.collect::<Vec<_>>().try_into().ok(),
        _ => None,
    }))
}

/// A peer that closes with unread packets causes one `ECONNRESET`, ahead of its own last packets.
fn past_reset<T>(mut receive: impl FnMut() -> Result<T>) -> Result<T> {
    match retry_on_intr(&mut receive) {
        Err(Errno::CONNRESET) => retry_on_intr(receive),
        result => result,
    }
}
