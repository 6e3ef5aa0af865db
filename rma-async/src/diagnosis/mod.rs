//! What an endpoint tells of itself: what it has done, and what it holds.

mod resources;
mod stats;

pub use resources::Resources;
pub use stats::Stats;
