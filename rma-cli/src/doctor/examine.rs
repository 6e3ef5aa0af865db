//! Gathers the facts, and decides which of them are problems.

use std::env;

use rma_async::Transport;
use rma_fabric::Wishes;

use super::fabric::Survey;
use super::report::{Report, Route, SelfTest, SelfTests};
use super::{advice, deadline, host, self_test};
use crate::transport;

pub fn examine() -> Report {
    // These come before libfabric, whose providers set variables and raise limits as they load.
    let (settings, launcher) = (host::settings(), host::launcher());
    let wishes = Wishes::default().or_from(&|name| env::var_os(name));
    let has_filter = env::var_os("FI_PROVIDER").is_some_and(|names| !names.is_empty());
    let transport = transport::choose(None).ok();
    let heap_limit = host::heap_limit().map_err(|error| error.to_string());
    let (limits, interfaces) = (host::limits(heap_limit.clone().ok()), host::interfaces());
    let shm = self_test::run(Transport::Shm);

    let is_wished = transport == Some("fabric")
        || wishes.library.is_some()
        || wishes.provider.is_some()
        || wishes.interface.is_some();
    let survey = deadline::within("loading libfabric and listing its providers", move || {
        Survey::take(&wishes)
    });
    let is_stuck = survey.is_err();
    let Survey { libfabric, providers, near, far } = survey.unwrap_or_else(Survey::without_library);
    let fabric = match near.error {
        None => self_test::run(Transport::Fabric),
        Some(_) => SelfTest::SKIPPED,
    };

    // To have no fabric is no fault, unless a setting asks for one or is what hides it.
    let needs_fabric = is_wished || is_stuck || (has_filter && libfabric.error.is_none());
    let errors = [
        heap_limit.as_ref().err(),
        launcher.error.as_ref(),
        near.error.as_ref().filter(|_| transport == Some("fabric")),
        far.error.as_ref().filter(|_| needs_fabric),
        shm.error.as_ref(),
        fabric.error.as_ref(),
    ];
    let mut problems = Vec::new();
    for error in errors.into_iter().flatten() {
        if !problems.contains(error) {
            problems.push(error.clone());
        }
    }

    let (one_host, across_hosts) = match (transport, heap_limit) {
        (Some(transport), _) => routes(transport, near, far),
        (None, outcome) => {
            let route = Route::impossible(outcome.err().unwrap_or_default());
            (route.clone(), route)
        }
    };
    let mut report = Report {
        healthy: problems.is_empty(),
        problems,
        advice: Vec::new(),
        libfabric,
        providers,
        interfaces,
        settings,
        launcher,
        one_host,
        across_hosts,
        limits,
        self_test: SelfTests { shm, fabric },
    };
    report.advice = advice::give(&report);
    report
}

/// What RMA_TRANSPORT makes of the fabric's routes within a host and between hosts.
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
        "shm" => (
            shm("RMA_TRANSPORT is shm"),
            Route::impossible("RMA_TRANSPORT is shm; set it to auto for a job across hosts"),
        ),
        _ => (shm("it is the default within a host"), far),
    }
}
