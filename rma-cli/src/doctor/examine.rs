//! Gathers the facts, and decides which of them are problems.

use std::env;

use rma_async::{Encryption, Transport};
use rma_fabric::Wishes;

use super::fabric::Survey;
use super::job::{self, Findings, Part};
use super::report::{Report, Route, SelfTest, SelfTests};
use super::{advice, deadline, host, nics, self_test};
use crate::transport;

/// `None` on a rank that leaves the report to rank 0. Unless it `may_join`, a launcher is only named.
pub fn examine(may_join: bool) -> Option<Report> {
    // These come before libfabric, whose providers set variables and raise limits as they load.
    let (settings, launcher) = (host::settings(), host::launcher());
    let wishes = Wishes::default().or_from(&|name| env::var_os(name));
    let has_filter = env::var_os("FI_PROVIDER").is_some_and(|names| !names.is_empty());
    let transport = transport::choose(None).ok();
    let heap_limit = host::heap_limit().map_err(|error| error.to_string());
    let (limits, interfaces) = (host::limits(heap_limit.clone().ok()), host::interfaces());
    let has_interfaces = !interfaces.is_empty();
    let (findings, join_error) = match (may_join && launcher.name.is_some()).then(job::check) {
        None | Some(Ok(Part::Alone)) => (None, None),
        Some(Ok(Part::Silent)) => return None,
        Some(Ok(Part::Reporter(findings))) => (Some(findings), None),
        Some(Err(error)) => (None, Some(error)),
    };
    let shm = self_test::run(Transport::Shm);

    let list = wishes.interface.clone();
    let rails = rma_net::choose_interfaces(list.as_deref());
    let tcp_route =
        rails.as_ref().map_or_else(Route::impossible, |rails| tcp_route(&rails[0], list.is_some()));
    let tcp =
        if tcp_route.error.is_none() { self_test::run(Transport::Tcp) } else { SelfTest::SKIPPED };

    let is_encrypted =
        env::var("RMA_ENCRYPTION").is_ok_and(|text| matches!(text.parse(), Ok(Encryption::On)));
    let may_choose = transport == Some("auto") && !is_encrypted;
    let asks_for_fabric = transport == Some("fabric") || (may_choose && wishes.provider.is_some());
    let is_wished = asks_for_fabric || wishes.library.is_some();
    let has_hardware = may_choose && rma_fabric::has_hardware();
    let survey = deadline::within("loading libfabric and listing its providers", move || {
        Survey::take(&wishes)
    });
    let is_stuck = survey.is_err();
    let Survey { libfabric, providers, mut nics, near, far, is_rdma } =
        survey.unwrap_or_else(Survey::without_library);
    let fabric = match near.error {
        None => self_test::run(Transport::Fabric),
        Some(_) => SelfTest::SKIPPED,
    };

    let uses_fabric = asks_for_fabric || (has_hardware && is_rdma);
    // To have no fabric is no fault, unless a setting asks for one or is what hides it.
    let needs_fabric = is_wished || is_stuck || (has_filter && libfabric.error.is_none());
    let errors = [
        heap_limit.as_ref().err(),
        launcher.error.as_ref(),
        join_error.as_ref(),
        near.error.as_ref().filter(|_| transport == Some("fabric")),
        far.error.as_ref().filter(|_| needs_fabric),
        tcp_route
            .error
            .as_ref()
            .filter(|_| !uses_fabric && transport != Some("shm") && has_interfaces),
        shm.error.as_ref(),
        tcp.error.as_ref(),
        fabric.error.as_ref(),
    ];
    let mut problems = Vec::new();
    for error in errors.into_iter().flatten() {
        if !problems.contains(error) {
            problems.push(error.clone());
        }
    }

    let (job, job_advice) = findings
        .map(|findings| {
            let Findings { job, problems: found, advice } = *findings;
            problems.extend(found);
            (job, advice)
        })
        .unzip();

    let unused_rdma = (has_hardware && !uses_fabric)
        .then(|| far.error.clone().or(far.reason.clone()).unwrap_or_default());
    let (one_host, across_hosts) = match (transport, heap_limit) {
        (Some(transport), _) => routes(transport, near, if uses_fabric { far } else { tcp_route }),
        (None, outcome) => {
            let route = Route::impossible(outcome.err().unwrap_or_default());
            (route.clone(), route)
        }
    };
    nics.iter_mut().filter(|_| !uses_fabric).for_each(|nic| nic.used_by = None);
    let rails: Vec<_> = rails.iter().flatten().map(|rail| &*rail.name).collect();
    nics.extend(nics::of_sockets(&interfaces, &rails, &across_hosts));
    let mut report = Report {
        healthy: problems.is_empty(),
        problems,
        advice: Vec::new(),
        libfabric,
        providers,
        interfaces,
        nics,
        settings,
        launcher,
        one_host,
        across_hosts,
        limits,
        self_test: SelfTests { shm, tcp, fabric },
        job,
    };
    report.advice = [job_advice.unwrap_or_default(), advice::give(&report, unused_rdma)].concat();
    Some(report)
}

fn tcp_route(interface: &rma_net::Interface, is_named: bool) -> Route {
    let reason = match is_named {
        true => "RMA_INTERFACE names the interface",
        false => "it is the likeliest interface to reach other hosts",
    };
    Route {
        transport: Some("tcp"),
        domain: Some(interface.name.clone()),
        address: Some(interface.ip),
        control_address: Some(interface.ip),
        reason: Some(reason.into()),
        ..Route::default()
    }
}

/// The routes within a host and between hosts. `near` is the fabric's within a host, and `far` the network's.
fn routes(transport: &str, mut near: Route, far: Route) -> (Route, Route) {
    let shm = |reason: &str| Route {
        transport: Some("shm"),
        reason: Some(reason.into()),
        ..Route::default()
    };
    match transport {
        "fabric" => {
            near.reason = near.reason.map(|reason| format!("RMA_TRANSPORT is fabric; {reason}"));
            (near, far)
        }
        "tcp" => {
            let reason = Some("RMA_TRANSPORT is tcp".into());
            (Route { transport: Some("tcp"), reason, ..Route::default() }, far)
        }
        "shm" => (
            shm("RMA_TRANSPORT is shm"),
            Route::impossible("RMA_TRANSPORT is shm; set it to auto for a job across hosts"),
        ),
        _ => (shm("it is the default within a host"), far),
    }
}
