//! Stripes transfers over several interfaces.
//!
//! Each further rail of a peer is a link of its own, which carries no frames. The side that has accepted the first link
//! invites the other to each of its further rails, and the other dials those that it has an interface for.

use std::net::SocketAddr;

use rma_core::error::{Result, lost};
use rma_core::stream::{CHUNK, Head, MOST_TRANSFERS};
use rma_core::transport::Event;
use rma_core::{Rank, lane};
use rma_net::socket::why_path_failed;
use rma_net::{Interface, Membership};
use rustix::net::Shutdown;

use super::TcpTransport;
use crate::link::Link;
use crate::stream::End;

/// The chunks that a rail may have in flight. The rest of a transfer waits for whichever rail has room first.
const WINDOW: usize = 16;

pub(super) struct Rail {
    pub(super) interface: Interface,
    pub(super) door: Option<SocketAddr>,
}

/// The number of the link to `peer` on a rail. TCP has no lanes, so rails are numbered as those would be.
pub(super) fn link_of(peer: Rank, rail: usize) -> Rank {
    lane::remote_lane(peer, rail)
}

impl TcpTransport {
    /// The numbers that the links to `peer` may have.
    pub(super) fn links_of(&self, peer: Rank) -> impl Iterator<Item = Rank> + use<> {
        (0..self.rails.len().max(1)).map(move |rail| link_of(peer, rail))
    }

    /// Listens on each rail from `first` on that has no door yet.
    pub(super) fn listen_from(&mut self, first: usize) -> Result<()> {
        for rail in self.rails.iter_mut().skip(first).filter(|rail| rail.door.is_none()) {
            rail.door = Some(self.door.listen(rail.interface.ip, self.ports.clone())?);
        }
        Ok(())
    }

    pub(super) fn invite(&mut self, peer: Rank) {
        let Some(link) = self.links.get_mut(peer).filter(|link| !link.is_dialler) else { return };
        for (number, rail) in (0..).zip(&self.rails).skip(1) {
            link.channel
                .outbox
                .push_head(Head::rail(number, rail.door.expect("it listens before it accepts")));
        }
        link.flush();
    }

    pub(super) fn on_invited(&mut self, peer: Rank, rail: usize, door: SocketAddr) {
        let is_dialler =
            self.links.get(peer).is_some_and(|link| link.is_dialler && link.failure.is_none());
        let is_welcome =
            is_dialler && !lane::is_remote_lane(peer) && (1..self.rails.len()).contains(&rail);
        let new = is_welcome.then(|| link_of(peer, rail)).filter(|&link| !self.is_known(link));
        if let Some(link) = new
            && let Err(error) = self.dial(link, door, 1)
        {
            self.lose_rail(link, &error.to_string(), false);
        }
    }

    /// Who we are to the other end of `link`, and whether we want encryption. A further rail is proved by the secret of the first.
    pub(super) fn identity_for(&self, link: Rank) -> Option<(Membership, bool)> {
        let rail = lane::number_of(link);
        if rail == 0 {
            return self.is_in_job.then(|| (self.membership.clone(), self.joining.encrypts));
        }
        let terms = self.links.get(lane::rank_of(link)).filter(|_| rail < self.rails.len())?.terms;
        let ours = Membership {
            secret: terms.secret,
            rank: link_of(terms.alias, rail),
            ..self.membership
        };
        Some((ours, terms.is_encrypted))
    }

    /// The link to `peer` that should take a transfer of `len` bytes now, with its number.
    #[inline]
    pub(super) fn freest_link(&mut self, peer: Rank, len: usize) -> Option<(Rank, &mut Link)> {
        let most = if self.rails.len() > 1 && len == CHUNK { WINDOW } else { MOST_TRANSFERS };
        let open = self.links_of(peer).filter_map(|number| {
            let link = self.links.get(number).filter(|link| link.is_announced)?;
            Some((link.channel.transfers(), number))
        });
        let (_, number) = open.min().filter(|&(transfers, _)| transfers < most)?;
        Some((number, self.links.get_mut(number)?))
    }

    /// `why`, with the name of the link's interface if there are several.
    pub(super) fn on_path(&self, link: Rank, why: &str) -> String {
        match self.rails.get(lane::number_of(link)).filter(|_| self.rails.len() > 1) {
            Some(rail) => why_path_failed(&rail.interface.name, why),
            None => why.into(),
        }
    }

    /// Loses the peer of a further rail. If the peer itself `may_have_left`, its last frames can still be on their way. Then
    /// we only stop writing on the first rail, which the peer answers by closing that.
    #[cold]
    pub(super) fn lose_rail(&mut self, link: Rank, why: &str, may_have_left: bool) {
        let (peer, why) = (lane::rank_of(link), self.on_path(link, why));
        self.stop_joining(link);
        self.remove_link(link);
        let Some(first) = self.links.get_mut(peer) else { return };
        if may_have_left {
            first.failure.get_or_insert(End::Rail(why));
            first.stream.shut_down(Shutdown::Write);
            first.update_interest();
        } else {
            self.report(peer, Event::Lost { peer, error: lost(peer, why), silent: false });
        }
    }
}
