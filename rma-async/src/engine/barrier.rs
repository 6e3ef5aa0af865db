//! Barriers, one after another, and the last one that `close` runs.
//!
//! When one cannot complete, each rank that enters it tells its partners why, so the error reaches
//! even those that never talked to the culprit.

use std::collections::VecDeque;

use rma_core::Rank;
use rma_core::barrier::Barrier;
use rma_core::error::{Cause, Error, Result, Violation, lost};
use rma_core::ops::OpId;
use rma_core::wire;

use super::State;
use super::op::{Op, Work};

/// The number of the barrier in `close`. A rank that has passed it has passed them all.
pub(super) const LAST: u64 = u64::MAX;

pub(super) struct Barriers {
    pub(super) passed: u64,
    pub(super) entered: u64,
    /// The futures of the barriers entered and not passed.
    pub(super) waiting: VecDeque<OpId>,
    fresh: Barrier,
    current: Barrier,
    /// A partner may be one barrier ahead, and no more.
    next: Barrier,
    last: Barrier,
    /// Signals that are still in an outbox. A rank that left with one unsent would strand its partner.
    unsent: usize,
    /// What stops the earliest barrier that is stopped.
    obstacle: Option<Obstacle>,
    /// What stops the last one: a rank that is lost, since one that is closing will enter it.
    deserter: Option<Obstacle>,
}

#[derive(Clone)]
struct Obstacle {
    news: wire::Broken,
    error: Error,
    is_told: bool,
}

impl Barriers {
    pub(super) fn new(rank: Rank, size: Rank) -> Self {
        let fresh = Barrier::new(rank, size);
        let (current, next, last) = (fresh, fresh, fresh);
        let waiting = VecDeque::new();
        Self {
            passed: 0,
            entered: 0,
            waiting,
            fresh,
            current,
            next,
            last,
            unsent: 0,
            obstacle: None,
            deserter: None,
        }
    }
}

impl State {
    pub(crate) fn start_barrier(&mut self) -> OpId {
        let op = Op::new(Work::Barrier, None, None);
        if let Err(error) = self.check_running().and_then(|()| self.connect_partners()) {
            return self.fail(op, error);
        }
        let id = self.ops.insert(op);
        self.barriers.entered += 1;
        self.barriers.waiting.push_back(id);
        self.advance_barriers();
        id
    }

    /// A link to those whom we wait for is what tells us of their death.
    pub(super) fn connect_partners(&mut self) -> Result<()> {
        let shape = self.barriers.fresh;
        let mut partners =
            (0..shape.rounds()).flat_map(|round| [shape.target(round), shape.source(round)]);
        partners.try_for_each(|peer| self.connect(peer).map(drop))
    }

    fn send_signals(&mut self, number: u64) -> bool {
        loop {
            let barrier =
                if number == LAST { &mut self.barriers.last } else { &mut self.barriers.current };
            let Some((peer, round)) = barrier.next_signal() else {
                return barrier.is_done() && self.barriers.unsent == 0;
            };
            self.barriers.unsent += usize::from(!self.link(peer).is_lost());
            self.post(peer, wire::Signal { barrier: number, round: round.into() });
        }
    }

    fn advance_barriers(&mut self) {
        while let Some(&id) = self.barriers.waiting.front() {
            let number = self.barriers.passed;
            let is_stopped = self
                .barriers
                .obstacle
                .as_ref()
                .is_some_and(|obstacle| obstacle.news.first <= number);
            // Once one has failed, a late signal for it must not pass the next.
            let any_failed = self.barriers.entered - number > self.barriers.waiting.len() as u64;
            let result = if is_stopped && (any_failed || !self.barriers.current.is_done()) {
                Err(self.pass_on(|barriers| &mut barriers.obstacle).expect("there is an obstacle"))
            } else if self.send_signals(number) {
                self.barriers.passed += 1;
                self.barriers.current =
                    std::mem::replace(&mut self.barriers.next, self.barriers.fresh);
                Ok(())
            } else {
                return;
            };
            self.barriers.waiting.pop_front();
            self.complete(id, result);
            self.nudge_close();
        }
    }

    /// Takes the last barrier a step on, after `connect_partners`, and gives its outcome if it has one.
    pub(super) fn advance_last_barrier(&mut self) -> Option<Result<()>> {
        if self.barriers.deserter.is_some() && !self.barriers.last.is_done() {
            return self.pass_on(|barriers| &mut barriers.deserter).map(Err);
        }
        self.send_signals(LAST).then_some(Ok(()))
    }

    /// Tells our partners of an obstacle, once, and returns its error.
    fn pass_on(&mut self, which: fn(&mut Barriers) -> &mut Option<Obstacle>) -> Option<Error> {
        let obstacle = which(&mut self.barriers).as_mut()?;
        let (news, error) = (obstacle.news, obstacle.error.clone());
        if !std::mem::replace(&mut obstacle.is_told, true) {
            self.tell_targets(news);
        }
        Some(error)
    }

    /// If each rank does this once, after `connect_partners`, all hear the news.
    pub(super) fn tell_targets(&mut self, news: impl Into<wire::Frame> + Copy) {
        let shape = self.barriers.fresh;
        (0..shape.rounds()).for_each(|round| self.post(shape.target(round), news));
    }

    pub(super) fn on_signal_sent(&mut self) {
        self.barriers.unsent -= 1;
        self.advance_barriers();
        self.nudge_close();
    }

    /// Signals for a peer that is lost will never go.
    pub(super) fn on_signals_dropped(&mut self, count: usize) {
        self.barriers.unsent -= count;
    }

    pub(super) fn on_signal(
        &mut self,
        peer: Rank,
        signal: wire::Signal,
    ) -> std::result::Result<(), Violation> {
        let barriers = &mut self.barriers;
        let barrier = match signal.barrier {
            LAST => &mut barriers.last,
            number if number == barriers.passed => &mut barriers.current,
            number if number == barriers.passed + 1 => &mut barriers.next,
            _ => return Err(Violation("it signalled a barrier out of turn")),
        };
        if !barrier.on_signal(peer, signal.round) {
            return Err(Violation("it signalled a round that is not its own"));
        }
        self.advance_barriers();
        Ok(())
    }

    pub(super) fn on_broken(
        &mut self,
        peer: Rank,
        news: wire::Broken,
    ) -> std::result::Result<(), Violation> {
        let error = match (news.culprit, news.closed) {
            (rank, _) if rank >= self.size => {
                return Err(Violation("it blamed a rank that does not exist"));
            }
            (rank, 0) => lost(rank, format!("rank {peer} says so")),
            (rank, _) => Cause::PeerClosed { rank }.into(),
        };
        self.break_barriers(news, error);
        Ok(())
    }

    /// Barriers from `news.first` on will not be entered by `news.culprit`.
    pub(super) fn break_barriers(&mut self, news: wire::Broken, error: Error) {
        let obstacle = Obstacle { news, error, is_told: false };
        if news.closed == 0 && news.first != LAST {
            self.barriers.deserter.get_or_insert_with(|| obstacle.clone());
        }
        if self.barriers.obstacle.as_ref().is_none_or(|known| news.first < known.news.first) {
            self.barriers.obstacle = Some(obstacle);
        }
        self.advance_barriers();
        self.nudge_close();
    }
}
