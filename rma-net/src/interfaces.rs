//! The host's network interfaces, and which of them other hosts are likeliest to reach.

use std::net::IpAddr;

use rma_core::error::{Result, invalid, system};
use rma_os::typed;

/// One address of one interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub ip: IpAddr,
    /// The interface has the default route of this address's family.
    pub has_default_route: bool,
}

impl Interface {
    /// Whether `wish` is the name or the address.
    pub fn is_named(&self, wish: &str) -> bool {
        self.name.eq_ignore_ascii_case(wish) || wish.parse() == Ok(self.ip)
    }
}

/// Bridges for containers and virtual machines, which have the same address on every host.
const PRIVATE_BRIDGES: [&str; 5] = ["docker", "virbr", "br-", "cni", "podman"];

/// The addresses of the interfaces that are up, the likeliest first. A link-local IPv6 address means
/// nothing without its scope, so those are left out.
pub fn interfaces() -> Result<Vec<Interface>> {
    let all =
        if_addrs::get_if_addrs().map_err(|error| system("list the network interfaces", error))?;
    let [routes, ipv6_routes] = ["route", "ipv6_route"].map(|table| {
        std::fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap_or_default()
    });
    let (default, ipv6_default) = (default_route(&routes), ipv6_default_route(&ipv6_routes));
    let usable = all.into_iter().filter(|found| {
        found.is_oper_up() && !matches!(found.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local())
    });
    let mut list: Vec<_> = usable
        .map(|found| Interface {
            ip: found.ip(),
            has_default_route: Some(&*found.name)
                == if found.ip().is_ipv4() { default } else { ipv6_default },
            name: found.name,
        })
        .collect();
    rank(&mut list);
    Ok(list)
}

/// The names in the value of `RMA_INTERFACE`, one for each rail.
pub fn names(list: &str) -> Vec<&str> {
    list.split([',', ';', ' ']).map(typed::trim).filter(|name| !name.is_empty()).collect()
}

/// The address of each interface in the user's `list`, or else of the likeliest one.
pub fn choose_interfaces(list: Option<&str>) -> Result<Vec<Interface>> {
    let all = interfaces()?;
    let likeliest =
        all.first().ok_or_else(|| invalid("no network interface is up, not even loopback"))?;
    let Some(list) = list else { return Ok(vec![likeliest.clone()]) };
    let find = |name| {
        all.iter().find(|it| it.is_named(name)).cloned().ok_or_else(|| {
            let mut known: Vec<_> = all.iter().map(|it| &*it.name).collect();
            known.sort_unstable();
            known.dedup();
            invalid(format!(
                "RMA_INTERFACE is {list}, but no interface {name} is up; it can be {}",
                known.join(", ")
            ))
        })
    };
    names(list).into_iter().map(find).collect()
}

fn rank(list: &mut [Interface]) {
    list.sort_by_key(|Interface { name, ip, has_default_route }| {
        let is_private = PRIVATE_BRIDGES.iter().any(|prefix| name.starts_with(prefix));
        (ip.is_loopback(), !has_default_route, is_private, ip.is_ipv6())
    });
}

/// The interface of the first route to everywhere in the kernel's table.
fn default_route(table: &str) -> Option<&str> {
    table.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, "00000000", _, _, _, _, _, "00000000", ..] => Some(name),
        _ => None,
    })
}

/// The same for IPv6, whose table also has a route on loopback that refuses everything.
fn ipv6_default_route(table: &str) -> Option<&str> {
    table.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "00", .., name] if name != "lo" => Some(name),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_as_people_type_it() {
        for list in ["ib0,::1", "ib0, ::1,", "'ib0' '::1'", "ib0;::1"] {
            assert_eq!(names(list), ["ib0", "::1"]);
        }
    }

    #[test]
    fn the_default_route_of_ipv6_is_not_the_one_that_refuses() {
        let route =
            |length, name| format!("{0:032} {length} {0:032} 00 {0:032} 0 1 0 1 {name}\n", 0);
        let table = route("40", "eth0") + &route("00", "lo");
        assert_eq!(ipv6_default_route(&table), None);
        assert_eq!(ipv6_default_route(&(table + &route("00", "eth1"))), Some("eth1"));
    }

    #[test]
    fn the_default_route_comes_first_and_bridges_and_loopback_last() {
        let table = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU\n\
            ib0 0000010A 00000000 0001 0 0 0 0000FFFF 0\neth1 00000000 010200C0 0003 0 0 0 00000000 0\n";
        let found = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("ib0", "10.1.0.2"),
            ("eth1", "2001:db8::2"),
            ("eth1", "192.0.2.2"),
        ];
        let mut list = found.map(|(name, ip)| Interface {
            name: name.into(),
            ip: ip.parse().unwrap(),
            has_default_route: Some(name) == default_route(table),
        });
        rank(&mut list);
        assert_eq!(
            list.map(|interface| interface.ip.to_string()),
            ["192.0.2.2", "2001:db8::2", "10.1.0.2", "172.17.0.1", "127.0.0.1"]
        );
    }
}
