//! Real processes over TCP on loopback, encrypted if `RMA_ENCRYPTION` is `on`.
//!
//! The faults and costs of the other transports are compiled again here, where every process that a test
//! starts is set to TCP.

include!("../support/on_networks.rs");

#[expect(dead_code, reason = "only the count of allocations is used")]
#[path = "../costs/allocator.rs"]
mod allocator;
#[path = "../costs/messages.rs"]
mod messages;

mod choice;
mod costs;
mod doors;
mod encryption;
mod ownership;
mod rails;
