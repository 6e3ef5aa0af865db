//! What each side of a TCP handshake wants the connection to be, and what the two then agree on.

use std::net::SocketAddr;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rma_fork::CloseOnFork;

use crate::network::Network;
use crate::settings::{Encryption, Settings};

const APART: &str = "the two differ in host, network namespace, user or RMA_HOST_ID";
const WANTS_FABRIC: &str = "RMA_TRANSPORT or RMA_PROVIDER asks for the fabric";
const WANTS_TCP: &str = "RMA_TRANSPORT or RMA_ENCRYPTION asks for tcp";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Offer {
    network: u16,
    encrypts: u16,
    /// The sender's peer timeout.
    milliseconds: u32,
}

/// Whether the other end of a TCP socket is on this host, as far as this end can tell.
fn stays_on_host(socket: &CloseOnFork) -> bool {
    let ip = |end| SocketAddr::try_from(end).ok().map(|end| end.ip().to_canonical());
    let ours = rustix::net::getsockname(socket).ok().and_then(ip);
    let theirs = rustix::net::getpeername(socket).ok().flatten().and_then(ip);
    theirs.is_some_and(|theirs| theirs.is_loopback() || Some(theirs) == ours)
}

impl Offer {
    pub(super) fn new(settings: &Settings, network: Network, socket: &CloseOnFork) -> Self {
        let encrypts = match settings.encryption {
            Encryption::Auto => !stays_on_host(socket),
            Encryption::On => true,
            Encryption::Off => false,
        };
        let milliseconds = settings.peer_timeout.as_millis() as u32;
        Self { network: network as u16, encrypts: encrypts.into(), milliseconds }
    }

    fn network(self) -> Network {
        Network::ALL.get(usize::from(self.network)).copied().unwrap_or(Network::None)
    }

    pub(super) fn timeout(self) -> Duration {
        Duration::from_millis(self.milliseconds.into())
    }

    /// A TCP connection is encrypted if either side wants that.
    pub(super) fn is_encrypted_with(self, other: Self) -> bool {
        self.encrypts | other.encrypts != 0
    }

    /// Whether this client and `listener` use the fabric, and not TCP. The error is for the client to read.
    pub(super) fn uses_fabric_with(self, listener: Self) -> Result<bool, String> {
        use Network::*;
        match (self.network(), listener.network()) {
            (None, FabricOnly) => {
                Err(format!("RMA_TRANSPORT is shm here, but {WANTS_FABRIC} there, or {APART}"))
            }
            (None, TcpOnly) => {
                Err(format!("RMA_TRANSPORT is shm here, but {WANTS_TCP} there, or {APART}"))
            }
            (None, _) => Err(format!("RMA_TRANSPORT is shm here, but {APART}; set it to auto")),
            (_, None) => {
                Err(format!("RMA_TRANSPORT is shm there, but it is tcp or fabric here, or {APART}"))
            }
            (TcpOnly, FabricOnly) => Err(format!("{WANTS_TCP} here, and {WANTS_FABRIC} there")),
            (FabricOnly, TcpOnly) => Err(format!("{WANTS_FABRIC} here, and {WANTS_TCP} there")),
            // Without RDMA hardware the fabric is plain TCP, so one side alone must not choose it.
            (FabricOnly, Tcp) if listener.encrypts != 0 => Err(format!(
                "{WANTS_FABRIC} here, which is not encrypted; unset that, or set RMA_ENCRYPTION=off there"
            )),
            (Tcp, FabricOnly) if self.encrypts != 0 => Err(format!(
                "{WANTS_FABRIC} there, which is not encrypted; unset that, or set RMA_ENCRYPTION=off here"
            )),
            (FabricOnly, _) | (_, FabricOnly) | (Rdma, Rdma) => Ok(true),
            _ => Ok(false),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Network::*;
    use super::*;

    #[test]
    fn the_fabric_is_used_if_both_have_hardware_or_one_asks_and_the_other_may() {
        let offer = |network: Network| Offer { network: network as u16, ..Offer::zeroed() };
        let table = Network::ALL.map(|client| {
            Network::ALL.map(|listener| offer(client).uses_fabric_with(offer(listener)))
        });
        let letters = table.each_ref().map(|row| {
            String::from_iter(
                row.iter().map(|it| it.as_ref().map_or('-', |&is| if is { 'f' } else { 't' })),
            )
        });
        assert_eq!(letters, ["-----", "-ttt-", "-tttf", "-ttff", "--fff"]);
        assert!(
            table[TcpOnly as usize][FabricOnly as usize].clone().unwrap_err().contains("tcp here")
        );
    }

    #[test]
    fn one_side_cannot_escape_encryption_by_asking_for_the_fabric() {
        let [wary, asking] =
            [Tcp, FabricOnly].map(|it| Offer { network: it as u16, encrypts: 1, milliseconds: 0 });
        for outcome in [wary.uses_fabric_with(asking), asking.uses_fabric_with(wary)] {
            assert!(outcome.unwrap_err().contains("RMA_ENCRYPTION=off"));
        }
        assert_eq!(asking.uses_fabric_with(asking), Ok(true));
    }
}
