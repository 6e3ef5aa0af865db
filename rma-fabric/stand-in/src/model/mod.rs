//! The network and its objects, with no pointers. An `Err` is a code to return, without its sign.

mod endpoint;
mod post;
mod progress;
mod queue;
mod region;

use std::collections::{BTreeMap, HashMap};

use rma_fabric_sys::*;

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
}

impl Network {
    fn object(&self, id: Id) -> Object {
        *self.objects.get(&id).unwrap_or_else(|| violation!("a call on a closed or unknown object"))
    }

    pub fn personality(&self, id: Id) -> &'static Personality {
        self.object(id).personality
    }

    fn adopt(&mut self, parent: Id, child: Id) {
        self.objects.insert(child, Object { parent, personality: self.personality(parent) });
    }

    pub fn open_fabric(&mut self, id: Id, personality: &'static Personality) {
        self.objects.insert(id, Object { parent: id, personality });
    }

    pub fn open_domain(&mut self, fabric: Id, id: Id, is_thread_safe: bool) {
        self.adopt(fabric, id);
        self.domains.0.insert(id, Domain { is_thread_safe, is_entered: false });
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
        self.domains.0.remove(&id);
        self.vectors.0.remove(&id);
        self.queues.0.remove(&id);
        self.objects.remove(&id);
        Ok(())
    }
}
