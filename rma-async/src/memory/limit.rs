//! How much memory this process can count on.

/// The least that a heap's limit can be.
const LEAST: usize = 64 << 10;

/// Memory that ranks may have to share: the host's, or what a cgroup allows.
#[derive(Clone, Copy)]
pub(crate) struct MemoryLimit {
    /// Identifies the cgroup, with the same value in all its processes. `None` for the host's own limit.
    pub(crate) cgroup: Option<u64>,
    bytes: usize,
}

impl MemoryLimit {
    /// All the limits that apply to this process.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let info = rustix::system::sysinfo();
        let host = (info.totalram as usize).saturating_mul(info.mem_unit as usize);
        let cgroups = rma_shm::cgroup_limits().into_iter().filter(move |&(_, bytes)| bytes < host);
        // A cgroup's path depends on the namespace from which it is seen, and its inode does not.
        let inode = |folder| rustix::fs::stat(folder).map_or(0, |stat| stat.st_ino);
        let cgroups =
            cgroups.map(move |(folder, bytes)| Self { cgroup: Some(inode(folder)), bytes });
        cgroups.chain([Self { cgroup: None, bytes: host }])
    }
}

/// Divides half of each limit among the ranks that share it, and returns the smallest share.
pub(crate) fn heap_share(limits: impl Iterator<Item = (MemoryLimit, usize)>) -> usize {
    limits
        .map(|(limit, ranks)| limit.bytes / 2 / ranks.max(1))
        .fold(usize::MAX, usize::min)
        .max(LEAST)
}

/// The default heap limit for each of `ranks` ranks within this process.
pub(crate) fn default_heap_limit(ranks: usize) -> usize {
    heap_share(MemoryLimit::all().map(|limit| (limit, ranks)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    #[test]
    fn each_limit_is_divided_among_the_ranks_that_it_binds() {
        let host = (MemoryLimit { cgroup: None, bytes: 64 * GIB }, 8);
        let under = |bytes, ranks| {
            heap_share([host, (MemoryLimit { cgroup: Some(1), bytes }, ranks)].into_iter())
        };
        assert_eq!(under(16 * GIB, 8), GIB, "a cgroup for the job");
        assert_eq!(under(2 * GIB, 1), GIB, "a cgroup for each rank");
        assert_eq!(under(32 * GIB, 1), 4 * GIB, "cgroups that together exceed the host");
        assert_eq!(under(GIB, 1 << 20), LEAST);
    }
}
