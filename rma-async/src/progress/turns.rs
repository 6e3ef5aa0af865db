//! Lets one future spin for all that wait.
//!
//! The others park at once without arming the doorbell, since the spinner's polling wakes them.
//! When it stops, the latest of them is woken to take over.

use std::time::{Duration, Instant};

use rma_core::ops::OpId;

use crate::engine::State;

/// Followers beyond this many are forgotten, and rely on the progress task's timer.
const MOST_FOLLOWERS: usize = 1024;
/// How often the transports' sockets are looked at when nobody sleeps on them.
const SERVICE_INTERVAL: Duration = Duration::from_micros(200);

/// A hypervisor may put two virtual cores that wake each other in turn on one real core. Then each
/// answer comes just after the spinner gives up, for ever, unless one spins long enough for the host
/// to move the other. So after this many futile spins in quick succession, one is that much longer.
const FUTILE_SPINS: u32 = 8;
const STUBBORN_FACTOR: u32 = 25;

#[derive(Default)]
pub(crate) struct Turns {
    pub(super) spinner: Option<OpId>,
    /// When the spinner first found nothing to do.
    pub(super) idle_since: Option<Instant>,
    /// When a spinner last ran out of patience, and how many did so in a row just before.
    gave_up: Option<Instant>,
    futile_spins: u32,
    followers: Vec<OpId>,
    /// Nobody spins before this, because a spinner lost its core to something that computes.
    pub(super) quiet_until: Option<Instant>,
    /// The last yield found another thread waiting for the core, so a burst would only delay it.
    pub(super) is_crowded: bool,

    serviced: Option<Instant>,
}

impl Turns {
    pub(super) fn follow(&mut self, id: OpId) {
        if self.followers.len() == MOST_FOLLOWERS {
            self.followers.drain(..MOST_FOLLOWERS / 2);
        }
        self.followers.push(id);
    }

    /// The spinner's looks are moving bytes, so it is not idle.
    pub(crate) fn on_traffic(&mut self) {
        self.idle_since = None;
    }

    /// The doorbell is armed, so nobody depends on a spinner.
    pub(super) fn dismiss(&mut self) {
        (self.spinner, self.idle_since) = (None, None);
        self.followers.clear();
    }

    /// Whether the spinner, which has just found nothing to do, may go on.
    pub(super) fn is_patient(&mut self, now: Instant, spin: Duration) -> bool {
        if self.quiet_until.is_some_and(|until| now < until) {
            return false;
        }
        let since = *self.idle_since.get_or_insert(now);
        let is_busy =
            self.gave_up.is_some_and(|last| since.saturating_duration_since(last) < spin * 4);
        let is_stubborn = is_busy && self.futile_spins >= FUTILE_SPINS;
        if now.saturating_duration_since(since)
            < spin * if is_stubborn { STUBBORN_FACTOR } else { 1 }
        {
            return true;
        }
        self.futile_spins = if is_busy && !is_stubborn { self.futile_spins + 1 } else { 0 };
        self.gave_up = Some(now);
        false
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

impl State {
    /// `id` will be polled no more.
    #[inline(always)]
    pub(crate) fn leave_turns(&mut self, id: OpId) {
        if self.turns.spinner == Some(id) {
            (self.turns.spinner, self.turns.idle_since) = (None, None);
            if !self.turns.followers.is_empty() {
                self.wake_heir();
            }
        }
    }

    fn wake_heir(&mut self) {
        while let Some(heir) = self.turns.followers.pop() {
            if let Some(waker) = self.ops.unpark(heir) {
                return self.wake(waker);
            }
        }
    }
}
