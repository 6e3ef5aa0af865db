//! Shared mappings through which a child of `fork` cannot write.
//!
//! V1. `base..base + len` is mapped for as long as the `SharedMapping` lives, in a child too.
//! V2. It is in the registry for just that long in the process that made it. Mapping and unmapping
//!     happen under the registry's lock, which a fork holds.
//! V3. A child replaces each mapping in the registry before any of the program's code runs there.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr::{NonNull, null_mut, with_exposed_provenance_mut};

use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use crate::CloseOnFork;
use crate::handlers::registry;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const IN_PLACE: MapFlags = MapFlags::PRIVATE.union(MapFlags::FIXED).union(MapFlags::NORESERVE);

/// What a child finds in place of a mapping.
#[derive(Clone, Copy)]
pub enum Inherit {
    Zeros,
    /// The file, copied on write. A page that the child has not written shows what others write later.
    CopyOnWrite,
    /// Zeros up to this offset, and from there on the file, which it must not write.
    ReadOnlyFrom(usize),
}

pub(crate) struct Entry {
    len: usize,
    inherit: Inherit,
    /// Open for as long as the mapping, if the mapping keeps it.
    file: Option<RawFd>,
}

/// The start of a file, mapped to be read and written.
///
/// It is mapped and unmapped through the C library, where the registration caches of libfabric and UCX listen.
pub struct SharedMapping {
    base: NonNull<u8>,
    len: usize,
    file: Option<CloseOnFork>,
}

// SAFETY: a mapping belongs to the process, and this type never dereferences it.
unsafe impl Send for SharedMapping {}
// SAFETY: as above.
unsafe impl Sync for SharedMapping {}

impl SharedMapping {
    /// Maps `file` and keeps it open.
    pub fn keeping(file: CloseOnFork, len: usize, inherit: Inherit) -> io::Result<Self> {
        let entry = Entry { len, inherit, file: Some(file.as_raw_fd()) };
        Ok(Self { base: map(file.as_fd(), entry)?, len, file: Some(file) })
    }

    /// Without the file there is nothing to copy on write, and a child gets zeros for that.
    pub fn new(file: BorrowedFd<'_>, len: usize, inherit: Inherit) -> io::Result<Self> {
        Ok(Self { base: map(file, Entry { len, inherit, file: None })?, len, file: None })
    }

    #[inline]
    pub fn base(&self) -> NonNull<u8> {
        self.base
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }
}

fn map(file: BorrowedFd<'_>, entry: Entry) -> io::Result<NonNull<u8>> {
    let (mut registry, access) = (registry(), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the kernel picks the address, so no existing mapping is touched.
    let base =
        unsafe { libc::mmap(null_mut(), entry.len, access, libc::MAP_SHARED, file.as_raw_fd(), 0) };
    if base == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    registry.mappings.insert(base.expose_provenance(), entry);
    Ok(NonNull::new(base.cast()).expect("mmap does not pick address zero"))
}

impl Drop for SharedMapping {
    fn drop(&mut self) {
        let mut registry = registry();
        registry.mappings.remove(&self.base.addr().get());
        // SAFETY: this is the mapping of V1, and whoever points into it holds this value.
        unsafe { libc::munmap(self.base.as_ptr().cast(), self.len) };
    }
}

/// These calls go past the C library, whose listeners take locks that another thread may have held.
///
/// # Safety
///
/// `mappings` is the registry's, this is the child's handler, and no descriptor has been closed yet.
pub(crate) unsafe fn make_all_private(mappings: &BTreeMap<usize, Entry>) {
    for (&address, entry) in mappings {
        let base = with_exposed_provenance_mut(address);
        // SAFETY: the mapping is ours (V2), and nothing has used it in this process (V3).
        unsafe {
            // Memory that is private and writable counts against `ulimit -d` and strict overcommit.
            // If there is no room for it, a child that writes gets SIGSEGV.
            if entry.replace(base, READ_WRITE).is_err() {
                let _ = entry.replace(base, ProtFlags::READ);
                let _ = mm::mprotect(base, entry.len, MprotectFlags::READ);
            }
        }
    }
}

impl Entry {
    /// # Safety
    ///
    /// As for [`make_all_private`], and `base` is where this entry's mapping starts.
    unsafe fn replace(&self, base: *mut c_void, access: ProtFlags) -> rustix::io::Result<()> {
        // SAFETY: each call stays within the mapping, which stays mapped (V1). The file is still open.
        unsafe {
            match (self.inherit, self.file) {
                (Inherit::CopyOnWrite, Some(file)) => {
                    mm::mmap(base, self.len, access, IN_PLACE, BorrowedFd::borrow_raw(file), 0)
                        .map(drop)
                }
                (Inherit::ReadOnlyFrom(offset), _) if offset < self.len => {
                    mm::mprotect(base, self.len, MprotectFlags::READ)?;
                    zero_start(base, offset)
                }
                _ => mm::mmap_anonymous(base, self.len, access, IN_PLACE).map(drop),
            }
        }
    }
}

/// Makes the first `len` bytes private zeros. What else is in their last page is copied.
///
/// # Safety
///
/// Those pages are mapped and readable, and may be replaced.
unsafe fn zero_start(base: *mut c_void, len: usize) -> rustix::io::Result<()> {
    let pages = len.next_multiple_of(rustix::param::page_size());
    // SAFETY: both sides of the copy lie within `pages`, of the old mapping and of the new.
    unsafe {
        let new = mm::mmap_anonymous(null_mut(), pages, READ_WRITE, MapFlags::PRIVATE)?;
        new.byte_add(len).cast::<u8>().copy_from(base.byte_add(len).cast(), pages - len);
        mm::mremap_fixed(new, pages, pages, MremapFlags::MAYMOVE, base).map(drop)
    }
}
