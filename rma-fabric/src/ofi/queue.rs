//! The completion queue, and sleeping on it.

use std::ffi::{CStr, c_int};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use rma_fabric_sys::*;

use super::domain::Domain;
use super::{Code, Kind, Object, check};

const WANTED_SIZE: usize = 4096;
const BATCH: usize = 16;

pub(super) struct Queue {
    pub(super) queue: Object<fid_cq>,
    /// How many operations may be unfinished or unread.
    pub(super) size: usize,
    wait_fd: Option<c_int>,
    batch: [fi_cq_msg_entry; BATCH],
    unread: std::ops::Range<usize>,
}

// SAFETY: the contexts in `batch` are only compared, never followed.
unsafe impl Send for Queue {}

pub(super) struct Entry {
    /// The address of the operation's context. A failure may come with none, or with the provider's own.
    pub(super) context: usize,
    /// The length of a message that was received, or what went wrong.
    pub(super) outcome: Result<usize, Box<str>>,
}

impl Queue {
    /// Opens a queue with a wait fd if `may_sleep`, and the provider is known to have one that works. That of psm3, for one, misses traffic.
    pub(super) fn open(domain: &Domain, may_sleep: bool) -> Result<Self, Code> {
        let with_fd = || {
            let mut this = Self::open_with(domain, FI_WAIT_FD).ok()?;
            let mut fd: c_int = -1;
            // SAFETY: for this kind of wait object the command writes one int.
            unsafe { this.queue.control(FI_GETWAIT, (&raw mut fd).cast()) }.ok()?;
            this.wait_fd = Some(fd);
            (fd >= 0).then_some(this)
        };
        let may_sleep = may_sleep && domain.terms.kind != Kind::Other;
        may_sleep.then(with_fd).flatten().map_or_else(|| Self::open_with(domain, FI_WAIT_NONE), Ok)
    }

    fn open_with(domain: &Domain, wait_obj: fi_wait_obj) -> Result<Self, Code> {
        let mut attr = fi_cq_attr {
            size: WANTED_SIZE,
            format: FI_CQ_FORMAT_MSG,
            wait_obj,
            ..Default::default()
        };
        let at = domain.as_ptr();
        // SAFETY: this is `fi_cq_open` on an open domain.
        let queue = unsafe {
            Object::open(|out| call!((*at).ops, cq_open(at, &mut attr, out, null_mut())))
        }?;
        let size = attr.size.min(WANTED_SIZE);
        Ok(Self { queue, size, wait_fd: None, batch: Default::default(), unread: 0..0 })
    }

    pub(super) fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the provider keeps it open for as long as the queue is.
        self.wait_fd.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    /// Whether there is nothing to read, and the wait fd, if any, will tell when there is.
    pub(super) fn may_sleep(&mut self, domain: &Domain) -> bool {
        let (fabric, mut queue) = (domain.fabric(), self.queue.fid());
        // SAFETY: this is `fi_trywait` on one open queue of that fabric.
        let mut try_wait = || unsafe { call!((*fabric).ops, trywait(fabric, &mut queue, 1)) };
        self.unread.is_empty() && (self.wait_fd.is_none() || try_wait() == 0)
    }

    /// Takes the next entry. Reading is also what drives the provider.
    #[inline]
    pub(super) fn next(&mut self, library: &Library) -> Result<Option<Entry>, Code> {
        if self.unread.is_empty() {
            let at = self.queue.as_ptr();
            // SAFETY: the queue is open, and the batch has room for that many of its format.
            match check(unsafe {
                call!((*at).ops, read(at, self.batch.as_mut_ptr().cast(), BATCH))
            }) {
                Ok(count) => self.unread = 0..count,
                Err(Code(FI_EAGAIN)) => {}
                Err(Code(FI_EAVAIL)) => return self.next_failure(library),
                Err(code) => return Err(code),
            }
        }
        let entry = self.unread.next().map(|index| self.batch[index]);
        Ok(entry.map(|entry| Entry { context: entry.op_context.addr(), outcome: Ok(entry.len) }))
    }

    #[cold]
    fn next_failure(&mut self, library: &Library) -> Result<Option<Entry>, Code> {
        // Later versions have a longer entry, and some write all of it.
        let mut room = [fi_cq_err_entry::default(); 4];
        let at = self.queue.as_ptr();
        // SAFETY: the queue is open. With no buffer for details, the provider lends its own.
        match check(unsafe { call!((*at).ops, readerr(at, room.as_mut_ptr(), 0)) }) {
            Ok(0) | Err(Code(FI_EAGAIN)) => return Ok(None),
            outcome => outcome?,
        };
        let [failure, ..] = room;
        let mut why = library.describe(failure.err);
        let mut text = [0u8; 256];
        // SAFETY: the details are valid until the next read. The result is null or terminated, and
        // the last byte of `text` is kept from the provider.
        let detail = unsafe {
            let describe = (*(*at).ops).strerror.filter(|_| failure.prov_errno != 0);
            let (code, room) = (failure.prov_errno, text.as_mut_ptr().cast());
            let detail = describe.map(|describe| describe(at, code, failure.err_data, room, 255));
            detail.filter(|text| !text.is_null()).map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        if let Some(detail) = detail.filter(|detail| *detail != why) {
            why = format!("{why} ({detail})");
        }
        Ok(Some(Entry { context: failure.op_context.addr(), outcome: Err(why.into()) }))
    }
}
