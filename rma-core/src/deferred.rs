//! Errors that no future has returned to the program, and who reports them instead.
//!
//! The error of an operation whose future was dropped is *deferred*. Every flush that covers the
//! operation reports it, as does the epoch, box or batch that *owns* the operation. Once one of those
//! has reported it, flushes that start later do not. An owner also reports an error that is still
//! waiting in a future, since it would otherwise vouch for data that is missing. So does a close, since
//! nothing could report it afterwards.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use crate::Rank;
use crate::error::{Error, Result};
use crate::ops::OpId;

/// How many reported errors are remembered for flushes that were under way when they were reported.
const REMEMBERED: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// An epoch's access to one rank, by the address of its attachment.
    Epoch(usize),
    /// A remote allocation, by its key.
    Block(usize),
    /// A batch, or an operation that ends an epoch or delivers a box and has taken over the errors of that epoch or box.
    Operation(OpId),
}

/// What an owner will report, and the peers on which its errors are deferred.
struct Owned {
    error: Error,
    peers: Vec<Rank>,
}

/// An error, and how many flushes had started before its operation did.
#[derive(Clone)]
pub struct Failure {
    pub flushes: u64,
    pub error: Error,
}

/// A flush or a close, at the moment when it returns its result.
pub struct Flush {
    pub peers: RangeInclusive<Rank>,
    /// How many flushes had started before it, and how many have started by now.
    pub number: u64,
    pub started: u64,
    /// A close also covers operations that started after it.
    pub is_close: bool,
}

#[derive(Default)]
pub struct Deferred {
    /// The earliest and the latest of the failures that nothing has reported.
    unreported: BTreeMap<(Rank, Option<Owner>), [Failure; 2]>,
    /// The failures that a flush has reported, each with its peer and the count of flushes at that time.
    reported: VecDeque<(Rank, Failure, u64)>,
    /// What each owner will report: an error that no future holds, or else one that a future does.
    owned: BTreeMap<Owner, Owned>,
    unclaimed: BTreeMap<(Owner, u64), Error>,
    /// Every error that a future holds and a close would report, by its operation.
    held: BTreeMap<u64, (Rank, Error)>,
}

impl Deferred {
    /// Whether any flush could fail.
    pub fn concerns_flushes(&self) -> bool {
        !self.unreported.is_empty() || !self.reported.is_empty() || !self.held.is_empty()
    }

    /// Whether any owner has an error.
    pub fn concerns_owners(&self) -> bool {
        !self.owned.is_empty() || !self.unclaimed.is_empty()
    }

    pub fn error_of(&self, owner: Owner) -> Option<&Error> {
        let unclaimed =
            || self.unclaimed.range((owner, 0)..=(owner, u64::MAX)).next().map(|it| it.1);
        self.owned.get(&owner).map(|owned| &owned.error).or_else(unclaimed)
    }

    /// The operation `id` has failed, and its future may yet return the error.
    pub fn fail(&mut self, owner: Owner, id: OpId, error: Error) {
        self.unclaimed.insert((owner, id.to_wire()), error);
    }

    /// Records that the future of `id` has returned its error or been dropped. Returns false if the owner has ended.
    pub fn claim(&mut self, owner: Owner, id: OpId) -> bool {
        self.unclaimed.remove(&(owner, id.to_wire())).is_some()
    }

    /// The future of `id`, an operation on `peer`, holds an error. With `None` it no longer does.
    pub fn hold(&mut self, id: OpId, failure: Option<(Rank, Error)>) {
        match failure {
            Some(failure) => self.held.insert(id.to_wire(), failure),
            None => self.held.remove(&id.to_wire()),
        };
    }

    /// Makes `owner` fail when it ends.
    pub fn spoil(&mut self, owner: Owner, error: &Error) {
        self.owned(owner, error);
    }

    fn owned(&mut self, owner: Owner, error: &Error) -> &mut Owned {
        self.owned.entry(owner).or_insert_with(|| Owned { error: error.clone(), peers: Vec::new() })
    }

    /// Keeps the error of an operation on `peer` that has no future.
    pub fn defer(&mut self, peer: Rank, owner: Option<Owner>, failure: Failure) {
        if let Some(Owned { peers, .. }) = owner.map(|owner| self.owned(owner, &failure.error))
            && !peers.contains(&peer)
        {
            peers.push(peer);
        }
        let entry = self.unreported.entry((peer, owner));
        let [first, last] = entry.or_insert_with(|| [failure.clone(), failure.clone()]);
        if failure.flushes < first.flushes {
            *first = failure;
        } else if failure.flushes > last.flushes {
            *last = failure;
        }
    }

    /// Removes an owner, and gives the peer and the unreported failures of each error that it had deferred.
    fn remove(&mut self, owner: Owner) -> Vec<(Rank, Option<[Failure; 2]>)> {
        self.unclaimed.extract_if((owner, 0)..=(owner, u64::MAX), |_, _| true).for_each(drop);
        let peers = self.owned.remove(&owner).into_iter().flat_map(|owned| owned.peers);
        peers.map(|peer| (peer, self.unreported.remove(&(peer, Some(owner))))).collect()
    }

    /// Ends an owner, whose errors go to its `heir`, or with no heir are left to the flushes. Returns
    /// true if any of them had been deferred.
    pub fn release(&mut self, owner: Owner, heir: Option<Owner>) -> bool {
        let (error, removed) = (self.error_of(owner).cloned(), self.remove(owner));
        if let (Some(heir), Some(error)) = (heir, &error) {
            self.owned(heir, error).peers.extend(removed.iter().map(|(peer, _)| peer));
        }
        for (peer, failures) in &removed {
            failures.iter().flatten().for_each(|failure| self.defer(*peer, heir, failure.clone()));
        }
        !removed.is_empty()
    }

    /// Ends an owner whose error the program has received. `started` is the number of flushes started so far.
    pub fn on_reported(&mut self, owner: Owner, started: u64) {
        for (peer, failures) in self.remove(owner) {
            failures.into_iter().for_each(|[first, _]| self.remember(peer, first, started));
        }
    }

    fn keys_of(&self, peer: Rank) -> Vec<(Rank, Option<Owner>)> {
        let keys = self.unreported.range((peer, None)..).map(|(&key, _)| key);
        keys.take_while(|key| key.0 == peer).collect()
    }

    /// Files the errors of `peer` under `heir`, or with no heir discards them, so that the rank can be reused.
    pub fn forget_peer(&mut self, peer: Rank, heir: Option<Rank>) {
        self.held
            .retain(|_, (rank, _)| *rank != peer || heir.inspect(|&heir| *rank = heir).is_some());
        for key in self.keys_of(peer) {
            let failures = self.unreported.remove(&key).into_iter().flatten();
            if let Some(heir) = heir {
                failures.for_each(|failure| self.defer(heir, None, failure));
            }
        }
    }

    fn remember(&mut self, peer: Rank, failure: Failure, started: u64) {
        if self.reported.len() == REMEMBERED {
            self.reported.pop_front();
        }
        self.reported.push_back((peer, failure, started));
    }

    fn take_held(&mut self, flush: &Flush) -> Option<Error> {
        flush.is_close.then_some(())?;
        let covered = self.held.extract_if(.., |_, (peer, _)| flush.peers.contains(peer));
        covered.map(|(_, (_, error))| error).reduce(|first, _| first)
    }

    /// The result of a flush. It reports the errors of one peer, and leaves those of others to the next.
    pub fn flush(&mut self, flush: &Flush) -> Result<()> {
        let covers = |failure: &Failure| flush.is_close || failure.flushes <= flush.number;
        let candidates = self.unreported.range((*flush.peers.start(), None)..);
        let mut candidates = candidates.take_while(|(key, _)| flush.peers.contains(&key.0));
        let Some((&(peer, _), [first, _])) = candidates.find(|(_, [first, _])| covers(first))
        else {
            let shared = self.reported.iter().find(|(peer, failure, started)| {
                flush.peers.contains(peer) && covers(failure) && flush.number < *started
            });
            let shared = shared.map(|(_, failure, _)| failure.error.clone());
            return shared.or_else(|| self.take_held(flush)).map_or(Ok(()), Err);
        };
        let first = first.clone();
        for key in self.keys_of(peer) {
            let [earliest, latest] = self.unreported.get_mut(&key).expect("it was just listed");
            if covers(latest) {
                self.unreported.remove(&key);
            } else if covers(earliest) {
                *earliest = Failure { flushes: flush.number + 1, error: latest.error.clone() };
            }
        }
        self.remember(peer, first.clone(), flush.started);
        Err(first.error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::invalid;
    use crate::ops::Ops;

    fn failure(flushes: u64, text: &str) -> Failure {
        Failure { flushes, error: invalid(text) }
    }

    fn flush(deferred: &mut Deferred, number: u64, started: u64) -> Option<String> {
        let flush = Flush { peers: 0..=9, number, started, is_close: false };
        deferred.flush(&flush).err().map(|error| error.to_string())
    }

    #[test]
    fn flushes_under_way_together_all_report_an_error_and_a_later_one_does_not() {
        let mut deferred = Deferred::default();
        deferred.defer(1, None, failure(0, "early"));
        assert_eq!(flush(&mut deferred, 1, 2).unwrap(), "early");
        assert_eq!(flush(&mut deferred, 0, 2).unwrap(), "early");
        assert_eq!(flush(&mut deferred, 2, 3), None);
    }

    #[test]
    fn a_flush_leaves_the_error_of_a_later_operation_to_the_next() {
        let mut deferred = Deferred::default();
        deferred.defer(1, None, failure(1, "late"));
        assert_eq!(flush(&mut deferred, 0, 1), None);
        deferred.defer(1, None, failure(0, "early"));
        assert_eq!(flush(&mut deferred, 0, 1).unwrap(), "early");
        assert_eq!(flush(&mut deferred, 1, 2).unwrap(), "late");
        assert_eq!(flush(&mut deferred, 2, 3), None);
    }

    #[test]
    fn an_owner_reports_its_own_error_even_after_a_flush_has() {
        let mut deferred = Deferred::default();
        deferred.defer(1, Some(Owner::Block(3)), failure(0, "put"));
        assert!(deferred.error_of(Owner::Block(4)).is_none());
        assert_eq!(flush(&mut deferred, 0, 1).unwrap(), "put");
        assert!(deferred.error_of(Owner::Block(3)).is_some());
        deferred.on_reported(Owner::Block(3), 1);
        assert!(!deferred.concerns_owners());
    }

    #[test]
    fn an_owner_takes_only_its_own_error_away_from_the_flushes() {
        let mut deferred = Deferred::default();
        deferred.defer(1, Some(Owner::Epoch(8)), failure(0, "in the epoch"));
        deferred.defer(1, Some(Owner::Block(3)), failure(0, "on the box"));
        assert!(deferred.release(Owner::Epoch(8), Some(Owner::Epoch(9))));
        deferred.on_reported(Owner::Epoch(9), 0);
        assert!(deferred.release(Owner::Block(3), None));
        assert_eq!(flush(&mut deferred, 0, 1).unwrap(), "on the box");
        assert_eq!(flush(&mut deferred, 1, 2), None);
    }

    #[test]
    fn an_owner_reports_what_a_future_holds_but_not_what_it_has_returned() {
        let (mut deferred, id) = (Deferred::default(), Ops::<()>::default().next_id());
        deferred.fail(Owner::Block(0), id, invalid("returned"));
        assert!(deferred.claim(Owner::Block(0), id) && !deferred.concerns_owners());
        deferred.fail(Owner::Block(0), id, invalid("held"));
        assert!(deferred.error_of(Owner::Block(0)).is_some());
        assert!(!deferred.release(Owner::Block(0), None));
        assert!(!deferred.claim(Owner::Block(0), id));
    }
}
