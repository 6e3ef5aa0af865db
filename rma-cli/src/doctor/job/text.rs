//! The rows of the report that describe the job.

use std::collections::BTreeSet;

use crate::doctor::layout::{Page, list};
use crate::doctor::report::{Health, Host, Job, Spread, Timing};

/// The healthy hosts that get a line each.
const MOST_HEALTHY: usize = 16;

pub fn render(job: &Job, page: &mut Page) {
    let names: BTreeSet<_> = job.hosts.iter().map(|host| &host.name).collect();
    let passed: usize = job.timings.iter().map(|timing| timing.links).sum();
    page.row(
        "job",
        [format!(
            "ranks {}, hosts {}, links passed {passed}, links failed {}",
            job.ranks,
            names.len(),
            job.failed_links
        )],
    );
    let figures = |what: fn(&Timing) -> &Spread, unit: &'static str| {
        job.timings.iter().map(move |timing| {
            let Spread { min, median, max } = what(timing);
            format!("{}: {median:.2} {unit} (from {min:.2} to {max:.2})", timing.transport)
        })
    };
    page.row("latency", figures(|timing| &timing.latency_us, "us"));
    page.row("bandwidth", figures(|timing| &timing.gb_per_s, "GB/s"));
    let (good, bad): (Vec<_>, Vec<_>) =
        job.hosts.iter().partition(|host| host.health == Health::Good);
    let more = good
        .len()
        .checked_sub(MOST_HEALTHY + 1)
        .map(|more| format!("and {} more in --json", more + 1));
    page.row(
        "hosts",
        bad.into_iter().chain(good.into_iter().take(MOST_HEALTHY)).map(host).chain(more),
    );
    page.line("");
}

fn host(host: &Host) -> String {
    let ranks = list(host.ranks.iter().map(usize::to_string));
    let figures = host.latency_us.zip(host.gb_per_s);
    let figures = figures
        .map(|(us, rate)| format!("; at best {us:.2} us, {rate:.2} GB/s"))
        .unwrap_or_default();
    let mark = match host.health {
        Health::Good => "",
        Health::Slow => " SLOW",
        Health::Broken => " BROKEN",
    };
    format!(
        "{}{mark}: {} {ranks}{figures}",
        host.label(),
        if host.ranks.len() == 1 { "rank" } else { "ranks" }
    )
}
