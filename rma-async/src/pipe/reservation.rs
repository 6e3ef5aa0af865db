//! [`Reservation`].

use std::fmt;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use rma_core::error::Result;

use super::PipeWriter;
use crate::memory::Raw;

/// Room for the next message of a pipe, from [`PipeWriter::reserve`]. It derefs to the elements, which
/// at first are zeros or parts of earlier messages of the same pipe.
///
/// If it is dropped, nothing is sent.
#[must_use = "nothing is sent until it is committed"]
pub struct Reservation<'a, T> {
    pub(super) writer: &'a mut PipeWriter<T>,
    /// Its memory, if that is not in the ring.
    pub(super) aside: Option<Raw>,
    /// In bytes.
    pub(super) len: usize,
}

impl<T: Pod> Reservation<'_, T> {
    /// Keeps the first `len` elements, if there are more.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len.saturating_mul(size_of::<T>()));
    }

    /// Sends the elements as one message.
    ///
    /// # Errors
    ///
    /// As for [`PipeWriter::send`].
    #[inline]
    pub fn commit(self) -> Result<()> {
        self.writer.count(self.len);
        match self.aside {
            None => self.writer.send_draft(self.len),
            Some(aside) => self.writer.send_aside(aside, self.len),
        }
    }
}

impl<T: Pod> Deref for Reservation<'_, T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(match &self.aside {
            None => self.writer.draft(self.len),
            Some(aside) => &aside.bytes()[..self.len],
        })
    }
}

impl<T: Pod> DerefMut for Reservation<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(match &mut self.aside {
            None => self.writer.draft_mut(self.len),
            Some(aside) => &mut aside.bytes_mut()[..self.len],
        })
    }
}

impl<T: Pod> fmt::Debug for Reservation<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").field("len", &self.len()).finish_non_exhaustive()
    }
}
