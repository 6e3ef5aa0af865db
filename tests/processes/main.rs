//! Ranks as real processes: how they start, and how they fare when others stop, die or run short.

#[path = "../support/data.rs"]
mod data;
#[path = "../support/hosts.rs"]
mod hosts;
#[path = "../support/model/mod.rs"]
mod model;
#[path = "../support/mod.rs"]
mod support;

mod blame;
mod bounds;
mod calls;
mod chaos;
mod children;
mod clients;
mod connections;
mod contact;
mod container;
mod crowding;
mod cut_off;
mod death;
mod ecosystem;
mod epochs;
mod files_in_flight;
mod forks;
mod hangups;
mod heap_shares;
mod isolation;
mod leftovers;
mod limits;
mod memory_limits;
mod namespaces;
mod pools;
mod privacy;
mod signals;
mod size;
mod soak;
mod stalls;
mod starting;
mod stopped;
mod strangers;
mod stripes;
mod unmapping;
