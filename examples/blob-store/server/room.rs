//! Shares the capacity out.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::protocol::Refusal;

pub struct Capacity {
    total: u64,
    free: AtomicU64,
}

impl Capacity {
    pub fn new(total: u64) -> Arc<Self> {
        Arc::new(Self { total, free: total.into() })
    }
}

/// A share, which goes back when this is dropped.
pub struct Room {
    capacity: Arc<Capacity>,
    bytes: u64,
}

impl Room {
    pub fn none_of(capacity: &Arc<Capacity>) -> Self {
        Self { capacity: capacity.clone(), bytes: 0 }
    }

    pub fn grow_to(&mut self, wanted: u64) -> Result<(), Refusal> {
        let (Capacity { total, free }, more) = (&*self.capacity, wanted.saturating_sub(self.bytes));
        free.fetch_update(Relaxed, Relaxed, |free| free.checked_sub(more))
            .map_err(|free| Refusal::Full { wanted, free: free + self.bytes, capacity: *total })?;
        self.bytes += more;
        Ok(())
    }

    pub fn shrink_to(&mut self, bytes: u64) {
        let spare = self.bytes.saturating_sub(bytes);
        self.capacity.free.fetch_add(spare, Relaxed);
        self.bytes -= spare;
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
