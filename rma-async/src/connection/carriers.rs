//! Opens the transport that a connection needs, the first time that one does.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::PoisonError;

use rma_core::error::{Result, system};
use rma_core::transport::Transport;
use rma_fabric::{Choice, FabricTransport};
use rma_fork::CloseOnFork;
use rma_shm::ShmTransport;
use rma_tcp::TcpTransport;

use crate::engine::base::Carrier;
use crate::network::{self, Network, choose_rdma, warn_of_tcp};
use crate::progress::Engine;

/// What the engine's connections may use. The first call blocks on a host with RDMA hardware.
pub(super) fn network(engine: &Engine) -> Network {
    *engine.network.get_or_init(|| match Network::wanted(&engine.settings) {
        Network::Rdma if choose_rdma(&engine.settings, 0).map_err(warn_of_tcp).is_err() => {
            Network::Tcp
        }
        wanted => wanted,
    })
}

/// Opens the carrier of a connection that has begun on a TCP `socket`. A fabric is the one at our own end's
/// address, which the peer can reach.
pub(super) fn open_for(engine: &Engine, socket: &CloseOnFork, is_fabric: bool) -> Result<Carrier> {
    let ours = rustix::net::getsockname(socket).and_then(SocketAddr::try_from);
    let ours = ours.map_err(|error| system("find a socket's address", error))?;
    if !is_fabric && engine.network.get() == Some(&Network::Rdma) {
        warn_of_tcp("the other end of a connection has no RDMA, or asks for TCP");
    }
    let carrier = if is_fabric { fabric_at(engine, ours.ip()) } else { Carrier::Tcp };
    open(engine, carrier).map(|()| carrier)
}

pub(super) fn fabric_at(engine: &Engine, ip: IpAddr) -> Carrier {
    // All of 127.0.0.0/8 is loopback, but libfabric offers one address. A named interface serves all.
    let ip = ip.to_canonical();
    let is_local = ip.is_ipv4() && ip.is_loopback();
    Carrier::Fabric(match engine.settings.fabric.interface {
        Some(_) => Ipv4Addr::UNSPECIFIED.into(),
        None if is_local => Ipv4Addr::LOCALHOST.into(),
        None => ip,
    })
}

/// This blocks, but not under the engine's lock: loading libfabric can take a third of a second.
pub(super) fn open(engine: &Engine, carrier: Carrier) -> Result<()> {
    let _alone = engine.opening.lock().unwrap_or_else(PoisonError::into_inner);
    if engine.lock().connections().carrier(carrier)?.is_some() {
        return Ok(());
    }
    let settings = &engine.settings;
    let transport: Box<dyn Transport> = match carrier {
        Carrier::Shm => Box::new(ShmTransport::for_outsiders(settings.peer_timeout)?),
        Carrier::Tcp => {
            let rails =
                settings.fabric.interface.as_ref().map(|_| network::interfaces(settings, false));
            let rails = rails.transpose()?.unwrap_or_default();
            Box::new(TcpTransport::for_outsiders(
                settings.peer_timeout,
                rails,
                settings.ports.clone(),
            )?)
        }
        Carrier::Fabric(ip) => {
            let choice = Choice::make_at(&settings.fabric, ip)?;
            rma_core::log!(debug, offer = ?choice.summary(), reason = choice.reason, "fabric chosen");
            Box::new(FabricTransport::for_outsiders(
                choice,
                settings.peer_timeout,
                settings.may_sleep(),
            )?)
        }
    };
    let base = &mut engine.lock().base;
    base.check_running()?;
    base.links.routes.add(carrier, transport)
}
