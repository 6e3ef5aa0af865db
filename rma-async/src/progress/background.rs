//! The progress task as a series of steps, whichever place runs it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rma_core::transport::Sleep;
use rma_launch::Notice;
use rustix::process::{Signal, getpid, kill_process};

use crate::engine::{Engine, Exit, Guard, Kick};
use crate::settings::ProgressMode;

/// While the program polls, the task looks now and then whether it still does. Each look takes a
/// core from it for some microseconds, so they grow rarer the longer the polling has gone on.
const SHORTEST_DOZE: Duration = Duration::from_micros(500);
const LONGEST_DOZE: Duration = Duration::from_millis(2);

pub(super) enum Next {
    /// There may be more to do.
    Work,
    /// There was nothing to do, but it is too soon to sleep.
    Spin,
    /// Wait for an fd, or for this long.
    Rest(Option<Duration>),
    Stop,
}

pub(super) struct Background {
    pub(super) engine: Arc<Engine>,
    /// The last step did a chore.
    is_working: bool,
    is_resting: bool,
    /// More work is likely until then, and being woken for it would cost more than waiting.
    awake_until: Option<Instant>,
    doze: Duration,
    /// When the task last looked at the engine.
    looked: Instant,
}

impl Background {
    pub(super) fn new(engine: Arc<Engine>) -> Self {
        engine.has_background.store(true, Relaxed);
        Self {
            engine,
            is_working: false,
            is_resting: false,
            awake_until: None,
            doze: SHORTEST_DOZE,
            looked: Instant::now(),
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
        let is_expecting = self.awake_until.is_some_and(|until| now < until);
        let linger = || {
            (engine.settings.mode != ProgressMode::Interrupt)
                .then(|| Instant::now() + engine.settings.spin)
        };
        let rest = |timer: Option<Duration>| {
            if engine.parker.lie_down(timer.is_some()) { Next::Rest(timer) } else { Next::Work }
        };

        if !is_called && engine.is_polled.load(Relaxed) {
            if is_expecting && now.saturating_duration_since(self.looked) < SHORTEST_DOZE {
                return Next::Spin;
            }
            self.looked = now;
            engine.is_polled.store(false, Relaxed);
            // The polling may have stopped just after it last set the flag.
            if let Some(mut state) = engine.try_lock() {
                state.turn();
            }
            if is_expecting {
                return Next::Spin;
            }
            let doze = self.doze;
            self.doze = (doze + doze / 8).min(LONGEST_DOZE);
            return rest(Some(doze));
        }
        (self.doze, self.looked) = (SHORTEST_DOZE, now);

        let mut state = engine.lock();
        let never_sleeps = engine.settings.mode == ProgressMode::Poll;
        // News of callers and deaths comes only with a rest, so a task that takes none must ask.
        let is_restless = never_sleeps || is_expecting || was_working;
        let is_due = has_news || (is_restless && state.turns.is_service_due(now));
        let has_traffic = is_due && service(engine, &mut state);
        let had_events = state.turn() || has_traffic;
        if let Some(chore) = state.take_chore(None, usize::MAX) {
            drop(engine.do_chore(state, chore));
            (self.is_working, self.awake_until) = (true, linger());
            return Next::Work;
        }
        if state.is_down() {
            return Next::Stop;
        }
        if had_events || (is_called && engine.is_polled.load(Relaxed)) {
            // A future that has just been woken does its own polling, and needs the core.
            self.awake_until = match (
                state.has_woken() || (has_news && engine.is_polled.load(Relaxed)),
                had_events,
            ) {
                (true, _) => None,
                (false, true) => linger(),
                (false, false) => self.awake_until,
            };
            self.is_working = had_events;
            return Next::Work;
        }
        state.turns.dismiss();
        if never_sleeps || is_expecting {
            return Next::Spin;
        }
        match state.arm() {
            Sleep::No => Next::Spin,
            Sleep::AtMost(timer) => rest(Some(timer)),
            // Its timer is too long for anything else to count on.
            Sleep::UntilReadable if engine.parker.lie_down(false) => {
                Next::Rest(state.until_next_timer())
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
        for id in state.ops.iter_unfinished().map(|(id, _)| id).collect::<Vec<_>>() {
            if let Some(waker) = state.ops.unpark(id) {
                state.wake(waker);
            }
        }
    }
}

/// Does the part of progress that needs system calls. Tells whether there is traffic that may bring no event.
pub(super) fn service(engine: &Engine, state: &mut Guard<'_>) -> bool {
    let has_traffic = state.service();
    while let Some(notice) = engine.launcher.as_ref().and_then(|launcher| launcher.poll_notice()) {
        match notice {
            Notice::Gone { rank, is_orderly } => state.on_gone(rank, Exit::early(is_orderly)),
            // The launcher was killed, and this process was out of reach of its clean-up.
            Notice::LauncherLost => {
                _ = kill_process(getpid(), Signal::KILL);
                // The first process of a PID namespace is deaf to that.
                std::process::exit(128 + Signal::KILL.as_raw());
            }
        }
    }
    has_traffic
}

/// One bounded step in each lane, with or without a progress task. Tells whether it did anything.
pub(crate) fn progress_by_hand(first: &Engine) -> bool {
    step_by_hand(first) | drive_other_lanes(first)
}

pub(super) fn drive_other_lanes(first: &Engine) -> bool {
    first.lanes.others().filter(|lane| step_by_hand(lane)).count() > 0
}

fn step_by_hand(engine: &Engine) -> bool {
    let Some(mut state) = engine.try_lock() else { return false };
    if state.turns.is_service_due(Instant::now()) {
        service(engine, &mut state);
        // That may have taken a ring meant for a sleeping task, which alone would arm the bell again.
        state.kick(Kick::IfAsleep);
    }
    let had_events = state.turn();
    state.take_chore(None, usize::MAX).map(|chore| engine.do_chore(state, chore)).is_some()
        || had_events
}
