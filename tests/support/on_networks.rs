// The modules that the test binaries `tcp` and `fabric` both include.

#[path = "../support/data.rs"]
mod data;
#[path = "../support/hosts.rs"]
mod hosts;
#[path = "../support/model/mod.rs"]
mod model;
#[path = "../support/mod.rs"]
mod support;

#[path = "../processes/calls.rs"]
mod calls;
#[path = "../processes/chaos.rs"]
mod chaos;
#[path = "../processes/clients.rs"]
mod clients;
#[path = "../progress/computing.rs"]
mod computing;
#[path = "../processes/connections.rs"]
mod connections;
#[path = "../processes/contact.rs"]
mod contact;
#[path = "../processes/container.rs"]
mod container;
#[path = "../processes/crowding.rs"]
mod crowding;
#[path = "../processes/death.rs"]
mod death;
#[path = "../processes/epochs.rs"]
mod epochs;
#[path = "../progress/fairness.rs"]
mod fairness;
#[path = "../processes/forks.rs"]
mod forks;
#[path = "../processes/hangups.rs"]
mod hangups;
#[path = "../processes/heap_shares.rs"]
mod heap_shares;
#[path = "../costs/idle.rs"]
mod idle;
#[path = "../processes/isolation.rs"]
mod isolation;
#[path = "../processes/leftovers.rs"]
mod leftovers;
#[path = "../processes/memory_limits.rs"]
mod memory_limits;
#[path = "../progress/pipes.rs"]
mod pipes;
#[path = "../processes/pools.rs"]
mod pools;
#[path = "../processes/privacy.rs"]
mod privacy;
#[path = "../processes/signals.rs"]
mod signals;
#[path = "../processes/size.rs"]
mod size;
#[path = "../processes/soak.rs"]
mod soak;
#[path = "../processes/stalls.rs"]
mod stalls;
#[path = "../processes/stopped.rs"]
mod stopped;
#[path = "../processes/strangers.rs"]
mod strangers;
#[path = "../processes/unmapping.rs"]
mod unmapping;
#[path = "../progress/wake_ups.rs"]
mod wake_ups;
