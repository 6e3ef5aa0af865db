//! Makes the ranks' logs into figures, and names the hosts that are broken or slow.

use std::collections::{BTreeMap, BTreeSet};

use super::{Link, Log};
use crate::doctor::report::{Health, Host, Job, Spread, Timing};

/// A host is slow if its best link has under this share of the bandwidth that is usual for a host's best.
const SLOW_BANDWIDTH: f64 = 0.5;
/// The same for latency, which must also be above the usual by more than a busy core would add.
const SLOW_LATENCY: f64 = 3.0;
const NOISE_US: f64 = 20.0;

pub struct Findings {
    pub job: Job,
    pub problems: Vec<String>,
    pub advice: Vec<String>,
}

/// The median is the better of two middles, so that a job that is half slow still has a standard.
fn spread(values: impl Iterator<Item = f64>, is_more_better: bool) -> Option<Spread> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let (&min, &max) = values.first().zip(values.last())?;
    Some(Spread { min, median: values[(values.len() - usize::from(!is_more_better)) / 2], max })
}

struct Logs<'a> {
    logs: &'a [Log],
    /// For each rank, the links that start or end there, with their origins.
    touching: Vec<Vec<(usize, &'a Link)>>,
}

impl<'a> Logs<'a> {
    fn new(logs: &'a [Log]) -> Self {
        let mut this = Self { logs, touching: vec![Vec::new(); logs.len()] };
        for (from, link) in this.links() {
            [from, link.to].into_iter().for_each(|end| this.touching[end].push((from, link)));
        }
        this
    }

    fn links(&self) -> impl Iterator<Item = (usize, &'a Link)> + use<'a> {
        let size = self.logs.len();
        let all = self
            .logs
            .iter()
            .enumerate()
            .flat_map(|(from, log)| log.links.iter().map(move |link| (from, link)));
        all.filter(move |(_, link)| link.to < size)
    }

    /// The links between `rank` and other hosts, or if there are none, all its links.
    fn telling(&self, rank: usize) -> Vec<(usize, &'a Link)> {
        let leaves =
            |&(from, link): &(usize, &Link)| self.logs[from].host != self.logs[link.to].host;
        let all = &self.touching[rank];
        if all.iter().any(leaves) {
            all.iter().copied().filter(leaves).collect()
        } else {
            all.clone()
        }
    }

    /// A rank is broken if none of its telling links works. But if no other host of several has reported, the fault is with that of rank 0.
    fn broken(&self) -> BTreeSet<usize> {
        let (home, others): (Vec<_>, Vec<_>) =
            (0..self.logs.len()).partition(|&rank| self.logs[rank].host == self.logs[0].host);
        let hosts: BTreeSet<_> = others.iter().map(|&rank| &self.logs[rank].host).collect();
        let is_cut_off = hosts.len() > 1 && others.iter().all(|&rank| self.logs[rank].is_missing);
        let ranks = home.into_iter().chain(others.into_iter().filter(|_| !is_cut_off));
        ranks
            .filter(|&rank| self.telling(rank).iter().all(|(_, link)| link.error.is_some()))
            .collect()
    }

    fn describe(&self, from: usize, link: &Link) -> String {
        let (to, error) = (link.to, link.error.as_deref().unwrap_or_default());
        let [here, there] = [from, to].map(|rank| &self.logs[rank].host);
        format!("from rank {from} on {here} to rank {to} on {there}, {error}")
    }

    /// One for each host and each set of interfaces that its ranks use.
    fn hosts(&self, broken: &BTreeSet<usize>) -> Vec<Host> {
        let mut groups = BTreeMap::<_, Vec<usize>>::new();
        for (rank, log) in self.logs.iter().enumerate() {
            let own = self
                .telling(rank)
                .into_iter()
                .find(|&(from, link)| from == rank && link.error.is_none());
            let (transport, interfaces) =
                own.map(|(_, link)| (link.transport.clone(), link.interfaces.clone())).unzip();
            groups
                .entry((
                    &log.host,
                    interfaces.unwrap_or_default(),
                    transport,
                    broken.contains(&rank),
                ))
                .or_default()
                .push(rank);
        }
        let hosts = groups.into_iter().map(|((name, interfaces, transport, is_broken), ranks)| {
            let links = || ranks.iter().flat_map(|&rank| self.telling(rank)).map(|(_, link)| link);
            Host {
                name: name.clone(),
                transport,
                interfaces,
                latency_us: links().filter_map(|link| link.latency_us).reduce(f64::min),
                gb_per_s: links().filter_map(|link| link.gb_per_s).reduce(f64::max),
                health: if is_broken { Health::Broken } else { Health::Good },
                ranks,
            }
        });
        let mut hosts: Vec<_> = hosts.collect();
        hosts.sort_by_key(|host| host.ranks[0]);
        hosts
    }

    fn timings(&self) -> Vec<Timing> {
        let good = || self.links().map(|(_, link)| link).filter(|link| link.error.is_none());
        let transports: BTreeSet<_> = good().map(|link| &link.transport).collect();
        let timings = transports.into_iter().filter_map(|transport| {
            let links = || good().filter(|link| link.transport == *transport);
            Some(Timing {
                transport: transport.clone(),
                links: links().count(),
                latency_us: spread(links().filter_map(|link| link.latency_us), false)?,
                gb_per_s: spread(links().filter_map(|link| link.gb_per_s), true)?,
            })
        });
        timings.collect()
    }
}

/// Marks the slow ones among `hosts`, and says why each is.
fn find_slow(hosts: &mut [Host]) -> Vec<String> {
    let latency = spread(hosts.iter().filter_map(|host| host.latency_us), false);
    let bandwidth = spread(hosts.iter().filter_map(|host| host.gb_per_s), true);
    let Some((latency, bandwidth)) =
        latency.zip(bandwidth).map(|(one, other)| (one.median, other.median))
    else {
        return Vec::new();
    };
    let slow = hosts.iter_mut().filter_map(|host| {
        let (us, rate) = host.latency_us.zip(host.gb_per_s)?;
        (rate < SLOW_BANDWIDTH * bandwidth || us > (SLOW_LATENCY * latency).max(latency + NOISE_US)).then(|| {
            host.health = Health::Slow;
            format!(
                "host {} is slow: its best link has {us:.1} us and {rate:.2} GB/s, where {latency:.1} us and {bandwidth:.2} GB/s are usual",
                host.label()
            )
        })
    });
    slow.collect()
}

pub(super) fn judge(all: &[Log]) -> Findings {
    let logs = Logs::new(all);
    let broken = logs.broken();
    let mut hosts = logs.hosts(&broken);
    let advice = find_slow(&mut hosts);
    let failed = || logs.links().filter(|(_, link)| link.error.is_some());
    let of_hosts = hosts.iter().filter(|host| host.health == Health::Broken).map(|host| {
        let example =
            logs.telling(host.ranks[0]).first().map(|&(from, link)| logs.describe(from, link));
        format!("host {} is broken: {}", host.name, example.unwrap_or_default())
    });
    let others =
        failed().filter(|&(from, link)| !broken.contains(&from) && !broken.contains(&link.to));
    let mut problems: Vec<_> =
        of_hosts.chain(others.map(|(from, link)| logs.describe(from, link))).collect();
    if problems.is_empty() {
        // A link that fails takes the collectives with it.
        let mut errors = all
            .iter()
            .enumerate()
            .filter_map(|(rank, log)| Some((rank, &log.host, log.collectives.as_ref()?)));
        problems.extend(
            errors.next().map(|(rank, host, error)| format!("at rank {rank} on {host}, {error}")),
        );
    }
    let job =
        Job { ranks: all.len(), failed_links: failed().count(), timings: logs.timings(), hosts };
    Findings { job, problems, advice }
}

#[cfg(test)]
mod tests {
    use super::super::strides;
    use super::*;

    /// Four hosts of `size / 4` ranks. `rate` is that between two hosts, and `None` fails.
    fn logs(
        size: usize,
        host_of: fn(usize) -> usize,
        rate: fn(usize, usize) -> Option<f64>,
    ) -> Vec<Log> {
        let link = |from, to| {
            let (here, there) = (host_of(from), host_of(to));
            let gb_per_s = if here == there { Some(50.0) } else { rate(here, there) };
            let error = gb_per_s.is_none().then(|| "it is lost".into());
            Link { to, gb_per_s, latency_us: gb_per_s.map(|_| 2.0), error, ..Link::default() }
        };
        let log = |rank| {
            let is_missing = link(rank, 0).error.is_some();
            let targets = if is_missing {
                vec![0]
            } else {
                strides(size).iter().map(|it| (rank + it) % size).collect()
            };
            let links = targets.into_iter().map(|to| link(rank, to)).collect();
            Log { host: format!("n{}", host_of(rank)), links, is_missing, ..Log::default() }
        };
        (0..size).map(log).collect()
    }

    /// The hosts with `health`, which must be the same for ranks in blocks, for ranks that are dealt out, and for one on each host.
    fn named(health: Health, rate: fn(usize, usize) -> Option<f64>) -> Vec<String> {
        let layouts = [
            logs(64, |rank| rank / 16, rate),
            logs(64, |rank| rank % 4, rate),
            logs(4, |rank| rank, rate),
        ];
        let [first, rest @ ..] = layouts.map(|logs| {
            let hosts = judge(&logs).job.hosts.into_iter();
            hosts.filter(|host| host.health == health).map(|host| host.name).collect::<Vec<_>>()
        });
        assert!(rest.iter().all(|other| *other == first), "{first:?} {rest:?}");
        first
    }

    #[test]
    fn only_the_host_at_fault_is_named() {
        assert_eq!(named(Health::Good, |_, _| Some(10.0)).len(), 4);
        assert_eq!(
            named(Health::Slow, |a, b| Some(if a == 2 || b == 2 { 1.0 } else { 10.0 })),
            ["n2"]
        );
        assert_eq!(named(Health::Broken, |a, b| (a != 2 && b != 2).then_some(10.0)), ["n2"]);
        assert_eq!(named(Health::Broken, |a, b| (a != 0 && b != 0).then_some(10.0)), ["n0"]);
    }

    #[test]
    fn a_link_that_fails_between_healthy_hosts_is_a_problem_of_its_own() {
        let findings = judge(&logs(4, |rank| rank, |a, b| ((a, b) != (1, 2)).then_some(10.0)));
        assert_eq!(findings.problems, ["from rank 1 on n1 to rank 2 on n2, it is lost"]);
    }
}
