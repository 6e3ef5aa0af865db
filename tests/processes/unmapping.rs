//! Memory goes back through the C library, where the registration caches of libfabric and UCX listen.
//!
//! This file listens there too, by defining the library's functions for the whole test program.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use libc::{c_int, c_void};
use rma_async::World;

use crate::support::processes::alone_async;
use crate::support::{MIB, other, pair, procfs, settles_at};

/// The ranges of the latest calls. It takes no lock and allocates nothing, as the calls must not.
struct Log([[AtomicUsize; 2]; 4096], AtomicUsize);

impl Log {
    const fn new() -> Self {
        Self([const { [AtomicUsize::new(0), AtomicUsize::new(0)] }; _], AtomicUsize::new(0))
    }

    fn add(&self, start: *mut c_void, len: usize) {
        let [from, to] = &self.0[self.1.fetch_add(1, SeqCst) % self.0.len()];
        from.store(start.addr(), SeqCst);
        to.store(start.addr() + len, SeqCst);
    }

    fn covers(&self, range: &Range<usize>) -> bool {
        self.0
            .iter()
            .any(|[from, to]| from.load(SeqCst) <= range.start && range.end <= to.load(SeqCst))
    }

    fn clear(&self) {
        self.0.iter().for_each(|[_, to]| to.store(0, SeqCst));
    }
}

static UNMAPPED: Log = Log::new();
static DISCARDED: Log = Log::new();

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(start: *mut c_void, len: usize) -> c_int {
    UNMAPPED.add(start, len.next_multiple_of(rustix::param::page_size()));
    // SAFETY: this is the call that the caller has vouched for.
    unsafe { libc::syscall(libc::SYS_munmap, start, len) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int {
    if advice == libc::MADV_REMOVE {
        DISCARDED.add(start, len);
    }
    // SAFETY: this is the call that the caller has vouched for.
    unsafe { libc::syscall(libc::SYS_madvise, start, len, advice) as c_int }
}

fn range_of(mapping: &str) -> Range<usize> {
    let mut ends = mapping.split([' ', '-']).map(|end| usize::from_str_radix(end, 16).unwrap());
    ends.next().unwrap()..ends.next().unwrap()
}

#[test]
fn a_registration_cache_sees_every_unmapping_and_every_discard() {
    alone_async(async {
        let worlds = pair(World::builder());
        let theirs = other(&worlds[0]).alloc::<u8>(MIB).await?;
        let reader = other(&worlds[0]).pipe_reader::<u8>("pipe", 4096)?;
        let writer = other(&worlds[1]).pipe_writer::<u8>("pipe").await?;
        let large = worlds[0].buf::<u8>(160 * MIB)?;
        let pages = large.as_ptr().addr()..large.as_ptr().addr() + large.len();
        drop(large);
        assert!(DISCARDED.covers(&pages));

        UNMAPPED.clear();
        let mappings = procfs::shared_mappings();
        assert!(mappings.iter().any(|mapping| mapping.contains("rma-heap")));
        drop((theirs, reader, writer, worlds));
        settles_at(Vec::new(), procfs::shared_mappings);
        for mapping in mappings {
            assert!(UNMAPPED.covers(&range_of(&mapping)), "{mapping}");
        }
        Ok(())
    });
}
