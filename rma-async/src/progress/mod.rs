//! Who drives the engine: a future that is being awaited, and behind it the progress task.

mod background;

mod parker;
mod places;
mod thread;
mod turns;
mod wait;

pub(crate) use background::progress_by_hand;
pub(crate) use parker::Parker;
pub(crate) use places::{Crew, start, start_lane};
pub(crate) use turns::Turns;
pub(crate) use wait::{glance, wait};
