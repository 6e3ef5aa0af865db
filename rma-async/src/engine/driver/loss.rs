//! Tells each service that a peer is closing or is lost.

use std::mem::replace;

use rma_core::error::{Cause, lost};
use rma_core::{Rank, lane, wire};

use super::Driver;
use super::operations::fail_tracked;
use crate::engine::base::{Base, Exit, Loss};

pub(super) fn on_closing(driver: &mut Driver, peer: Rank) {
    if replace(&mut driver.base.link(peer).is_closing, true) {
        return;
    }
    let error = Cause::PeerClosed { rank: peer }.into();
    driver.messages().on_silence(peer, &error, false);
    driver.stop_waiting_on(peer, &error);
    if driver.base.is_outsider(peer) {
        driver.connections().shut(peer, &error);
    }
    driver.base.on_peer_closed(peer);
    driver.windows().on_peer_gone(peer, None);
    driver.base.mark_dirty(peer);
}

pub(super) fn on_goodbye(base: &mut Base, peer: Rank, goodbye: wire::Goodbye) {
    let link = base.link(peer);
    // Other threads of a mapped peer may be inside a region, whatever its engine believes.
    let is_silent = goodbye.quiet != 0 && link.neighbour.is_none();
    let error = match link.is_closing {
        true => Cause::PeerClosed { rank: peer }.into(),
        false => lost(peer, "it left without closing"),
    };
    base.lose(peer, error, is_silent, if goodbye.closed != 0 { Exit::Closed } else { Exit::Left });
}

/// Ends all that waits on a link that has been marked as lost.
pub(super) fn on_loss(driver: &mut Driver, Loss { peer, error, is_silent, exit, was_open }: Loss) {
    driver.rma().on_lost(peer, &error);
    if lane::is_remote_lane(peer) {
        return;
    }
    driver.regions().on_lost(peer, is_silent);
    driver.alloc().on_lost(peer);
    driver.pipes().on_lost(peer, &error);
    driver.messages().on_lost(peer, &error);
    fail_tracked(driver, peer, &error);
    if driver.base.is_outsider(peer) {
        driver.connections().on_lost(peer, was_open);
    } else {
        driver.collectives().on_lost(peer, &error, exit);
        driver.windows().on_peer_gone(peer, Some(&error));
        driver.groups().on_lost(peer, exit);
    }
}
