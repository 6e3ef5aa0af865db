//! What a future does while its operation is unfinished: it helps, then yields, then parks.

use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use rma_core::error::Cause;
use rma_core::ops::OpId;
use rma_core::transport::Sleep;
use tokio::runtime::{Handle, RuntimeFlavor};

use super::background::{drive_other_lanes, progress_by_hand, service};
use crate::engine::{Arrival, Engine, Found, Guard, Kick, Outcome, State};
use crate::settings::ProgressMode;

/// Looks at the transports in one poll of a future that is the spinner: a few microseconds.
const BURST: usize = 128;
/// Looks in a call whose answer is often on its way: about a microsecond.
const GLANCE: usize = 48;
/// On tokio's multi-thread runtime, a task that wakes itself also wakes an idle worker, which then takes
/// a core from us or from the peer. So there a spinner goes on for this long within one poll.
const STAY: Duration = Duration::from_micros(15);
/// Chores in one poll, after which other tasks get their turn.
const CHORES_PER_POLL: usize = 8;
/// A yield that takes this long gave the core to another thread.
const CROWDED: Duration = Duration::from_micros(5);
/// A yield that takes this long gave the core to something that computes.
const PREEMPTED: Duration = Duration::from_millis(1);
/// Nobody spins for this many times as long as that took, up to `LONGEST_QUIET`.
const QUIET_FACTOR: u32 = 4;
const LONGEST_QUIET: Duration = Duration::from_millis(20);

/// Backing and zeroing more than this takes too long for a poll, unless there is nobody else to do it.
fn most_to_allocate(engine: &Engine) -> usize {
    if engine.has_background.load(Relaxed) { 4 << 20 } else { usize::MAX }
}

/// An outcome that comes the express way is put together last, where `finish` reads it: a wide copy
/// of fields that have just been stored would stall.
#[inline(always)]
pub(crate) fn wait<R>(
    engine: &Engine,
    id: OpId,
    has_slept: &mut bool,
    cx: &mut Context<'_>,
    finish: impl FnOnce(Outcome) -> R,
) -> Poll<R> {
    let mut state = engine.lock();
    let mut looks = 1;

    if !state.ops.is_done(id) {
        looks = take_turn(engine, &mut state, id);
        let give_way = || engine.is_contended();
        let is_free = !state.has_chores() && !state.has_woken();
        if is_free && state.is_fence(id) {
            if let Some(prize) = state.express_fence(id, &mut looks, give_way) {
                state.unlock();
                return Poll::Ready(finish(Outcome {
                    result: Ok(()),
                    buffer: None,
                    found: Found::Prize(prize),
                }));
            }
        } else if is_free
            && let Some(Arrival { buffer, source, tag, len }) =
                state.express(id, &mut looks, give_way)
        {
            state.unlock();
            let found = Found::Arrival { source, tag, len };
            return Poll::Ready(finish(Outcome { result: Ok(()), buffer, found }));
        }
    }
    help(engine, state, id, looks, has_slept, cx).map(finish)
}

/// Tells whether the program may spin, and if so tells the progress task that it does.
#[inline(always)]
fn announce_spin(engine: &Engine) -> bool {
    let may_spin =
        engine.settings.mode != ProgressMode::Interrupt && !engine.settings.spin.is_zero();
    if may_spin && !engine.is_polled.load(Relaxed) {
        engine.is_polled.store(true, Relaxed);
    }
    may_spin
}

/// How many looks a call has, before it makes an operation. It has none if each is a system call.
#[inline(always)]
pub(crate) fn glance(engine: &Engine, state: &State) -> usize {
    if !state.turns.is_crowded && !state.moves_in_software() && announce_spin(engine) {
        GLANCE
    } else {
        0
    }
}

/// Makes `id` the spinner if there is none, and tells how many looks it has.
#[inline(always)]
fn take_turn(engine: &Engine, state: &mut State, id: OpId) -> usize {
    let has_burst = announce_spin(engine)
        && *state.turns.spinner.get_or_insert(id) == id
        && !state.turns.is_crowded;
    state.rematch();
    state.tend();
    if has_burst { BURST } else { 1 }
}

#[inline(never)]
fn help<'a>(
    engine: &'a Engine,
    mut state: Guard<'a>,
    id: OpId,
    mut looks: usize,
    has_slept: &mut bool,
    cx: &mut Context<'_>,
) -> Poll<Outcome> {
    let mut first_idle = None;
    loop {
        let has_worked;
        (state, has_worked) = work(engine, state, id, looks);
        if state.ops.is_done(id) {
            return Poll::Ready(state.claim(id));
        }
        // The engine is down, so the operation waits for a chore that a thread of the parent had taken.
        if engine.is_inherited() {
            let result = Err(Cause::Inherited.into());
            return Poll::Ready(Outcome { result, buffer: None, found: Found::Nothing });
        }
        match idle(engine, state, id, has_worked, has_slept, cx.waker()) {
            Next::Parked => return Poll::Pending,
            Next::Look(now)
                if now - *first_idle.get_or_insert(now) < STAY && is_on_many_workers() => {}
            Next::Look(_) | Next::Yield => {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        state = engine.lock();
        looks = if state.ops.is_done(id) { 0 } else { take_turn(engine, &mut state, id) };
    }
}

fn is_on_many_workers() -> bool {
    Handle::try_current().is_ok_and(|tokio| tokio.runtime_flavor() == RuntimeFlavor::MultiThread)
}

/// Does chores and handles events for a while, and tells whether it did a chore.
#[inline(always)]
fn work<'a>(
    engine: &'a Engine,
    mut state: Guard<'a>,
    id: OpId,
    mut looks: usize,
) -> (Guard<'a>, bool) {
    let mut chores = 0;
    while looks > 0 && chores < CHORES_PER_POLL && !state.ops.is_done(id) {
        if state.has_chores()
            && let Some(chore) = state.take_chore(Some(id), most_to_allocate(engine))
        {
            state = engine.do_chore(state, chore);
            chores += 1;
        } else if state.has_woken() || !await_event(engine, &mut state, &mut looks) {
            break;
        }
    }
    (state, chores > 0)
}

/// Handles one event if it comes within `looks`, and nobody else wants the lock meanwhile.
#[inline(always)]
fn await_event(engine: &Engine, state: &mut State, looks: &mut usize) -> bool {
    while *looks > 0 {
        *looks -= 1;
        if state.poll() {
            return true;
        }

        if engine.is_contended() {
            break;
        }
        std::hint::spin_loop();
    }
    false
}

/// How a future goes on that has not found its answer.
enum Next {
    /// The engine has its waker.
    Parked,
    /// Other tasks get their turn.
    Yield,
    /// It is the spinner, and at this time has only offered its core. So it may just as well look again.
    Look(Instant),
}

#[inline(never)]
fn idle(
    engine: &Engine,
    mut state: Guard<'_>,
    id: OpId,
    has_worked: bool,
    has_slept: &mut bool,
    waker: &Waker,
) -> Next {
    if has_worked {
        (*has_slept, state.turns.idle_since) = (false, None);
        return Next::Yield;
    }
    let (now, is_spinner) = (Instant::now(), state.turns.spinner == Some(id));
    // The progress task clears this before it takes the lock to wake whoever has parked.
    if !engine.has_background.load(Relaxed) {
        if state.turns.is_service_due(now) {
            service(engine, &mut state);
        }
        drop(state);
        let first = engine.first_lane();
        match &first {
            Some(first) => progress_by_hand(first),
            None => drive_other_lanes(engine),
        };
        if engine.is_simulated {
            first
                .as_deref()
                .unwrap_or(engine)
                .siblings()
                .for_each(|sibling| _ = progress_by_hand(&sibling));
        } else if is_spinner {
            rustix::thread::sched_yield();
        }
        return Next::Yield;
    }
    if is_spinner && !*has_slept && state.turns.is_patient(now, engine.settings.spin) {
        let (has_woken, was_crowded) = (state.has_woken(), state.turns.is_crowded);
        let waits_for_lanes = state.waits_for_lanes(id);
        drop(state);
        let has_helped = waits_for_lanes && drive_other_lanes(engine);
        if has_woken || has_helped {
            return Next::Yield;
        }
        give_way(engine, now, was_crowded);
        return Next::Look(now);
    }
    let replaced = state.ops.park(id, waker);
    state.drop_waker(replaced);
    if !is_spinner && state.turns.spinner.is_some() {
        state.turns.follow(id);
    } else {
        *has_slept = true;
        hand_over(engine, &mut state);
    }
    Next::Parked
}

/// Offers the core to whoever shares it: with more ranks than cores, that is who we wait for.
fn give_way(engine: &Engine, since: Instant, was_crowded: bool) {
    rustix::thread::sched_yield();
    let away = since.elapsed();
    if (away >= CROWDED) != was_crowded {
        engine.lock().turns.is_crowded = !was_crowded;
    }
    if away >= PREEMPTED {
        engine.lock().turns.quiet_until =
            Some(since + away + (away * QUIET_FACTOR).min(LONGEST_QUIET));
    }
}

/// Leaves the waiting to the progress task.
fn hand_over(engine: &Engine, state: &mut Guard<'_>) {
    state.turns.dismiss();
    engine.is_polled.store(false, Relaxed);
    if engine.settings.mode == ProgressMode::Poll {
        return state.kick(Kick::Now);
    }
    // Arming here spares the task a wake-up. If it cannot simply sleep on, it must be told.
    match state.arm() {
        Sleep::UntilReadable => {}
        Sleep::AtMost(_) => state.kick(Kick::IfAsleep),
        Sleep::No => state.kick(Kick::Now),
    }
}
