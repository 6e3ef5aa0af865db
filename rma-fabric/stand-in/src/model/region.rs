//! Registered memory.

use rma_fabric_sys::*;

use super::{Buffer, Id, Network, Outcome};
use crate::c::Memory;

pub struct Registration {
    pub memory: Memory,
    pub access: u64,
    pub key: u64,
    pub flags: u64,
}

/// A place in a peer's memory.
#[derive(Clone, Copy)]
pub struct Remote {
    pub addr: u64,
    pub key: u64,
}

pub(super) struct Region {
    memory: Memory,
    access: u64,
    key: u64,
    pub domain: Id,
    is_cached: bool,
    pub endpoint: Option<Id>,
    is_enabled: bool,
}

const REMOTE_ACCESS: u64 = (FI_REMOTE_READ | FI_REMOTE_WRITE) as u64;

impl Region {
    fn serves(&self, endpoint: Id) -> bool {
        self.is_enabled && self.endpoint.is_none_or(|bound| bound == endpoint)
    }
}

impl Network {
    /// Gives the key, unless the region has yet to be enabled.
    pub fn register(&mut self, domain: Id, id: Id, asked: Registration) -> Outcome<Option<u64>> {
        let Registration { memory, access, mut key, flags } = asked;
        let personality = self.personality(domain);
        require!(memory.len() > 0, "a zero-length registration");
        require!(
            !personality.has(FI_MR_ALLOCATED) || memory.is_mapped(),
            "unmapped memory in an MR"
        );
        if personality.has(FI_MR_PROV_KEY) {
            key = self.dice.roll() >> (64 - 8 * personality.key_size);
        } else if access & REMOTE_ACCESS != 0 {
            let size = personality.key_size;
            require!(key >> (8 * size) == 0, "key {key:#x} is wider than mr_key_size, {size}");
            if self.keyed(domain, key).is_some() {
                return Err(FI_ENOKEY);
            }
        }
        let is_enabled = !personality.has(FI_MR_ENDPOINT);
        let is_cached =
            personality.caches_keys && !(personality.heeds_no_cache && flags & OFI_MR_NOCACHE != 0);
        self.adopt(domain, id);
        self.counts(id).registrations += 1;
        self.counts(id).registered_bytes += memory.len();
        self.regions.0.insert(
            id,
            Region { memory, access, key, domain, is_cached, endpoint: None, is_enabled },
        );
        Ok(is_enabled.then_some(key))
    }

    fn keyed(&self, domain: Id, key: u64) -> Option<&Region> {
        let mut exposed =
            self.regions.0.values().chain(&self.cached).filter(|r| r.access & REMOTE_ACCESS != 0);
        exposed.find(|region| region.domain == domain && region.key == key)
    }

    pub(super) fn bind_region(&mut self, id: Id, endpoint: Id, flags: u64) -> Outcome {
        require!(self.personality(id).has(FI_MR_ENDPOINT), "fi_mr_bind without FI_MR_ENDPOINT");
        self.enabled(endpoint, "fi_mr_bind");
        let region = self.regions.get(id);
        if flags != 0 || region.endpoint.is_some() {
            return Err(FI_EINVAL);
        }
        region.endpoint = Some(endpoint);
        Ok(())
    }

    pub(super) fn enable_region(&mut self, id: Id) -> u64 {
        let region = self.regions.get(id);
        require!(region.is_enabled || region.endpoint.is_some(), "fi_mr_enable before fi_mr_bind");
        region.is_enabled = true;
        region.key
    }

    pub(super) fn close_region(&mut self, id: Id) {
        let mut sources = self.flights.iter().filter_map(|flight| flight.descriptor());
        require!(!sources.any(|used| used == id), "an MR closed while an operation uses it");
        let mut receives = self.endpoints.0.values().flat_map(|endpoint| &endpoint.receives);
        let is_posted = receives.any(|(buffer, _)| buffer.descriptor == Some(id));
        require!(!is_posted, "an MR closed while a posted receive uses it");
        self.counts(id).registered_bytes -= self.regions.get(id).memory.len();
        self.cached.extend(self.regions.0.remove(&id).filter(|region| region.is_cached));
    }

    /// A descriptor that is not needed must still be good if it is given.
    pub(super) fn check_local(&self, endpoint: Id, buffer: &Buffer, access: u32) {
        let object = self.object(endpoint);
        let Some(descriptor) = buffer.descriptor else {
            let is_needed = object.personality.has(FI_MR_LOCAL) && buffer.memory.len() > 0;
            require!(!is_needed, "a missing local descriptor, under FI_MR_LOCAL");
            return;
        };
        let Some(region) = self.regions.0.get(&descriptor) else {
            violation!("a local descriptor that is closed or unknown")
        };
        require!(region.domain == object.parent, "a local descriptor of another domain");
        require!(region.serves(endpoint), "a local descriptor not enabled on this endpoint");
        require!(region.memory.covers(buffer.memory), "a local descriptor of other memory");
        let has_access = region.access & u64::from(access) != 0;
        require!(has_access, "a local descriptor without access {access:#x}");
    }

    /// The memory that `target` exposes at `remote`, if it does.
    pub(super) fn expose(
        &self,
        target: Id,
        remote: Remote,
        len: usize,
        access: u32,
    ) -> Option<Memory> {
        let object = self.object(target);
        let region = self.keyed(object.parent, remote.key)?;
        let base = if object.personality.has(FI_MR_VIRT_ADDR) { region.memory.start() } else { 0 };
        let part = region.memory.part((remote.addr as usize).checked_sub(base)?, len)?;
        (region.serves(target) && region.access & u64::from(access) != 0).then_some(part)
    }
}
