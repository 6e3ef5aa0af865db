//! The progress task as a series of steps, whichever place runs it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rma_core::transport::Sleep;
use rma_launch::Notice;
use rustix::process::{Signal, getpid, kill_process};

use rma_core::transport::Direction;

use super::spin::{LONGEST_SLEEP, READY_PER_TURN, SHORTEST_SLEEP};
use super::{Engine, Guard};
use crate::engine::base::{Exit, Kick};
use crate::engine::driver::Offload;
use crate::settings::ProgressMode;

pub(super) enum Next {
    /// Step again at once, since there may be more to do.
    Work,
    /// There was nothing to do, but it is too soon to sleep.
    Spin,
    /// Wait for an fd, or for this long.
    Rest(Option<Duration>),
    Stop,
}

pub(super) struct Background {
    pub(super) engine: Arc<Engine>,
    /// The last step did offloaded work.
    is_working: bool,
    is_resting: bool,
    /// The task spins until this time, since more work is likely and a wake-up would cost more than the spin.
    awake_until: Option<Instant>,
    sleep: Duration,
    /// When the task last checked the engine.
    checked: Instant,
}

impl Background {
    pub(super) fn new(engine: Arc<Engine>) -> Self {
        engine.has_background.store(true, Relaxed);
        Self {
            engine,
            is_working: false,
            is_resting: false,
            awake_until: None,
            sleep: SHORTEST_SLEEP,
            checked: Instant::now(),
        }
    }

    /// `has_news` is whether the fd of a transport or of the launcher was found readable.
    pub(super) fn step(&mut self, has_news: bool) -> Next {
        if self.is_resting {
            self.engine.wake_ups.fetch_add(1, Relaxed);
        }
        let next = self.work(has_news);
        self.is_resting = matches!(next, Next::Rest(_));
        next
    }

    fn work(&mut self, has_news: bool) -> Next {
        let engine = &*self.engine;
        let was_working = std::mem::take(&mut self.is_working);
        let is_called = engine.parker.wake_up() || has_news || was_working;
        let now = Instant::now();
        let mut is_expecting = self.awake_until.is_some_and(|until| now < until);
        let linger = || {
            (engine.settings.mode != ProgressMode::Interrupt)
                .then(|| Instant::now() + engine.settings.spin)
        };
        let rest = |timer: Option<Duration>| {
            if engine.parker.try_sleep(timer.is_some()) { Next::Rest(timer) } else { Next::Work }
        };

        if !is_called && engine.is_polled.load(Relaxed) {
            if is_expecting && now.saturating_duration_since(self.checked) < SHORTEST_SLEEP {
                return Next::Spin;
            }
            self.checked = now;
            engine.is_polled.store(false, Relaxed);
            // The program may have stopped polling just after it last set the flag.
            if let Some(mut state) = engine.try_lock() {
                state.turn();
                state.ring_alarms(now);
            }
            if is_expecting {
                return Next::Spin;
            }
            let sleep = self.sleep;
            self.sleep = (sleep + sleep / 8).min(LONGEST_SLEEP);
            return rest(Some(sleep));
        }
        (self.sleep, self.checked) = (SHORTEST_SLEEP, now);

        let mut state = engine.lock();
        state.ring_alarms(now);
        let never_sleeps = engine.settings.mode == ProgressMode::Poll;
        // New connections and deaths show only on the fds, so a task that never sleeps must check them itself.
        let is_restless = never_sleeps || is_expecting || was_working;
        let is_time = (has_news || is_restless) && state.spinning().is_service_due(now);
        let is_due = has_news || is_time;
        let has_traffic = is_due && service(&mut state);
        let had_events = state.turn() || has_traffic;
        if let Some(work) = Offload::take(&mut state, None, usize::MAX) {
            drop(state.offload(work));
            (self.is_working, self.awake_until) = (true, linger());
            return Next::Work;
        }
        if state.base.is_down() {
            return Next::Stop;
        }
        let is_polled = engine.is_polled.load(Relaxed);
        if state.base.has_woken() && !is_polled {
            // The future will do its own polling, and needs the core and the lock. So the task prepares to sleep now.
            (self.awake_until, is_expecting) = (None, false);
        } else if had_events || (is_called && is_polled) {
            self.awake_until = match (state.base.has_woken() || (has_news && is_polled), had_events)
            {
                (true, _) => None,
                (false, true) => linger(),
                (false, false) => self.awake_until,
            };
            self.is_working = had_events;
            return Next::Work;
        }
        state.spinning().dismiss();
        if never_sleeps || is_expecting {
            return Next::Spin;
        }
        match state.arm() {
            Sleep::No => Next::Spin,
            Sleep::AtMost(timer) => rest(Some(timer)),
            // The engine's next timer is too far off to rely on, so the task counts as asleep with no timer.
            Sleep::UntilReadable if engine.parker.try_sleep(false) => {
                Next::Rest(state.until_next_alarm())
            }
            Sleep::UntilReadable => Next::Work,
        }
    }
}

impl Drop for Background {
    /// The user's runtime may drop the task at any time. Futures then poll for themselves.
    fn drop(&mut self) {
        self.engine.has_background.store(false, Relaxed);
        let mut state = self.engine.lock();
        state.ring_until(None);
        for id in state.base.ops.iter_unfinished().map(|(id, _)| id).collect::<Vec<_>>() {
            let waker = state.base.ops.unpark(id);
            state.base.wake(waker);
        }
    }
}

/// Does the part of progress that needs system calls. Returns true if there is traffic that may bring no event.
pub(super) fn service(state: &mut Guard<'_>) -> bool {
    let (engine, has_traffic) = (state.engine, state.service());
    while let Some(notice) = engine.launcher.as_ref().and_then(|launcher| launcher.poll_notice()) {
        match notice {
            Notice::Gone { rank, is_orderly } => {
                state.groups().on_gone(rank, Exit::early(is_orderly))
            }
            // The launcher was killed, and this process was out of reach of its clean-up.
            Notice::LauncherLost => {
                _ = kill_process(getpid(), Signal::KILL);
                // The first process of a PID namespace ignores its own SIGKILL.
                std::process::exit(128 + Signal::KILL.as_raw());
            }
        }
    }
    has_traffic
}

/// Takes one bounded step in each lane, with or without a progress task. Returns true if it did any work.
pub(crate) fn progress_by_hand(first: &Engine) -> bool {
    step_by_hand(first) | drive_other_lanes(first)
}

/// As `progress_by_hand`, for a future that polls for itself. A simulation moves all its ranks.
pub(super) fn progress_unaided(engine: &Engine) {
    let first = engine.first_lane();
    match &first {
        Some(first) => progress_by_hand(first),
        None => drive_other_lanes(engine),
    };
    if engine.is_simulated {
        first.as_deref().unwrap_or(engine).siblings().for_each(|it| _ = progress_by_hand(&it));
    }
}

impl Engine {
    /// Call this after an operation that was counted and was over at its call. A loop of those has no future that polls.
    #[inline(always)]
    pub(crate) fn keep_moving(&self, direction: Direction) {
        if self.counters.of_thread().is_multiple_of(READY_PER_TURN) {
            self.take_a_turn(direction);
        }
    }

    /// A loop that reads may be waiting for a peer that has yet to connect, and only system calls let that peer in.
    #[cold]
    fn take_a_turn(&self, direction: Direction) {
        if self.has_background.load(Relaxed)
            || (direction == Direction::Write && !self.is_simulated)
        {
            self.try_lock().map(|mut state| state.turn());
        } else {
            step_by_hand(self);
            progress_unaided(self);
        }
    }

    /// Wakes a mapped `peer` that sleeps until a word changes.
    #[cold]
    pub(crate) fn poke(&self, peer: rma_core::Rank) {
        self.lock().rma().poke(peer);
    }
}

pub(super) fn drive_other_lanes(first: &Engine) -> bool {
    first.lanes.others().filter(|lane| step_by_hand(lane)).count() > 0
}

fn step_by_hand(engine: &Engine) -> bool {
    let Some(mut state) = engine.try_lock() else { return false };
    if state.spinning().is_service_due(Instant::now()) {
        service(&mut state);
        // `service` may have consumed a wake-up meant for the sleeping task, and only that task re-arms the doorbell.
        state.base.kick(Kick::IfAsleep);
    }
    let had_events = state.turn();
    Offload::take(&mut state, None, usize::MAX).map(|work| state.offload(work)).is_some()
        || had_events
}
