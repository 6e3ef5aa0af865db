//! What a rank's transport shares with its lanes, and the opening of those.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rma_core::error::{Cause, Result};
use rma_core::transport::SHORT_FRAME;
use rma_core::{Rank, lane};

use super::FabricTransport;
use crate::control::Membership;
use crate::ofi::{Domain, Offer, Port, Rails};

pub struct Family {
    offer: Mutex<Offer>,
    pub(super) provider: String,
    pub(super) is_software: bool,
    /// It closes with the last port.
    domain: Weak<Domain>,
    pub(super) membership: Membership,
    may_sleep: bool,
    /// Where the peers in use listen.
    doors: Mutex<BTreeMap<Rank, SocketAddr>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Family {
    pub(super) fn new(
        offer: Offer,
        domain: &Arc<Domain>,
        membership: Membership,
        may_sleep: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            provider: offer.summary.provider.clone(),
            is_software: offer.is_software(),
            offer: Mutex::new(offer),
            domain: Arc::downgrade(domain),
            membership,
            may_sleep,
            doors: Mutex::default(),
        })
    }

    pub(super) fn note_door(&self, peer: Rank, door: SocketAddr) {
        if peer < self.membership.size {
            lock(&self.doors).insert(peer, door);
        }
    }

    pub(super) fn door_of(&self, peer: Rank) -> Option<SocketAddr> {
        lock(&self.doors).get(&peer).copied()
    }

    /// Opens an endpoint and a queue on the first rail: in the rank's domain, and so with its keys, or in a new one.
    pub fn open_lane(
        self: &Arc<Self>,
        lane: usize,
        shares_domain: bool,
    ) -> Result<FabricTransport> {
        let offer = lock(&self.offer);
        // Native tcp has nothing in a domain to share, and one lock and one epoll set for all in it.
        let shares_domain = shares_domain && !offer.summary.is_native_tcp();
        let domain =
            shares_domain.then(|| self.domain.upgrade().ok_or(Cause::Closed)).transpose()?;
        let Membership { rank, size, .. } = self.membership;
        let port = Port::open(&offer, domain, size, SHORT_FRAME, self.may_sleep, 0)?;
        let (rails, devices) = (Rails::new(vec![port]), vec![offer.summary.device().into()]);
        FabricTransport::new(
            self.clone(),
            rails,
            devices,
            lane::remote_lane(rank, lane),
            !shares_domain,
        )
    }
}
