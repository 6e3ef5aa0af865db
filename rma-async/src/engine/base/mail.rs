//! What an endpoint's first lane and its other lanes tell each other.
//!
//! Each lane is an engine of its own, and only the first has regions, messages and leases. No thread
//! holds the locks of two lanes, so mail is delivered after the sender's lock is released.

use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::Error;
use rma_core::ops::OpId;
use rma_core::wire::RegionId;

use super::Base;
use super::op::Op;
use super::upcall::Upcall;
use super::waits::FlushOf;

pub(crate) enum Mail {
    /// For this many further lanes.
    Order(usize, Order),
    Report(Report),
}

/// From the first lane to the others.
#[derive(Clone)]
pub(crate) enum Order {
    /// Each lane starts these two as a part of the operation that is named.
    Flush(OpId, FlushOf),
    Ready(OpId, Rank),
    /// Nobody awaits that `Ready` any more.
    CancelReady(OpId, Rank),
    Lose(Rank, Error),
    Close,
    GoDown(Error),
}

/// From a further lane to the first.
pub(crate) enum Report {
    PartEnded(OpId),
    /// The lane has lost this peer with operations in flight. This report precedes any that would let
    /// the first lane tell the peer that those operations have ended.
    Lost(Rank, Error),
    /// Repeats a loss before the end of each flush, since another thread may still hold the first report.
    InDoubt(Rank, Error),
    Drained(Rank, RegionId),
    BlockUnused(usize),
    /// A share of a block that must not be dropped before the earlier reports have arrived.
    LetGo(BlockUse),
    Down,
}

/// A share in the use of a remotely allocated block. The program's handles and the operations on the
/// block each hold one, so further lanes need no lock of the first. The last share frees the block.
#[derive(Clone)]
pub(crate) struct BlockUse(Arc<usize>);

impl BlockUse {
    pub(crate) fn new(block: usize) -> Self {
        Self(Arc::new(block))
    }

    #[inline]
    pub(crate) fn block(&self) -> usize {
        *self.0
    }

    /// A number that all shares of this block have, and no other block while one of them lives.
    #[inline]
    pub(crate) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Drops the share, and gives the block if it was the last.
    #[inline]
    pub(crate) fn into_last(self) -> Option<usize> {
        Arc::into_inner(self.0)
    }
}

impl Base {
    fn mail(&mut self, mail: Mail) {
        self.after.is_due = true;
        self.after.mail.push(mail);
    }

    pub(crate) fn order(&mut self, order: Order) {
        if self.other_lanes > 0 {
            self.mail(Mail::Order(self.other_lanes, order));
        }
    }

    pub(crate) fn report(&mut self, report: Report) {
        self.mail(Mail::Report(report));
    }

    /// Tells the first lane that this lane's `part` of `parent` has ended.
    pub(crate) fn report_part(&mut self, parent: OpId, part: &Op) {
        if let Some(peer) = part.peer
            && let Some(error) = self.links.get(peer).and_then(|link| link.in_doubt.clone())
        {
            self.report(Report::InDoubt(peer, error));
        }
        self.report(Report::PartEnded(parent));
    }

    /// Drops a share of a block's use, in any lane.
    pub(crate) fn let_go(&mut self, block: BlockUse) {
        if self.lane > 0 && !self.after.mail.is_empty() {
            return self.report(Report::LetGo(block));
        }
        match block.into_last() {
            Some(block) if self.lane == 0 => self.upcall(Upcall::BlockUnused(block)),
            Some(block) => self.report(Report::BlockUnused(block)),
            None => {}
        }
    }
}
