//! How much memory this process can count on.

/// Half of the host's memory or of the tightest cgroup limit, whichever is less.
pub(crate) fn default_heap_limit() -> usize {
    let info = rustix::system::sysinfo();
    let host = (info.totalram as usize).saturating_mul(info.mem_unit as usize);
    rma_shm::cgroup_limit().map_or(host, |limit| limit.min(host)) / 2
}
