//! Who drives the engine, and when: a future that is being awaited, and behind it the progress task.
//!
//! This layer holds the lock of each lane, and the program's [`Handle`] to them.

mod alarm;
mod background;
mod batches;
mod engine;
#[cfg(feature = "metrics")]
mod export;
mod fork;
mod handle;
mod lanes;
mod parker;
mod places;
mod spin;
mod stall;
mod thread;
mod wait;

pub(crate) use alarm::Alarm;
pub(crate) use background::progress_by_hand;
pub(crate) use engine::{Engine, Guard, has_woken_a_task};
pub(crate) use handle::Handle;
pub(crate) use lanes::Opener;
pub(crate) use places::start;
pub(crate) use spin::SpinHistory;
pub(crate) use wait::wait;
