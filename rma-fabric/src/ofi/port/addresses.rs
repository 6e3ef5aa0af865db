//! Turns the names of peers into addresses, and gives those up when no link has used them for a while.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::null_mut;

use rma_fabric_sys::fi_addr_t;

use super::{MAX_NAME, Port};

/// Removing an address breaks the provider's connection, under a peer that may be dialling again
/// at that moment. So the latest few stay.
const MOST_IDLE: usize = 64;

/// In words, since the provider reads a structure.
type Name = [u64; MAX_NAME / 8];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address(pub(super) fi_addr_t);

/// Two connections between the same endpoints share an address.
#[derive(Default)]
pub(super) struct Book {
    by_name: BTreeMap<Name, Address>,
    users: BTreeMap<Address, (Name, usize)>,
    idle: VecDeque<Address>,
}

impl Port {
    /// Makes a peer's [`name`](Self::name) usable, unless it is no address.
    pub(crate) fn insert(&mut self, mut name: [u8; MAX_NAME]) -> Option<Address> {
        name[MAX_NAME - 1] = 0;
        let name: Name = zerocopy::transmute!(name);
        let address = self.book.by_name.get(&name).copied().or_else(|| self.insert_new(&name))?;
        let Book { by_name, users, idle } = &mut self.book;
        let (first_name, count) = users.entry(address).or_insert((name, 0));
        by_name.insert(*first_name, address);
        *count += 1;
        idle.retain(|&other| other != address);
        Some(address)
    }

    fn insert_new(&mut self, name: &Name) -> Option<Address> {
        let (at, mut address) = (self.addresses.as_ptr(), 0);
        // SAFETY: this is `fi_av_insert`. It reads an address as long as ours, or a terminated string.
        let count = unsafe {
            call!((*at).ops, insert(at, name.as_ptr().cast(), 1, &mut address, 0, null_mut()))
        };
        (count == 1).then_some(Address(address))
    }

    pub(crate) fn name_of(&self, address: Address) -> [u8; MAX_NAME] {
        zerocopy::transmute!(self.book.users[&address].0)
    }

    /// Undoes one `insert`, for a link that has no operation with the provider.
    pub(crate) fn release(&mut self, address: Address) {
        let Book { by_name, users, idle } = &mut self.book;
        let (_, count) = users.get_mut(&address).expect("it has been inserted");
        *count -= 1;
        idle.extend((*count == 0).then_some(address));
        if idle.len() > MOST_IDLE
            && let Some(mut oldest) = idle.pop_front()
            && let Some((name, _)) = users.remove(&oldest)
        {
            by_name.remove(&name);
            let at = self.addresses.as_ptr();
            // SAFETY: this is `fi_av_remove`, of an address that no link or operation has.
            let _: i32 = unsafe { call!((*at).ops, remove(at, &mut oldest.0, 1, 0)) };
        }
    }
}
