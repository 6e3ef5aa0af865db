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
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr::{NonNull, null_mut, with_exposed_provenance_mut};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use crate::CloseOnFork;
use crate::handlers::registry;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);
const IN_PLACE: MapFlags = PRIVATE.union(MapFlags::FIXED);

/// What a child finds in place of a mapping.
#[derive(Clone, Copy)]
pub enum Inherit {
    Zeros,
    /// Zeros up to this offset, and from there on a copy that is taken just before the fork.
    CopyFrom(usize),
}

pub(crate) struct Entry {
    len: usize,
    inherit: Inherit,
    /// Open for as long as the mapping, if the mapping keeps it.
    file: Option<RawFd>,
    /// During a fork, the address of the private memory that the child gets instead.
    copy: Option<usize>,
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
        let entry = Entry { len, inherit, file: Some(file.as_raw_fd()), copy: None };
        Ok(Self { base: map(file.as_fd(), entry)?, len, file: Some(file) })
    }

    /// Maps `file`, which may then be closed.
    pub fn new(file: BorrowedFd<'_>, len: usize, inherit: Inherit) -> io::Result<Self> {
        Ok(Self {
            base: map(file, Entry { len, inherit, file: None, copy: None })?,
            len,
            file: None,
        })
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

/// Copies what a child inherits. The kernel cannot copy shared memory on write.
///
/// # Safety
///
/// `mappings` is the registry's, and its lock is held until [`drop_copies`] or [`make_all_private`].
pub(crate) unsafe fn take_copies(mappings: &mut BTreeMap<usize, Entry>) {
    for (&address, entry) in mappings {
        let Inherit::CopyFrom(start) = entry.inherit else { continue };
        // SAFETY: the kernel picks the address, so no existing mapping is touched.
        let Ok(copy) = (unsafe { mm::mmap_anonymous(null_mut(), entry.len, READ_WRITE, PRIVATE) })
        else {
            continue;
        };
        entry.copy = Some(copy.expose_provenance());
        let (base, mut at) = (with_exposed_provenance_mut::<c_void>(address), start);
        while let Some(range) = entry.next_data(at) {
            // SAFETY: the range lies within both mappings (V1, V2). Bytes that others write meanwhile
            // may be torn, as in any racing read, and are plain data.
            unsafe {
                libc::memcpy(copy.byte_add(range.start), base.byte_add(range.start), range.len())
            };
            at = range.end;
        }
    }
}

/// Frees the parent's side of the copies.
pub(crate) fn drop_copies(mappings: &mut BTreeMap<usize, Entry>) {
    for entry in mappings.values_mut() {
        if let Some(copy) = entry.copy.take() {
            // SAFETY: `take_copies` has mapped this, and nothing else points into it.
            unsafe { libc::munmap(with_exposed_provenance_mut(copy), entry.len) };
        }
    }
}

/// These calls go past the C library, whose listeners take locks that another thread may have held.
///
/// # Safety
///
/// `mappings` is the registry's, and this is the child's handler.
pub(crate) unsafe fn make_all_private(mappings: &BTreeMap<usize, Entry>) {
    for (&address, &Entry { len, inherit, copy, .. }) in mappings {
        let base = with_exposed_provenance_mut(address);
        // SAFETY: the mapping is ours (V2), nothing has used it in this process (V3), and each call stays within it.
        unsafe {
            let zeros = |access| mm::mmap_anonymous(base, len, access, IN_PLACE);
            // Private memory that is writable counts against `ulimit -d` and strict overcommit. If
            // there is no room, the child gets SIGSEGV when it writes, or reads what was not copied.
            let replaced = match (inherit, copy.map(with_exposed_provenance_mut)) {
                (Inherit::Zeros, _) => zeros(READ_WRITE).or_else(|_| zeros(ProtFlags::READ)),
                (_, Some(copy)) => mm::mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, base),
                (_, None) => Err(Errno::NOMEM),
            };
            if replaced.is_err() {
                let _ = mm::mprotect(base, len, MprotectFlags::empty());
            }
        }
    }
}

impl Entry {
    /// The next range from `start` on that may hold anything but zeros.
    fn next_data(&self, start: usize) -> Option<Range<usize>> {
        let Some(file) = self.file else { return (start < self.len).then_some(start..self.len) };
        // SAFETY: the mapping keeps the file open, and is in the registry (V2).
        let file = unsafe { BorrowedFd::borrow_raw(file) };
        let data = seek(file, SeekFrom::Data(start as u64)).ok()?;
        let hole =
            seek(file, SeekFrom::Hole(data)).map_or(self.len, |hole| self.len.min(hole as usize));
        // A page that another thread has just freed gives an empty range, which must still move on.
        Some(data as usize..hole.max(data as usize + 1)).filter(|range| range.end <= self.len)
    }
}
