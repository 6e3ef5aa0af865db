//! Internal to `rma-async`, with no stable interface: use that crate instead.
//!
//! Holds what the transports between hosts share: the choice of an interface, the TCP sockets on which
//! ranks shake hands, and the one fd that the progress task sleeps on.
#![allow(missing_docs)]

#[doc(hidden)]
pub mod bell;
mod door;
mod interfaces;
mod locality;
mod seat;
#[doc(hidden)]
pub mod socket;

#[doc(hidden)]
pub use {
    door::{Door, Membership},
    interfaces::{Interface, choose_interfaces, interfaces, names},
    locality::Locality,
    seat::Seat,
};
