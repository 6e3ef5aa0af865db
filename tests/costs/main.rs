//! What operations and idle ranks cost, by counting.

#[path = "../support/mod.rs"]
mod support;

mod allocator;
mod idle;
mod messages;
mod release;
mod resources;
mod scaling;
mod small;
mod windows;
