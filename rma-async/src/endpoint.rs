//! [`Endpoint`].

use std::fmt;
use std::sync::Arc;

use crate::engine::Handle;
use crate::{Lane, Resources, Result};

/// The transports, heap and progress behind a [`World`](crate::World).
#[derive(Clone)]
pub struct Endpoint {
    pub(crate) handle: Arc<Handle>,
}

impl Endpoint {
    /// The transports to other ranks, for people to read: `shm`, `shm+fabric:verbs;ofi_rxm`, or `sim`
    /// in a simulated world. It contains `shm` and `fabric` if those are in use; the rest may change.
    pub fn transport(&self) -> &str {
        &self.handle.transport_name
    }

    /// The bytes of the heap that are in use: buffers, regions, and what peers have leased.
    pub fn heap_used(&self) -> usize {
        self.handle.heap.used()
    }

    /// The most that the heap may hold.
    pub fn heap_limit(&self) -> usize {
        self.handle.heap.limit()
    }

    /// The queues, registrations, descriptors and memory that it holds now.
    pub fn resources(&self) -> Resources {
        Resources::of(&self.handle)
    }

    /// The next lane, as a thread would be given it: a new one up to the [limit](crate::Builder::lane_limit),
    /// and then each in turn. Opening one blocks, for some milliseconds, and it stays open.
    ///
    /// # Errors
    ///
    /// If one has to be opened, and this rank has closed or the system is at a limit.
    pub fn lane(&self) -> Result<Lane> {
        Ok(Lane { number: self.handle.next_lane()?, handle: self.handle.clone() })
    }

    /// Does a bounded amount of communication without blocking, and tells whether there was any to do.
    ///
    /// With [`ProgressPlace::Manual`](crate::ProgressPlace::Manual), call it often: peers wait for
    /// it, as do your own operations while you are not awaiting one. Otherwise it is never needed.
    pub fn progress(&self) -> bool {
        crate::progress::progress_by_hand(&self.handle)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("settings", &self.handle.settings).finish_non_exhaustive()
    }
}
