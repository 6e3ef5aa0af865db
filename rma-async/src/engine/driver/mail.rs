//! Acts on the [mail](Mail) between lanes.

use super::Driver;
use crate::engine::base::{Kick, Order, Report};

/// Runs in a further lane.
pub(crate) fn obey(driver: &mut Driver, order: Order) {
    let base = &mut driver.base;
    match order {
        Order::Flush(parent, scope) => {
            let part = base.flush(scope);
            base.adopt(parent, part);
        }
        Order::Ready(parent, peer) if base.links.find(peer).is_some() => {
            let part = base.start_ready(peer, Some(parent));
            base.adopt(parent, part);
        }
        Order::Ready(parent, _) => base.report(Report::PartEnded(parent)),
        Order::CancelReady(parent, peer) => base.cancel_ready(parent, peer),
        Order::Lose(peer, error) if !base.is_down() => base.on_lost(peer, error, false),
        Order::Lose(..) => {}
        Order::Close => driver.shutdown().begin(),
        Order::GoDown(error) => driver.shutdown().go_down(error),
    }
}

/// Runs in the first lane.
pub(crate) fn on_report(driver: &mut Driver, report: Report) {
    let base = &mut driver.base;
    match report {
        Report::PartEnded(parent) => base.end_part(parent, None),
        Report::Lost(..) if base.is_down() => {}
        Report::Lost(peer, error) => {
            // The peer's last messages may still be waiting in this lane's transport.
            let rdma = base.links.find(peer).and_then(|link| base.links.rdma(link));
            match rdma
                .is_some_and(|rdma| rdma.give_up(peer, "a lane has lost its connection to it"))
            {
                true => base.kick(Kick::Now),
                false => base.on_lost(peer, error, false),
            }
        }
        Report::InDoubt(peer, error) => base.mark_in_doubt(peer, &error),
        Report::Drained(peer, region) => driver.regions().finish_draining(peer, region),
        Report::BlockUnused(block) => driver.alloc().release_block(block),
        Report::LetGo(share) => base.let_go(share),
        Report::Down => base.live_lanes -= 1,
    }
}
