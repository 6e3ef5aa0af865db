//! Memfds and their mappings.
//!
//! S1. `base..base + size` stays mapped while the mapping lives.
//! S2. The file is sealed against shrinking before it is mapped, so no access faults past its end.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use rma_core::error::{Result, system};
use rma_core::memory::{Memory, Words};
use rma_fork::{CloseOnFork, Inherit, SharedMapping};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// It keeps its file open only if this process made it.
pub struct Segment(SharedMapping);

// SAFETY: a mapping never moves, and can be read and written by S1 and S2.
unsafe impl Memory for Segment {
    fn base(&self) -> NonNull<u8> {
        self.0.base()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        self.0.file()
    }
}

impl Segment {
    /// Makes `size` bytes of zeros, none of which has a page behind it yet. A child of `fork` gets a copy.
    pub fn create(name: &str, size: usize) -> Result<Self> {
        Self::create_as(name, size, Inherit::CopyFrom(0))
    }

    fn create_as(name: &str, size: usize, inherit: Inherit) -> Result<Self> {
        let sealed = || {
            // Past this limit `ftruncate` would raise SIGXFSZ.
            if getrlimit(Resource::Fsize).current.is_some_and(|limit| size as u64 > limit) {
                return Err(Errno::FBIG);
            }
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = CloseOnFork::open(|| rustix::fs::memfd_create(name, flags))?;
            rustix::fs::ftruncate(&file, size as u64)?;
            rustix::fs::fcntl_add_seals(
                &file,
                SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL,
            )?;
            Ok(file)
        };
        let file = sealed()
            .map_err(|error| system(format!("make {size} bytes of shared memory"), error))?;
        Self::wrap(SharedMapping::keeping(file, size, inherit), size)
    }

    fn wrap(mapping: io::Result<SharedMapping>, size: usize) -> Result<Self> {
        mapping
            .map(Self)
            .map_err(|error| system(format!("map {size} bytes of shared memory"), error))
    }

    /// Maps the whole of a file, which may have come from a peer. A child of `fork` finds zeros there.
    pub(crate) fn map(file: BorrowedFd<'_>) -> Result<Self> {
        let sealed_size = || {
            if !rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
                return Err(io::Error::other("it is not sealed"));
            }
            Ok(rustix::fs::fstat(file)?.st_size as usize)
        };
        let size = sealed_size().map_err(|error| system("use a peer's shared memory", error))?;
        Self::wrap(SharedMapping::new(file, size, Inherit::Zeros), size)
    }

    /// Maps it again. The result holds no file descriptor. A child of `fork` finds zeros in its first
    /// `control` bytes, and a copy of the rest.
    pub fn remap(&self, control: usize) -> Result<Self> {
        let (file, size) = (self.file().expect("this process made the segment"), self.size());
        Self::wrap(SharedMapping::new(file, size, Inherit::CopyFrom(control)), size)
    }

    /// Puts pages behind `range`, so that a shortage is an error now rather than a signal later.
    pub fn back(&self, range: Range<usize>) -> Result<()> {
        // The kernel undoes a call that a signal interrupts, so a long one might never end.
        const STEP: usize = 16 << 20;
        (range.clone().step_by(STEP))
            .try_for_each(|start| {
                self.fallocate(FallocateFlags::empty(), start..range.end.min(start + STEP))
            })
            .map_err(|error| system(format!("back {} bytes of shared memory", range.len()), error))
    }

    /// Gives the pages of `range` back to the system. It reads as zeros afterwards.
    ///
    /// # Safety
    ///
    /// No live reference covers any of `range`.
    pub unsafe fn discard(&self, range: Range<usize>) -> io::Result<()> {
        assert!(range.start <= range.end && range.end <= self.size());
        let start = self.base().as_ptr().wrapping_add(range.start);
        // Through the C library, where libfabric and UCX listen so as to drop their cached registrations.
        // SAFETY: the range is within the mapping (S1), and no reference covers it.
        match unsafe { libc::madvise(start.cast(), range.len(), libc::MADV_REMOVE) } {
            // QEMU's user mode reports success and does nothing, which would leave old bytes for zeros.
            0 => Ok(self.fallocate(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, range)?),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn fallocate(&self, flags: FallocateFlags, range: Range<usize>) -> rustix::io::Result<()> {
        let file = self.file().ok_or(Errno::BADF)?;
        rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(file, flags, range.start as u64, range.len() as u64)
        })
    }
}

/// A segment that is nothing but atomic words. A child of `fork` finds them all zero.
#[derive(Clone)]
pub struct SharedWords {
    segment: Arc<Segment>,
    words: Words,
}

impl SharedWords {
    /// Makes `size` bytes of words, and backs the first `backed` of those bytes.
    pub fn create(name: &str, size: usize, backed: usize) -> Result<Self> {
        let segment = Segment::create_as(name, size, Inherit::Zeros)?;
        segment.back(0..backed)?;
        Ok(Self::wrap(segment))
    }

    /// Maps words that a peer made, which must be `size` bytes.
    pub(crate) fn map(file: BorrowedFd<'_>, size: usize) -> Result<Self> {
        let segment = Segment::map(file)?;
        if segment.size() != size {
            return Err(system(
                "use a peer's shared memory",
                io::Error::other("it has the wrong size"),
            ));
        }
        Ok(Self::wrap(segment))
    }

    fn wrap(segment: Segment) -> Self {
        let segment = Arc::new(segment);
        // SAFETY: the mapping is new, and this type lets it out only as `Words`.
        Self { words: unsafe { Words::new(segment.clone()) }, segment }
    }

    pub fn words(&self) -> Words {
        self.words.clone()
    }

    pub fn back(&self, range: Range<usize>) -> Result<()> {
        self.segment.back(range)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_file_that_could_shrink_is_not_mapped() {
        let file = rustix::fs::memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&file, 4096).unwrap();
        assert!(Segment::map(file.as_fd()).err().unwrap().to_string().contains("not sealed"));
    }

    #[test]
    fn words_of_another_size_are_refused() {
        let words = SharedWords::create("words", 4096, 4096).unwrap().words();
        assert!(SharedWords::map(words.file().unwrap(), 8192).is_err());
        assert!(SharedWords::map(words.file().unwrap(), 4096).is_ok());
    }
}
