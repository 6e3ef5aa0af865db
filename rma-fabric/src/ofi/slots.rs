//! A context and a message buffer for each operation that the provider has.
//!
//! T1. A slot never moves, and is freed only after the domain is closed (F4).
//! T2. From its post to its completion a slot is the provider's, and we make no reference to it.

use std::alloc::{Layout, alloc_zeroed, dealloc, handle_alloc_error};
use std::ffi::c_void;
use std::ptr::NonNull;

use rma_fabric_sys::fi_context2;

use super::MAX_MESSAGE;

/// Slots are made this many at a time, as they are needed.
pub(super) const PER_BLOCK: usize = 32;
const CONTEXT: usize = size_of::<fi_context2>();
const STRIDE: usize = CONTEXT + MAX_MESSAGE.next_multiple_of(64);
const LAYOUT: Layout = match Layout::from_size_align(PER_BLOCK * STRIDE, 4096) {
    Ok(layout) => layout,
    Err(_) => panic!("the alignment is a power of two"),
};

#[derive(Default)]
pub(super) struct Slots(Vec<NonNull<u8>>);

// SAFETY: it owns plain memory.
unsafe impl Send for Slots {}

impl Slots {
    /// The bytes of block number `block`, which is made if it is the next.
    pub(super) fn block(&mut self, block: usize) -> (*mut u8, usize) {
        if block == self.0.len() {
            // SAFETY: the size is not zero.
            let start = NonNull::new(unsafe { alloc_zeroed(LAYOUT) });
            self.0.push(start.unwrap_or_else(|| handle_alloc_error(LAYOUT)));
        }
        (self.0[block].as_ptr(), LAYOUT.size())
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.len() * LAYOUT.size()
    }

    pub(super) fn context(&self, slot: usize) -> *mut c_void {
        self.0[slot / PER_BLOCK].as_ptr().wrapping_add(slot % PER_BLOCK * STRIDE).cast()
    }

    /// It has room for [`MAX_MESSAGE`] bytes, all initialised.
    pub(super) fn buffer(&self, slot: usize) -> *mut u8 {
        self.context(slot).cast::<u8>().wrapping_add(CONTEXT)
    }

    /// The slot whose context is at `address`.
    pub(super) fn find(&self, address: usize) -> Option<usize> {
        self.0.iter().enumerate().find_map(|(block, start)| {
            let offset = address.wrapping_sub(start.addr().get());
            (offset < LAYOUT.size() && offset.is_multiple_of(STRIDE))
                .then(|| block * PER_BLOCK + offset / STRIDE)
        })
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        for block in &self.0 {
            // SAFETY: it was allocated with this layout, and the provider is done with it (T1).
            unsafe { dealloc(block.as_ptr(), LAYOUT) };
        }
    }
}
