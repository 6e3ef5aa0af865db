//! The one path for an error that no future returns. [`rma_core::deferred`] has the rules.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rma_core::Rank;
use rma_core::deferred::{Deferred, Failure, Flush, Owner};
use rma_core::error::{Error, ErrorKind, Result};
use rma_core::ops::OpId;

use super::Base;
use super::op::Op;

/// Stands for every connection that the program has dropped. Only the endpoint's close covers it.
const DROPPED_CONNECTIONS: Rank = Rank::MAX;

/// Who reports an operation's error, beside its own future.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
pub(crate) enum Errors {
    /// Nobody does: the operation only waits, or is the library's own.
    Ignored,
    /// A flush does, if the future is dropped. A close ends such operations, and their futures say so.
    Deferred,
    /// As `Deferred`, and a close also reports an error that a live future has not returned yet.
    Covered,
    /// As `Covered`, and a flush of the job reports it even if the peer is a connection.
    Aggregated,
}

/// Which deferred errors an operation returns as its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reports {
    Nothing,
    Flush,
    Close,
}

/// The deferred errors of an endpoint, which its lanes share.
///
/// The atomics order nothing: whoever must see a change has taken the lock of the lane that made it,
/// or has taken over that lane's share of a block.
#[derive(Default)]
pub(crate) struct DeferredErrors {
    flushes: AtomicU64,
    concerns_flushes: AtomicBool,
    concerns_owners: AtomicBool,
    table: std::sync::Mutex<Deferred>,
}

impl DeferredErrors {
    /// How many flushes the program has started.
    #[inline]
    pub(crate) fn flushes(&self) -> u64 {
        self.flushes.load(Relaxed)
    }

    #[cold]
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut Deferred) -> R) -> R {
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut table);
        self.concerns_flushes.store(table.concerns_flushes(), Relaxed);
        self.concerns_owners.store(table.concerns_owners(), Relaxed);
        result
    }

    #[inline]
    pub(crate) fn error_of(&self, owner: Owner) -> Option<Error> {
        self.concerns_owners
            .load(Relaxed)
            .then(|| self.update(|table| table.error_of(owner).cloned()))?
    }

    /// Ends an epoch or a box, and gives its error. The operation `heir`, if there is one, reports the error.
    #[inline]
    pub(crate) fn end(&self, owner: Owner, heir: Option<OpId>) -> Option<Error> {
        self.error_of(owner)
            .inspect(|_| _ = self.update(|table| table.release(owner, heir.map(Owner::Operation))))
    }

    /// Records that the future of `id` has returned its error.
    #[cold]
    pub(crate) fn on_returned(&self, id: OpId, owner: Option<Owner>) {
        if self.concerns_owners.load(Relaxed) || self.concerns_flushes.load(Relaxed) {
            self.update(|table| {
                table.hold(id, None);
                owner.inspect(|&owner| _ = table.claim(owner, id));
                table.on_reported(Owner::Operation(id), self.flushes());
            });
        }
    }
}

impl Op {
    /// Stands for a call that has failed before it became an operation.
    pub(crate) fn failed(peer: Option<Rank>) -> Self {
        Self { peer, errors: Errors::Covered, ..Self::default() }
    }
}

impl Base {
    /// Makes `id` the program's newest flush or close.
    pub(crate) fn make_report(&mut self, id: OpId, reports: Reports) -> OpId {
        let op = &mut self.ops[id];
        (op.reports, op.flushes) = (reports, self.deferred.flushes.fetch_add(1, Relaxed));
        id
    }

    /// The deferred error that the flush or close with this `number` reports. The error is taken only
    /// when the future returns, so a dropped flush loses none.
    #[inline(never)]
    pub(crate) fn take_deferred(
        &self,
        reports: Reports,
        peer: Option<Rank>,
        number: u64,
    ) -> Result<()> {
        if !self.deferred.concerns_flushes.load(Relaxed) {
            return Ok(());
        }
        let (is_close, started) = (reports == Reports::Close, self.deferred.flushes());
        let all = 0..=if is_close { Rank::MAX } else { self.size - 1 };
        let peers = peer.map_or(all, |peer| peer..=peer);
        self.deferred.update(|table| table.flush(&Flush { peers, number, started, is_close }))
    }

    /// Keeps the error of `id`, which may have failed already, from every flush and close.
    pub(crate) fn ignore_error(&mut self, id: OpId) {
        self.ops[id].errors = Errors::Ignored;
        self.deferred.update(|table| table.hold(id, None));
    }

    /// `id` is about to fail. Its owner, and perhaps a close, report the error until a future returns it.
    #[cold]
    pub(super) fn on_failure(&self, id: OpId, error: &Error) {
        let op = &self.ops[id];
        rma_core::log!(debug, rank = self.rank, kind = %op.kind, %error, "operation failed");
        let peer = op.peer.unwrap_or(self.rank);
        let is_closing =
            self.refusal.is_some() || self.links.connection(peer).is_some_and(|it| it.is_hung_up);
        // A close refuses new operations, which is no reason for the close to fail.
        let is_covered =
            op.errors >= Errors::Covered && !(is_closing && error.kind() == ErrorKind::Closed);
        if is_covered || op.owner.is_some() {
            let peer = self.filed_under(peer).filter(|_| is_covered);
            self.deferred.update(|table| {
                op.owner.inspect(|&owner| table.fail(owner, id, error.clone()));
                table.hold(id, peer.map(|peer| (peer, error.clone())));
            });
        }
    }

    /// Keeps the error of an operation that no future will return. The error of a part is its parent's concern.
    #[cold]
    pub(super) fn keep_error(&self, id: OpId, op: &Op, error: &Error) {
        if op.errors == Errors::Ignored {
            self.deferred.end(Owner::Operation(id), None);
            return;
        }
        self.deferred.update(|table| table.hold(id, None));
        if op.parent.is_some() {
            return;
        }
        let peer = op.peer.unwrap_or(self.rank);
        if op.errors == Errors::Aggregated && self.is_outsider(peer) {
            self.defer(self.rank, None, op.flushes, error);
        }
        // An operation that only passes on the errors of others has nothing to add: those are deferred already.
        if !self.deferred.update(|table| table.release(Owner::Operation(id), None)) {
            let owner =
                op.owner.filter(|&owner| self.deferred.update(|table| table.claim(owner, id)));
            self.defer(peer, owner, op.flushes, error);
        }
    }

    /// The rank that stands for `peer` in the table. `None` if nobody wants its errors.
    fn filed_under(&self, peer: Rank) -> Option<Rank> {
        match self.links.connection(peer) {
            _ if !self.is_outsider(peer) => Some(peer),
            Some(connection) if !connection.is_released => Some(peer),
            Some(connection) if connection.is_given_up => None,
            _ => Some(DROPPED_CONNECTIONS),
        }
    }

    /// `flushes` is how many flushes had started before the operation. Any larger number stands for now.
    pub(crate) fn defer(&self, peer: Rank, owner: Option<Owner>, flushes: u64, error: &Error) {
        let Some(peer) = self.filed_under(peer) else { return };
        let owner = owner.filter(|_| peer != DROPPED_CONNECTIONS);
        let failure =
            Failure { flushes: flushes.min(self.deferred.flushes()), error: error.clone() };
        self.deferred.update(|table| table.defer(peer, owner, failure));
    }

    /// Leaves the errors of a connection to the endpoint's close, or drops them if the program has disconnected it.
    pub(crate) fn hand_over_errors(&self, peer: Rank) {
        let is_given_up = self.links.connection(peer).is_some_and(|it| it.is_given_up);
        self.deferred
            .update(|table| table.forget_peer(peer, (!is_given_up).then_some(DROPPED_CONNECTIONS)));
    }
}
