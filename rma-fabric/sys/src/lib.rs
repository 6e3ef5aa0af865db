//! Internal to `rma-async`, with no stable interface: use that crate instead.
//!
//! The types of libfabric 1.17, and its few exported functions, which are loaded at run time. The
//! rest of its API is calls through the tables in those types. Later versions only append to them.
#![allow(missing_docs)]

#[allow(nonstandard_style, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod library;
mod signals;

/// Keeps a registration out of the provider's cache. It is in no public header, and has had this value since 1.9.
#[doc(hidden)]
pub const OFI_MR_NOCACHE: u64 = 1 << 60;

#[doc(hidden)]
pub use {
    bindings::*,
    library::{Library, LoadError, Version},
};
