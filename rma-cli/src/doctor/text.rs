//! The report for people.

use std::net::IpAddr;

use super::job;
use super::layout::{Page, group, list, size};
use super::report::{
    Health, Interface, Launcher, Limits, Nic, Provider, Report, Route, SelfTest, Setting, Status,
};

/// A large job can have thousands.
const MOST_PROBLEMS: usize = 32;
/// A host that runs containers can have hundreds of interfaces that no rank would use.
const MOST_IDLE: usize = 8;

pub fn render(report: &Report) -> String {
    let Report { libfabric, self_test, .. } = report;
    // One cause often fails several rows, and is spelled out once, at the end.
    let explain = |verdict: &str, error: &String| {
        let number = report.problems.iter().position(|problem| problem == error);
        match number {
            Some(number) => format!("{verdict}: see problem {}", number + 1),
            None => format!("{verdict}: {error}"),
        }
    };
    let route = |route: &Route| match &route.error {
        Some(_) if route.error == libfabric.error => vec!["not possible without libfabric".into()],
        Some(error) => vec![explain("not possible", error)],
        None => chosen(route),
    };
    let test = |kind: &str, test: &SelfTest| {
        let name = test.transport.as_deref().unwrap_or(kind);
        match (&test.error, test.status) {
            (Some(error), _) => explain(&format!("{name} FAILED"), error),
            (None, Status::Skipped) => {
                format!("{name} skipped: there is no provider or interface to test")
            }
            (None, _) => format!("{name} passed"),
        }
    };

    let mut page = Page::default();
    if let (Some(file), Some(version)) = (&libfabric.file, &libfabric.version) {
        page.row("libfabric", [format!("{version}, {file}")]);
        page.row("providers", or_none(providers(&report.providers)));
    }
    page.row("libfabric", libfabric.error.iter().map(|error| explain("none", error)));
    page.row("interfaces", or_none(interfaces(&report.interfaces)));
    page.row("NICs", nics(&report.nics));
    page.row("settings", or_none(settings(&report.settings)));
    let error = report.launcher.error.as_ref().map(|error| explain("unusable", error));
    page.row("launcher", [error.unwrap_or_else(|| launcher(&report.launcher).into())]);
    page.row("limits", limits(&report.limits));
    page.line("");
    page.row("one host", route(&report.one_host));
    page.row("across hosts", route(&report.across_hosts));
    page.row(
        "self-test",
        [
            test("shm", &self_test.shm),
            test("tcp", &self_test.tcp),
            test("fabric", &self_test.fabric),
        ],
    );
    page.line("");
    report.job.iter().for_each(|found| job::text::render(found, &mut page));
    page.row("advice", &report.advice);
    for (index, problem) in report.problems.iter().enumerate().take(MOST_PROBLEMS) {
        page.row(&format!("problem {}", index + 1), [problem]);
    }
    let more = report.problems.len().checked_sub(MOST_PROBLEMS + 1);
    page.row("problems", more.map(|more| format!("{} more are in --json", more + 1)));
    page.row("result", [verdict(report)]);
    page.0
}

fn verdict(report: &Report) -> &'static str {
    if !report.healthy {
        "NOT healthy"
    } else if let Some(job) = &report.job {
        if job.hosts.iter().any(|host| host.health == Health::Slow) {
            "healthy, but some hosts are slow"
        } else {
            "healthy, on every rank of the job"
        }
    } else if report.across_hosts.control_address.is_none_or(|address| address.is_loopback()) {
        "healthy for jobs on one host only"
    } else {
        "healthy, as far as one host can tell"
    }
}

fn chosen(route: &Route) -> Vec<String> {
    let reason = route.reason.as_deref().unwrap_or_default();
    match (&route.provider, &route.domain, route.control_address) {
        (Some(provider), Some(domain), Some(control)) => vec![
            format!(
                "{provider} on {}, control connections on {control}",
                at(domain, route.address)
            ),
            format!("because {reason}"),
        ],
        (None, Some(interface), _) => {
            vec![format!("TCP on {}, because {reason}", at(interface, route.address))]
        }
        _ if route.transport == Some("tcp") => vec![format!("TCP, because {reason}")],
        _ => vec![format!("shared memory, because {reason}")],
    }
}

/// Providers that serve the same places, as the software ones do, share a line.
fn providers(all: &[Provider]) -> Vec<String> {
    let by_name = group(all.iter().map(|one| (&*one.name, (&*one.domain, one.address))));
    let by_places = group(by_name.into_iter().map(|(name, mut places)| {
        places.sort_by_key(|&(domain, ip)| (ip.is_some_and(|ip| ip.is_loopback()), domain, ip));
        (places, name)
    }));
    let lines = by_places.into_iter().map(|(places, names)| {
        let domains = group(places).into_iter();
        let domains =
            domains.map(|(domain, addresses)| at(domain, addresses.into_iter().flatten()));
        format!("{} on {}", names.join(", "), list(domains))
    });
    lines.collect()
}

fn interfaces(all: &[Interface]) -> Vec<String> {
    let groups = group(all.iter().map(|one| ((&*one.name, one.default_route), one.address)));
    let each = groups.into_iter().map(|((name, is_default), addresses)| {
        at(name, addresses) + if is_default { " with the default route" } else { "" }
    });
    vec![list(each)]
}

fn nics(all: &[Nic]) -> impl Iterator<Item = String> {
    let (listed, idle): (Vec<_>, Vec<_>) =
        all.iter().partition(|nic| nic.provider.is_some() || nic.used_by.is_some());
    listed.into_iter().chain(idle.into_iter().take(MOST_IDLE)).map(|nic| {
        let facts = [
            nic.provider.clone(),
            nic.link.clone(),
            Some(nic.gbit_per_s.map_or("speed unknown".into(), |speed| format!("{speed} Gbit/s"))),
            Some(nic.numa_node.map_or("no NUMA node".into(), |node| format!("NUMA node {node}"))),
        ];
        let users = match (&nic.used_by, nic.flaw) {
            (Some(users), _) => format!("used by {users}"),
            (None, Some(flaw)) => format!("never used, since {flaw}"),
            (None, None) => "not used".into(),
        };
        format!(
            "{}: {}; {users}",
            nic.name,
            facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
        )
    })
}

fn settings(all: &[Setting]) -> Vec<String> {
    let each = all.iter().map(|Setting { name, value }| {
        let is_plain = !value.is_empty() && !value.contains(char::is_whitespace);
        if is_plain { format!("{name}={value}") } else { format!("{name}={value:?}") }
    });
    vec![each.collect::<Vec<_>>().join(" ")]
}

fn launcher(launcher: &Launcher) -> &str {
    match launcher.name {
        Some("rma") => "rma run",
        Some("pmi1") => "PMI-1, as from mpiexec or srun --mpi=pmi2",
        Some("pmix") => "PMIx, as from mpirun or srun --mpi=pmix",
        other => other.unwrap_or("none"),
    }
}

fn limits(limits: &Limits) -> [String; 2] {
    let bytes = |limit: Option<u64>| limit.map_or("unlimited".into(), size);
    let count = |limit: Option<u64>| limit.map_or("unlimited".into(), |count| count.to_string());
    [
        format!(
            "memlock {}, open files {} (hard limit {})",
            bytes(limits.memlock_bytes),
            count(limits.open_files_soft),
            count(limits.open_files_hard),
        ),
        format!(
            "cgroup memory {}, heap of each rank {}",
            bytes(limits.cgroup_memory_bytes),
            limits.heap_bytes.map_or("unknown".into(), size),
        ),
    ]
}

fn at(name: &str, addresses: impl IntoIterator<Item = IpAddr>) -> String {
    let addresses = list(addresses.into_iter().map(|address| address.to_string()));
    if addresses.is_empty() { name.into() } else { format!("{name} ({addresses})") }
}

fn or_none(entries: Vec<String>) -> Vec<String> {
    if entries.iter().all(String::is_empty) { vec!["none".into()] } else { entries }
}
