//! What an endpoint tells of itself: what it waits for, what it has done, and what it holds.

mod clock;
mod counters;
mod pending;
mod resources;
mod stall;
mod stats;
mod warning;

pub(crate) use clock::Moment;
pub(crate) use counters::Counters;
pub use pending::{OperationKind, Pending};
pub use resources::Resources;
pub(crate) use stall::Sentry;
pub use stats::Stats;
pub(crate) use warning::warn;
