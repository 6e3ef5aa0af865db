//! The flush of a world, a peer or an aggregator.

use std::sync::Arc;

use rma_core::Rank;

use crate::Operation;
use crate::finish::{self};
use crate::progress::Handle;

/// Flushes `peer`, or else every peer.
pub(crate) fn start(handle: &Arc<Handle>, peer: Option<Rank>) -> Operation<()> {
    handle.send_held(peer.map_or(0..=Rank::MAX, |peer| peer..=peer));
    Operation::start(handle, |driver| driver.base.start_flush(peer), finish::done)
}
