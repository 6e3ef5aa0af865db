//! Counts the ranks of a job that share this host's memory, and each of this rank's cgroups.
//!
//! Asking a launcher would cost every rank a look-up for every other. Instead the kernel counts: for
//! each limit, a rank takes a [`Seat`]. Once all have, the first free number is the count.

use rma_core::Rank;
use rma_core::error::{Result, system};
use rma_net::Seat;

use crate::memory::{MemoryLimit, heap_share};

/// This rank's entries, which count for as long as this lives.
pub(super) struct Census {
    size: Rank,
    entries: Vec<(MemoryLimit, Seat)>,
}

impl Census {
    /// `name` is the same in all the `size` ranks of the job, and in no other.
    pub(super) fn enter(name: u128, size: Rank) -> Result<Self> {
        let entries = MemoryLimit::all().map(|limit| {
            let scope = limit.cgroup.map_or("host".into(), |inode| inode.to_string());
            // If strangers have taken all the seats, the count is the whole job, which is safe.
            Ok((limit, Seat::take(format!("rma-census-{name:032x}-{scope}"), size)?))
        });
        let entries = entries.collect::<rustix::io::Result<_>>();
        Ok(Self {
            size,
            entries: entries.map_err(|error| system("count the ranks of this host", error))?,
        })
    }

    /// The default limit of this rank's heap, once all ranks have entered. The count misses ranks in
    /// other network namespaces, so the caller says whether the whole job `is_on_one_host`.
    pub(super) fn heap_limit(&self, is_on_one_host: bool) -> usize {
        heap_share(self.entries.iter().map(|(limit, seat)| {
            let has_all = is_on_one_host && limit.cgroup.is_none();
            (*limit, if has_all { self.size } else { seat.first_free() } as usize)
        }))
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
