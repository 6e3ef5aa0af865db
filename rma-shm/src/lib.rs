//! Internal to `rma-async`, with no stable interface: use that crate instead.
//!
//! The transport for one host. Memory is sealed memfds passed over a Unix socket in the abstract
//! namespace, so there is no file to leak and no need for ptrace or `/dev/shm`.
#![allow(missing_docs)]

mod bell;
mod bulk;
mod channel;
mod credentials;
mod door;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod limit;
mod link;
#[cfg(test)]
mod model;
mod packet;
mod retry;
mod ring;
mod segment;
mod staging;
mod transport;

#[doc(hidden)]
pub use {
    credentials::{is_same_user, process_at},
    door::Identity,
    limit::{cgroup_limit, cgroup_limits},
    segment::{Segment, SharedWords},
    transport::ShmTransport,
};

#[cfg(fuzzing)]
pub use fuzz::fuzz;
