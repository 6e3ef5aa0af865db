//! The least that a client of libfabric can be.
//!
//! T1. Every pointer comes from the library or from memory that is leaked, so none dangles.
#![allow(dead_code)]

use std::ffi::{CString, c_void};
use std::ptr::{null, null_mut};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use rma_fabric_sys::*;

pub const AGAIN: isize = -(FI_EAGAIN as isize);
pub const ANY_ACCESS: u32 =
    FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
pub const EVERY_MR_MODE: u32 =
    FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;

/// Calls through a table of an object.
macro_rules! call {
    ($object:expr, $($table:ident).+, $call:ident($($argument:expr),*)) => {{
        let object = $object;
        // SAFETY: T1.
        unsafe { (*(*object).$($table).+).$call.unwrap()(object.cast() $(, $argument)*) }
    }};
}

/// Ends the process unless it is dropped in time.
pub fn watchdog() -> Sender<()> {
    let (guard, dropped) = channel();
    std::thread::spawn(move || {
        if dropped.recv_timeout(Duration::from_secs(30)) == Err(RecvTimeoutError::Timeout) {
            std::process::exit(124);
        }
    });
    guard
}

pub fn library() -> &'static Library {
    Library::load(&rma_fabric_stand_in::path()).unwrap()
}

pub fn find(provider: &str, mode: u64, mr_mode: u32) -> Result<*mut fi_info, i32> {
    let (library, name, mut found) = (library(), CString::new(provider).unwrap(), null_mut());
    // SAFETY: T1.
    unsafe {
        let hints = (library.dupinfo)(null());
        ((*hints).caps, (*hints).mode) = ((FI_MSG | FI_RMA).into(), mode);
        (*(*hints).ep_attr).type_ = FI_EP_RDM;
        (*(*hints).domain_attr).mr_mode = mr_mode as i32;
        (*(*hints).fabric_attr).prov_name = libc::strdup(name.as_ptr());
        if provider.starts_with("tcp") {
            // These are real, and would otherwise listen where other hosts can reach them.
            (*(*hints).domain_attr).name = libc::strdup(c"lo".as_ptr());
        }
        let code = (library.getinfo)(library.version.api(), null(), null(), 0, hints, &mut found);
        let copy = (library.dupinfo)(found);
        (library.freeinfo)(hints);
        (library.freeinfo)(found);
        if code == 0 { Ok(copy) } else { Err(-code) }
    }
}

pub fn context() -> *mut c_void {
    Box::into_raw(Box::<fi_context2>::default()).cast()
}

pub fn close<T>(object: *mut T) -> i32 {
    call!(object.cast::<fid>(), ops, close())
}

#[derive(Clone, Copy)]
pub struct Region {
    pub mr: *mut fid_mr,
    pub bytes: iovec,
    pub descriptor: *mut c_void,
    pub remote: fi_rma_iov,
}

impl Region {
    pub fn is_all(&self, byte: u8) -> bool {
        // SAFETY: T1.
        let bytes =
            unsafe { std::slice::from_raw_parts(self.bytes.iov_base.cast(), self.remote.len) };
        bytes.iter().all(|&found: &u8| found == byte)
    }
}

pub struct Node {
    mr_mode: u32,
    fabric: *mut fid_fabric,
    pub domain: *mut fid_domain,
    av: *mut fid_av,
    cq: *mut fid_cq,
    pub ep: *mut fid_ep,
    pub wait_fd: Option<i32>,
}

// SAFETY: whether threads may share it is for the library to check.
unsafe impl Sync for Node {}

impl Node {
    pub fn open(provider: &str) -> Self {
        Self::open_with(provider, EVERY_MR_MODE)
    }

    pub fn open_with(provider: &str, mr_mode: u32) -> Self {
        let info = find(provider, FI_CONTEXT2, mr_mode).unwrap();
        let (mut fabric, mut domain, mut av, mut cq, mut ep) = Default::default();
        // SAFETY: T1.
        let mr_mode = unsafe {
            assert_eq!((library().fabric)((*info).fabric_attr, &mut fabric, null_mut()), 0);
            (*(*info).domain_attr).mr_mode as u32
        };
        assert_eq!(call!(fabric, ops, domain(info, &mut domain, null_mut())), 0);
        assert_eq!(call!(domain, ops, av_open(&mut fi_av_attr::default(), &mut av, null_mut())), 0);
        let wait_obj = [FI_WAIT_FD, FI_WAIT_NONE].into_iter().find(|&wait_obj| {
            let mut attr = fi_cq_attr { format: FI_CQ_FORMAT_MSG, wait_obj, ..Default::default() };
            call!(domain, ops, cq_open(&mut attr, &mut cq, null_mut())) == 0
        });
        let wait_fd = (wait_obj == Some(FI_WAIT_FD)).then(|| {
            let mut fd = -1;
            assert_eq!(call!(cq, fid.ops, control(FI_GETWAIT as i32, (&raw mut fd).cast())), 0);
            fd
        });
        assert_eq!(call!(domain, ops, endpoint(info, &mut ep, null_mut())), 0);
        assert_eq!(call!(ep, fid.ops, bind(av.cast(), 0)), 0);
        assert_eq!(call!(ep, fid.ops, bind(cq.cast(), (FI_TRANSMIT | FI_RECV).into())), 0);
        assert_eq!(call!(ep, fid.ops, control(FI_ENABLE as i32, null_mut())), 0);
        Self { mr_mode, fabric, domain, av, cq, ep, wait_fd }
    }

    /// The second is at address 0 of the first.
    pub fn pair(provider: &str) -> (Self, Self) {
        let (origin, target) = (Self::open(provider), Self::open(provider));
        let (mut name, mut len, mut index) = ([0u8; 256], 256, 0);
        assert_eq!(call!(target.ep, cm, getname(name.as_mut_ptr().cast(), &mut len)), 0);
        let inserted =
            call!(origin.av, ops, insert(name.as_ptr().cast(), 1, &mut index, 0, null_mut()));
        assert_eq!((inserted, index), (1, 0));
        (origin, target)
    }

    pub fn register(&self, byte: u8, len: usize, access: u32, key: u64) -> Result<Region, i32> {
        let (start, mut mr) = (vec![byte; len].leak().as_mut_ptr().cast::<c_void>(), null_mut());
        match call!(self.domain, mr, reg(start, len, access.into(), 0, key, 0, &mut mr, null_mut()))
        {
            0 => {}
            code => return Err(-code),
        }
        if self.mr_mode & FI_MR_ENDPOINT != 0 {
            assert_eq!(call!(mr, fid.ops, bind(self.ep.cast(), 0)), 0);
            assert_eq!(call!(mr, fid.ops, control(FI_ENABLE as i32, null_mut())), 0);
        }
        // SAFETY: T1.
        let fid_mr { mem_desc: descriptor, key, .. } = unsafe { *mr };
        let is_virtual = self.mr_mode & (FI_MR_VIRT_ADDR | FI_MR_BASIC) != 0;
        let remote = fi_rma_iov { addr: if is_virtual { start as u64 } else { 0 }, len, key };
        Ok(Region { mr, bytes: iovec { iov_base: start, iov_len: len }, descriptor, remote })
    }

    /// Filled with `byte`, which is the key it asks for too.
    pub fn region(&self, byte: u8) -> Region {
        self.register(byte, 8300, ANY_ACCESS, byte.into()).unwrap()
    }

    pub fn receive(&self, into: Region, context: *mut c_void) -> isize {
        let iovec { iov_base, iov_len } = into.bytes;
        call!(self.ep, msg, recv(iov_base, iov_len, into.descriptor, u64::MAX, context))
    }

    pub fn send(&self, mut from: Region) -> isize {
        let (msg_iov, desc, context) = (&raw const from.bytes, &raw mut from.descriptor, context());
        let message = fi_msg { msg_iov, desc, iov_count: 1, context, ..Default::default() };
        call!(self.ep, msg, sendmsg(&message, (FI_COMPLETION | FI_INJECT_COMPLETE).into()))
    }

    pub fn inject(&self, bytes: &[u8], peer: fi_addr_t) -> isize {
        call!(self.ep, msg, inject(bytes.as_ptr().cast(), bytes.len(), peer))
    }

    /// `verb` is `FI_READ` or `FI_WRITE`.
    pub fn rma(&self, verb: u32, mut local: Region, remote: fi_rma_iov) -> isize {
        let message = fi_msg_rma {
            msg_iov: &local.bytes,
            desc: &mut local.descriptor,
            iov_count: 1,
            rma_iov: &remote,
            rma_iov_count: 1,
            context: context(),
            ..Default::default()
        };
        match verb {
            FI_READ => call!(self.ep, rma, readmsg(&message, FI_COMPLETION.into())),
            _ => call!(
                self.ep,
                rma,
                writemsg(&message, (FI_COMPLETION | FI_DELIVERY_COMPLETE).into())
            ),
        }
    }

    /// Makes progress, and takes at most `count` completions, of 0 or 1.
    pub fn read(&self, count: usize) -> isize {
        let mut entry = fi_cq_msg_entry::default();
        call!(self.cq, ops, read((&raw mut entry).cast(), count))
    }

    /// Posts until the post is taken, and says whether it then succeeded.
    pub fn finish(&self, peer: &Self, post: impl Fn() -> isize) -> bool {
        while post() == AGAIN {
            self.read(0);
            peer.read(0);
        }
        loop {
            peer.read(0);
            match self.read(1) {
                AGAIN => {}
                1 => return true,
                _ => {
                    let mut room = [fi_cq_err_entry::default(); 2];
                    assert_eq!(call!(self.cq, ops, readerr(room.as_mut_ptr(), 0)), 1);
                    if !room[0].op_context.is_null() {
                        return false;
                    }
                }
            }
        }
    }

    pub fn may_sleep(&self) -> bool {
        call!(self.fabric, ops, trywait(&mut self.cq.cast(), 1)) == 0
    }

    pub fn is_woken(&self) -> bool {
        let mut fd = libc::pollfd { fd: self.wait_fd.unwrap(), events: libc::POLLIN, revents: 0 };
        // SAFETY: there is one entry.
        unsafe { libc::poll(&mut fd, 1, 0) == 1 }
    }

    pub fn close(self) -> [i32; 5] {
        [close(self.ep), close(self.cq), close(self.av), close(self.domain), close(self.fabric)]
    }
}
