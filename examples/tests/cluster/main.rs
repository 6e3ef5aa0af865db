//! Jobs across hosts, under real launchers, and over verbs. `scripts/test --cluster` installs what
//! these tests need and runs them as root, the ignored ones in the soft-RoCE guest.
//!
//! The tests in `hosts` use the library in `RMA_LIBFABRIC`.

#[path = "../programs/mod.rs"]
mod programs;
#[path = "../../../tests/support/mod.rs"]
mod support;

mod hosts;
mod launchers;
mod mpi;
mod traffic;
mod verbs;
