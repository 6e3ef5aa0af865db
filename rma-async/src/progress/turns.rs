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

#[derive(Default)]
pub(crate) struct Turns {
    pub(super) spinner: Option<OpId>,
    /// When the spinner first found nothing to do.
    pub(super) idle_since: Option<Instant>,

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
        now.saturating_duration_since(*self.idle_since.get_or_insert(now)) < spin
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
