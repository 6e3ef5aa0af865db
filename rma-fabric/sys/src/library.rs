//! Loads libfabric.
//!
//! Y1. A library is never unloaded: its memory monitor patches the C library to call into it.
//! Y2. A file that exports these names is taken to be libfabric, with the signatures of its headers.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::signals::Handlers;
use crate::{fi_fabric_attr, fi_info, fid_fabric};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32);

impl Version {
    /// The newest whose layouts are those of the bindings. Asked for less, efa leaves some devices' RDMA off.
    const NEWEST: Self = Self(1 << 16 | 18);
    /// It has every field and call that we use.
    const OLDEST: Self = Self(1 << 16 | 11);

    /// The version of the interface to ask a library of this version for.
    pub fn api(self) -> u32 {
        self.min(Self::NEWEST).0
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 >> 16, self.0 & 0xffff)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{0}")]
    Loader(#[from] libloading::Error),
    #[error("{file} is version {1}, and {oldest} is the oldest that works", file = .0.display(), oldest = Version::OLDEST)]
    TooOld(PathBuf, Version),
}

pub struct Library {
    /// The file that the loader found.
    pub file: PathBuf,
    pub version: Version,
    pub getinfo: unsafe extern "C" fn(
        version: u32,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const fi_info,
        found: *mut *mut fi_info,
    ) -> c_int,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// Loads `name` on the first call with it, which can take some tenths of a second.
    pub fn load(name: &Path) -> Result<&'static Self, LoadError> {
        static LOADED: Mutex<Vec<(PathBuf, &'static Library)>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&(_, library)) = loaded.iter().find(|(known, _)| known == name) {
            return Ok(library);
        }
        let _handlers = Handlers::guard();
        let library = Box::leak(Box::new(Self::open(name)?));
        loaded.push((name.into(), library));
        Ok(library)
    }

    fn open(name: &Path) -> Result<Self, LoadError> {
        // SAFETY: the user has named this file as libfabric, whose initialisers are fit to run.
        let handle = &*Box::leak(Box::new(unsafe { libloading::Library::new(name) }?));
        // SAFETY: the signatures are right by Y2, and the pointers stay valid by Y1.
        let library = unsafe {
            let version = *handle.get::<unsafe extern "C" fn() -> u32>(b"fi_version")?;
            Self {
                file: file_of(version as *const c_void).unwrap_or_else(|| name.into()),
                version: Version(version()),
                getinfo: *handle.get(b"fi_getinfo")?,
                dupinfo: *handle.get(b"fi_dupinfo")?,
                freeinfo: *handle.get(b"fi_freeinfo")?,
                fabric: *handle.get(b"fi_fabric")?,
                strerror: *handle.get(b"fi_strerror")?,
            }
        };
        if library.version < Version::OLDEST {
            return Err(LoadError::TooOld(library.file, library.version));
        }
        library.load_providers();
        Ok(library)
    }

    /// The first `fi_getinfo` loads the providers that are files of their own, and those may change
    /// signal handlers too. Asking for an impossible version does only that.
    fn load_providers(&self) {
        let (none, mut found) = (std::ptr::null(), std::ptr::null_mut());
        // SAFETY: node, service and hints may be null, and `fi_freeinfo` takes what is found, or null.
        unsafe {
            (self.getinfo)(u32::MAX, none, none, 0, none.cast(), &mut found);
            (self.freeinfo)(found);
        }
    }

    /// The text for an error code of either sign.
    pub fn describe(&self, code: c_int) -> String {
        // SAFETY: `fi_strerror` gives a terminated string for every code.
        unsafe { CStr::from_ptr((self.strerror)(code.saturating_abs())) }.to_string_lossy().into()
    }
}

/// The executable or library that `address` lies in.
pub(crate) fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: zeros are a `Dl_info`, `dladdr` takes any address, and a name that it gives is terminated.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut found) != 0 && !found.dli_fname.is_null())
            .then(|| CStr::from_ptr(found.dli_fname).to_string_lossy().into_owned().into())
    }
}
