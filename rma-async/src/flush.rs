//! The flush of a world, a peer or an aggregator.

use std::sync::Arc;

use rma_core::Rank;

use crate::Operation;
use crate::batch::send_held;
use crate::engine::{Handle, Outcome};

/// Flushes `peer`, or else every peer.
pub(crate) fn start(handle: &Arc<Handle>, peer: Option<Rank>) -> Operation<()> {
    send_held(handle, peer.map_or(0..=Rank::MAX, |peer| peer..=peer));
    Operation::start(handle, |state| state.start_flush(peer), Outcome::into_result)
}
