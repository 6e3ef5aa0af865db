//! Carries a deadline from the client's clock to the server's.
//!
//! A request says when it was sent, and how long it had from then. The fastest request so far tells the server how the
//! two clocks differ, and so how long any other has been on its way or waiting. A deadline is thus never early
//! at the server, and it is late by at most the delay of that fastest request and a thousandth of the time since.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::wire::Request;

/// Two clocks drift apart by at most one part in this many.
const DRIFT: i128 = 1000;

/// The nanoseconds from a fixed moment of this process to `now`.
pub(super) fn clock(now: Instant) -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    now.saturating_duration_since(*START).as_nanos() as u64
}

/// What a server knows of one client's clock.
#[derive(Default)]
pub(super) struct ClientClock {
    /// The most that our clock can be ahead of the client's, and our time at which that held.
    lead: Option<(i128, u64)>,
}

impl ClientClock {
    /// The deadline of a request that is read at `now`, if it has one.
    pub(super) fn deadline_of(&mut self, request: &Request, now: Instant) -> Option<Instant> {
        let left = self.time_left(request.sent, request.timeout, clock(now));
        now.checked_add(Duration::from_nanos(left)).filter(|_| request.timeout != u64::MAX)
    }

    fn time_left(&mut self, sent: u64, timeout: u64, now: u64) -> u64 {
        let seen = i128::from(now) - i128::from(sent);
        let known =
            self.lead.map(|(lead, then)| lead + i128::from(now.saturating_sub(then)) / DRIFT);
        if known.is_none_or(|known| seen <= known) {
            self.lead = Some((seen, now));
        }
        let waited = known.map_or(0, |known| (seen - known).max(0));
        (i128::from(timeout) - waited).max(0) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    #[test]
    fn the_time_that_a_request_has_waited_counts_whichever_clock_is_ahead() {
        for (client, server) in [(0, 500 * SECOND), (500 * SECOND, 0)] {
            let mut clock = ClientClock::default();
            assert_eq!(clock.time_left(client, SECOND, server), SECOND);
            assert_eq!(
                clock.time_left(client, 3 * SECOND, server + SECOND),
                2 * SECOND + SECOND / 1000
            );
            assert_eq!(clock.time_left(client + SECOND, SECOND, server + 9 * SECOND), 0);
        }
    }

    #[test]
    fn a_clock_that_runs_slow_makes_no_deadline_early() {
        let mut clock = ClientClock::default();
        for day in (0..10).map(|day| day * 86_400 * SECOND) {
            assert_eq!(clock.time_left(day - day / 2000, 1000, day), 1000);
        }
    }
}
