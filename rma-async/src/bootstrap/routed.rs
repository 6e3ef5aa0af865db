//! The transports of a rank whose job uses a network, and which of them leads to each other rank.

use std::net::Ipv4Addr;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Result, lost};
use rma_core::transport::Transport;
use rma_fabric::{Choice, FabricTransport};
use rma_net::Membership;
use rma_shm::ShmTransport;
use rma_tcp::TcpTransport;

use super::Store;
use super::records::{Card, Door, HostId, Record};
use crate::engine::base::{Directory, Routes, Way};
use crate::network::{self, Network};
use crate::settings::{Encryption, Settings};

pub(super) struct Routed {
    shm: Option<Box<ShmTransport>>,
    pub(super) fabric: Option<Box<FabricTransport>>,
    tcp: Option<Box<TcpTransport>>,
    pub(super) card: Card,
}

fn open_tcp(
    settings: &Settings,
    membership: Membership,
    spans_hosts: bool,
) -> Result<TcpTransport> {
    let ip = match spans_hosts || settings.fabric.interface.is_some() {
        true => network::interface(settings)?.ip,
        false => Ipv4Addr::LOCALHOST.into(),
    };
    TcpTransport::open(
        membership,
        ip,
        settings.ports.clone(),
        settings.encryption == Encryption::On,
    )
}

impl Routed {
    pub(super) fn open(
        settings: &Settings,
        membership: Membership,
        spans_hosts: bool,
        shm: Option<Box<ShmTransport>>,
    ) -> Result<Self> {
        let wanted = Network::wanted(settings);
        let choice = match wanted {
            Network::FabricOnly => Some(Choice::make(&settings.fabric, spans_hosts)?),
            Network::Rdma => network::choose_rdma(settings),
            _ => None,
        };
        let fabric = choice.map(|choice| {
            rma_core::log!(debug, rank = membership.rank, offer = ?choice.summary(), reason = choice.reason, "fabric chosen");
            FabricTransport::open(choice, membership.clone(), settings.may_sleep())
        });
        let fabric = fabric.transpose()?.map(Box::new);
        let tcp =
            (wanted != Network::FabricOnly).then(|| open_tcp(settings, membership, spans_hosts));
        let tcp = tcp.transpose()?.map(Box::new);
        let card = Card {
            host: HostId::ours(settings),
            fabric: Door::new(fabric.as_ref().map(|fabric| fabric.address())),
            tcp: Door::new(tcp.as_ref().and_then(|tcp| tcp.address())),
        };
        Ok(Self { shm, fabric, tcp, card })
    }

    /// `cards` has those of all ranks, and is asked only for the peers that come to be used.
    pub(super) fn into_routes(self, rank: Rank, cards: Arc<dyn Store>) -> Result<Routes> {
        let (ours, mut all) = (self.card, Vec::<Box<dyn Transport>>::new());
        let mut add = |transport| {
            all.push(transport);
            all.len() - 1
        };
        let (shm, fabric, tcp) =
            (self.shm.map(|it| add(it)), self.fabric.map(|it| add(it)), self.tcp.map(|it| add(it)));
        let directory = Directory::start(move |peer| {
            let card = Card::fetch(&*cards, peer)
                .map_err(|error| lost(peer, format!("its address is not to be had: {error}")))?;
            let near = shm.filter(|_| card.host == ours.host).map(|shm| (shm, None));
            let far = fabric.zip(card.fabric.address()).or(tcp.zip(card.tcp.address()));
            let (transport, address) = near.or(far.map(|(via, at)| (via, Some(at)))).ok_or_else(|| {
                lost(peer, "RMA_PROVIDER asks for libfabric on only one of it and this rank; set it on all ranks or on none")
            })?;
            rma_core::log!(debug, rank, peer, ?address, "looked up");
            Ok(Way { transport, address })
        })?;
        Routes::new(rank, all, Some(directory))
    }
}
