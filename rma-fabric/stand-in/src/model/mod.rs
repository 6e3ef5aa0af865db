//! The network and its objects, with no pointers. An `Err` is a code to return, without its sign.

mod endpoint;
mod post;
mod progress;
mod queue;
mod region;

use std::collections::{BTreeMap, HashMap};

use rma_fabric_sys::*;

use crate::Counts;
use crate::nic::Nic;
use crate::personality::Personality;
use endpoint::{AddressVector, Endpoint};
use post::Flight;
pub use post::{Buffer, Request, Verb};
use queue::Queue;
use region::Region;
pub use region::{Registration, Remote};

/// The address of an object's `fid`, which is never reused. A region's is its descriptor too.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(pub usize);

pub type Outcome<T = ()> = Result<T, u32>;

/// The open objects of one class.
struct Table<T>(BTreeMap<Id, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Table<T> {
    fn get(&mut self, id: Id) -> &mut T {
        self.0.get_mut(&id).unwrap_or_else(|| violation!("an object of the wrong class"))
    }

    fn has(&self, id: Id) -> bool {
        self.0.contains_key(&id)
    }
}

/// What every object has. A fabric is its own parent.
#[derive(Clone, Copy)]
struct Object {
    parent: Id,
    personality: &'static Personality,
    nic: &'static Nic,
}

struct Domain {
    is_thread_safe: bool,
    is_entered: bool,
}

/// SplitMix64 from a fixed seed, so that the same calls meet the same fate.
#[derive(Default)]
struct Dice(u64);

impl Dice {
    fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    fn one_in(&mut self, n: u64) -> bool {
        self.roll().is_multiple_of(n)
    }
}

#[derive(Default)]
pub struct Network {
    objects: BTreeMap<Id, Object>,
    domains: Table<Domain>,
    vectors: Table<AddressVector>,
    queues: Table<Queue>,
    endpoints: Table<Endpoint>,
    regions: Table<Region>,
    /// Outlives the endpoints, since a peer may insert the address of one that has closed.
    addresses: HashMap<Vec<u8>, Id>,
    /// In the order of posting.
    flights: Vec<Flight>,
    dice: Dice,
    /// Closed regions whose keys still work, until their domain closes.
    cached: Vec<Region>,
    counts: BTreeMap<&'static str, Counts>,
    unplugged: Vec<String>,
}

impl Network {
    fn object(&self, id: Id) -> Object {
        *self.objects.get(&id).unwrap_or_else(|| violation!("a call on a closed or unknown object"))
    }

    pub fn personality(&self, id: Id) -> &'static Personality {
        self.object(id).personality
    }

    fn adopt(&mut self, parent: Id, child: Id) {
        self.objects.insert(child, Object { parent, ..self.object(parent) });
    }

    pub fn open_fabric(&mut self, id: Id, personality: &'static Personality) {
        self.objects.insert(id, Object { parent: id, personality, nic: &personality.nics[0] });
    }

    pub fn open_domain(
        &mut self,
        fabric: Id,
        id: Id,
        personality: &'static Personality,
        nic: &'static Nic,
        is_thread_safe: bool,
    ) -> Outcome {
        let open = &mut self.counts.entry(nic.name).or_default().open_domains;
        if nic.is_broken || *open == personality.most_domains {
            return Err(libc::ENOSPC as u32);
        }
        *open += 1;
        self.objects.insert(id, Object { parent: fabric, personality, nic });
        self.domains.0.insert(id, Domain { is_thread_safe, is_entered: false });
        Ok(())
    }

    /// Those of the NIC that `id` is on.
    fn counts(&mut self, id: Id) -> &mut Counts {
        self.counts.entry(self.object(id).nic.name).or_default()
    }

    pub fn total(&self, prefix: &str) -> Counts {
        let sum = |count: fn(&Counts) -> usize| {
            self.counts
                .iter()
                .filter(|(name, _)| name.starts_with(prefix))
                .map(|(_, it)| count(it))
                .sum()
        };
        Counts {
            open_domains: sum(|it| it.open_domains),
            registrations: sum(|it| it.registrations),
            registered_bytes: sum(|it| it.registered_bytes),
            transferred_bytes: sum(|it| it.transferred_bytes),
            emulated_reads: sum(|it| it.emulated_reads),
            wait_fds: sum(|it| it.wait_fds),
        }
    }

    pub fn unplug(&mut self, nic: String) {
        self.unplugged.push(nic);
    }

    fn is_unplugged(&self, id: Id) -> bool {
        self.unplugged
            .iter()
            .any(|name| self.objects.get(&id).is_some_and(|it| it.nic.name == name))
    }

    /// Starts a call on `id`, and gives the domain to `leave`.
    pub fn enter(&mut self, id: Id) -> Id {
        let owner = if self.domains.has(id) { id } else { self.object(id).parent };
        if let Some(domain) = self.domains.0.get_mut(&owner) {
            require!(
                domain.is_thread_safe || !domain.is_entered,
                "two threads inside one domain at once, under FI_THREAD_DOMAIN"
            );
            domain.is_entered = true;
        }
        owner
    }

    pub fn leave(&mut self, domain: Id) {
        if let Some(domain) = self.domains.0.get_mut(&domain) {
            domain.is_entered = false;
        }
    }

    pub fn bind(&mut self, id: Id, to: Id, flags: u64) -> Outcome {
        require!(self.object(id).parent == self.object(to).parent, "a binding across domains");
        if self.regions.has(id) {
            self.bind_region(id, to, flags)
        } else {
            self.bind_endpoint(id, to, flags)
        }
    }

    /// Gives the key of a region, which is not to be known before this.
    pub fn enable(&mut self, id: Id) -> Outcome<Option<u64>> {
        if self.regions.has(id) {
            Ok(Some(self.enable_region(id)))
        } else {
            self.enable_endpoint(id).map(|()| None)
        }
    }

    pub fn close(&mut self, id: Id) -> Outcome {
        if self.regions.has(id) {
            self.close_region(id);
        } else if self.endpoints.has(id) {
            self.close_endpoint(id)?;
        } else if self.objects.iter().any(|(&child, object)| object.parent == id && child != id)
            || self.endpoints.0.values().any(|endpoint| endpoint.is_bound_to(id))
        {
            return Err(FI_EBUSY);
        }
        if self.domains.0.remove(&id).is_some() {
            self.counts(id).open_domains -= 1;
            self.cached.retain(|region| region.domain != id);
        }
        self.vectors.0.remove(&id);
        self.queues.0.remove(&id);
        self.objects.remove(&id);
        Ok(())
    }
}
