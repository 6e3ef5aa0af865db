//! Which network an endpoint is willing to use for the peers that it shares no memory with.

use rma_core::error::Result;
use rma_fabric::Choice;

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

/// Loads libfabric on a host that has RDMA hardware, and gives the provider that drives that hardware.
pub(crate) fn choose_rdma(settings: &Settings) -> Option<Choice> {
    let why = match Choice::make(&settings.fabric, true) {
        Ok(choice) if !choice.is_software() => return Some(choice),
        Ok(choice) => format!("libfabric offers only {}", choice.summary().provider),
        Err(error) => error.to_string(),
    };
    rma_core::log!(warn, why, "this host has RDMA hardware, but TCP is used");
    None
}

/// The interface that other hosts should reach us by.
pub(crate) fn interface(settings: &Settings) -> Result<rma_net::Interface> {
    let named = rma_net::choose_interface(settings.fabric.interface.as_deref());
    match Network::wanted(settings) {
        // The name may be that of an RDMA device, which has no address.
        Network::Rdma | Network::FabricOnly => named.or_else(|_| rma_net::choose_interface(None)),
        _ => named,
    }
}
