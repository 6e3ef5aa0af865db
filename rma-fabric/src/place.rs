//! Where an endpoint should be, and how well an offer suits that.

use std::net::{IpAddr, Ipv4Addr};

use rma_net::Interface;

use crate::ofi::Summary;

pub(crate) struct Place<'a> {
    /// The addresses of the interface that was named.
    named: Vec<IpAddr>,
    /// A name that is no interface's.
    domain: Option<&'a str>,
    pub(crate) control: IpAddr,
    pub(crate) reason: String,
}

impl<'a> Place<'a> {
    pub(crate) fn new(wish: Option<&'a str>, interfaces: &[Interface], spans_hosts: bool) -> Self {
        let is_wished = |interface: &&Interface| wish.is_some_and(|wish| interface.is_named(wish));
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

    pub(crate) fn near(self, ip: Option<IpAddr>) -> Self {
        match ip.filter(|_| self.named.is_empty()) {
            Some(control) => {
                Self { control, reason: format!("the connection is at {control}"), ..self }
            }
            None => self,
        }
    }

    /// The least is the best, and `None` will not do.
    pub(crate) fn score(&self, offer: &Summary) -> Option<impl Ord + Copy + use<>> {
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
}
