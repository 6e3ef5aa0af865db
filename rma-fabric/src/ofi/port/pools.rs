//! The registrations of the program's pools. Each lasts until its pool or its port is dropped.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rma_core::error::Result;
use rma_core::memory::{Extent, Memory};
use rma_core::transport::Locator;
use rma_fabric_sys::{FI_READ, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_WRITE};

use super::super::Registration;
use super::Port;

/// A pool and a port each have one of these, and the first to be dropped closes the registration (F2).
#[derive(Clone)]
struct Shared(Arc<Mutex<Option<Registration>>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Option<Registration>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        *self.lock() = None;
    }
}

/// By the address of the pool's `Memory`, which the weak reference reserves, and by whether peers may use the key.
#[derive(Default)]
pub(super) struct Pools(BTreeMap<(usize, bool), (Weak<dyn Memory>, Shared)>);

impl Pools {
    pub(super) fn count(&self) -> usize {
        self.0.values().filter(|(pool, _)| pool.strong_count() > 0).count()
    }
}

impl Port {
    /// The descriptor and the locator of the whole pool that `extent` lies in. Peers get rights to
    /// it only when one `is_for_peers`, since a key can be guessed.
    pub(super) fn register_pool(
        &mut self,
        extent: Extent<'_>,
        is_for_peers: bool,
    ) -> Result<(*mut c_void, Locator)> {
        let Extent { memory, .. } = extent;
        let pool = Arc::as_ptr(memory).addr();
        let fitting = (pool, is_for_peers)..=(pool, true);
        if self.pools.0.range(fitting.clone()).next().is_none() {
            let whole = Extent { offset: 0, len: memory.size(), ..extent };
            let remote = if is_for_peers { FI_REMOTE_READ | FI_REMOTE_WRITE } else { 0 };
            let registration = self.register(whole, FI_READ | FI_WRITE | remote);
            let registration =
                registration.map_err(|code| self.cannot_register(whole.len, code))?;
            let shared = Shared(Arc::new(Mutex::new(Some(registration))));
            memory.keep(Box::new(shared.clone()));
            self.pools.0.retain(|_, (pool, _)| pool.strong_count() > 0);
            self.pools.0.insert((pool, is_for_peers), (Arc::downgrade(memory), shared));
        }
        let (_, (_, shared)) = self.pools.0.range(fitting).next().expect("it is registered");
        let registration = shared.lock();
        let registration = registration.as_ref().expect("the pool and the port are both alive");
        Ok((registration.descriptor(), registration.locator))
    }
}
