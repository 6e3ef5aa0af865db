//! What this process has been given: its settings, launcher, limits and interfaces.

use rma_async::{Result, Simulation, World};
use rma_launch::Member;
use rma_pmi::{Client, Detected};
use rustix::process::{Resource, getrlimit};

use super::report::{Interface, Launcher, Limits, Setting};

pub fn settings() -> Vec<Setting> {
    let all = std::env::vars_os().map(|(name, value)| Setting {
        name: name.to_string_lossy().into(),
        value: value.to_string_lossy().into(),
    });
    // RMA_LAUNCHER is a rank's ticket to its job, and reports get pasted in public.
    let is_shown = |Setting { name, .. }: &Setting| {
        (name.starts_with("RMA_") || name.starts_with("FI_")) && name != "RMA_LAUNCHER"
    };
    let mut settings: Vec<_> = all.filter(is_shown).collect();
    settings.sort_by(|one, other| one.name.cmp(&other.name));
    settings
}

/// Our own launcher comes first, as it does when a rank joins.
pub fn launcher() -> Launcher {
    if Member::is_launched() {
        return Launcher { name: Some("rma"), error: None };
    }
    let (name, error) = match Client::detect() {
        Detected::None => (None, None),
        Detected::Pmi1 => (Some("pmi1"), None),
        Detected::Pmix => (Some("pmix"), None),
        Detected::Unusable(error) => (None, Some(error.to_string())),
    };
    Launcher { name, error }
}

/// A simulated world reads the settings as a real one does, and needs no transport to work.
pub fn heap_limit() -> Result<u64> {
    let worlds = World::builder().simulated(1, Simulation::new(0))?;
    Ok(worlds[0].endpoint().stats().heap_limit() as u64)
}

pub fn limits(heap_bytes: Option<u64>) -> Limits {
    let files = getrlimit(Resource::Nofile);
    Limits {
        memlock_bytes: getrlimit(Resource::Memlock).current,
        open_files_soft: files.current,
        open_files_hard: files.maximum,
        cgroup_memory_bytes: rma_shm::cgroup_limit().map(|bytes| bytes as u64),
        heap_bytes,
    }
}

/// A failure to list them is reported by the choice of a provider, which lists them too.
pub fn interfaces() -> Vec<Interface> {
    let found = rma_net::interfaces().unwrap_or_default().into_iter();
    found
        .map(|found| Interface {
            name: found.name,
            address: found.ip,
            default_route: found.has_default_route,
        })
        .collect()
}
