//! The library's promises, each written once through the public API and run on every transport.

#[macro_use]
mod harness;
#[path = "../support/hosts.rs"]
mod hosts;
mod support;

mod alloc;
mod atomics;
mod barriers;
mod cancellation;
mod close;
mod deliver;
mod edges;
mod floods;
mod flush;
mod loss;
mod messages;
mod notifications;
mod regions;
mod transfers;
mod workload;
