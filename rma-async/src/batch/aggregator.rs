//! [`Aggregator`].

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::error::{Result, invalid};
use rma_core::ranks::RankMap;

use super::Batch;
use crate::engine::{Handle, Outcome};
use crate::operation::Entry;
use crate::{Operation, Reduction, Remote, Word};

/// Messages that may be unanswered before an update has to wait for the oldest.
const WINDOW: usize = 16;

/// Routes updates to any ranks in few messages, from [`World::aggregator`](crate::World::aggregator).
///
/// It keeps a [`Batch`] for each rank in use, and holds back fewer than its limit of updates in all.
/// When that is reached it sends those for the rank that has waited longest.
///
/// An update's future resolves when there is room for the next, which is mostly at once, and not when
/// the update is done: [`flush`](Self::flush) waits for that. It fails as a call on a batch does, or
/// with the error of earlier updates. Dropping the aggregator sends what it holds, but closing the
/// world does not.
///
/// ```
/// use rma_async::Reduction;
///
/// # futures::executor::block_on(async {
/// # let worlds = rma_async::World::local(2)?;
/// # let world = &worlds[0];
/// # let bins = [world.peer(0)?.alloc::<u64>(8).await?, world.peer(1)?.alloc::<u64>(8).await?];
/// let mut updates = world.aggregator(1024)?;
/// for sample in 0..1600 {
///     updates.accumulate(&bins[sample % 2], sample / 2 % 8, &[1], Reduction::SUM).await?;
/// }
/// updates.flush().await?;
/// assert_eq!(bins[1].get_vec(0, 8).await?, [100; 8]);
/// # Ok::<(), rma_async::Error>(()) }).unwrap();
/// ```
pub struct Aggregator {
    handle: Arc<Handle>,
    limit: usize,
    held: usize,
    routes: RankMap<Route>,
    /// Ranks for which something may be held, the longest first.
    waiting: VecDeque<Rank>,
    sent: VecDeque<Entry>,
}

struct Route {
    batch: Batch,
    is_waiting: bool,
}

impl Aggregator {
    pub(crate) fn new(handle: Arc<Handle>, limit: usize) -> Result<Self> {
        if limit == 0 {
            return Err(invalid("an aggregator's limit is 0, but must be at least 1"));
        }
        let (routes, waiting, sent) = Default::default();
        Ok(Self { handle, limit, held: 0, routes, waiting, sent })
    }

    /// How many updates it is holding back.
    pub fn held(&self) -> usize {
        self.held
    }

    /// Puts `data` at `offset`.
    ///
    /// # Cancel safety
    ///
    /// The update goes on, and an error of earlier ones is kept for the next flush.
    #[inline]
    pub fn put<T: Pod>(&mut self, remote: &Remote<T>, offset: usize, data: &[T]) -> Operation<()> {
        self.update(remote.attachment().peer, |batch| batch.put(remote, offset, data))
    }

    /// Accumulates `data` at `offset`.
    ///
    /// # Cancel safety
    ///
    /// The update goes on, and an error of earlier ones is kept for the next flush.
    #[inline]
    pub fn accumulate<T: Word>(
        &mut self,
        remote: &Remote<T>,
        offset: usize,
        data: &[T],
        how: Reduction<T>,
    ) -> Operation<()> {
        self.update(remote.attachment().peer, |batch| batch.accumulate(remote, offset, data, how))
    }

    /// Sends all that it holds, and then is a [`World::flush`](crate::World::flush).
    ///
    /// # Cancel safety
    ///
    /// The updates go on, and an error is kept for the next flush.
    pub fn flush(&mut self) -> Operation<()> {
        while !self.waiting.is_empty() {
            self.send_oldest();
        }
        self.sent.clear();
        Operation::start(&self.handle, |state| state.start_flush(None), Outcome::into_result)
    }

    #[inline(always)]
    fn update(&mut self, rank: Rank, add: impl FnOnce(&mut Batch) -> Result<()>) -> Operation<()> {
        let new = || Route { batch: Batch::new(self.handle.clone(), rank), is_waiting: false };
        let Route { batch, is_waiting } = self.routes.get_or_insert_with(rank, new);
        let before = batch.held();
        if let Err(error) = add(batch) {
            return Operation::ready(Err(error));
        }
        self.held = self.held + batch.held() - before;
        if batch.round.is_some() {
            self.sent.extend(batch.seal(true));
        }
        if !std::mem::replace(is_waiting, true) {
            self.waiting.push_back(rank);
        }
        while self.held >= self.limit {
            self.send_oldest();
        }
        let is_over = self.sent.len() > WINDOW;
        match self.sent.pop_front_if(|_| is_over) {
            Some(oldest) => Operation::waiting(oldest, Outcome::into_result),
            None => Operation::ready(Ok(())),
        }
    }

    #[inline(never)]
    fn send_oldest(&mut self) {
        let route = self.waiting.pop_front().and_then(|rank| self.routes.get_mut(rank));
        let Route { batch, is_waiting } = route.expect("what is held is waiting");
        (self.held, *is_waiting) = (self.held - batch.held(), false);
        batch.send_all();
        self.sent.extend(batch.seal(true));
    }
}

impl fmt::Debug for Aggregator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Aggregator").field("limit", &self.limit).field("held", &self.held).finish()
    }
}
