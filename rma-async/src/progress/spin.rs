//! The spin policy: who polls, for how long, and when to stop. Every constant of it is in this file.
//!
//! One future, the *spinner*, polls for all that wait. The others park without arming the doorbell, and
//! when the spinner stops, the latest of them takes over. The spinner polls in bursts and offers its core
//! between them, until it has been idle for its budget. Then it leaves the waiting to the progress task.
//!
//! The budget is `RMA_SPIN`. It halves with each spin that comes to nothing, and is whole again after any
//! wait that a whole budget covers. A server also judges its waits for each client apart from others, by a [`SpinHistory`].

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rma_core::ops::OpId;

use super::engine::{Engine, Guard};
use crate::engine::base::Spin;
use crate::settings::ProgressMode;

/// Polls of the transports in one burst: a few microseconds.
const BURST: usize = 128;
/// Polls in a call whose answer is often on its way, before it becomes an operation: about a microsecond.
const BRIEF: usize = 48;
/// Polls of a pipe's ring, and the pauses before each. A poll takes a cache line from the other end.
const RING_POLLS: usize = 24;
const RING_PAUSES: usize = 8;
/// The budget halves at most this many times.
const MOST_HALVINGS: u32 = 3;
/// On tokio's multi-thread runtime, a task that wakes itself also wakes an idle worker, which then takes
/// a core from us or from the peer. So there a spinner goes on for this long within one poll.
pub(super) const STAY: Duration = Duration::from_micros(50);
/// A yield that takes this long gave the core to another thread.
const CROWDED: Duration = Duration::from_micros(5);
/// A yield that takes this long gave the core to something that computes.
const PREEMPTED: Duration = Duration::from_millis(1);
/// Nobody spins for this many times as long as that yield took, up to `LONGEST_QUIET`.
const QUIET_FACTOR: u32 = 4;
const LONGEST_QUIET: Duration = Duration::from_millis(20);
/// While the program polls, the progress task sleeps on a timer to check that it still does. Each check
/// takes a core for some microseconds, so the sleeps grow the longer the polling has gone on.
pub(super) const SHORTEST_SLEEP: Duration = Duration::from_micros(500);
pub(super) const LONGEST_SLEEP: Duration = Duration::from_millis(2);
/// How often the transports' sockets are checked when nobody sleeps on them.
const SERVICE_INTERVAL: Duration = Duration::from_micros(200);
/// A thread polls the transports after every so many operations that were over at their call.
pub(super) const READY_PER_TURN: u64 = 128;
/// Followers beyond this many are forgotten, and rely on the progress task's timer.
const MOST_FOLLOWERS: usize = 1024;

/// After a wait that a whole budget did not cover, a server spins again once this many in a row would have been covered.
const SHORT_WAITS: u8 = 3;

/// Whether spinning for one client's next request has been paying.
#[derive(Default)]
pub(crate) struct SpinHistory {
    short_waits_owed: u8,
}

impl SpinHistory {
    pub(crate) fn may_spin(&self) -> bool {
        self.short_waits_owed == 0
    }

    pub(crate) fn record(&mut self, wait: Duration, budget: Duration) {
        self.short_waits_owed =
            if wait < budget { self.short_waits_owed.saturating_sub(1) } else { SHORT_WAITS };
    }
}

#[derive(Default)]
pub(super) struct Spinning {
    pub(super) spinner: Option<OpId>,
    followers: Vec<OpId>,
    /// A spinner that needs no successor, because its task polls again as soon as it has its result.
    pub(super) returns: Option<OpId>,
    /// When the spinner first found nothing to do.
    pub(super) idle_since: Option<Instant>,
    /// How often the budget has been halved, and the latest wait that outlasted it, with its start.
    halvings: u32,
    outlasted: Option<(OpId, Instant)>,
    /// Nobody spins before this time, because a spinner lost its core to something that computes.
    quiet_until: Option<Instant>,
    /// The last yield found another thread waiting for the core, so a burst would only delay that thread.
    pub(super) is_crowded: bool,
    serviced: Option<Instant>,
}

impl Spinning {
    pub(super) fn follow(&mut self, id: OpId) {
        if self.followers.len() == MOST_FOLLOWERS {
            self.followers.drain(..MOST_FOLLOWERS / 2);
        }
        self.followers.push(id);
    }

    /// The doorbell is armed, so nobody depends on a spinner.
    pub(super) fn dismiss(&mut self) {
        (self.spinner, self.idle_since) = (None, None);
        self.followers.clear();
    }

    /// Whether the spinner `id`, which has just found nothing to do, may go on.
    pub(super) fn is_patient(&mut self, id: OpId, now: Instant, budget: Duration) -> bool {
        if self.quiet_until.is_some_and(|until| now < until) {
            return false;
        }
        let since = *self.idle_since.get_or_insert(now);
        let is_patient = now.saturating_duration_since(since) < budget / (1 << self.halvings);
        if !is_patient {
            (self.halvings, self.outlasted) =
                (MOST_HALVINGS.min(self.halvings + 1), Some((id, since)));
        }
        is_patient
    }

    /// Restores the budget if the wait of `id`, which has ended, would have fitted into a whole one.
    #[cold]
    fn review_budget(&mut self, id: OpId, budget: Duration) {
        let outlasted = self.outlasted.take_if(|(op, _)| *op == id);
        if outlasted.map_or(self.spinner == Some(id) && self.idle_since.is_some(), |(_, since)| {
            since.elapsed() < budget
        }) {
            self.halvings = 0;
        }
    }

    pub(super) fn is_service_due(&mut self, now: Instant) -> bool {
        let is_due = self
            .serviced
            .is_none_or(|last| now.saturating_duration_since(last) >= SERVICE_INTERVAL);
        if is_due {
            self.serviced = Some(now);
        }
        is_due
    }
}

impl Engine {
    #[inline(always)]
    fn may_spin(&self) -> bool {
        self.settings.mode != ProgressMode::Interrupt && !self.settings.spin.is_zero()
    }

    /// Returns true if the program may spin, and then tells the progress task that it does.
    #[inline(always)]
    pub(super) fn announce_spin(&self) -> bool {
        let may_spin = self.may_spin();
        if may_spin && !self.is_polled.load(Relaxed) {
            self.is_polled.store(true, Relaxed);
        }
        may_spin
    }

    /// Polls a pipe's ring briefly, with no lock. Returns true if `is_ready` came true.
    pub(crate) fn spin_on_ring(&self, mut is_ready: impl FnMut() -> bool) -> bool {
        self.may_spin()
            && !self.is_simulated
            && (0..RING_POLLS).any(|_| {
                (0..RING_PAUSES).for_each(|_| std::hint::spin_loop());
                is_ready()
            })
    }

    /// Offers the core to whoever shares it. With more ranks than cores, that is who we wait for.
    pub(super) fn give_way(&self, since: Instant, was_crowded: bool) {
        rustix::thread::sched_yield();
        let away = since.elapsed();
        if (away >= CROWDED) != was_crowded {
            self.lock().spinning().is_crowded = !was_crowded;
        }
        if away >= PREEMPTED {
            self.lock().spinning().quiet_until =
                Some(since + away + (away * QUIET_FACTOR).min(LONGEST_QUIET));
        }
    }
}

impl<'a> Guard<'a> {
    #[inline(always)]
    pub(super) fn spin(&self, polls: usize) -> Spin<'a> {
        Spin { polls, contenders: self.engine.state.contenders() }
    }

    /// The spin of a call that is not an operation yet. It has no polls if each would be a system call.
    #[inline(always)]
    pub(crate) fn brief_spin(&mut self) -> Spin<'a> {
        let may_spin = !self.spinning().is_crowded
            && !self.base.links.routes.has_costly_polls
            && self.engine.announce_spin();
        self.spin(if may_spin { BRIEF } else { 0 })
    }

    /// Makes `id` the spinner if there is none, and gives it a burst. Any other future polls once.
    #[inline(always)]
    pub(super) fn take_turn(&mut self, id: OpId) -> Spin<'a> {
        let (may_spin, spinning) = (self.engine.announce_spin(), self.spinning());
        let has_burst =
            may_spin && *spinning.spinner.get_or_insert(id) == id && !spinning.is_crowded;
        self.spin(if has_burst { BURST } else { 1 })
    }

    /// `id` will be polled no more.
    #[inline(always)]
    pub(super) fn end_turn(&mut self, id: OpId) {
        let (budget, spinning) = (self.engine.settings.spin, self.spinning());
        if spinning.halvings > 0 {
            spinning.review_budget(id, budget);
        }
        if spinning.spinner == Some(id) {
            (spinning.spinner, spinning.idle_since) = (None, None);
            if !spinning.followers.is_empty() && spinning.returns != Some(id) {
                self.wake_follower();
            }
        }
    }

    fn wake_follower(&mut self) {
        while let Some(follower) = self.spinning().followers.pop() {
            if let waker @ Some(_) = self.base.ops.unpark(follower) {
                return self.base.wake(waker);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Duration = Duration::from_secs(800);

    /// How many hundreds of seconds the spinner goes on for.
    fn spin_out(spinning: &mut Spinning, id: OpId, start: Instant) -> usize {
        let time = |step| start + Duration::from_secs(100) * step;
        let steps = (0..).take_while(|&step| spinning.is_patient(id, time(step), BUDGET)).count();
        spinning.dismiss();
        steps
    }

    #[test]
    fn spins_that_come_to_nothing_shrink_until_one_would_have_paid() {
        let (mut spinning, id) =
            (Spinning::default(), rma_core::ops::Ops::<()>::default().next_id());
        let spins = [(); 5].map(|()| {
            let steps = spin_out(&mut spinning, id, Instant::now());
            spinning.review_budget(id, Duration::ZERO);
            steps
        });
        assert_eq!(spins, [8, 4, 2, 1, 1]);
        spin_out(&mut spinning, id, Instant::now());
        spinning.review_budget(id, BUDGET);
        assert_eq!(spin_out(&mut spinning, id, Instant::now()), 8);
    }
}
