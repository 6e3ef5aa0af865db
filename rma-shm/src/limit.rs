//! The limit that cgroups put on this process's memory, which its segments count against.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

/// Version 1 has no word for no limit, and gives a number near 2^63 that depends on the page size.
const UNLIMITED: usize = usize::MAX / 4;

/// The tightest limit in bytes of this process's cgroup and its ancestors, if there is any.
pub fn cgroup_limit() -> Option<usize> {
    cgroup_limits().into_iter().map(|(_, limit)| limit).min()
}

/// The folder and the limit of each of those cgroups that has one.
pub fn cgroup_limits() -> Vec<(PathBuf, usize)> {
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    limits(&groups, |file| read_to_string(file).ok())
}

fn limits(groups: &str, read: impl Fn(&Path) -> Option<String>) -> Vec<(PathBuf, usize)> {
    let of_hierarchy = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let limit_of = |group: &Path| {
            let folder = Path::new(root).join(group);
            let limit = read(&folder.join(file))?.trim().parse().ok()?;
            (limit < UNLIMITED).then_some((folder, limit))
        };
        let ancestors = Path::new(group.trim_start_matches('/')).ancestors();
        Some(ancestors.filter_map(limit_of).collect::<Vec<_>>())
    };
    groups.lines().filter_map(of_hierarchy).flatten().collect()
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
    fn ancestors_count_in_either_version() {
        assert_eq!(limits("0::/job/step\n", read), [("/sys/fs/cgroup/job".into(), 4096)]);
        let hidden = limits("4:cpu,memory:/hidden/by/container\n0::/\n", read);
        assert_eq!(hidden, [("/sys/fs/cgroup/memory".into(), 8192)]);
        assert_eq!(limits("0::/\n", read), []);
    }

    #[test]
    fn the_huge_number_of_version_one_is_no_limit() {
        assert_eq!(limits("4:memory:/\n", |_| Some("9223372036854771712\n".into())), []);
    }
}
