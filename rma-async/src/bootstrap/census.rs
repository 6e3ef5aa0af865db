//! Counts the ranks of a job that share this host's memory, and each of this rank's cgroups.
//!
//! Asking a launcher would cost every rank a look-up for every other. Instead the kernel counts: for
//! each limit, a rank binds the first free one of a numbered series of abstract socket names. Once
//! all have, the first free number is the count.

use rma_core::Rank;
use rma_core::error::{Result, system};
use rma_fork::CloseOnFork;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::memory::{MemoryLimit, heap_share};

/// This rank's entries, which count for as long as this lives.
pub(super) struct Census(Vec<Entry>);

struct Entry {
    limit: MemoryLimit,
    series: String,
    size: Rank,
    socket: CloseOnFork,
}

impl Census {
    /// `name` is the same in all the `size` ranks of the job, and in no other.
    pub(super) fn enter(name: u128, size: Rank) -> Result<Self> {
        let entries = MemoryLimit::all().map(|limit| Entry::new(limit, name, size));
        let entries = entries.collect::<rustix::io::Result<_>>();
        entries.map(Self).map_err(|error| system("count the ranks of this host", error))
    }

    /// The default limit of this rank's heap, once all ranks have entered. The count misses ranks in
    /// other network namespaces, so the caller says whether the whole job `is_on_one_host`.
    pub(super) fn heap_limit(&self, is_on_one_host: bool) -> usize {
        heap_share(self.0.iter().map(|entry| {
            let has_all = is_on_one_host && entry.limit.cgroup.is_none();
            (entry.limit, if has_all { entry.size } else { entry.first_free() } as usize)
        }))
    }
}

impl Entry {
    fn new(limit: MemoryLimit, name: u128, size: Rank) -> rustix::io::Result<Self> {
        let socket = CloseOnFork::open(|| {
            rustix::net::socket_with(
                AddressFamily::UNIX,
                SocketType::DGRAM,
                SocketFlags::CLOEXEC,
                None,
            )
        })?;
        let scope = limit.cgroup.map_or("host".into(), |inode| inode.to_string());
        let this = Self { limit, series: format!("rma-census-{name:032x}-{scope}"), size, socket };
        let mut binds =
            (this.first_free()..size).map(|at| rustix::net::bind(&this.socket, &this.name(at)));
        // If strangers have taken all the names, the count is the whole job, which is safe.
        binds.find(|bound| *bound != Err(Errno::ADDRINUSE)).transpose()?;
        Ok(this)
    }

    fn name(&self, number: Rank) -> SocketAddrUnix {
        SocketAddrUnix::new_abstract_name(format!("{}-{number}", self.series).as_bytes())
            .expect("the name is short")
    }

    /// The names that are taken come first, so this is a binary search.
    fn first_free(&self) -> Rank {
        let (mut low, mut high) = (0, self.size);
        while low < high {
            let middle = low.midpoint(high);
            match rustix::net::connect(&self.socket, &self.name(middle)) {
                Err(Errno::CONNREFUSED) => high = middle,
                // A socket that is connected to another refuses with `EPERM`.
                _ => low = middle + 1,
            }
        }
        low
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_counts_those_of_its_own_job_that_have_entered() {
        let name = u128::from(getrandom::u64().unwrap());
        let _other_job = Census::enter(name + 1, 1000).unwrap();
        let ranks: Vec<_> = (0..37).map(|_| Census::enter(name, 1000).unwrap()).collect();
        for rank in &ranks {
            assert_eq!(rank.heap_limit(false), crate::memory::default_heap_limit(37));
        }
    }
}
