//! The simulated NIC's copy.
#![allow(unsafe_code)]

use std::sync::Arc;

use rma_core::memory::{Extent, Memory};
use rma_core::racy;

/// A place in a segment, which it keeps mapped.
#[derive(Clone)]
pub(crate) struct Place {
    memory: Arc<dyn Memory>,
    offset: usize,
}

impl Place {
    pub(crate) fn start_of(extent: Extent<'_>) -> Self {
        Self { memory: extent.memory.clone(), offset: extent.offset }
    }

    pub(crate) fn plus(&self, bytes: usize) -> Self {
        Self { memory: self.memory.clone(), offset: self.offset + bytes }
    }

    pub(crate) fn memory(&self) -> Arc<dyn Memory> {
        self.memory.clone()
    }

    fn pointer(&self, len: usize) -> *mut u8 {
        assert!(self.offset + len <= self.memory.size());
        self.memory.base().as_ptr().wrapping_add(self.offset)
    }
}

/// Part of a transfer, which lands at a time of its own.
pub(crate) struct Piece {
    pub(crate) from: Place,
    pub(crate) to: Place,
    pub(crate) len: usize,
}

impl Piece {
    pub(crate) fn land(&self) {
        // SAFETY: both ranges are mapped and in bounds. Pieces come only from `Transport::transfer`,
        // whose caller lends the local end until completion or until the transport is dropped, which
        // cancels them. The other end was registered, and its owner retires it, or reuses it
        // only after a drain.
        unsafe { racy::copy(self.from.pointer(self.len), self.to.pointer(self.len), self.len) }
    }
}
