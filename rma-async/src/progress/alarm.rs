//! Timers that work on any executor, because the progress task rings them.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::{Engine, Guard};
use crate::engine::base::Kick;

#[derive(Default)]
pub(super) struct Alarms {
    wakers: BTreeMap<(Instant, u64), Waker>,
    count: u64,
    /// When the progress task next checks. It stays when its alarm is dropped, so that later ones need not wake the task.
    planned: Option<Instant>,
}

impl Guard<'_> {
    /// Wakes the alarms that are due at `now`.
    pub(super) fn ring_alarms(&mut self, now: Instant) {
        if self.state().alarms.planned.is_some_and(|planned| planned <= now) {
            self.ring_until(Some(now));
        }
    }

    /// With no `end`, wakes every alarm.
    pub(super) fn ring_until(&mut self, end: Option<Instant>) {
        let state = self.state();
        let Alarms { wakers, planned, .. } = &mut state.alarms;
        while let Some(first) =
            wakers.first_entry().filter(|it| end.is_none_or(|end| it.key().0 <= end))
        {
            state.driver.base.wake(Some(first.remove()));
        }
        *planned = wakers.keys().next().map(|key| key.0);
    }

    /// How long the progress task may sleep before an alarm or a timer of the engine falls due.
    pub(super) fn until_next_alarm(&mut self) -> Option<Duration> {
        let alarm =
            self.state().alarms.planned.map(|it| it.saturating_duration_since(Instant::now()));
        alarm.into_iter().chain(self.until_next_timer()).min()
    }
}

/// A future that is ready from a given time on.
pub(crate) struct Alarm {
    engine: Arc<Engine>,
    due: Instant,
    /// Present once the engine has been given a waker.
    number: Option<u64>,
}

impl Alarm {
    pub(crate) fn new(engine: &Arc<Engine>, due: Instant) -> Self {
        Self { engine: engine.clone(), due, number: None }
    }

    pub(crate) fn is_due(&self) -> bool {
        self.due <= Instant::now()
    }
}

impl Future for Alarm {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.is_due() {
            return Poll::Ready(());
        }
        let (Self { engine, due, number }, waker) = (self.get_mut(), cx.waker().clone());
        let mut guard = engine.lock();
        let state = guard.state();
        let (alarms, base) = (&mut state.alarms, &mut state.driver.base);
        // The progress task clears this flag before it takes the lock to ring every alarm.
        if !engine.has_background.load(Relaxed) {
            base.wake(Some(waker));
            return Poll::Pending;
        }
        alarms.count += 1;
        base.drop_waker(alarms.wakers.insert((*due, *number.get_or_insert(alarms.count)), waker));
        if alarms.planned.is_none_or(|planned| *due < planned) {
            alarms.planned = Some(*due);
            base.kick(Kick::IfAsleep);
        }
        Poll::Pending
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            let mut guard = self.engine.lock();
            let waker = guard.state().alarms.wakers.remove(&(self.due, number));
            guard.base.drop_waker(waker);
        }
    }
}
