//! How much memory this process can count on.

use std::fs::read_to_string;
use std::path::Path;

/// Half of the host's memory or of the tightest cgroup limit, whichever is less.
pub(crate) fn default_heap_limit() -> usize {
    let info = rustix::system::sysinfo();
    let host = (info.totalram as usize).saturating_mul(info.mem_unit as usize);
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(&groups, |file| read_to_string(file).ok()).map_or(host, |limit| limit.min(host))
        / 2
}

fn cgroup_limit(groups: &str, read: impl Fn(&Path) -> Option<String>) -> Option<usize> {
    let tightest = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let limit_of =
            |group: &Path| read(&Path::new(root).join(group).join(file))?.trim().parse().ok();
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(limit_of).min()
    };
    groups.lines().filter_map(tightest).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(file: &Path) -> Option<String> {
        Some(String::from(match file.to_str()? {
            "/sys/fs/cgroup/job/step/memory.max" => "max\n",
            "/sys/fs/cgroup/job/memory.max" => "4096\n",
            "/sys/fs/cgroup/memory/memory.limit_in_bytes" => "8192\n",
            _ => return None,
        }))
    }

    #[test]
    fn the_tightest_ancestor_counts_in_either_version() {
        assert_eq!(cgroup_limit("0::/job/step\n", read), Some(4096));
        assert_eq!(cgroup_limit("4:cpu,memory:/hidden/by/container\n0::/\n", read), Some(8192));
        assert_eq!(cgroup_limit("0::/\n", read), None);
    }
}
