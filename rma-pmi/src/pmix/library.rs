//! Safe calls into `libpmix`, which is loaded at run time.
//!
//! L1. The file is a PMIx library: its functions have the standard's signatures, and take the
//!     layouts in `abi`. They may be called from any thread, and fail cleanly outside `init`.
//! L2. The library is never unloaded, since its threads and exit handlers may outlast `finalize`.
//! L3. The calls block, and keep no pointer to an argument once they return. They write only to
//!     the outputs of `PMIx_Init` and `PMIx_Get`.
//! L4. A successful `PMIx_Get` hands over a value whose `kind` names the live member of its union.
//!     The value and its bytes come from `malloc`. The header's release macro frees them in the
//!     caller's code, so that is part of the ABI; older libraries export no function for it.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::mem::ManuallyDrop;
use std::{ptr, slice};

use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_NOW};

use super::abi::{self, ByteObject, Data, Info, Proc, Status, Value};

/// A value that was got, copied out of the library's memory.
pub enum Got {
    Number(u32),
    Bytes(Vec<u8>),
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Library {
    init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> Status,
    finalize: unsafe extern "C" fn(*const Info, usize) -> Status,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> Status,
    commit: unsafe extern "C" fn() -> Status,
    fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize) -> Status,
    get: unsafe extern "C" fn(
        *const Proc,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Library {
    pub fn load(file: &OsStr) -> Result<Self, libloading::Error> {
        // SAFETY: the initializers and the signatures are right by L1; the pointers stay valid by L2.
        unsafe {
            // Global, because some builds have plugins that expect to find the library's symbols.
            let library =
                ManuallyDrop::new(unix::Library::open(Some(file), RTLD_NOW | RTLD_GLOBAL)?);
            Ok(Self {
                init: *library.get(b"PMIx_Init\0")?,
                finalize: *library.get(b"PMIx_Finalize\0")?,
                put: *library.get(b"PMIx_Put\0")?,
                commit: *library.get(b"PMIx_Commit\0")?,
                fence: *library.get(b"PMIx_Fence\0")?,
                get: *library.get(b"PMIx_Get\0")?,
                error_string: *library.get(b"PMIx_Error_string\0")?,
            })
        }
    }

    pub fn init(self) -> Result<Proc, Status> {
        let mut me = Proc { nspace: [0; _], rank: 0 };
        // SAFETY: by L1 and L3 it fills in `me`, for which any bytes are valid.
        check(unsafe { (self.init)(&mut me, ptr::null_mut(), 0) }).map(|()| me)
    }

    pub fn finalize(self) -> Result<(), Status> {
        // SAFETY: by L1; an empty list may be null.
        check(unsafe { (self.finalize)(ptr::null(), 0) })
    }

    pub fn put(self, key: &CStr, bytes: &[u8]) -> Result<(), Status> {
        let mut value = blank(abi::BYTE_OBJECT);
        value.data.bo = ByteObject { bytes: bytes.as_ptr().cast_mut(), size: bytes.len() };
        // SAFETY: by L1 and L3 it only copies the key and the bytes, which outlive the call.
        check(unsafe { (self.put)(abi::GLOBAL, key.as_ptr(), &mut value) })
    }

    pub fn commit(self) -> Result<(), Status> {
        // SAFETY: by L1; it takes no arguments.
        check(unsafe { (self.commit)() })
    }

    /// A barrier of the whole job. With `collect`, it also copies all values to every node.
    pub fn fence(self, collect: bool) -> Result<(), Status> {
        let mut option = info(abi::COLLECT_DATA, abi::BOOL);
        option.value.data.flag = collect;
        // SAFETY: by L1 and L3; a null list of processes means the caller's job.
        check(unsafe { (self.fence)(ptr::null(), 0, &option, 1) })
    }

    pub fn get(self, owner: &Proc, key: &CStr, seconds: c_int) -> Result<Got, Status> {
        let mut timeout = info(abi::TIMEOUT, abi::INT);
        timeout.value.data.integer = seconds;
        let mut value = ptr::null_mut();
        // SAFETY: by L1 and L3; every argument outlives the call.
        check(unsafe { (self.get)(owner, key.as_ptr(), &timeout, 1, &mut value) })?;
        if value.is_null() {
            return Ok(Got::Other);
        }
        // SAFETY: by L4 the value is ours, `kind` says what to read, and each block is freed once.
        unsafe {
            let got = match (*value).kind {
                abi::UINT32 => Got::Number((*value).data.uint32),
                abi::BYTE_OBJECT if !(*value).data.bo.bytes.is_null() => {
                    let ByteObject { bytes, size } = (*value).data.bo;
                    let copy = slice::from_raw_parts(bytes, size).to_vec();
                    libc::free(bytes.cast());
                    Got::Bytes(copy)
                }
                // No key that we ask for has another kind; leaking its contents is the safe choice.
                _ => Got::Other,
            };
            libc::free(value.cast());
            Ok(got)
        }
    }

    pub fn describe(self, status: Status) -> String {
        // SAFETY: by L1 it returns a static string for any number, which stays mapped by L2.
        let name = unsafe {
            let name = (self.error_string)(status);
            if name.is_null() { c"" } else { CStr::from_ptr(name) }
        };
        format!("PMIx status {status} {}", name.to_string_lossy())
    }
}

fn check(status: Status) -> Result<(), Status> {
    if status == abi::SUCCESS { Ok(()) } else { Err(status) }
}

fn blank(kind: u16) -> Value {
    Value { kind, data: Data { whole: [0; _] } }
}

fn info(key: &CStr, kind: u16) -> Info {
    let mut info = Info { key: [0; _], flags: 0, value: blank(kind) };
    info.key[..=key.count_bytes()].copy_from_slice(key.to_bytes_with_nul());
    info
}
