//! Has one control connection probe each other host of the job, however many ranks are there.
//!
//! A process that ends closes its own connections. Probes only find a host that is silent, so one connection can do that for all.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;

use rma_core::{Rank, lane};

use super::FabricTransport;
use crate::control::Socket;

/// The links to each host. The first probes it.
pub(super) type Hosts = BTreeMap<IpAddr, VecDeque<Rank>>;

impl FabricTransport {
    /// A peer from outside the job probes for itself, since its address may be that of a gateway.
    pub(super) fn join_host(&mut self, peer: Rank) {
        let Some(link) =
            self.links.get_mut(peer).filter(|_| lane::is_member(peer, self.membership.size))
        else {
            return;
        };
        link.host = link.socket.as_ref().and_then(Socket::peer_address).map(|at| at.ip());
        let Some((host, socket)) = link.host.zip(link.socket.as_ref()) else { return };
        let links = self.hosts.entry(host).or_default();
        if !links.is_empty() {
            socket.probe_seldom();
        }
        links.push_back(peer);
    }

    pub(super) fn leave_host(&mut self, peer: Rank) {
        let Some(host) = self.link(peer).host.take() else { return };
        let links = self.hosts.get_mut(&host).expect("the link is among those of its host");
        let was_first = links.front() == Some(&peer);
        links.retain(|&other| other != peer);
        match links.front() {
            None => drop(self.hosts.remove(&host)),
            Some(&next) if was_first => {
                let socket = self.links.get(next).and_then(|link| link.socket.as_ref());
                socket.into_iter().for_each(|socket| socket.probe_often(self.membership.timeout));
            }
            Some(_) => {}
        }
    }

    /// `peer`, whose host is silent, and the others on that host.
    pub(super) fn with_neighbours(&mut self, peer: Rank) -> Vec<Rank> {
        self.link(peer)
            .host
            .map_or(vec![peer], |host| self.hosts[&host].iter().rev().copied().collect())
    }
}
