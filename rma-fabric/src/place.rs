//! Where an endpoint should be, and how well an offer suits that.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr};

use rma_net::Interface;

use crate::ofi::{Kind, Summary};

pub(crate) struct Place<'a> {
    /// The addresses of the interface that was named.
    named: Vec<IpAddr>,
    /// A name that is no interface's.
    domain: Option<&'a str>,
    /// An address off the default route, which a peer has chosen to connect through.
    reached: Option<IpAddr>,
    pub(crate) control: IpAddr,
    pub(crate) reason: String,
}

/// The least is the best. Ranks spread over the NICs that are equal in this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Score {
    is_elsewhere: bool,
    /// efa-direct takes shorter messages than it says, and keeps none that find no receive.
    is_direct: bool,
    speed: Reverse<u64>,
    is_ethernet: bool,
    /// IPv4, then IPv6, then none. Both ends of a link need the same kind.
    address: u8,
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
        Self { domain: wish.filter(|_| named.is_empty()), named, reached: None, control, reason }
    }

    pub(crate) fn near(self, ip: Option<IpAddr>) -> Self {
        match ip.filter(|_| self.named.is_empty()) {
            Some(control) => Self {
                reached: Some(control).filter(|&ip| ip != self.control),
                control,
                reason: format!("the connection is at {control}"),
                ..self
            },
            None => self,
        }
    }

    /// Whether `offer` is where the user wants it, whatever its flaws.
    pub(crate) fn admits(&self, offer: &Summary) -> bool {
        match (self.domain, offer.ip) {
            (Some(name), _) => {
                [offer.device(), &offer.domain].iter().any(|known| known.eq_ignore_ascii_case(name))
            }
            (None, None) => true,
            (None, Some(ip)) if !self.named.is_empty() => self.named.contains(&ip),
            // An RDMA device is worth using wherever it is.
            (None, Some(ip)) => ip == self.control || offer.kind() == Kind::Verbs,
        }
    }

    /// `None` will not do.
    pub(crate) fn score(&self, offer: &Summary) -> Option<Score> {
        let is_here = |ip| Some(ip) == self.reached || self.named.contains(&ip);
        (self.admits(offer) && offer.flaw().is_none()).then(|| Score {
            is_elsewhere: !offer.ip.is_some_and(is_here),
            is_direct: offer.fabric == "efa-direct",
            speed: Reverse(offer.speed),
            is_ethernet: !offer.is_infiniband(),
            address: match offer.ip {
                Some(ip) if ip == self.control && !offer.is_hardware() => 0,
                Some(IpAddr::V4(_)) => 1,
                Some(IpAddr::V6(_)) => 2,
                None => 3,
            },
        })
    }

    /// Ranks the devices of `offers`, each by its best offer. Among equals, those that are near our cores come first.
    pub(crate) fn rank<T: AsRef<Summary>>(&self, offers: Vec<T>) -> Ranking<T> {
        let scored =
            offers.into_iter().filter_map(|offer| Some((self.score(offer.as_ref())?, offer)));
        let mut scored: Vec<_> = scored.collect();
        scored.sort_by_key(|&(score, _)| score);
        let (mut equals, mut rest) = (Vec::<T>::new(), Vec::<T>::new());
        let best = scored.first().map(|(score, offer)| (*score, offer.as_ref().fabric.clone()));
        for (score, offer) in scored {
            let this = offer.as_ref();
            if equals.iter().chain(&rest).all(|known| known.as_ref().device() != this.device()) {
                // NICs on different fabrics may not reach each other.
                let is_equal = best
                    .as_ref()
                    .is_some_and(|(best, fabric)| (*best, fabric) == (score, &this.fabric));
                if is_equal { &mut equals } else { &mut rest }.push(offer);
            }
        }
        equals.sort_by_cached_key(|offer| !offer.as_ref().locality.is_near());
        let near = equals.iter().take_while(|offer| offer.as_ref().locality.is_near()).count();
        let (shared, equal) = (if near == 0 { equals.len() } else { near }, equals.len());
        equals.extend(rest);
        Ranking { offers: equals, shared, equal }
    }
}

pub(crate) struct Ranking<T> {
    /// One for each device, the best first.
    pub(crate) offers: Vec<T>,
    /// How many of those this rank spreads over with its neighbours, and how many some rank of the host would.
    pub(crate) shared: usize,
    pub(crate) equal: usize,
}

#[cfg(test)]
mod tests {
    use rma_net::Locality;

    use super::*;

    impl AsRef<Summary> for Summary {
        fn as_ref(&self) -> &Self {
            self
        }
    }

    fn place(wish: Option<&str>, spans_hosts: bool) -> Place<'_> {
        let interfaces =
            [("eth0", "192.0.2.2"), ("ib0", "10.1.0.2"), ("lo", "127.0.0.1")].map(|(name, ip)| {
                Interface {
                    name: name.into(),
                    ip: ip.parse().unwrap(),
                    has_default_route: name == "eth0",
                }
            });
        Place::new(wish, &interfaces, spans_hosts)
    }

    fn offer(provider: &str, domain: &str, ip: &str) -> Summary {
        let (provider, fabric) = (provider.into(), provider.into());
        Summary {
            provider,
            fabric,
            domain: domain.into(),
            ip: ip.parse().ok(),
            ..Summary::default()
        }
    }

    fn verbs(domain: &str, ip: &str, link: &str, speed: u64) -> Summary {
        Summary { link: link.into(), speed, ..offer("verbs;ofi_rxm", domain, ip) }
    }

    fn pick(
        wish: Option<&str>,
        spans_hosts: bool,
        offers: &[(&str, &str, &str)],
    ) -> (String, Option<usize>) {
        let place = place(wish, spans_hosts);
        let offers: Vec<_> =
            offers.iter().map(|&(provider, domain, ip)| offer(provider, domain, ip)).collect();
        let best = place.rank(offers.clone()).offers.into_iter().next();
        (place.control.to_string(), offers.iter().position(|offer| Some(offer) == best.as_ref()))
    }

    /// The devices that a rank spreads over.
    fn shared(place: &Place<'_>, offers: &[Summary]) -> Vec<String> {
        let ranking = place.rank(offers.to_vec());
        ranking.offers[..ranking.shared].iter().map(|offer| offer.domain.clone()).collect()
    }

    #[test]
    fn the_fastest_link_wins_over_the_default_route_and_infiniband_wins_a_tie() {
        let front = verbs("front", "192.0.2.2", "Ethernet", 100);
        let ib = |speed| verbs("ib", "10.1.0.2", "InfiniBand", speed);
        let place = place(None, true);
        assert_eq!(shared(&place, &[front.clone(), ib(100)]), ["ib"]);
        assert_eq!(shared(&place, &[front.clone(), ib(56)]), ["front"]);
        assert_eq!(
            shared(&place, &[front.clone(), verbs("bare", "", "InfiniBand", 200)]),
            ["bare"]
        );
        assert_eq!(shared(&place, &[front.clone(), verbs("bare", "", "Ethernet", 200)]), ["front"]);
        assert_eq!(shared(&place, &[front, Summary { is_down: true, ..ib(200) }]), ["front"]);
    }

    #[test]
    fn a_rank_spreads_over_the_equal_nics_that_are_near_it_and_on_one_fabric() {
        let ours = rustix::thread::sched_getcpu().to_string();
        let on = |domain, cores: &str| Summary {
            locality: Locality { numa_node: Some(0), cores: Some(cores.into()) },
            ..verbs(domain, "", "InfiniBand", 100)
        };
        let (place, far) = (place(None, true), "5000-5003,5008");
        assert_eq!(
            shared(&place, &[on("a", far), on("b", &ours), on("c", "0-1023"), on("b", &ours)]),
            ["b", "c"]
        );
        assert_eq!(shared(&place, &[on("a", far), on("b", far)]), ["a", "b"]);
        assert_eq!(
            shared(&place, &[on("a", far), Summary { fabric: "other".into(), ..on("b", far) }]),
            ["a"]
        );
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
