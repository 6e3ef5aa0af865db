//! The transports of a rank whose job uses a network, and which of them leads to each other rank.

use std::net::Ipv4Addr;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{ErrorKind, Result, invalid, lost};
use rma_core::transport::Transport;
use rma_fabric::{Choice, FabricTransport};
use rma_net::{Interface, Membership};
use rma_shm::ShmTransport;
use rma_tcp::TcpTransport;

use super::Store;
use super::records::{Card, Dialect, Door, HostId, Job, Record, Text};
use crate::engine::base::{Directory, Routes, Way};
use crate::network::{self, Network, warn_of_tcp};
use crate::settings::{Encryption, Settings};

pub(super) struct Routed {
    shm: Option<Box<ShmTransport>>,
    pub(super) fabric: Option<Box<FabricTransport>>,
    tcp: Option<Box<TcpTransport>>,
    pub(super) card: Card,
}

enum Via {
    Shm,
    Fabric,
    Tcp,
}

impl Card {
    fn network(&self) -> String {
        let Dialect { provider, protocol } = self.dialect;
        match self.fabric.address() {
            Some(_) => format!(
                "libfabric's {provider} (protocol, version and kind of address {protocol:?})"
            ),
            None => "TCP alone".into(),
        }
    }

    /// The transport from this rank to `peer`, which has `theirs`. The error says why there is none.
    fn via(&self, has_shm: bool, peer: Rank, theirs: &Self) -> Result<Via, String> {
        let both_have =
            |door: fn(&Self) -> Door| door(self).address().and(door(theirs).address()).is_some();
        let contrast = || {
            let (here, there) = (self.host_name, theirs.host_name);
            format!(
                "rank {peer} on host {there} uses {}, and this rank on host {here} {}",
                theirs.network(),
                self.network()
            )
        };
        if has_shm && self.host == theirs.host {
            Ok(Via::Shm)
        } else if both_have(|card| card.fabric) && self.dialect == theirs.dialect {
            Ok(Via::Fabric)
        } else if both_have(|card| card.tcp) {
            self.fabric.address().into_iter().for_each(|_| warn_of_tcp(contrast()));
            Ok(Via::Tcp)
        } else {
            Err(format!(
                "{}; give all ranks the same RMA_PROVIDER, libfabric and kind of RMA_INTERFACE",
                contrast()
            ))
        }
    }
}

fn open_fabric(
    settings: &Settings,
    membership: &Membership,
    job: &Job,
) -> Result<Option<Box<FabricTransport>>> {
    let name = u128::from_le_bytes(job.name);
    let open = |choice: Choice| {
        rma_core::log!(debug, rank = membership.rank, offer = ?choice.summary(), reason = choice.reason, "fabric chosen");
        FabricTransport::open(choice, membership.clone(), settings.may_sleep()).map(Box::new)
    };
    match Network::wanted(settings) {
        Network::FabricOnly => {
            Choice::make(&settings.fabric, job.spans_hosts(), name).and_then(open).map(Some)
        }
        Network::Rdma => {
            Ok(network::choose_rdma(settings, name).and_then(open).map_err(warn_of_tcp).ok())
        }
        _ => Ok(None),
    }
}

fn open_tcp(
    settings: &Settings,
    membership: Membership,
    job: &Job,
    has_fabric: bool,
) -> Result<Box<TcpTransport>> {
    let interfaces = match job.spans_hosts() || settings.fabric.interface.is_some() {
        true => network::interfaces(settings, has_fabric)?,
        false => vec![Interface {
            name: "lo".into(),
            ip: Ipv4Addr::LOCALHOST.into(),
            has_default_route: false,
        }],
    };
    let encrypts = settings.encryption == Encryption::On;
    TcpTransport::open(membership, interfaces, settings.ports.clone(), encrypts).map(Box::new)
}

impl Routed {
    /// A setting may suit some hosts and not others, so its error names the host.
    pub(super) fn open(
        settings: &Settings,
        membership: Membership,
        job: &Job,
        shm: Option<Box<ShmTransport>>,
    ) -> Result<Self> {
        Self::try_open(settings, membership, job, shm).map_err(|error| match error.kind() {
            ErrorKind::InvalidInput => {
                invalid(format!("on host {}, {error}", settings.host_name()))
            }
            _ => error,
        })
    }

    fn try_open(
        settings: &Settings,
        membership: Membership,
        job: &Job,
        shm: Option<Box<ShmTransport>>,
    ) -> Result<Self> {
        let fabric = open_fabric(settings, &membership, job)?;
        let has_tcp = Network::wanted(settings) != Network::FabricOnly;
        let tcp =
            has_tcp.then(|| open_tcp(settings, membership, job, fabric.is_some())).transpose()?;
        let (provider, protocol) =
            fabric.as_ref().map(|fabric| fabric.dialect()).unwrap_or_default();
        let card = Card {
            host: HostId::ours(settings),
            host_name: Text::new(&settings.host_name()),
            fabric: Door::new(fabric.as_ref().map(|fabric| fabric.address())),
            tcp: Door::new(tcp.as_ref().and_then(|tcp| tcp.address())),
            dialect: Dialect { provider: Text::new(&provider), protocol },
        };
        Ok(Self { shm, fabric, tcp, card })
    }

    /// Fails unless this rank can reach the `witnesses`. If all ranks can, the hosts agree, and nobody has had to look up all the others.
    pub(super) fn check(
        &self,
        cards: &dyn Store,
        witnesses: impl IntoIterator<Item = Rank>,
    ) -> Result<()> {
        witnesses.into_iter().try_for_each(|peer| {
            self.card
                .via(self.shm.is_some(), peer, &Card::fetch(cards, peer)?)
                .map(drop)
                .map_err(invalid)
        })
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
            let (transport, address) =
                match ours.via(shm.is_some(), peer, &card).map_err(|why| lost(peer, why))? {
                    Via::Shm => (shm, None),
                    Via::Fabric => (fabric, card.fabric.address()),
                    Via::Tcp => (tcp, card.tcp.address()),
                };
            rma_core::log!(debug, rank, peer, ?address, "looked up");
            Ok(Way { transport: transport.expect("the card has only what is open"), address })
        })?;
        Routes::new(rank, all, Some(directory))
    }
}
