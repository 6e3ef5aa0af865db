//! Talks to the launchers of clusters, through PMI-1 or PMIx.
//!
//! This crate is internal to `rma-async` and has no stable API.
//!
//! `detect` picks the launcher from the environment. `pmi1` speaks the wire protocol of MPICH's
//! `mpiexec` and `srun --mpi=pmi2`; `pmix` loads the library that Open MPI's `mpirun` and
//! `srun --mpi=pmix` serve. `Client` is the same store and barrier over either.

mod claim;
mod client;
mod detect;
mod error;
mod pmi1;
mod pmix;
#[cfg(test)]
#[path = "../tests/support/watchdog.rs"]
mod watchdog;

#[doc(hidden)]
pub use client::{Client, Detected};
#[doc(hidden)]
pub use error::PmiError;
#[doc(hidden)]
pub use pmi1::Line;
#[cfg(fuzzing)]
pub use pmi1::fuzz::fuzz;
