//! What travels on a link's sockets: small packets that carry files.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rma_core::PROTOCOL_VERSION;
pub(crate) use rma_core::handshake::Refusal;
use rma_core::handshake::{Unreadable, check_start};
use rma_fork::CloseOnFork;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown,
};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const MAGIC: [u8; 8] = *b"rma-shm\0";
const MOST_FILES: usize = 3;

/// `value` is the sender's rank. It carries the sender's channel and eventfd, and within a job its control segment.
pub(crate) const HELLO: u32 = 1;
/// `value` is a [`Refusal`].
pub(crate) const REFUSED: u32 = 2;
/// `value` is the key of the heap segment that it carries.
pub(crate) const SEGMENT: u32 = 3;
/// As a hello, but with no files. It is the first packet of whoever dials.
pub(crate) const KNOCK: u32 = 4;
/// Answers a knock, and asks for the hello.
pub(crate) const READY: u32 = 5;

/// Every version keeps the first two fields where they are, so that a mismatch can be named.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Packet {
    magic: [u8; 8],
    pub(crate) version: u32,
    pub(crate) kind: u32,
    pub(crate) value: u64,
    pub(crate) secret: [u8; 32],
}

const _: () = assert!(std::mem::offset_of!(Packet, version) == 8 && size_of::<Packet>() == 56);

impl Packet {
    pub(crate) fn new(kind: u32, value: u64) -> Self {
        Self { magic: MAGIC, version: PROTOCOL_VERSION, kind, value, secret: [0; 32] }
    }
}

pub(crate) enum Received {
    Nothing,
    End,
    Packet(Packet, Vec<OwnedFd>),
    OtherVersion(u32),
    Bad(Refusal),
}

/// A socket that the transport's epoll set watches for as long as it lives.
pub(crate) struct Socket {
    fd: CloseOnFork,
    epoll: Arc<OwnedFd>,
}

impl Socket {
    pub(crate) fn new(fd: CloseOnFork, epoll: &Arc<OwnedFd>, token: u64) -> Result<Self> {
        epoll::add(epoll, &fd, EventData::new_u64(token), EventFlags::IN)?;
        Ok(Self { fd, epoll: epoll.clone() })
    }

    pub(crate) fn set_token(&self, token: u64) -> Result<()> {
        epoll::modify(&self.epoll, &self.fd, EventData::new_u64(token), EventFlags::IN)
    }

    pub(crate) fn is_same_user(&self) -> bool {
        crate::is_same_user(&self.fd)
    }

    pub(crate) fn send(&self, packet: &Packet, files: &[BorrowedFd<'_>]) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        rustix::net::sendmsg(&self.fd, &[IoSlice::new(packet.as_bytes())], &mut control, flags)
            .map(drop)
    }

    pub(crate) fn refuse(&self, refusal: Refusal) {
        rma_core::log!(warn, reason = refusal.reason(), "refused a connection");
        // Whoever has hung up already needs no answer.
        let _ = self.send(&Packet::new(REFUSED, refusal as u64), &[]);
    }

    pub(crate) fn receive(&self) -> Received {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut bytes = [0; size_of::<Packet>()];
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let message = loop {
            match rustix::net::recvmsg(
                &self.fd,
                &mut [IoSliceMut::new(&mut bytes)],
                &mut control,
                flags,
            ) {
                Ok(message) if message.bytes > 0 => break message,
                Err(Errno::AGAIN) => return Received::Nothing,
                // A reset is reported once, ahead of the packets that are still queued.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                Ok(_) => return Received::End,
                // Only the end of the socket may pass for the death of its process.
                Err(_) => return Received::Bad(Refusal::Limit),
            }
        };
        let mut files = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                files.extend(rights);
            }
        }
        let packet: Packet = zerocopy::transmute!(bytes);
        if let Err(unreadable) = check_start(&bytes, MAGIC) {
            match unreadable {
                Unreadable::Garbage => Received::Bad(Refusal::Garbage),
                Unreadable::Version(theirs) => Received::OtherVersion(theirs),
            }
        } else if message.bytes != bytes.len() || message.flags.contains(ReturnFlags::TRUNC) {
            Received::Bad(Refusal::Garbage)
        } else if message.flags.contains(ReturnFlags::CTRUNC) {
            Received::Bad(Refusal::Limit)
        } else {
            Received::Packet(packet, files)
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Socket {
    // A child of `posix_spawn` that has yet to `exec` holds a copy of the fd, so closing ours is not enough.
    fn drop(&mut self) {
        let _ = epoll::delete(&self.epoll, &self.fd);
        let _ = rustix::net::shutdown(&self.fd, Shutdown::Both);
    }
}
