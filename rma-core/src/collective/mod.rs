//! Collectives, without their memory and their transport.
//!
//! Every collective begins with the same *walk*, in which partners compare their [`Intent`]s. A
//! [`Schedule`] says what data goes with each meeting of the walk, and what follows once all ranks agree.
//! A [`Context`] runs one schedule after another.

mod alltoall;
mod blocks;
mod broadcast;
mod context;
mod intent;
mod reductions;
mod schedule;
mod walk;

pub use alltoall::is_relayed;
pub use context::{Context, Next, Take, Unread};
pub use intent::{Intent, Kind, SyncKind};
pub use schedule::{Area, INLINE, Local, Meet, Merge, Planner, Schedule, Span, Step};

/// A number that looks random, and is the same on every rank.
pub fn derive(parent: u64, number: u64) -> u64 {
    let mixed = parent.wrapping_add(number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}
