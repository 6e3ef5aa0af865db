//! Memory for the tests of transfers.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};

use rma_core::Rank;
use rma_core::memory::{Extent, Memory};
use rma_core::transport::{Direction, Locator, Post, Rdma, Transfer};

const PAGE: usize = 4096;

#[repr(align(4096))]
struct Page(#[expect(dead_code)] [AtomicU8; PAGE]);

struct Pages(Vec<Page>);

// SAFETY: the vector never changes, its pages are aligned, and their bytes are atomics.
unsafe impl Memory for Pages {
    fn base(&self) -> NonNull<u8> {
        NonNull::from(&self.0[..]).cast()
    }

    fn size(&self) -> usize {
        self.0.len() * PAGE
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

fn with_new<T>(len: usize, visit: impl FnOnce(Extent<'_>) -> T) -> T {
    static SEGMENTS: AtomicU32 = AtomicU32::new(0);
    let pages = (0..len.div_ceil(PAGE)).map(|_| Page([const { AtomicU8::new(0) }; PAGE]));
    let memory: Arc<dyn Memory> = Arc::new(Pages(pages.collect()));
    visit(Extent::of_segment(&memory, SEGMENTS.fetch_add(1, Relaxed), 0, len))
}

/// Lets `peer` read `len` new bytes.
pub(crate) fn expose(rdma: &mut dyn Rdma, peer: Rank, len: usize) -> Locator {
    with_new(len, |extent| rdma.register(peer, extent, false)).unwrap()
}

/// Starts a read into `len` new bytes.
pub(crate) fn read(rdma: &mut dyn Rdma, peer: Rank, remote: Locator, len: usize) -> Post {
    with_new(len, |local| {
        // SAFETY: only the transport has these bytes.
        unsafe {
            rdma.transfer(peer, Transfer { id: 0, direction: Direction::Read, local, remote })
        }
    })
    .unwrap()
}
