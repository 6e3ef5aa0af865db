//! The library's promises, each written once through the public API and run on every transport.

#[macro_use]
mod harness;
#[path = "../support/data.rs"]
mod data;
#[path = "../support/hosts.rs"]
mod hosts;
#[path = "../support/model/mod.rs"]
mod model;
#[path = "../support/service.rs"]
mod service;
mod support;

mod aborts;
mod accumulates;
mod alloc;
mod arrays;
mod atomics;
mod barriers;
mod batches;
mod calls;
mod cancellation;
mod cases;
mod close;
mod collectives;
mod counts;
mod deadlines;
mod deferred;
mod deliver;
mod diagnosis;
mod edges;
mod endings;
mod evolution;
mod floods;
mod flush;
mod foreign;
mod frames;
mod held;
mod lanes;
mod layouts;
mod loss;
mod messages;
mod models;
mod notifications;
mod order;
mod pipes;
mod pools;
mod quotas;
mod recalls;
mod reductions;
mod regions;
mod retries;
mod shares;
mod signals;
mod soundness;
mod splits;
mod streams;
mod transfers;
mod windows;
mod workload;
