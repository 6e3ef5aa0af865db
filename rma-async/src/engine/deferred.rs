//! The one way that an error takes when no future returns it. [`rma_core::deferred`] has the rules.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, PoisonError};

use rma_core::Rank;
use rma_core::deferred::{Deferred, Failure, Flush, Owner};
use rma_core::error::{Error, ErrorKind, Result};
use rma_core::matching::world;
use rma_core::ops::OpId;

use super::joints::{Joint, JointKind};
use super::op::{Op, Work};
use super::{Site, State};

/// Stands for every connection that the program has dropped. Only the endpoint's close covers it.
const DROPPED_CONNECTIONS: Rank = Rank::MAX;

/// The deferred errors of an endpoint, which its lanes share.
///
/// Its atomics order nothing: whoever must see a change has taken the lock of the lane that made it,
/// or has taken over that lane's share of a block.
#[derive(Default)]
pub(super) struct DeferredErrors {
    flushes: AtomicU64,
    concerns_flushes: AtomicBool,
    concerns_owners: AtomicBool,
    table: Mutex<Deferred>,
}

impl DeferredErrors {
    /// How many flushes the program has started.
    #[inline(always)]
    pub(super) fn flushes(&self) -> u64 {
        self.flushes.load(Relaxed)
    }

    #[cold]
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut Deferred) -> R) -> R {
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut table);
        self.concerns_flushes.store(table.concerns_flushes(), Relaxed);
        self.concerns_owners.store(table.concerns_owners(), Relaxed);
        result
    }

    #[inline(always)]
    pub(super) fn error_of(&self, owner: Owner) -> Option<Error> {
        self.concerns_owners
            .load(Relaxed)
            .then(|| self.update(|table| table.error_of(owner).cloned()))?
    }

    /// Ends an epoch or a box, and gives its error. The operation that ends it, if there is one, reports that.
    #[inline(always)]
    pub(super) fn end(&self, owner: Owner, heir: Option<OpId>) -> Option<Error> {
        self.error_of(owner)
            .inspect(|_| _ = self.update(|table| table.release(owner, heir.map(Owner::Operation))))
    }

    /// The future of `id` returns an error.
    #[cold]
    pub(super) fn on_returned(&self, id: OpId, owner: Option<Owner>) {
        if self.concerns_owners.load(Relaxed) || self.concerns_flushes.load(Relaxed) {
            self.update(|table| {
                table.hold(id, None);
                owner.inspect(|&owner| _ = table.claim(owner, id));
                table.on_reported(Owner::Operation(id), self.flushes());
            });
        }
    }
}

impl State {
    /// Enters a call that has failed before it became an operation, so that its error outlives its future.
    #[cold]
    pub(crate) fn start_failed(&mut self, peer: Option<Rank>, error: Error) -> OpId {
        self.fail(Op::new(Work::Failed, peer, None), error)
    }

    /// The same for a call that was aimed at `site`.
    #[cold]
    pub(crate) fn start_failed_at(&mut self, site: &Site<'_>, error: Error) -> OpId {
        let op = self.aimed(site, Work::Failed);
        self.fail(op, error)
    }

    /// Makes `id` the newest flush or close of the program's.
    pub(super) fn number_flush(&mut self, id: OpId) -> OpId {
        self.ops[id].flushes = self.deferred.flushes.fetch_add(1, Relaxed);
        id
    }

    /// The ranks that a flush of `peer`, or of the whole job, reports on.
    pub(super) fn flushed_ranks(&self, peer: Option<Rank>) -> RangeInclusive<Rank> {
        peer.map_or(0..=self.size - 1, |peer| peer..=peer)
    }

    /// The deferred error that the flush with this `number` reports. It is taken only as the
    /// future returns, so a flush that is dropped loses none.
    #[inline(never)]
    pub(super) fn report_deferred(
        &self,
        peers: RangeInclusive<Rank>,
        number: u64,
        is_close: bool,
    ) -> Result<()> {
        if !self.deferred.concerns_flushes.load(Relaxed) {
            return Ok(());
        }
        let started = self.deferred.flushes();
        self.deferred.update(|table| table.flush(&Flush { peers, number, started, is_close }))
    }

    /// The peer under which the error of `op` is kept. `None` if it only waited, or was the library's own.
    fn answerable_peer(&self, op: &Op) -> Option<Rank> {
        let peer = match &op.work {
            Work::Send { tag, .. } if world::is_internal(tag.world) => return None,
            Work::OneSided { .. } | Work::Send { .. } | Work::Deliver { .. } | Work::Failed => {
                op.peer
            }
            Work::Joint(Joint { kind: JointKind::Batch(round), .. }) => Some(round.peer),
            Work::Window(work) if !work.only_waits() => work.failed_on,
            Work::Collective { .. } | Work::Revoke { is_implicit: false, .. } => None,
            Work::Close if op.peer.is_some() => op.peer,
            _ => return None,
        };
        Some(peer.unwrap_or(self.rank))
    }

    /// `id` is about to fail. Until a future returns the error, its owner and a close would report it.
    #[cold]
    pub(super) fn on_failure(&self, id: OpId, error: &Error) {
        let op = &self.ops[id];
        rma_core::log!(debug, rank = self.rank, kind = op.work.name(), %error, "operation failed");
        // A close ends unmatched sends and collectives and refuses new operations, and their futures say so.
        let is_covered = !matches!(
            op.work,
            Work::Send { .. } | Work::Collective { .. } | Work::Window(_) | Work::Deliver { .. }
        );
        let is_refused = |peer| {
            let connection = self.links.get(peer).and_then(|link| link.connection.as_ref());
            let is_closing = self.refusal.is_some() || connection.is_some_and(|it| it.is_hung_up);
            is_closing && error.kind() == ErrorKind::Closed
        };
        let peer = self.answerable_peer(op).filter(|&peer| is_covered && !is_refused(peer));
        let peer = peer.and_then(|peer| self.filed_under(peer));
        self.deferred.update(|table| {
            op.owner.inspect(|&owner| table.fail(owner, id, error.clone()));
            table.hold(id, peer.map(|peer| (peer, error.clone())));
        });
    }

    /// Keeps the error of an operation that no future will return.
    #[cold]
    pub(super) fn keep_error(&mut self, id: OpId, op: &Op, error: &Error) {
        if let Work::Joint(Joint { kind: JointKind::Batch(round), .. }) = &op.work
            && round.is_aggregated
            && self.is_outsider(round.peer)
        {
            // The flush of an aggregator is that of the job.
            self.defer(self.rank, None, op.flushes, error);
        }
        // It may only pass on errors of the operations that it covers, and those are deferred already.
        if self.deferred.update(|table| table.release(Owner::Operation(id), None)) {
            return;
        }
        let Some(peer) = self.answerable_peer(op) else { return };
        let owner = op.owner.filter(|&owner| self.deferred.update(|table| table.claim(owner, id)));
        self.defer(peer, owner, op.flushes, error);
    }

    /// The rank that stands for `peer` in the table. `None` if nobody wants its errors.
    fn filed_under(&self, peer: Rank) -> Option<Rank> {
        match self.links.get(peer).and_then(|link| link.connection.as_ref()) {
            _ if !self.is_outsider(peer) => Some(peer),
            Some(connection) if !connection.is_released => Some(peer),
            Some(connection) if connection.is_given_up => None,
            _ => Some(DROPPED_CONNECTIONS),
        }
    }

    /// `flushes` is how many had started before the operation, or any larger number for now.
    pub(super) fn defer(&mut self, peer: Rank, owner: Option<Owner>, flushes: u64, error: &Error) {
        let Some(peer) = self.filed_under(peer) else { return };
        let owner = owner.filter(|_| peer != DROPPED_CONNECTIONS);
        let failure =
            Failure { flushes: flushes.min(self.deferred.flushes()), error: error.clone() };
        self.deferred.update(|table| table.defer(peer, owner, failure));
    }

    /// Leaves the errors of a connection to the endpoint's close, unless the program has disconnected
    /// it, and so expects its operations to fail.
    pub(super) fn hand_over_errors(&mut self, peer: Rank) {
        let heir = (!self.connection(peer).is_given_up).then_some(DROPPED_CONNECTIONS);
        self.deferred.update(|table| table.forget_peer(peer, heir));
    }
}
