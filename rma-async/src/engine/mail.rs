//! What an endpoint's first lane and its others tell each other.
//!
//! Each lane is an engine of its own, and only the first has regions, messages and leases. No thread
//! holds two locks, so word travels when the sender's has been released.

use rma_core::Rank;
use rma_core::error::{Error, ErrorKind};
use rma_core::ops::OpId;
use rma_core::wire::RegionId;

use super::flush::FlushOf;
use super::joints::{Joint, JointKind};
use super::op::{Op, Work};
use super::{BlockUse, Engine, Kick, NETWORK, State};

pub(super) enum Mail {
    /// To the lanes that there are, which is this many.
    Order(usize, Order),
    Report(Report),
}

#[derive(Clone)]
pub(super) enum Order {
    /// Each lane does these too, as a part of that operation.
    Flush(OpId, FlushOf),
    Ready(OpId, Rank),
    /// Nobody awaits that `Ready` any more.
    CancelReady(OpId, Rank),
    Lose(Rank, Error),
    Close,
    GoDown(Error),
}

pub(super) enum Report {
    PartEnded(OpId),

    /// Operations of the lane may yet reach this peer, and the lane can no longer tell. It goes ahead
    /// of whatever would let the first lane tell the peer that they have ended.
    Lost(Rank, Error),
    /// The same, said again ahead of the end of each flush, which another thread may be the one to report.
    Doubt(Rank, Error),
    Drained(Rank, RegionId),
    BlockUnused(usize),
    /// A share of a block that must not be given up before the earlier reports have come.
    LetGo(BlockUse),
    Down,
}

impl Engine {
    #[cold]
    pub(super) fn deliver(&self, mail: Vec<Mail>) {
        for mail in mail {
            match (mail, self.first_lane()) {
                (Mail::Order(count, order), _) => {
                    self.lanes
                        .others()
                        .take(count)
                        .for_each(|lane| lane.lock().obey(order.clone()));
                }
                (Mail::Report(report), Some(first)) => first.lock().on_report(report),
                (Mail::Report(_), None) => {}
            }
        }
    }
}

impl State {
    pub(super) fn order(&mut self, order: Order) {
        if self.other_lanes > 0 {
            self.mail(Mail::Order(self.other_lanes, order));
        }
    }

    pub(super) fn report(&mut self, report: Report) {
        self.mail(Mail::Report(report));
    }

    /// A transfer may fail before its link is known to be lost.
    pub(super) fn report_if_lost(&mut self, error: &Error) {
        if let (ErrorKind::PeerLost, Some(peer)) = (error.kind(), error.rank())
            && peer != self.rank as usize
        {
            self.doubt(peer as Rank, error);
            if self.lane > 0 {
                self.report(Report::Lost(peer as Rank, error.clone()));
            }
        }
    }

    pub(super) fn doubt(&mut self, peer: Rank, error: &Error) {
        if let Some(link) = self.links.get_mut(peer) {
            link.doubt.get_or_insert_with(|| error.clone());
        }
    }

    /// Makes `own`, a wait in this lane, into one in all lanes.
    pub(super) fn in_all_lanes(&mut self, own: OpId, kind: JointKind) -> OpId {
        if self.other_lanes == 0 {
            return own;
        }
        let id = self.ops.next_id();
        self.order(match kind {
            JointKind::Flush(scope) => Order::Flush(id, scope),
            JointKind::Ready(peer) => Order::Ready(id, peer),
            JointKind::Batch(_) => unreachable!("a batch keeps to one lane"),
        });
        self.start_joint(Joint::new(kind, self.other_lanes));
        self.add_part(id, own);
        id
    }

    pub(super) fn obey(&mut self, order: Order) {
        match order {
            Order::Flush(parent, scope) => {
                let part = self.flush(scope);
                self.adopt(parent, part);
            }
            Order::Ready(parent, peer) if self.links.contains(peer) => {
                let part = self.start_ready(peer, Some(parent));
                self.adopt(parent, part);
            }
            Order::Ready(parent, _) => self.report(Report::PartEnded(parent)),
            Order::CancelReady(parent, peer) => self.cancel_ready(parent, peer),
            Order::Lose(peer, error) if !self.is_down() => self.on_lost(peer, error, false),
            Order::Lose(..) => {}
            Order::Close => self.begin_closing(),
            Order::GoDown(error) => self.go_down(error),
        }
    }

    pub(super) fn report_part(&mut self, parent: OpId, part: &Op) {
        if matches!(part.work, Work::Flush) {
            let doubt = |peer| Some(Report::Doubt(peer, self.links.get(peer)?.doubt.clone()?));
            part.peer.and_then(doubt).into_iter().for_each(|report| self.report(report));
        }
        self.report(Report::PartEnded(parent));
    }

    fn on_report(&mut self, report: Report) {
        match report {
            Report::PartEnded(parent) => self.end_part(parent, None),

            Report::Lost(peer, error) => {
                // The peer's last messages may be waiting here.
                let Some(network) = self.transports.get_mut(NETWORK) else { return };
                if network.give_up(peer, "a lane has lost its connection to it") {
                    self.kick(Kick::Now);
                } else {
                    self.on_lost(peer, error, false);
                }
            }
            Report::Doubt(peer, error) => self.doubt(peer, &error),
            Report::Drained(peer, region) => self.finish_draining(peer, region),
            Report::BlockUnused(block) => self.release_block(block),
            Report::LetGo(share) => self.let_go(share),
            Report::Down => {
                self.live_lanes -= 1;
                self.nudge_close();
            }
        }
    }
}
