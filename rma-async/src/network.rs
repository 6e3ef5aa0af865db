//! Which network an endpoint is willing to use for the peers that it shares no memory with.

use std::fmt::Display;
use std::sync::Once;

use rma_core::error::{Result, invalid};
use rma_fabric::Choice;
use rma_net::Interface;

use crate::settings::{Encryption, Settings, Transport};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Network {
    None,
    TcpOnly,
    /// The fabric only for a peer that will use nothing else, and only where no encryption is wanted.
    Tcp,
    /// The fabric for a peer that has RDMA hardware too, and otherwise TCP.
    Rdma,
    FabricOnly,
}

impl Network {
    pub(crate) const ALL: [Self; 5] =
        [Self::None, Self::TcpOnly, Self::Tcp, Self::Rdma, Self::FabricOnly];

    /// This does not load libfabric, so [`choose_rdma`] may yet find that `Rdma` cannot be had.
    pub(crate) fn wanted(settings: &Settings) -> Self {
        match settings.transport {
            Transport::Shm => Self::None,
            Transport::Tcp => Self::TcpOnly,
            Transport::Fabric => Self::FabricOnly,
            Transport::Auto if settings.encryption == Encryption::On => Self::TcpOnly,
            Transport::Auto if settings.fabric.provider.is_some() => Self::FabricOnly,
            Transport::Auto if rma_fabric::has_hardware() => Self::Rdma,
            Transport::Auto => Self::Tcp,
        }
    }
}

/// Says once in each process that RDMA hardware goes unused.
pub(crate) fn warn_of_tcp(why: impl Display) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        rma_core::alert!("rma: this host has RDMA hardware, but TCP is used: {why}; set RMA_TRANSPORT=tcp if that is meant")
    });
}

/// Loads libfabric on a host that has RDMA hardware, and gives the provider that drives that hardware.
pub(crate) fn choose_rdma(settings: &Settings, job: u128) -> Result<Choice> {
    let choice = Choice::make(&settings.fabric, true, job)?;
    if choice.is_software() {
        Err(invalid(format!(
            "libfabric would use {}: {}",
            choice.summary().provider,
            choice.reason
        )))
    } else {
        Ok(choice)
    }
}

/// The interfaces that other hosts should reach us by, one for each rail of TCP. Names of RDMA devices are not for sockets.
/// Unless libfabric `has_vouched` for the names, each must be an interface or a device that the kernel knows.
pub(crate) fn interfaces(settings: &Settings, has_vouched: bool) -> Result<Vec<Interface>> {
    let list = settings.fabric.interface.as_deref();
    let is_known =
        |name| rma_fabric::is_device(name) || rma_net::choose_interfaces(Some(name)).is_ok();
    let may_name_devices = matches!(Network::wanted(settings), Network::Rdma | Network::FabricOnly);
    match rma_net::choose_interfaces(list) {
        Err(_)
            if may_name_devices
                && (has_vouched || list.into_iter().flat_map(rma_net::names).all(is_known)) =>
        {
            rma_net::choose_interfaces(None)
        }
        named => named,
    }
}
