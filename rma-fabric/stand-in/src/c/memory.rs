//! The caller's memory, as the model may use it.

use std::ffi::c_void;
use std::ptr;

#[derive(Clone, Copy)]
pub struct Memory {
    start: usize,
    len: usize,
}

impl Memory {
    /// # Safety
    ///
    /// The range is lent as C2 says.
    pub(super) unsafe fn lent(start: *const c_void, len: usize) -> Self {
        Self { start: start.expose_provenance(), len }
    }

    pub fn start(self) -> usize {
        self.start
    }

    pub fn len(self) -> usize {
        self.len
    }

    fn pointer(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start)
    }

    pub fn part(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Self { start: self.start + offset, len })
    }

    pub fn covers(self, other: Self) -> bool {
        let offset = other.start.checked_sub(self.start);
        other.len == 0 || offset.is_some_and(|offset| self.part(offset, other.len).is_some())
    }

    pub fn is_mapped(self) -> bool {
        // SAFETY: neither call touches memory, and `msync` fails on a range that has a hole.
        unsafe {
            let slack = self.start % libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let page = self.pointer().wrapping_sub(slack);
            libc::msync(page.cast(), self.len.saturating_add(slack), libc::MS_ASYNC) == 0
        }
    }

    pub fn load(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        // SAFETY: the source is live by C2, and the vector is as long.
        unsafe { ptr::copy(self.pointer(), bytes.as_mut_ptr(), self.len) };
        bytes
    }

    pub fn store(self, bytes: &[u8]) {
        assert!(bytes.len() <= self.len);
        // SAFETY: the destination is live by C2, and long enough.
        unsafe { ptr::copy(bytes.as_ptr(), self.pointer(), bytes.len()) };
    }

    pub fn copy_to(self, other: Self) {
        assert!(self.len <= other.len);
        // SAFETY: both are live by C2, and the destination is long enough.
        unsafe { ptr::copy(self.pointer(), other.pointer(), self.len) };
    }
}
