//! The NICs of the imitated host. `STAND_IN_NICS` lists the only ones that are present, if it is set.

use std::net::Ipv4Addr;

use crate::personality::Personality;

#[derive(Clone, Copy)]
pub struct Nic {
    pub name: &'static str,
    /// The name of its fabric, if that is not the provider's.
    pub fabric: Option<&'static str>,
    pub link: &'static str,
    pub gigabits: usize,
    pub ip: Option<Ipv4Addr>,
    pub is_up: bool,
    /// It is offered, but no domain opens on it.
    pub is_broken: bool,
}

const fn ethernet(name: &'static str, gigabits: usize) -> Nic {
    Nic { name, fabric: None, link: "Ethernet", gigabits, ip: None, is_up: true, is_broken: false }
}

const fn infiniband(name: &'static str, host: u8) -> Nic {
    Nic { link: "InfiniBand", ip: Some(Ipv4Addr::new(198, 51, 100, host)), ..ethernet(name, 100) }
}

pub const CXI: &[Nic] = &[ethernet("cxi0", 200)];
pub const EFA: &[Nic] = &[
    ethernet("rdmap0", 100),
    ethernet("rdmap1", 100),
    ethernet("rdmap2", 100),
    ethernet("rdmap3", 100),
];
pub const PLAIN: &[Nic] = &[ethernet("nic0", 0)];

/// Only the four InfiniBand ports are worth using, and those that come before them all look better in some way.
pub const VERBS: &[Nic] = &[
    Nic { ip: Some(Ipv4Addr::LOCALHOST), ..ethernet("front", 25) },
    ethernet("no_address", 200),
    Nic { is_up: false, gigabits: 400, ..infiniband("down", 9) },
    Nic { fabric: Some(IWARP), ip: Some(Ipv4Addr::LOCALHOST), ..ethernet("iwarp", 400) },
    infiniband("mlx5_0", 1),
    infiniband("mlx5_1", 2),
    infiniband("mlx5_2", 3),
    infiniband("mlx5_3", 4),
    Nic { is_broken: true, gigabits: 56, ..infiniband("broken", 8) },
];

const IWARP: &str = "Ethernet-iWARP";

impl Nic {
    pub fn is_present(&self) -> bool {
        std::env::var("STAND_IN_NICS")
            .map_or(true, |list| list.split(',').any(|name| name == self.name))
    }

    pub fn is_iwarp(&self) -> bool {
        self.fabric == Some(IWARP)
    }

    pub fn domain(&self, of: &Personality) -> String {
        format!("{}{}", self.name, if of.name == "efa" { "-rdm" } else { "" })
    }
}
