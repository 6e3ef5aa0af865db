//! [`Aggregator`].

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::error::{Result, invalid};
use rma_core::ranks::RankMap;

use super::Batch;
use crate::finish::{self};
use crate::operation::Entry;
use crate::progress::Handle;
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
/// with the error of earlier updates. What it holds is also sent when it is dropped, and by whatever
/// sends that of a batch. A connection that it has updates for stays open until its next flush.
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
    /// The sum of its routes' counts.
    held: usize,
    routes: RankMap<Route>,
    /// Ranks for which something may be held, the longest first.
    waiting: VecDeque<Rank>,
    sent: VecDeque<Entry>,
}

struct Route {
    batch: Batch,
    /// What the batch held after our last call. A flush may have sent that since.
    held: usize,
    is_waiting: bool,
}

impl Route {
    /// The `handle` of a connection keeps that open.
    fn new(handle: &Arc<Handle>, rank: Rank) -> Self {
        let batch = Batch::new(handle.clone(), rank);
        batch.shared().load.lock().is_aggregated = true;
        Self { batch, held: 0, is_waiting: false }
    }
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
        self.routes.iter().map(|(_, route)| route.batch.shared().load.lock().count).sum()
    }

    /// Puts `data` at `offset`.
    ///
    /// # Cancel safety
    ///
    /// The update goes on. Its error, or that of earlier ones, is kept for the next flush.
    #[inline]
    pub fn put<T: Pod>(&mut self, remote: &Remote<T>, offset: usize, data: &[T]) -> Operation<()> {
        self.update(remote, |batch| batch.put(remote, offset, data))
    }

    /// Accumulates `data` at `offset`.
    ///
    /// # Cancel safety
    ///
    /// The update goes on. Its error, or that of earlier ones, is kept for the next flush.
    #[inline]
    pub fn accumulate<T: Word>(
        &mut self,
        remote: &Remote<T>,
        offset: usize,
        data: &[T],
        how: Reduction<T>,
    ) -> Operation<()> {
        self.update(remote, |batch| batch.accumulate(remote, offset, data, how))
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
        let ranks = self.routes.iter().map(|(rank, _)| rank);
        for connection in ranks.filter(|&rank| rank >= self.handle.size).collect::<Vec<_>>() {
            self.routes.remove(connection);
        }
        crate::flush::start(&self.handle, None)
    }

    #[inline(always)]
    fn update<T: Pod>(
        &mut self,
        remote: &Remote<T>,
        add: impl FnOnce(&mut Batch) -> Result<()>,
    ) -> Operation<()> {
        let rank = remote.attachment().peer;
        if !remote.handle().shares_engine(&self.handle) {
            let error = invalid("an aggregator cannot reach memory through another endpoint");
            return Operation::failed(Entry::failed(&self.handle, None, &error), error);
        }
        let is_connection = rank >= self.handle.size;
        let new = || Route::new(if is_connection { remote.handle() } else { &self.handle }, rank);
        let Route { batch, held, is_waiting } = self.routes.get_or_insert_with(rank, new);
        if let Err(error) = add(batch) {
            let entry = match is_connection {
                true => Entry::failed(&self.handle, None, &error),
                false => remote.enter_failed(&error),
            };
            return Operation::failed(entry, error);
        }
        let (round, now_held) = batch.end_round(false);
        self.held = self.held + now_held - std::mem::replace(held, now_held);
        self.sent.extend(round);
        if !std::mem::replace(is_waiting, true) {
            self.waiting.push_back(rank);
        }
        while self.held >= self.limit {
            self.send_oldest();
        }
        let is_over = self.sent.len() > WINDOW;
        match self.sent.pop_front_if(|_| is_over) {
            Some(oldest) => Operation::waiting(oldest, finish::done),
            None => Operation::ready(()),
        }
    }

    #[inline(never)]
    fn send_oldest(&mut self) {
        let route = self.waiting.pop_front().and_then(|rank| self.routes.get_mut(rank));
        let Route { batch, held, is_waiting } = route.expect("what is held is waiting");
        (self.held, *is_waiting) = (self.held - std::mem::take(held), false);
        self.sent.extend(batch.end_round(true).0);
    }
}

impl fmt::Debug for Aggregator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Aggregator")
            .field("limit", &self.limit)
            .field("held", &self.held())
            .finish()
    }
}
