//! Waits for the one-sided operations that started earlier, in every lane.

use rma_core::Rank;
use rma_core::flush::Flushes;
use rma_core::ops::OpId;

use super::joints::JointKind;
use super::op::{Op, Work};
use super::{BlockUse, State};

/// Which operations a flush waits for.
#[derive(Clone, Copy)]
pub(super) enum FlushOf {
    All,
    Peer(Rank),
    /// Those on ranks of the job that the program has no future for. A barrier waits for these.
    Dropped,
}

impl FlushOf {
    pub(super) fn peer(self) -> Option<Rank> {
        if let Self::Peer(peer) = self { Some(peer) } else { None }
    }
}

/// What a one-sided operation holds up until it ends.
pub(crate) struct Effects {
    peer_epoch: u64,
    world_epoch: u64,
    dropped_epoch: Option<u64>,
    block: Option<BlockUse>,
}

impl State {
    /// As `enqueue`, and makes flushes wait for it and keeps its `block` allocated.
    pub(super) fn enqueue_one_sided(
        &mut self,
        peer: Rank,
        mut op: Op,
        block: Option<&BlockUse>,
    ) -> OpId {
        if let Work::OneSided { effects, .. } = &mut op.work {
            *effects = Some(Effects {
                peer_epoch: self.link(peer).flushes.begin(),
                world_epoch: self.flushes.begin(),
                dropped_epoch: None,
                block: block.cloned(),
            });
        }
        self.enqueue(peer, op)
    }

    /// Makes barriers wait for `id`, if that is an unfinished one-sided operation.
    pub(super) fn count_as_dropped(&mut self, id: OpId) {
        if let Op { work: Work::OneSided { effects: Some(effects), .. }, peer: Some(peer), .. } =
            &mut self.ops[id]
            && *peer < self.size
        {
            effects.dropped_epoch = Some(self.dropped.begin());
        }
    }

    pub(super) fn end_effects(&mut self, peer: Rank, effects: Effects) {
        self.end_in(FlushOf::Peer(peer), effects.peer_epoch);
        self.end_in(FlushOf::All, effects.world_epoch);
        if let Some(epoch) = effects.dropped_epoch {
            self.end_in(FlushOf::Dropped, epoch);
        }
        if let Some(block) = effects.block {
            self.let_go(block);
        }
    }

    #[inline(always)]
    fn end_in(&mut self, scope: FlushOf, epoch: u64) {
        self.flushes_of(scope).end(epoch);
        self.resolve_flushes(scope);
    }

    #[inline(always)]
    fn flushes_of(&mut self, scope: FlushOf) -> &mut Flushes<OpId> {
        match scope {
            FlushOf::All => &mut self.flushes,
            FlushOf::Peer(peer) => &mut self.link(peer).flushes,
            FlushOf::Dropped => &mut self.dropped,
        }
    }

    /// A flush of the program's, which also reports deferred errors.
    pub(crate) fn start_flush(&mut self, peer: Option<Rank>) -> OpId {
        let id = self.flush(peer.map_or(FlushOf::All, FlushOf::Peer));
        self.number_flush(id)
    }

    pub(super) fn flush(&mut self, scope: FlushOf) -> OpId {
        let id = self.ops.insert(Op::new(Work::Flush, scope.peer(), None));
        if scope.peer().is_some_and(|peer| !self.links.contains(peer)) {
            self.complete(id, Ok(()));
            return id;
        }
        self.flushes_of(scope).flush(id);
        self.resolve_flushes(scope);
        self.in_all_lanes(id, JointKind::Flush(scope))
    }

    #[inline(always)]
    fn resolve_flushes(&mut self, scope: FlushOf) {
        while let Some(id) = self.flushes_of(scope).take_flushed() {
            self.resolve(id, Ok(()));
        }
    }
}
