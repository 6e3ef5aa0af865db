//! What a future does while its operation is unfinished: it polls and helps, then yields, then parks.

use std::mem::take;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use rma_core::error::Cause;
use rma_core::ops::OpId;
use rma_core::transport::Sleep;
use tokio::runtime::RuntimeFlavor;

use super::background::{drive_other_lanes, progress_unaided, service};
use super::engine::{Engine, Guard};
use super::lanes::waits_for_lanes;
use super::spin::STAY;
use crate::engine::base::{Kick, Spin};
use crate::engine::driver::{self, Driver, Offload, Outcome, Output};
use crate::settings::ProgressMode;

/// Pieces of offloaded work in one poll, after which other tasks get their turn.
const OFFLOADS_PER_POLL: usize = 8;
/// Backing and zeroing more than this takes too long for a poll, unless there is nobody else to do it.
const LARGEST_ALLOCATION: usize = 4 << 20;

/// Polls the operation `id`, and gives what `finish` makes of its outcome.
///
/// An outcome from the express path is put together last, where `finish` reads it, because a wide copy
/// of fields that have just been stored would stall.
#[inline(always)]
pub(crate) fn wait<R: Output, T>(
    engine: &Engine,
    id: OpId,
    has_slept: &mut bool,
    cx: &mut Context<'_>,
    finish: impl FnOnce(Outcome<R>) -> T,
) -> Poll<T> {
    let mut guard = engine.lock();
    let mut spin = prepare(&mut guard, id);
    if *has_slept {
        spin.polls = spin.polls.min(1);
    }
    if !guard.base.ops.is_done(id)
        && !Offload::is_due(&guard)
        && !guard.base.has_woken()
        && let Some((value, buffer)) = R::express(&mut guard, id, &mut spin)
    {
        guard.end_turn(id);
        guard.unlock();
        return Poll::Ready(finish(Outcome { result: Ok(value), buffer, retired: None }));
    }
    help(guard, id, spin, has_slept, cx.waker()).map(finish)
}

#[inline(always)]
fn prepare<'a>(guard: &mut Guard<'a>, id: OpId) -> Spin<'a> {
    if guard.base.ops.is_done(id) {
        return guard.spin(0);
    }
    guard.messages().rematch();
    guard.retry();
    guard.take_turn(id)
}

#[inline(never)]
fn help<'a, R: Output>(
    guard: Guard<'a>,
    id: OpId,
    spin: Spin<'a>,
    has_slept: &mut bool,
    waker: &Waker,
) -> Poll<Outcome<R>> {
    drive(guard, id, spin, has_slept, waker).map(|done| match done {
        Some(mut guard) => guard.claim(id),
        None => Outcome { result: Err(Cause::Inherited.into()), buffer: None, retired: None },
    })
}

/// Gives the lock once `id` is done. `None` if it never will be, in a child of `fork`.
#[inline(never)]
fn drive<'a>(
    mut guard: Guard<'a>,
    id: OpId,
    mut spin: Spin<'a>,
    has_slept: &mut bool,
    waker: &Waker,
) -> Poll<Option<Guard<'a>>> {
    let (engine, mut first_idle) = (guard.engine, None);
    loop {
        let has_worked;
        (guard, has_worked) = work(guard, id, spin);
        if guard.base.ops.is_done(id) {
            return Poll::Ready(Some(guard));
        }
        // The engine is down, so the operation waits for offloaded work that a thread of the parent had taken.
        if engine.is_inherited() {
            return Poll::Ready(None);
        }
        match idle(guard, id, has_worked, has_slept, waker) {
            Next::Parked => return Poll::Pending,
            Next::Poll(now)
                if now - *first_idle.get_or_insert(now) < STAY && is_on_many_workers() => {}
            Next::Poll(_) | Next::Yield => {
                waker.wake_by_ref();
                return Poll::Pending;
            }
        }
        guard = engine.lock();
        spin = prepare(&mut guard, id);
    }
}

impl Guard<'_> {
    /// Hands a finished operation to its future.
    #[inline]
    pub(crate) fn claim<R: Output>(&mut self, id: OpId) -> Outcome<R> {
        self.end_turn(id);
        driver::claim(self, id)
    }

    /// Leaves `waker` with an unfinished operation, without polling for it. Returns false if the operation
    /// has ended, or if there is no progress task, so that its future has to poll.
    pub(crate) fn park(&mut self, id: OpId, waker: &Waker) -> bool {
        let may_park = !self.base.ops.is_done(id) && self.engine.has_background.load(Relaxed);
        if may_park {
            let replaced = self.base.ops.park(id, waker);
            self.base.drop_waker(replaced);
        }
        may_park
    }

    /// Undoes `park`, for a future whose task polls again as soon as it has handled the result.
    pub(crate) fn resume(&mut self, id: OpId) {
        let waker = self.base.ops.unpark(id);
        self.base.drop_waker(waker);
        self.spinning().returns = Some(id);
    }

    /// As `park`, for a new operation whose sibling tasks may be about to start theirs. If no future spins,
    /// this one will, once those have had their turn.
    pub(crate) fn park_pipelined(&mut self, id: OpId, waker: &Waker) -> bool {
        if !self.engine.announce_spin() || !self.park(id, waker) {
            return false;
        }
        let spinning = self.spinning();
        if *spinning.spinner.get_or_insert(id) == id {
            let waker = self.base.ops.unpark(id);
            self.base.wake(waker);
        } else {
            spinning.follow(id);
        }
        true
    }

    /// The future of `id` is being dropped.
    pub(crate) fn abandon(&mut self, id: OpId) {
        self.end_turn(id);
        driver::abandon(self, id);
    }
}

fn is_on_many_workers() -> bool {
    tokio::runtime::Handle::try_current()
        .is_ok_and(|tokio| tokio.runtime_flavor() == RuntimeFlavor::MultiThread)
}

/// Does offloaded work and handles events for a while. Returns true if it did any such work.
#[inline]
fn work<'a>(mut guard: Guard<'a>, id: OpId, mut spin: Spin<'_>) -> (Guard<'a>, bool) {
    let mut offloads = 0;
    guard.drain();
    while spin.polls > 0 && offloads < OFFLOADS_PER_POLL && !guard.base.ops.is_done(id) {
        let most =
            if guard.engine.has_background.load(Relaxed) { LARGEST_ALLOCATION } else { usize::MAX };
        if Offload::is_due(&guard)
            && let Some(work) = Offload::take(&mut guard, Some(id), most)
        {
            guard = guard.offload(work);
            offloads += 1;
        } else if guard.base.has_woken() || !await_event(&mut guard, &mut spin) {
            break;
        }
    }
    (guard, offloads > 0)
}

/// Handles one event if it comes within the spin.
#[inline]
fn await_event(driver: &mut Driver, spin: &mut Spin<'_>) -> bool {
    while spin.polls > 0 {
        spin.polls -= 1;
        if driver.poll() {
            return true;
        } else if spin.is_contended() {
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
    /// The future is the spinner, and at this time has only offered its core. It may just as well poll again.
    Poll(Instant),
}

#[inline(never)]
fn idle(
    mut guard: Guard<'_>,
    id: OpId,
    has_worked: bool,
    has_slept: &mut bool,
    waker: &Waker,
) -> Next {
    if take(&mut guard.base.has_traffic) || has_worked {
        guard.spinning().idle_since = None;
    }
    if has_worked {
        *has_slept = false;
        return Next::Yield;
    }
    let (engine, now, is_spinner) =
        (guard.engine, Instant::now(), guard.spinning().spinner == Some(id));
    // The progress task clears this flag before it takes the lock to wake whoever has parked.
    if !engine.has_background.load(Relaxed) {
        if guard.spinning().is_service_due(now) {
            service(&mut guard);
        }
        drop(guard);
        progress_unaided(engine);
        if is_spinner && !engine.is_simulated {
            rustix::thread::sched_yield();
        }
        return Next::Yield;
    }
    if is_spinner && !*has_slept && guard.spinning().is_patient(id, now, engine.settings.spin) {
        let (has_woken, was_crowded, waits_for_lanes) =
            (guard.base.has_woken(), guard.spinning().is_crowded, waits_for_lanes(&guard.base, id));
        drop(guard);
        if (waits_for_lanes && drive_other_lanes(engine)) || has_woken {
            return Next::Yield;
        }
        engine.give_way(now, was_crowded);
        return Next::Poll(now);
    }
    let replaced = guard.base.ops.park(id, waker);
    guard.base.drop_waker(replaced);
    if !is_spinner && guard.spinning().spinner.is_some() {
        guard.spinning().follow(id);
    } else {
        *has_slept = true;
        hand_over(&mut guard);
    }
    Next::Parked
}

/// Leaves the waiting to the progress task.
fn hand_over(guard: &mut Guard<'_>) {
    guard.spinning().dismiss();
    guard.engine.is_polled.store(false, Relaxed);
    // Arming here spares the task a wake-up. If it cannot simply sleep on, it must be told.
    let sleep =
        if guard.engine.settings.mode == ProgressMode::Poll { Sleep::No } else { guard.arm() };
    match sleep {
        Sleep::UntilReadable => {}
        Sleep::AtMost(_) => guard.base.kick(Kick::IfAsleep),
        Sleep::No => guard.base.kick(Kick::Now),
    }
}
