//! The limit that cgroups put on this process's memory, which its segments count against.

use std::fs::read_to_string;
use std::path::Path;

/// Version 1 has no word for no limit, and gives a number near 2^63 that depends on the page size.
const UNLIMITED: usize = usize::MAX / 4;

/// The tightest limit in bytes of this process's cgroup and its ancestors, if there is any.
pub fn cgroup_limit() -> Option<usize> {
    let groups = read_to_string("/proc/self/cgroup").ok()?;
    tightest_limit(&groups, |file| read_to_string(file).ok())
}

fn tightest_limit(groups: &str, read: impl Fn(&Path) -> Option<String>) -> Option<usize> {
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
    groups.lines().filter_map(tightest).min().filter(|&limit| limit < UNLIMITED)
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
        assert_eq!(tightest_limit("0::/job/step\n", read), Some(4096));
        assert_eq!(tightest_limit("4:cpu,memory:/hidden/by/container\n0::/\n", read), Some(8192));
        assert_eq!(tightest_limit("0::/\n", read), None);
    }

    #[test]
    fn the_huge_number_of_version_one_is_no_limit() {
        assert_eq!(tightest_limit("4:memory:/\n", |_| Some("9223372036854771712\n".into())), None);
    }
}
