//! Opens the transport that a connection needs, the first time that one does.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::PoisonError;

use rma_core::error::{Result, system};
use rma_core::transport::Transport;
use rma_fabric::{Choice, FabricTransport};
use rma_fork::CloseOnFork;
use rma_shm::ShmTransport;

use crate::engine::base::Carrier;
use crate::progress::Engine;

/// The fabric that goes with a TCP `socket`: the one at our own end's address, which the peer can reach.
pub(super) fn fabric_for(engine: &Engine, socket: &CloseOnFork) -> Result<Carrier> {
    let ours = rustix::net::getsockname(socket).and_then(SocketAddr::try_from);
    Ok(fabric_at(engine, ours.map_err(|error| system("find a socket's address", error))?.ip()))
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
    let (settings, control) = (&engine.settings, engine.lock().base.control.clone());
    let transport: Box<dyn Transport> = match carrier {
        Carrier::Shm => Box::new(ShmTransport::for_outsiders(control, settings.peer_timeout)?),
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
