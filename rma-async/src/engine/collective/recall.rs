//! Takes the program's memory out of a collective that it has given up.
//!
//! The collective fails on this rank, and so goes to the rest of its meetings with no data. That may take for
//! ever, so the program waits for an operation of its own, which ends once the loans and the local step have.

use std::mem::take;

use rma_core::Rank;
use rma_core::error::{Cause, Error, Result};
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
    /// The error for a piece that a lost peer may still reach.
    quarantine: Option<Error>,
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
        // A loss is ending the collective, and its error says which memory that has cost.
        if runner.buffers.is_spoiled() {
            return Some(id);
        }
        runner.context.fail(cancelled);
        let (memory, mut away) = (runner.buffers.finish(self.base), take(&mut runner.away));
        self.base.free(memory);
        for away in &mut away {
            let is_free = away.is_in_heap || self.messages().recall_loan(away.part);
            away.fate = if is_free { Fate::Forgotten } else { Fate::Awaited };
        }
        let runner = self.own.runner(context);
        runner.away = away;
        (runner.is_merging || runner.awaits_loans()).then(|| {
            let op = Op::new(Service::Base, 0, OperationKind::Collective, None);
            let waiter = self.base.ops.insert(op);
            runner.recall = Some(Recall { waiter, pieces: Vec::new(), quarantine: None });
            waiter
        })
    }

    /// A loan or the local step of a recalled collective has ended. Its `piece` is missing if that has failed with a loss.
    pub(super) fn on_recalled(&mut self, context: u64, piece: Option<Raw>, result: Result<()>) {
        let runner = self.own.runner(context);
        let recall = runner.recall.as_mut().expect("the program waits for the piece");
        match (piece, result) {
            (None, Err(error)) => recall.quarantine = Some(error),
            (piece, _) => recall.pieces.extend(piece),
        }
        if !runner.awaits_loans()
            && let Some(Recall { waiter, pieces, quarantine }) = runner.recall.take()
        {
            // The future drops the pieces, so their pages are in the pool when it resolves.
            let pieces = Some(Raw::owning(pieces));
            match quarantine {
                None => self.base.ops[waiter].buffer = pieces,
                Some(_) => self.base.free(pieces),
            }
            self.base.complete(waiter, quarantine.map_or(Ok(()), Err));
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
