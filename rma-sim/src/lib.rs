//! Internal to `rma-async`, with no stable interface: use that crate instead.
//!
//! A transport between endpoints of one process that is as unkind as the contract allows. It
//! connects and completes late, reorders frames and transfers, tears transfers into pieces that
//! land at different times, answers `Busy`, and kills ranks. Time is a count of polls, so one seed
//! and one order of calls give one schedule.
#![allow(missing_docs)]

mod network;
mod piece;
mod random;
mod transport;

#[doc(hidden)]
pub use {
    network::{Network, Plan},
    transport::SimTransport,
};
