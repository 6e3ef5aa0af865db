//! Which library, provider and interface to use, and why.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use rma_core::error::{Cause, Result, invalid};
use rma_fabric_sys::Library;

use crate::interfaces::{Interface, interfaces};
use crate::ofi::{Offer, Summary};

/// The best first. Of the rest, `net` spins on its wait fd, `sockets` is slow, and `udp;ofi_rxd`
/// and `shm` hang when a peer dies, so those are used only if they are asked for by name.
const PREFERRED: [&str; 5] = ["cxi", "efa", "verbs;ofi_rxm", "tcp", "tcp;ofi_rxm"];

/// What the user has set.
#[derive(Clone, Debug, Default)]
pub struct Wishes {
    pub library: Option<PathBuf>,
    pub provider: Option<String>,
    /// The name or address of a network interface, or the name of a libfabric domain.
    pub interface: Option<String>,
}

impl Wishes {
    /// Fills in from the environment what is not set, and tidies all as people type it.
    pub fn or_from(&self, env: &dyn Fn(&str) -> Option<OsString>) -> Self {
        let text = |chosen: &Option<String>, name| {
            let text = chosen.clone().or_else(|| Some(env(name)?.to_string_lossy().into()))?;
            Some(text.trim().to_owned()).filter(|text| !text.is_empty())
        };
        let file = env("RMA_LIBFABRIC")
            .map(|file| file.to_str().map_or(file.clone(), |text| text.trim().into()));
        Self {
            library: self
                .library
                .clone()
                .or(file.map(PathBuf::from))
                .filter(|file| file != Path::new("")),
            provider: text(&self.provider, "RMA_PROVIDER")
                .map(|name| name.to_lowercase().replace(' ', "")),
            interface: text(&self.interface, "RMA_INTERFACE"),
        }
    }
}

pub struct Choice {
    pub(crate) offer: Offer,
    /// Where the control connections are accepted.
    pub control: IpAddr,
    pub reason: String,
}

pub fn load(wishes: &Wishes) -> Result<&'static Library> {
    let name = wishes.library.as_deref().unwrap_or(Path::new("libfabric.so.1"));
    Library::load(name).map_err(|error| {
        let remedy = match wishes.library {
            Some(_) => "RMA_LIBFABRIC must name a libfabric.so.1, or be unset",
            None => {
                "install it (`apt install libfabric1`, `dnf install libfabric`, or your site's \
                 module), or name its file in RMA_LIBFABRIC"
            }
        };
        Cause::Bootstrap(format!(
            "libfabric cannot be loaded from {}: {error}; {remedy}",
            name.display()
        ))
        .into()
    })
}

/// Every way in which any provider could serve us.
pub fn offers(library: &'static Library) -> Vec<Summary> {
    Offer::list(library, None)
        .into_iter()
        .filter(Offer::is_enough)
        .map(|offer| offer.summary)
        .collect()
}

impl Choice {
    /// Unless the job `spans_hosts` or an interface is named, our sockets stay on loopback.
    pub fn make(wishes: &Wishes, spans_hosts: bool) -> Result<Self> {
        let (library, interfaces) = (load(wishes)?, interfaces()?);
        let place = Place::new(wishes.interface.as_deref(), &interfaces, spans_hosts);
        let mut passed_over = Vec::new();
        for provider in providers(wishes.provider.as_deref()) {
            let offers = Offer::list(library, Some(provider)).into_iter();
            let offers: Vec<_> = offers
                .filter(|offer| offer.is_enough() && is_named(&offer.summary, provider))
                .collect();
            let why_not =
                if offers.is_empty() { "is absent" } else { "does not serve the interface" };
            let scored =
                offers.into_iter().filter_map(|offer| Some((place.score(&offer.summary)?, offer)));
            if let Some((_, offer)) = scored.min_by_key(|&(score, _)| score) {
                let provider = match wishes.provider {
                    Some(_) => "RMA_PROVIDER names the provider".into(),
                    None if passed_over.is_empty() => "it is the best provider".into(),
                    None => format!("it is the best provider here ({})", passed_over.join(", ")),
                };
                return Ok(Self {
                    offer,
                    control: place.control,
                    reason: format!("{provider}; {}", place.reason),
                });
            }
            passed_over.push(format!("{provider} {why_not}"));
        }
        Err(invalid(nothing_fits(wishes, library, &interfaces, &passed_over)))
    }

    pub fn summary(&self) -> &Summary {
        &self.offer.summary
    }
}

/// The full names to try for what the user gave.
fn providers(wish: Option<&str>) -> Vec<&str> {
    let is_meant =
        |full: &&str| wish.is_none_or(|wish| *full == wish || full.split(';').next() == Some(wish));
    let known: Vec<&str> = PREFERRED.into_iter().filter(is_meant).collect();
    if known.is_empty() { wish.into_iter().collect() } else { known }
}

/// libfabric also answers with layers over the provider that it was asked for.
fn is_named(offer: &Summary, provider: &str) -> bool {
    !PREFERRED.contains(&provider) || offer.provider == provider
}

fn nothing_fits(
    wishes: &Wishes,
    library: &'static Library,
    interfaces: &[Interface],
    passed_over: &[String],
) -> String {
    let list = |mut names: Vec<&str>| {
        names.sort_unstable();
        names.dedup();
        if names.is_empty() { "none".into() } else { names.join(", ") }
    };
    let offers = offers(library);
    let providers = list(offers.iter().map(|offer| &*offer.provider).collect());
    let places = interfaces.iter().map(|interface| &*interface.name);
    let places = list(places.chain(offers.iter().map(|offer| &*offer.domain)).collect());
    let set = |name, value: Option<&str>| {
        value.map(|value| format!(" with {name}={value}")).unwrap_or_default()
    };
    format!(
        "libfabric {} has no provider to use{}{}{}: {}; RMA_PROVIDER can be {providers}, and RMA_INTERFACE {places}",
        library.version,
        set("RMA_PROVIDER", wishes.provider.as_deref()),
        set("RMA_INTERFACE", wishes.interface.as_deref()),
        set("FI_PROVIDER", std::env::var("FI_PROVIDER").ok().as_deref()),
        passed_over.join(", "),
    )
}

/// Where the endpoint should be.
struct Place<'a> {
    /// The addresses of the interface that was named.
    named: Vec<IpAddr>,
    /// A name that is no interface's.
    domain: Option<&'a str>,
    control: IpAddr,
    reason: String,
}

impl<'a> Place<'a> {
    fn new(wish: Option<&'a str>, interfaces: &[Interface], spans_hosts: bool) -> Self {
        let is_wished = |interface: &&Interface| {
            wish.is_some_and(|wish| {
                interface.name.eq_ignore_ascii_case(wish) || wish.parse() == Ok(interface.ip)
            })
        };
        let named: Vec<IpAddr> =
            interfaces.iter().filter(is_wished).map(|interface| interface.ip).collect();
        let (control, reason) = match (named.first(), interfaces.first().filter(|_| spans_hosts)) {
            (Some(&ip), _) => (ip, "RMA_INTERFACE names the interface".into()),
            (None, Some(Interface { name, ip, has_default_route: true })) => {
                (*ip, format!("{name} has the default route"))
            }
            (None, Some(Interface { name, ip, .. })) => {
                (*ip, format!("{name} is the first interface that is up"))
            }
            (None, None) => (Ipv4Addr::LOCALHOST.into(), "sockets stay on loopback".into()),
        };
        Self { domain: wish.filter(|_| named.is_empty()), named, control, reason }
    }

    /// The least is the best, and `None` will not do.
    fn score(&self, offer: &Summary) -> Option<impl Ord + Copy + use<>> {
        let fits = match (self.domain, offer.ip) {
            // efa's domains are its devices with a suffix.
            (Some(name), _) => {
                let device = offer.domain.strip_suffix("-rdm").unwrap_or(&offer.domain);
                [device, &offer.domain].iter().any(|known| known.eq_ignore_ascii_case(name))
            }
            (None, None) => true,
            (None, Some(ip)) if !self.named.is_empty() => self.named.contains(&ip),
            // An RDMA device is worth using wherever it is.
            (None, Some(ip)) => ip == self.control || offer.provider.starts_with("verbs"),
        };
        let is_link_local = matches!(offer.ip, Some(IpAddr::V6(ip)) if ip.is_unicast_link_local());
        // efa-direct takes shorter messages than it says, and keeps none that find no receive.
        (fits && !is_link_local).then(|| {
            (
                offer.fabric == "efa-direct",
                offer.ip != Some(self.control),
                !matches!(offer.ip, Some(IpAddr::V4(_))),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pick(
        wish: Option<&str>,
        spans_hosts: bool,
        offers: &[(&str, &str, &str)],
    ) -> (String, Option<usize>) {
        let interfaces =
            [("eth0", "192.0.2.2"), ("ib0", "10.1.0.2"), ("lo", "127.0.0.1")].map(|(name, ip)| {
                Interface {
                    name: name.into(),
                    ip: ip.parse().unwrap(),
                    has_default_route: name == "eth0",
                }
            });
        let place = Place::new(wish, &interfaces, spans_hosts);
        let scored = offers.iter().enumerate().filter_map(|(index, &(provider, domain, ip))| {
            let offer = Summary {
                provider: provider.into(),
                fabric: provider.into(),
                domain: domain.into(),
                ip: ip.parse().ok(),
            };
            Some((place.score(&offer)?, index))
        });
        (place.control.to_string(), scored.min().map(|(_, index)| index))
    }

    #[test]
    fn sockets_leave_loopback_only_if_the_job_spans_hosts_or_the_user_asks() {
        let tcp = [
            ("tcp", "eth0", "fe80::1"),
            ("tcp", "ib0", "10.1.0.2"),
            ("tcp", "eth0", "192.0.2.2"),
            ("tcp", "lo", "127.0.0.1"),
        ];
        assert_eq!(pick(None, false, &tcp), ("127.0.0.1".into(), Some(3)));
        assert_eq!(pick(None, true, &tcp), ("192.0.2.2".into(), Some(2)));
        assert_eq!(pick(Some("IB0"), false, &tcp), ("10.1.0.2".into(), Some(1)));
        assert_eq!(pick(Some("10.1.0.2"), true, &tcp), ("10.1.0.2".into(), Some(1)));
        assert_eq!(pick(Some("eth7"), true, &tcp).1, None);
    }

    #[test]
    fn a_device_is_used_off_the_default_route_and_can_be_named() {
        let verbs =
            [("verbs;ofi_rxm", "mlx5_1", "2001:db8::2"), ("verbs;ofi_rxm", "mlx5_0", "10.1.0.2")];
        assert_eq!(pick(None, true, &verbs), ("192.0.2.2".into(), Some(1)));
        assert_eq!(pick(Some("mlx5_1"), true, &verbs), ("192.0.2.2".into(), Some(0)));
        assert_eq!(pick(Some("eth0"), true, &verbs).1, None);
        let efa = [
            ("efa-direct", "rdmap1-rdm", ""),
            ("efa", "rdmap0-rdm", ""),
            ("efa", "rdmap1-rdm", ""),
        ];
        assert_eq!(pick(Some("rdmap1"), true, &efa).1, Some(2));
        assert_eq!(pick(Some("ib0"), true, &efa), ("10.1.0.2".into(), Some(1)));
    }

    #[test]
    fn short_names_stand_for_full_ones_and_troublesome_providers_are_never_the_default() {
        assert_eq!(providers(Some("tcp")), ["tcp", "tcp;ofi_rxm"]);
        assert_eq!(providers(Some("tcp;ofi_rxm")), ["tcp;ofi_rxm"]);
        assert_eq!(providers(Some("verbs")), ["verbs;ofi_rxm"]);
        assert_eq!(providers(Some("psm3")), ["psm3"]);
        assert!(
            ["net", "sockets", "udp;ofi_rxd", "shm"]
                .iter()
                .all(|name| !providers(None).contains(name))
        );
    }
}
