//! Ranks as real processes: how they start, and how they fare when others stop, die or run short.

#[path = "../support/mod.rs"]
mod support;

mod blame;
mod clients;
mod connections;
mod contact;
mod container;
mod crowding;
mod death;
mod epochs;
mod gates;
mod isolation;
mod leftovers;
mod limits;
mod size;
mod starting;
mod stopped;
mod strangers;
