//! What the user could improve. None of it makes a host unhealthy.

use super::layout::size;
use super::report::{Limits, Report};

/// The providers that pin no memory.
const SOFTWARE: [&str; 6] = ["tcp", "net", "sockets", "udp", "shm", "sm2"];
/// Fewer do not reach a thousand peers.
const ENOUGH_FILES: u64 = 4096;
/// From this many ranks on, rxm's buffers for each peer add up.
const LARGE_JOB: usize = 256;

/// `unused_rdma` is why jobs use TCP on a host that has RDMA hardware.
pub fn give(report: &Report, unused_rdma: Option<String>) -> Vec<String> {
    let routes = [&report.across_hosts, &report.one_host];
    let provider = routes.iter().find_map(|route| route.provider.as_deref());
    let is_unset = |name| report.settings.iter().all(|set| set.name != name);
    let ranks = report.job.as_ref().map_or(0, |job| job.ranks);
    let advice = [
        provider.and_then(|provider| memlock(provider, &report.limits)),
        files(&report.limits),
        provider.filter(|_| is_unset("FI_OFI_RXM_MSG_RX_SIZE")).and_then(rxm),
        provider
            .filter(|_| is_unset("FI_OFI_RXM_USE_SRX"))
            .and_then(|provider| crowd(provider, ranks)),
        network(report),
        unused_rdma.map(|why| format!("this host has RDMA hardware, but jobs use TCP: {why}")),
    ];
    advice.into_iter().flatten().collect()
}

fn memlock(provider: &str, limits: &Limits) -> Option<String> {
    let pins = !SOFTWARE.contains(&provider.split(';').next()?);
    let (memlock, heap) = (limits.memlock_bytes?, limits.heap_bytes?);
    (pins && memlock < heap).then(|| {
        format!(
            "{provider} pins the memory that it transfers, and only {} may be locked; set \
             `ulimit -l unlimited` (memlock in limits.conf, or LimitMEMLOCK for slurmd)",
            size(memlock)
        )
    })
}

fn files(limits: &Limits) -> Option<String> {
    let soft = limits.open_files_soft.filter(|&soft| soft < ENOUGH_FILES)?;
    let remedy = match limits.open_files_hard.unwrap_or(ENOUGH_FILES) {
        hard if hard > soft => format!("raise it with `ulimit -n {hard}`"),
        _ => "have the hard limit of `ulimit -n` raised (nofile in limits.conf)".into(),
    };
    Some(format!(
        "a rank may open only {soft} files, and needs about three for each peer in use; {remedy}"
    ))
}

fn rxm(provider: &str) -> Option<String> {
    let advice =
        "set FI_OFI_RXM_MSG_RX_SIZE=128 to cut each rank's endpoint from 70-130 MB to 18-33 MB";
    provider.ends_with(";ofi_rxm").then(|| advice.into())
}

fn crowd(provider: &str, ranks: usize) -> Option<String> {
    (provider.starts_with("verbs") && ranks >= LARGE_JOB).then(|| {
        format!("verbs pins 2 MiB for each peer in use; if ranks use most others, set FI_OFI_RXM_USE_SRX=1 and FI_UNIVERSE_SIZE={ranks}")
    })
}

/// Even an RDMA device needs an address beside it, for the control connections.
fn network(report: &Report) -> Option<String> {
    let control = report.across_hosts.control_address;
    let advice = if report.interfaces.is_empty() {
        "no network interface is up; TCP and the fabric need one, if only loopback"
    } else if report.interfaces.iter().all(|interface| interface.address.is_loopback()) {
        "only loopback is up, so no other host can reach this one; bring up an interface"
    } else if control.is_some_and(|address| address.is_loopback()) {
        "RMA_INTERFACE names loopback, which no other host can reach; unset it, or name another"
    } else {
        return None;
    };
    Some(advice.into())
}
