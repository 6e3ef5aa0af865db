//! The calls that post operations and read their completions.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::LazyLock;

use rma_fabric_sys::*;

use super::exports::describe;
use super::objects::table;
use super::{Memory, call, id, status};
use crate::model::{Buffer, Remote, Request, Verb};
use crate::personality::{IOV_LIMIT, Personality};

table!(pub MSG: fi_ops_msg { recv, sendmsg, inject });
table!(pub RMA: fi_ops_rma { readmsg, writemsg });
table!(pub CQ: fi_ops_cq { read, readerr, strerror });

/// # Safety
///
/// The range is lent as C2 says.
unsafe fn buffer(start: *const c_void, len: usize, descriptor: *mut c_void) -> Buffer {
    require!(!start.is_null() || len == 0, "a null buffer");
    // SAFETY: the caller's promise.
    let memory = unsafe { Memory::lent(start, len) };
    Buffer { memory, descriptor: (!descriptor.is_null()).then(|| id(descriptor)) }
}

/// # Safety
///
/// `context` is that of a post, lent as C2 says.
unsafe fn scratch(context: *mut c_void, personality: &Personality) -> Memory {
    let len = if personality.mode & FI_CONTEXT2 != 0 { size_of::<fi_context2>() } else { 0 };
    // SAFETY: the caller's promise, and its hints agreed to this mode.
    unsafe { Memory::lent(context, len) }
}

unsafe extern "C" fn recv(
    endpoint: *mut fid_ep,
    start: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
    _source: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: C2.
    status(endpoint, |network, endpoint| unsafe {
        let context = scratch(context, network.personality(endpoint));
        network.receive(endpoint, buffer(start, len, descriptor), context)
    }) as isize
}

unsafe extern "C" fn inject(
    endpoint: *mut fid_ep,
    start: *const c_void,
    len: usize,
    peer: fi_addr_t,
) -> isize {
    // SAFETY: C2; it is copied before this returns.
    let buffer = unsafe { buffer(start, len, null_mut()) };
    let request =
        Request { verb: Verb::Send, buffer, peer, context: None, flags: FI_INJECT.into() };
    status(endpoint, |network, endpoint| network.transmit(endpoint, request)) as isize
}

/// # Safety
///
/// `message` is the caller's, by C1 and C2.
unsafe fn post(
    endpoint: *mut fid_ep,
    message: fi_msg,
    flags: u64,
    verb: impl FnOnce(usize) -> Verb,
) -> isize {
    let count = message.iov_count;
    require!(count <= IOV_LIMIT, "{count} buffers exceed iov_limit, {IOV_LIMIT}");
    // SAFETY: the caller's promise; `count` says whether the arrays have an element.
    status(endpoint, |network, endpoint| unsafe {
        let buffer = if count == 0 {
            buffer(null_mut(), 0, null_mut())
        } else {
            let iovec { iov_base, iov_len } = *message.msg_iov;
            buffer(iov_base, iov_len, message.desc.as_ref().copied().unwrap_or_default())
        };
        let context = Some(scratch(message.context, network.personality(endpoint)));
        let verb = verb(buffer.memory.len());
        network.transmit(endpoint, Request { verb, buffer, peer: message.addr, context, flags })
    }) as isize
}

/// # Safety
///
/// `message` is the caller's, by C1 and C2.
unsafe fn post_rma(
    endpoint: *mut fid_ep,
    message: fi_msg_rma,
    flags: u64,
    verb: fn(Remote) -> Verb,
) -> isize {
    let fi_msg_rma { msg_iov, desc, iov_count, addr, rma_iov, rma_iov_count, context, data } =
        message;
    require!(rma_iov_count == IOV_LIMIT, "{rma_iov_count} remote ranges, and rma_iov_limit is 1");
    // SAFETY: the caller's promise, and there is one remote range.
    unsafe {
        let remote = *rma_iov;
        post(endpoint, fi_msg { msg_iov, desc, iov_count, addr, context, data }, flags, |len| {
            require!(len == remote.len, "{len} local bytes for {} remote ones", remote.len);
            verb(Remote { addr: remote.addr, key: remote.key })
        })
    }
}

unsafe extern "C" fn sendmsg(endpoint: *mut fid_ep, message: *const fi_msg, flags: u64) -> isize {
    // SAFETY: C1 and C2.
    unsafe { post(endpoint, *message, flags, |_| Verb::Send) }
}

unsafe extern "C" fn readmsg(endpoint: *mut fid_ep, rma: *const fi_msg_rma, flags: u64) -> isize {
    // SAFETY: C1 and C2.
    unsafe { post_rma(endpoint, *rma, flags, Verb::Read) }
}

unsafe extern "C" fn writemsg(endpoint: *mut fid_ep, rma: *const fi_msg_rma, flags: u64) -> isize {
    // SAFETY: C1 and C2.
    unsafe { post_rma(endpoint, *rma, flags, Verb::Write) }
}

unsafe extern "C" fn read(queue: *mut fid_cq, out: *mut c_void, count: usize) -> isize {
    call(queue, |network, queue| {
        let entries = network.read(queue, count)?;
        for (i, entry) in entries.iter().enumerate() {
            let op_context = with_exposed_provenance_mut(entry.context);
            let entry = fi_cq_msg_entry { op_context, flags: entry.flags.into(), len: entry.len };
            // SAFETY: there is room for `count` by C1, and these are no more.
            unsafe { out.cast::<fi_cq_msg_entry>().add(i).write(entry) };
        }
        Ok(entries.len())
    })
}

unsafe extern "C" fn readerr(queue: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    call(queue, |network, queue| {
        let entry = network.read_error(queue)?;
        let entry = fi_cq_err_entry {
            op_context: with_exposed_provenance_mut(entry.context),
            flags: entry.flags.into(),
            len: entry.len,
            olen: entry.excess,
            err: entry.error as c_int,
            prov_errno: entry.error as c_int,
            ..Default::default()
        };
        // SAFETY: by C1 there is room for the entry of 2.x, which ends with a source address.
        unsafe {
            out.write(entry);
            out.add(1).cast::<fi_addr_t>().write(fi_addr_t::MAX);
        }
        Ok(1)
    })
}

unsafe extern "C" fn strerror(
    _: *mut fid_cq,
    code: c_int,
    _data: *const c_void,
    out: *mut c_char,
    len: usize,
) -> *const c_char {
    let text = describe(code);
    if !out.is_null() {
        // SAFETY: there is room for `len` by C1, and the text is terminated.
        unsafe { libc::snprintf(out, len, c"%s".as_ptr(), text) };
    }
    text
}
