//! The one buffer that all links receive into, so that an idle link holds none.

use std::ops::Range;

use rma_core::stream::{HEAD, Head};
use rma_core::transport::MAX_FRAME;
use zerocopy::FromBytes;

use crate::tls;

/// How far a read goes past the frame that it completes. If a chunk starts there, this much of it is copied.
const READ_AHEAD: usize = 16 << 10;

pub(crate) struct Inbox {
    bytes: Box<[u8]>,
    unread: Range<usize>,
}

impl Default for Inbox {
    fn default() -> Self {
        Self { bytes: vec![0; HEAD + MAX_FRAME + tls::ROOM].into(), unread: 0..0 }
    }
}

impl Inbox {
    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub(crate) fn unread(&self) -> &[u8] {
        &self.bytes[self.unread.clone()]
    }

    /// All but the last `left` of the unread bytes have been handled.
    #[inline]
    pub(crate) fn keep_last(&mut self, left: usize) {
        self.unread.start = self.unread.end - left;
    }

    /// Swaps the unread bytes for those of another link.
    pub(crate) fn exchange(&mut self, other: Vec<u8>) -> Vec<u8> {
        let unread = self.unread().to_vec();
        self.bytes[..other.len()].copy_from_slice(&other);
        self.unread = 0..other.len();
        unread
    }

    /// How many bytes to read from a plain socket, outside a chunk.
    #[inline]
    pub(crate) fn wanted(&self) -> usize {
        let frame = Head::read_from_prefix(self.unread());
        READ_AHEAD + frame.map_or(0, |(head, payload)| head.len.saturating_sub(payload.len()))
    }

    /// The room behind the unread bytes, which are at most the start of one frame. It has [`tls::ROOM`] or more.
    #[inline]
    pub(crate) fn room(&mut self) -> &mut [u8] {
        if self.unread.start > 0 {
            self.bytes.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        &mut self.bytes[self.unread.end..]
    }

    /// The first `len` bytes of the room have been filled.
    #[inline]
    pub(crate) fn extend(&mut self, len: usize) {
        self.unread.end += len;
    }
}
