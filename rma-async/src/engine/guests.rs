//! The lanes of peers, as their target sees them. Each has a link, and sends nothing but packets.
//!
//! A guest and its rank share one fate, but for a guest that says goodbye.

use rma_core::error::{Error, lost};
use rma_core::{Rank, lane};

use super::State;
use super::link::Status;

impl State {
    pub(super) fn on_guest_connected(&mut self, guest: Rank) {
        let rank = lane::rank_of(guest);
        match self.links.get_mut(rank).filter(|link| matches!(link.status, Status::Open)) {
            Some(link) => {
                link.guests.push(guest);
                self.link_or_new(guest).status = Status::Open;
            }
            None => self.transports[super::NETWORK].disconnect(guest),
        }
    }

    pub(super) fn on_guest_lost(&mut self, guest: Rank) {
        if self.links.get(guest).is_some_and(|link| !link.is_lost()) {
            let rank = lane::rank_of(guest);
            self.on_lost(rank, lost(rank, "it has gone, or one of its lanes has failed"), false);
        }
    }

    pub(super) fn dismiss_guest(&mut self, guest: Rank, error: Error) {
        let link = self.link(guest);
        if !link.is_lost() {
            (link.status, link.order, link.unpacking) =
                (Status::Lost(error), Default::default(), Default::default());
            self.transports[super::NETWORK].disconnect(guest);
        }
    }
}
