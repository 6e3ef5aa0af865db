//! Where a device sits in its host.

use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Locality {
    pub numa_node: Option<u32>,
    /// The cores of that node, as in `0-15,32-47`.
    pub cores: Option<String>,
}

impl Locality {
    /// Reads the folder of a device in sysfs. A virtual device has no locality.
    pub fn of(device: impl AsRef<Path>) -> Self {
        let read = |name| std::fs::read_to_string(device.as_ref().join(name)).ok();
        let numa_node = read("numa_node").and_then(|text| text.trim().parse().ok());
        Self {
            numa_node,
            cores: numa_node.and(read("local_cpulist")).map(|text| text.trim().into()),
        }
    }

    /// Whether this thread may run on a core of the device's node. A device with no known node is near to all.
    pub fn is_near(&self) -> bool {
        let (Some(cores), Ok(allowed)) = (&self.cores, sched_getaffinity(None)) else {
            return true;
        };
        let ranges = cores.split(',').filter_map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(first.parse().ok()?..=last.parse().ok()?)
        });
        ranges.flatten().any(|core: usize| core < CpuSet::MAX_CPU && allowed.is_set(core))
    }
}
