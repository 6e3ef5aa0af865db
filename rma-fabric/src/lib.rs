//! Internal to `rma-async`, with no stable interface: use that crate instead.
//!
//! The transport between hosts. Frames and transfers go over a reliable-datagram endpoint of
//! libfabric, one for each lane and for each further rail. That says nothing of who a peer is or whether it lives, so each
//! connected pair also keeps a TCP control connection.
#![allow(missing_docs)]

mod choice;
mod control;
mod ear;
mod link;
mod ofi;
mod place;
mod transport;

#[doc(hidden)]
pub use {
    choice::{Choice, Wishes, has_hardware, is_device, load, offers},
    ofi::Summary,
    rma_fabric_sys::Library,
    transport::{FabricTransport, Family},
};

#[cfg(fuzzing)]
pub use control::fuzz::fuzz;
