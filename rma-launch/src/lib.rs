//! Starts and supervises the local ranks of a job.
//!
//! This crate is internal to `rma-async` and has no stable API.
//!
//! `Job` is the launcher's side and `Member` a rank's. They talk over Unix sockets and make no files.

mod error;
mod exit;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod job;
mod member;
mod procfs;
mod socket;
mod stdio;
mod supervisor;
mod sys;
mod terminal;
mod ticket;
mod wire;

#[doc(hidden)]
pub use error::LaunchError;
#[doc(hidden)]
pub use exit::Exit;
#[cfg(fuzzing)]
pub use fuzz::fuzz;
#[doc(hidden)]
pub use job::{Job, MAX_RANKS};
#[doc(hidden)]
pub use member::{Leave, Member, Notice};
