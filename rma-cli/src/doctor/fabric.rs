//! What libfabric offers, and what a job would choose of it. Nothing here opens an endpoint.

use std::net::IpAddr;

use rma_fabric::{Choice, Wishes};

use super::nics;
use super::report::{Libfabric, Nic, Provider, Route};

pub struct Survey {
    pub libfabric: Libfabric,
    pub providers: Vec<Provider>,
    pub nics: Vec<Nic>,
    /// For a job on one host that is told to use the fabric, as the self-test is.
    pub near: Route,
    pub far: Route,
    /// The provider of `far` drives hardware.
    pub is_rdma: bool,
}

impl Survey {
    pub fn take(wishes: &Wishes) -> Self {
        let library = match rma_fabric::load(wishes) {
            Ok(library) => library,
            Err(error) => return Self::without_library(error.to_string()),
        };
        let mut providers = Vec::new();
        let offers = rma_fabric::offers(library);
        for offer in offers.iter().cloned() {
            let provider =
                Provider { name: offer.provider, domain: offer.domain, address: offer.ip };
            // Such an address is never chosen, and offers that differ only in their terms look alike.
            let is_link_local =
                matches!(offer.ip, Some(IpAddr::V6(ip)) if ip.is_unicast_link_local());
            if !is_link_local && !providers.contains(&provider) {
                providers.push(provider);
            }
        }
        let libfabric = Libfabric {
            file: Some(library.file.display().to_string()),
            version: Some(library.version.to_string()),
            error: None,
        };
        let [near, far] = [false, true]
            .map(|spans_hosts| Choice::make(wishes, spans_hosts, std::process::id().into()));
        let is_rdma = far.as_ref().is_ok_and(|choice| !choice.is_software());
        let nics = nics::of_rdma(&offers, far.as_ref().ok());
        Self { libfabric, providers, nics, near: route(near), far: route(far), is_rdma }
    }

    pub fn without_library(why: String) -> Self {
        let route = Route::impossible(&why);
        let libfabric = Libfabric { error: Some(why), ..Libfabric::default() };
        Self {
            libfabric,
            providers: Vec::new(),
            nics: Vec::new(),
            near: route.clone(),
            far: route,
            is_rdma: false,
        }
    }
}

fn route(choice: rma_async::Result<Choice>) -> Route {
    match choice {
        Ok(choice) => Route {
            transport: Some("fabric"),
            provider: Some(choice.summary().provider.clone()),
            domain: Some(choice.summary().domain.clone()),
            address: choice.summary().ip,
            control_address: Some(choice.control),
            reason: Some(choice.reason),
            error: None,
        },
        Err(error) => Route::impossible(error.to_string()),
    }
}
