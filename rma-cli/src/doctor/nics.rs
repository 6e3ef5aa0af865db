//! The host's NICs, and who would use each.

use rma_fabric::{Choice, Summary};
use rma_net::Locality;

use super::report::{Interface, Nic, Route};

const ALL: &str = "every rank";

fn striping(rails: &[&str], name: &str) -> Option<String> {
    let is_striped = rails.len() > 1 && rails.contains(&name);
    is_striped.then(|| format!("{ALL}, which stripes over {}", rails.join(", ")))
}

/// One for each device among `offers`. `choice` is that of a job across hosts, if that uses the fabric.
pub fn of_rdma(offers: &[Summary], choice: Option<&Choice>) -> Vec<Nic> {
    let mut offers: Vec<_> = offers.iter().filter(|offer| offer.is_hardware()).collect();
    offers.sort_by_key(|offer| (&offer.provider, offer.device(), offer.flaw()));
    offers.dedup_by_key(|offer| (&offer.provider, offer.device()));
    let nic = |offer: &&Summary| {
        let choice = choice.filter(|choice| choice.summary().provider == offer.provider);
        let users = choice.and_then(|choice| {
            let rails: Vec<_> = choice.rails().map(Summary::device).collect();
            let equals: Vec<_> = offers
                .iter()
                .filter(|it| choice.equals.iter().any(|name| name == it.device()))
                .collect();
            let neighbours = equals.iter().filter(|it| it.locality == offer.locality).count();
            let ranks = match &offer.locality.cores {
                Some(cores) if neighbours < equals.len() => format!("ranks on cores {cores}"),
                _ => "ranks".into(),
            };
            striping(&rails, offer.device()).or(equals.contains(&offer).then(|| match neighbours {
                _ if equals.len() == 1 => ALL.into(),
                1 => format!("the {ranks}"),
                _ => format!("one in {neighbours} of the {ranks}"),
            }))
        });
        Nic {
            name: offer.device().into(),
            provider: Some(offer.provider.clone()),
            link: Some(offer.link.clone()).filter(|link| !link.is_empty()),
            gbit_per_s: (offer.speed > 0).then(|| offer.speed as f64 / 1e9),
            numa_node: offer.locality.numa_node,
            used_by: users,
            flaw: offer.flaw(),
        }
    };
    offers.iter().map(nic).collect()
}

/// One for each interface that is not loopback. `rails` are those that TCP would use, if `route` is over TCP.
pub fn of_sockets(interfaces: &[Interface], rails: &[&str], route: &Route) -> Vec<Nic> {
    let mut names: Vec<_> =
        interfaces.iter().filter(|it| !it.address.is_loopback()).map(|it| &*it.name).collect();
    names.sort_unstable();
    names.dedup();
    let nic = |name: &str| {
        let megabits = std::fs::read_to_string(format!("/sys/class/net/{name}/speed")).ok();
        let is_control = interfaces
            .iter()
            .any(|it| it.name == name && Some(it.address) == route.control_address);
        let used_by = match route.provider.as_deref() {
            Some(provider) if !provider.starts_with("tcp") => {
                is_control.then(|| format!("{ALL}, for control connections"))
            }
            _ => striping(rails, name).or(is_control.then(|| ALL.into())),
        };
        Nic {
            name: name.into(),
            provider: None,
            link: None,
            gbit_per_s: megabits
                .and_then(|text| text.trim().parse::<u32>().ok())
                .map(|it| f64::from(it) / 1e3),
            numa_node: Locality::of(format!("/sys/class/net/{name}/device")).numa_node,
            used_by,
            flaw: None,
        }
    };
    names.into_iter().map(nic).collect()
}
