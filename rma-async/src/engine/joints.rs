//! Operations that are made of others: a batch, a collective, the end of an epoch, or a wait that spans lanes.
//!
//! A *part* has no future. When it ends, it is handed to its parent as the engine settles, so that no
//! handler runs inside another.

use rma_core::Rank;
use rma_core::deferred::Owner;
use rma_core::error::{Error, Result};
use rma_core::ops::{Completed, OpId};

use super::State;
use super::batches::Round;
use super::flush::FlushOf;
use super::op::{Op, Work};

/// It ends with the last of its parts, and with the first of their errors.
pub(crate) struct Joint {
    parts: usize,
    error: Option<Error>,
    pub(super) kind: JointKind,
}

pub(super) enum JointKind {
    Batch(Round),
    Flush(FlushOf),
    Ready(Rank),
}

impl Joint {
    /// It waits for `parts` calls of `end_part`, beside the parts that are added.
    pub(super) fn new(kind: JointKind, parts: usize) -> Self {
        Self { parts, error: None, kind }
    }

    pub(super) fn batch(round: Round) -> Self {
        Self::new(JointKind::Batch(round), 1)
    }

    pub(super) fn round(&mut self) -> &mut Round {
        let JointKind::Batch(round) = &mut self.kind else { unreachable!("it is a batch") };
        round
    }
}

impl State {
    pub(super) fn start_joint(&mut self, joint: Joint) -> OpId {
        self.ops.insert(Op::new(Work::Joint(joint), None, None))
    }

    pub(super) fn joint(&mut self, id: OpId) -> &mut Joint {
        let Work::Joint(joint) = &mut self.ops[id].work else { unreachable!("it is a joint") };
        joint
    }

    pub(super) fn add_part(&mut self, joint: OpId, part: OpId) {
        self.joint(joint).parts += 1;
        self.adopt(joint, part);
    }

    /// Makes an operation that has just been started a part of `parent`, which may be in another lane.
    pub(super) fn adopt(&mut self, parent: OpId, part: OpId) {
        self.ops[part].parent = Some(parent);
        if let Completed::Orphaned(op, result) = self.ops.abandon(part) {
            let op = op.take();
            self.discard(part, op, result);
        }
    }

    pub(super) fn end_part(&mut self, id: OpId, error: Option<Error>) {
        let joint = self.joint(id);
        joint.error = joint.error.take().or(error);
        joint.parts -= 1;
        if joint.parts == 0 {
            let result = joint.error.take().map_or(Ok(()), Err);
            self.complete(id, result);
        }
    }

    #[inline(never)]
    pub(super) fn hand_in_parts(&mut self) {
        while let Some((part, result)) = self.ended_parts.pop_front() {
            self.hand_in(part, result);
        }
    }

    fn hand_in(&mut self, part: Op, result: Result<()>) {
        let parent = part.parent.expect("a part has a parent");
        if parent.lane() != self.lane {
            return self.report_part(parent, &part);
        }
        match (&self.ops[parent].work, &part.work) {
            (&Work::Collective { context, .. }, Work::Send { .. } | Work::Receive(_)) => {
                self.on_exchange_part(context, part, result)
            }
            (&Work::Collective { context, .. }, _) => self.on_collective_flushed(context, parent),
            (&Work::Leave { peer, .. }, _) => self.on_farewell_flushed(parent, peer),
            (Work::Window(_), _) => self.on_drain_flushed(parent),
            (Work::Joint(Joint { kind: JointKind::Batch(round), .. }), _) => {
                // Until the program has finished the batch, it has no future that could hold the error.
                if let (Err(error), None) = (&result, &round.finished) {
                    self.defer(round.peer, Some(Owner::Operation(parent)), part.flushes, error);
                }
                self.end_part(parent, result.err())
            }
            _ => self.end_part(parent, result.err()),
        }
    }
}
