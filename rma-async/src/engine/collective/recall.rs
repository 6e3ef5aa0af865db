//! Takes the program's memory out of a collective that it has given up.
//!
//! The collective fails on this rank, and so goes to the rest of its meetings with no data. That may take for
//! ever, so the program waits for an operation of its own, which ends once the loans and the local step have.

use std::mem::take;

use rma_core::Rank;
use rma_core::error::{Cause, Error};
use rma_core::ops::OpId;
use rma_core::wire;

use super::Collectives;
use super::exchange::Fate;
use crate::engine::base::{Op, OperationKind, Service};
use crate::memory::Raw;

/// The program's wait for its memory.
pub(super) struct Recall {
    waiter: OpId,
    pieces: Vec<Raw>,
}

impl Collectives<'_> {
    pub(super) fn recall_buffers(&mut self, context: u64, id: OpId) -> Option<OpId> {
        let cancelled = Error::from(Cause::Cancelled { rank: self.base.rank });
        let runner = self.own.runner(context);
        if let Some(queued) = runner.queued(id) {
            queued.steps = Err(cancelled);
            let memory = take(&mut queued.buffers).finish(self.base);
            self.base.free(memory);
            return None;
        }
        runner.context.fail(cancelled);
        let (memory, mut away) = (runner.buffers.finish(self.base), take(&mut runner.away));
        for away in &mut away {
            let is_free = away.is_in_heap || self.messages().recall_loan(away.part);
            away.fate = if is_free { Fate::Forgotten } else { Fate::Awaited };
        }
        let waiter =
            self.base.ops.insert(Op::new(Service::Base, 0, OperationKind::Collective, None));
        let runner = self.own.runner(context);
        (runner.away, runner.recall) = (away, Some(Recall { waiter, pieces: Vec::new() }));
        self.on_recalled(context, memory);
        Some(waiter)
    }

    /// A `piece` of a recalled collective is out of use, or has been quarantined.
    pub(super) fn on_recalled(&mut self, context: u64, piece: Option<Raw>) {
        let runner = self.own.runner(context);
        runner.recall.as_mut().expect("the program waits for the piece").pieces.extend(piece);
        let is_in_use = runner.is_merging || runner.away.iter().any(|it| it.fate == Fate::Awaited);
        if let Some(Recall { waiter, pieces }) = runner.recall.take_if(|_| !is_in_use) {
            // The future drops the pieces, so their pages are in the pool when it resolves.
            self.base.ops[waiter].buffer = Some(Raw::owning(pieces));
            self.base.complete(waiter, runner.quarantine.clone().map_or(Ok(()), Err));
        }
    }

    /// Declines a loan that `peer` has recalled before this rank came to its meeting.
    pub(crate) fn on_retract(&mut self, peer: Rank, wire::Retract { op }: wire::Retract) {
        let mut contexts = self.own.runners.ids().into_iter();
        if contexts.any(|context| self.own.runner(context).context.retract(peer, op)) {
            self.decline(peer, op);
        }
    }
}
