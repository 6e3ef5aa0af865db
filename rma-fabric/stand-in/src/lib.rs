//! A strict imitation of libfabric, for tests: a network within one process that does everything as
//! late as the manuals allow, and aborts the process when its caller breaks one of their rules.
//!
//! The provider name in the hints picks `efa`, `cxi`, `verbs;ofi_rxm`, `psm3`, `tiny` or `stream`. `tcp` and `tcp;ofi_rxm` are
//! the real ones, from the file in `STAND_IN_BEHIND` or else `libfabric.so.1`, held to `FI_MR_BASIC`.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::PathBuf;

/// Names the rule that the caller broke, and aborts.
macro_rules! violation {
    ($($rule:tt)+) => {{
        eprintln!("libfabric stand-in: violation: {}", format!($($rule)+));
        std::process::abort()
    }};
}

macro_rules! require {
    ($holds:expr, $($rule:tt)+) => {
        if !$holds {
            violation!($($rule)+)
        }
    };
}

#[allow(unsafe_code)]
mod c;
mod model;
mod nic;
mod personality;

pub use c::counts::{Counts, counts, unplug};

/// The file to load in place of libfabric, for a test that has this crate as a dev-dependency.
///
/// # Panics
///
/// If cargo has not built it beside the running executable.
pub fn path() -> PathBuf {
    let test = std::env::current_exe().expect("the executable has a path");
    let file = test.with_file_name(format!("{DLL_PREFIX}rma_fabric_stand_in{DLL_SUFFIX}"));
    assert!(
        file.exists(),
        "{} is missing: run this through `cargo test`, with rma-fabric-stand-in as a dev-dependency",
        file.display()
    );
    file
}
