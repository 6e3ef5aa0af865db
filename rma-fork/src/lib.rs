//! Internal to `rma-async`, with no stable interface: use that crate instead.
//!
//! A child of `fork` starts with its parent's descriptors and shared mappings, and with whatever
//! locks the other threads held. Handlers that run around every `fork` take those from it, so that
//! nothing that it does reaches its parent, and its parent's death is seen while it lives.
//!
//! | the parent has | the child gets |
//! |---|---|
//! | a [`CloseOnFork`] | no descriptor |
//! | a [`SharedMapping`] | private memory at the same address: zeros, or a copy |
//! | a [`PerProcess`] value | a new one |
//! | something that can [`Pause`] | a consistent copy, which has been told of the fork |
#![allow(missing_docs)]

mod descriptor;
mod handlers;
mod mapping;
mod origin;

#[doc(hidden)]
pub use {
    descriptor::CloseOnFork,
    handlers::{Pause, Side, pause_at_fork},
    mapping::{Inherit, SharedMapping},
    origin::{Origin, PerProcess},
};
