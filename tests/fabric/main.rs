//! Real processes over libfabric's tcp on loopback. `RMA_LIBFABRIC` picks the library.
//!
//! The faults that shared memory survives are compiled again here, where every process that a test
//! starts is set to the fabric.

include!("../support/on_networks.rs");

mod allgather;
mod jams;
mod lanes;
mod loading;
mod nics;
mod registrations;
mod traps;
