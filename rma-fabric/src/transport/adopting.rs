//! Links to peers from outside any job, which come and go.

use std::net::SocketAddr;

use rma_core::Rank;
use rma_core::error::{Result, system};
use rma_core::transport::Terms;
use rma_fork::CloseOnFork;
use rma_net::socket::MOST_DIALS;

use super::FabricTransport;
use super::joining::new_token;
use crate::control::Socket;
use crate::link::Phase;
use crate::ofi::tend_dialled;

impl FabricTransport {
    /// Makes a non-blocking TCP socket the control connection of a new link. The peer does the same
    /// with its end, and one of the two has `dialled`.
    pub(super) fn adopt_socket(
        &mut self,
        socket: CloseOnFork,
        terms: Terms,
        dialled: Option<SocketAddr>,
    ) -> Result<()> {
        let Terms { peer, alias, secret, .. } = terms;
        let failed = |error: std::io::Error| system("take a connection over to the fabric", error);
        let socket = Socket::new(socket, &self.bell.epoll, peer.into(), self.membership.timeout);
        let socket = socket.map_err(|error| failed(error.into()))?;
        let link = self.link_or_new(peer, new_token().map_err(failed)?);
        (link.alias, link.secret, link.dials) = (alias, secret, MOST_DIALS);
        (link.phase, link.socket) = (Phase::Adopted, Some(socket));
        link.is_server = dialled.is_some();
        dialled.into_iter().for_each(|address| self.say_hello(peer, address));
        Ok(())
    }

    /// The provider has connected to `peer`. A rank of a job is left out, since it may dial thousands.
    #[cold]
    pub(super) fn tend_connection(&mut self, peer: Rank) {
        let link = self.link(peer);
        if let Some(route) = link.route.filter(|_| link.is_server)
            && self.is_software
        {
            tend_dialled(&self.port().name_of(route.address), self.membership.timeout);
        }
    }

    /// Tells whether the link has gone, and the provider has given back all that it had of it.
    pub(super) fn remove_link(&mut self, peer: Rank) -> bool {
        let Some(link) = self.links.get(peer) else { return true };
        if !matches!(link.phase, Phase::Gone) || link.posts > 0 {
            return false;
        }
        let further = link.paths.iter().skip(1).map(|path| path.address);
        let addresses: Vec<_> =
            link.route.map(|route| route.address).into_iter().chain(further).collect();
        for (rail, address) in addresses.into_iter().enumerate() {
            self.rails().port(rail).release(address);
        }
        self.links.remove(peer);
        self.peers.retain(|&other| other != peer);
        self.to_retry.remove(&peer);
        true
    }
}
