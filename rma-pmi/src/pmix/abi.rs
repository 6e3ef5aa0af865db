//! The few types and constants of `pmix_common.h` that we use. A test compares them with the header.

use std::ffi::{CStr, c_int};

pub type Status = c_int;

pub const SUCCESS: Status = 0;

pub const BOOL: u16 = 1;
pub const INT: u16 = 6;
pub const UINT32: u16 = 14;
pub const BYTE_OBJECT: u16 = 27;

/// The scope of a value that ranks on any node may get.
pub const GLOBAL: u8 = 3;
/// The rank that holds what is known of the whole job.
pub const RANK_WILDCARD: u32 = u32::MAX - 1;

pub const MAX_NSLEN: usize = 255;
pub const MAX_KEYLEN: usize = 511;

pub const COLLECT_DATA: &CStr = c"pmix.collect";
pub const JOB_SIZE: &CStr = c"pmix.job.size";
pub const TIMEOUT: &CStr = c"pmix.timeout";

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Proc {
    pub nspace: [u8; MAX_NSLEN + 1],
    pub rank: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ByteObject {
    pub bytes: *mut u8,
    pub size: usize,
}

#[repr(C)]
pub union Data {
    pub flag: bool,
    pub integer: c_int,
    pub uint32: u32,
    pub bo: ByteObject,
    /// As large as the largest member that is left out.
    pub whole: [u64; 3],
}

#[repr(C)]
pub struct Value {
    pub kind: u16,
    pub data: Data,
}

#[repr(C)]
pub struct Info {
    pub key: [u8; MAX_KEYLEN + 1],
    pub flags: u32,
    pub value: Value,
}
