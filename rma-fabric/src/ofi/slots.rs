//! A context and a message buffer for each operation that the provider has.
//!
//! T1. A slot never moves, and is freed only with its `Domain` (F4).
//! T2. From its post to its completion a slot is the provider's, and we make no reference to it.

use std::ffi::c_void;
use std::ptr::null_mut;

use rma_fabric_sys::{FI_ENOMEM, fi_context2};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::{Code, SKEW};

/// Slots are made this many at a time, as they are needed.
pub(super) const PER_BLOCK: usize = 32;
const CONTEXT: usize = size_of::<fi_context2>();

/// Each block is a mapping, so that only the pages that messages have reached take memory. Its first
/// slot, which is the most used, starts at [`SKEW`].
#[derive(Default)]
pub(super) struct Slots {
    blocks: Vec<*mut u8>,
    /// The address of each block's first slot and the block's number, in order of address.
    by_address: Vec<(usize, usize)>,
    room: usize,
}

// SAFETY: it owns plain memory.
unsafe impl Send for Slots {}

impl Slots {
    pub(super) fn new(room: usize) -> Self {
        Self { blocks: Vec::new(), by_address: Vec::new(), room }
    }

    /// The longest message that a slot holds.
    pub(super) fn room(&self) -> usize {
        self.room
    }

    fn stride(&self) -> usize {
        CONTEXT + self.room.next_multiple_of(64)
    }

    fn block_len(&self) -> usize {
        SKEW + PER_BLOCK * self.stride()
    }

    /// The bytes of block number `block`, which is made if it is the next.
    pub(super) fn block(&mut self, block: usize) -> Result<(*mut u8, usize), Code> {
        let len = self.block_len();
        if block == self.blocks.len() {
            let rights = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: the mapping is new, and the advice changes none of its bytes.
            let start = unsafe {
                mmap_anonymous(null_mut(), len, rights, MapFlags::PRIVATE)
                    .inspect(|&start| _ = libc::madvise(start, len, libc::MADV_NOHUGEPAGE))
            };
            let start = start.map_err(|_| Code(FI_ENOMEM))?;
            self.blocks.push(start.cast());
            let entry = (start.addr() + SKEW, block);
            self.by_address.insert(self.by_address.partition_point(|&other| other < entry), entry);
        }
        Ok((self.blocks[block], len))
    }

    pub(super) fn bytes(&self) -> usize {
        self.blocks.len() * self.block_len()
    }

    pub(super) fn context(&self, slot: usize) -> *mut c_void {
        self.blocks[slot / PER_BLOCK].wrapping_add(SKEW + slot % PER_BLOCK * self.stride()).cast()
    }

    /// It has [`room`](Self::room) bytes, all initialised.
    pub(super) fn buffer(&self, slot: usize) -> *mut u8 {
        self.context(slot).cast::<u8>().wrapping_add(CONTEXT)
    }

    /// The slot whose context is at `address`.
    pub(super) fn find(&self, address: usize) -> Option<usize> {
        let after = self.by_address.partition_point(|&(first, _)| first <= address);
        let &(first, block) = self.by_address[..after].last()?;
        let offset = address - first;
        (offset < PER_BLOCK * self.stride() && offset.is_multiple_of(self.stride()))
            .then(|| block * PER_BLOCK + offset / self.stride())
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        for block in &self.blocks {
            // Through the C library, where registration caches listen.
            // SAFETY: it was mapped with this length, and the provider is done with it (T1).
            unsafe { libc::munmap(block.cast(), self.block_len()) };
        }
    }
}
