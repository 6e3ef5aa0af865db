//! Jobs across hosts, under real launchers, and over verbs. `scripts/test --cluster` installs what
//! these tests need and runs them as root, the ignored ones in the soft-RoCE guest.
//!
//! The tests in `hosts` use TCP, with encryption if `RMA_ENCRYPTION` is set. If `RMA_PROVIDER` is set, they
//! use the library in `RMA_LIBFABRIC`. Those in `hosts::tcp` and `hosts::faults::provider` are for one of the two.

#[expect(dead_code, reason = "one function is used")]
#[path = "../../../tests/support/hosts.rs"]
mod many_hosts;
#[path = "../programs/mod.rs"]
mod programs;
#[path = "../../../tests/support/mod.rs"]
mod support;

mod hosts;
mod launchers;
mod mpi;
mod traffic;
mod verbs;
