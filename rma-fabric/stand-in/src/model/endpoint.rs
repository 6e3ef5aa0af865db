//! Endpoints and their addresses.

use std::collections::{BTreeMap, HashMap, VecDeque};

use rma_fabric_sys::*;

use super::post::{Buffer, Context};
use super::{Id, Network, Outcome};

/// Indexed by `fi_addr_t`. A removed entry is the next to be used, so that a stale index goes astray.
pub(super) type AddressVector = Vec<Option<Id>>;

#[derive(Default)]
pub(super) struct Link {
    pub refusals: u32,
    pub is_broken: bool,
}

#[derive(Default)]
pub(super) struct Endpoint {
    pub vector: Option<Id>,
    pub queue: Option<Id>,
    directions: u64,
    /// It has one once it is enabled.
    pub address: Option<Vec<u8>>,
    pub transmits: usize,
    pub receives: VecDeque<(Buffer, usize)>,
    /// Held from the post until the completion has been read.
    pub contexts: HashMap<usize, Context>,
    pub links: BTreeMap<Id, Link>,
}

impl Endpoint {
    pub fn is_bound_to(&self, id: Id) -> bool {
        [self.vector, self.queue].contains(&Some(id))
    }
}

const BOTH_DIRECTIONS: u64 = (FI_TRANSMIT | FI_RECV) as u64;

impl Network {
    pub fn open_vector(&mut self, domain: Id, id: Id) {
        self.adopt(domain, id);
        self.vectors.0.insert(id, Vec::new());
    }

    pub fn insert_address(&mut self, vector: Id, address: &[u8]) -> Option<fi_addr_t> {
        let peer = *self.addresses.get(address)?;
        let vector = self.vectors.get(vector);
        let index = vector.iter().position(Option::is_none).unwrap_or(vector.len());
        vector.resize(vector.len().max(index + 1), None);
        vector[index] = Some(peer);
        Some(index as fi_addr_t)
    }

    pub fn remove_address(&mut self, vector: Id, index: fi_addr_t) {
        self.resolve(vector, index);
        let is_in_use = self.flights.iter().any(|flight| {
            flight.awaits_completion_at(index) && self.endpoints.0[&flight.from].is_bound_to(vector)
        });
        require!(!is_in_use, "fi_addr {index} removed while an operation to it is in progress");
        self.vectors.get(vector)[index as usize] = None;
    }

    pub(super) fn resolve(&mut self, vector: Id, index: fi_addr_t) -> Id {
        let peer = self.vectors.get(vector).get(index as usize).copied().flatten();
        peer.unwrap_or_else(|| violation!("unknown fi_addr {index:#x}"))
    }

    pub fn open_endpoint(&mut self, domain: Id, id: Id) {
        self.adopt(domain, id);
        self.endpoints.0.insert(id, Endpoint::default());
    }

    pub(super) fn bind_endpoint(&mut self, id: Id, to: Id, flags: u64) -> Outcome {
        let endpoint = self.endpoints.get(id);
        require!(endpoint.address.is_none(), "fi_ep_bind after fi_enable");
        if self.vectors.has(to) && endpoint.vector.is_none() {
            endpoint.vector = Some(to);
        } else if self.queues.has(to) && endpoint.queue.is_none_or(|queue| queue == to) {
            if flags == 0 || flags & !BOTH_DIRECTIONS != 0 {
                return Err(FI_EBADFLAGS);
            }
            endpoint.queue = Some(to);
            endpoint.directions |= flags;
        } else {
            return Err(FI_EINVAL);
        }
        Ok(())
    }

    pub(super) fn enable_endpoint(&mut self, id: Id) -> Outcome {
        let address = self.personality(id).address(self.addresses.len() as u32 + 1);
        let endpoint = self.endpoints.get(id);
        endpoint.vector.ok_or(FI_ENOAV)?;
        if endpoint.directions != BOTH_DIRECTIONS {
            return Err(FI_ENOCQ);
        }
        self.addresses.insert(endpoint.address.get_or_insert(address).clone(), id);
        Ok(())
    }

    pub(super) fn enabled(&mut self, id: Id, call: &str) -> &mut Endpoint {
        let endpoint = self.endpoints.get(id);
        require!(endpoint.address.is_some(), "{call} before fi_enable of the endpoint");
        endpoint
    }

    pub fn address_of(&mut self, id: Id) -> Vec<u8> {
        self.enabled(id, "fi_getname").address.clone().unwrap_or_default()
    }

    /// What it has posted is lost, even a send that has completed but not yet arrived.
    pub(super) fn close_endpoint(&mut self, id: Id) -> Outcome {
        if self.regions.0.values().any(|region| region.endpoint == Some(id)) {
            return Err(FI_EBUSY);
        }
        self.endpoints.0.remove(&id);
        self.flights.retain(|flight| flight.from != id);
        self.wake_flights_to(id);
        Ok(())
    }
}
