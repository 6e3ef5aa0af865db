//! Carries a deadline from the client's clock to the server's.
//!
//! The server keeps two bounds on the offset between the clocks, and widens them for drift. Each request says when
//! it was sent, which gives an upper bound. Only a round trip from the server gives a lower one. The deadline that a
//! handler sees comes from the upper bound, and so is not early. A handler starts only if its call is in time by the
//! lower bound too. Between the two, the server reads the client's clock and looks again.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures::future::{Either, select};
use rma_core::error::Result;

use super::answer::Answer;
use super::wire::{NO_TIMEOUT, Request, status};
use crate::engine::base::call_clock;
use crate::progress::Alarm;
use crate::{Operation, Peer, finish};

/// Two clocks drift apart by at most one part in this many.
const DRIFT: u64 = 1000;
/// Beyond any difference of two clocks.
const UNBOUNDED: i128 = 1 << 100;

/// Bounds on how far our clock is ahead of the client's, which held at our time `at`.
#[derive(Clone, Copy)]
struct Offset {
    least: i128,
    most: i128,
    at: u64,
}

impl Offset {
    const UNKNOWN: Self = Self { least: -UNBOUNDED, most: UNBOUNDED, at: 0 };

    /// The client's clock has shown `theirs` before our time `now`, and after we `asked` for it if we did.
    fn observe(&mut self, theirs: u64, asked: Option<u64>, now: u64) {
        let lead = |ours| i128::from(ours) - i128::from(theirs);
        let least = asked.map_or(-UNBOUNDED, |asked| lead(asked) - drift(asked, now));
        let (new, old) = (Self { least, most: lead(now), at: now }, self.widened(now));
        let both = Self { least: new.least.max(old.least), most: new.most.min(old.most), at: now };
        // Bounds that contradict each other mean that one of the clocks has stood still.
        *self = if both.least <= both.most { both } else { new };
    }

    fn widened(self, now: u64) -> Self {
        let drift = drift(self.at, now);
        Self { least: self.least - drift, most: self.most + drift, at: now }
    }

    /// The least and the most nanoseconds that are left at our time `now`, until the client's clock shows `due`.
    fn time_left(self, due: u64, now: u64) -> (u64, u64) {
        let Self { least, most, .. } = self.widened(now);
        let left =
            |offset: i128| (i128::from(due) + offset - i128::from(now)).clamp(0, u64::MAX.into());
        (left(least) as u64, left(most) as u64)
    }
}

fn drift(from: u64, to: u64) -> i128 {
    to.saturating_sub(from).div_ceil(DRIFT).into()
}

/// What a server knows of one client's clock.
pub(super) struct ClientClock {
    client: Peer,
    offset: Mutex<Offset>,
    /// The round trip that is under way, and our time at its start. It outlasts a call that stops waiting for it.
    reading: tokio::sync::Mutex<Option<(Operation<()>, u64)>>,
}

impl ClientClock {
    pub(super) fn new(client: Peer) -> Arc<Self> {
        Self { client, offset: Offset::UNKNOWN.into(), reading: None.into() }.into()
    }

    fn offset(&self) -> MutexGuard<'_, Offset> {
        self.offset.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn forget(&self) {
        *self.offset() = Offset::UNKNOWN;
    }

    /// The deadline of a request that has just been read, if it has one.
    pub(super) fn deadline_of(self: &Arc<Self>, request: &Request) -> Option<Deadline> {
        if request.timeout == NO_TIMEOUT {
            return None;
        }
        let (mut offset, now) = (self.offset(), call_clock());
        offset.observe(request.sent, None, now);
        let due = request.sent.saturating_add(request.timeout);
        let at = Instant::now().checked_add(Duration::from_nanos(offset.time_left(due, now).1))?;
        Some(Deadline { at, due, clock: self.clone() })
    }

    fn time_left(&self, due: u64) -> (u64, u64) {
        self.offset().time_left(due, call_clock())
    }

    /// Reads the client's clock until it is certain whether `due` has passed.
    async fn read_until_certain(&self, due: u64) -> Result<()> {
        let (mut reading, Peer { handle, rank }) = (self.reading.lock().await, &self.client);
        while let (0, 1..) = self.time_left(due) {
            let (operation, asked) = reading.get_or_insert_with(|| {
                let asked = call_clock();
                (
                    Operation::start(handle, |it| it.base.start_read_clock(*rank), finish::done),
                    asked,
                )
            });
            let (result, asked) = (operation.await, *asked);
            *reading = None;
            result?;
            let theirs = handle.lock().base.link(*rank).clock;
            self.offset().observe(theirs, Some(asked), call_clock());
        }
        Ok(())
    }
}

/// The deadline of one call at its server.
#[derive(Clone)]
pub(super) struct Deadline {
    /// The latest that it can be on our clock.
    pub(super) at: Instant,
    /// On the client's clock.
    due: u64,
    clock: Arc<ClientClock>,
}

impl Deadline {
    pub(super) fn is_certainly_ahead(&self) -> bool {
        self.clock.time_left(self.due).0 > 0
    }

    /// Succeeds at a moment when the deadline has certainly not passed. An error is the answer to the call.
    pub(super) async fn check(&mut self) -> Result<(), Answer> {
        loop {
            let ((least, most), now) = (self.clock.time_left(self.due), Instant::now());
            self.at = now + Duration::from_nanos(most).min(self.at.saturating_duration_since(now));
            if self.at <= now {
                return Err(Answer::bare(status::EXPIRED));
            } else if least > 0 {
                return Ok(());
            }
            // The box keeps this rare wait out of the size of every call's future.
            Box::pin(async {
                let alarm = Alarm::new(&self.clock.client.handle.engine, self.at);
                match select(pin!(self.clock.read_until_certain(self.due)), alarm).await {
                    Either::Left((read, _)) => read.map_err(Answer::failure),
                    Either::Right(_) => Ok(()),
                }
            })
            .await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLI: u64 = 1_000_000;
    const SECOND: u64 = 1000 * MILLI;

    fn millis_left(offset: Offset, due: u64, now: u64) -> (u64, u64) {
        let (least, most) = offset.time_left(due, now);
        ((least + MILLI / 2) / MILLI, (most + MILLI / 2) / MILLI)
    }

    #[test]
    fn only_a_round_trip_shows_that_a_call_is_in_time_whichever_clock_is_ahead() {
        for (client, server) in [(0, 500 * SECOND), (500 * SECOND, 0)] {
            let (mut offset, due) = (Offset::UNKNOWN, client + 3 * SECOND);
            offset.observe(client, None, server + SECOND);
            assert_eq!(millis_left(offset, due, server + SECOND), (0, 3000));
            let answered = server + 1010 * MILLI;
            offset.observe(client + 1005 * MILLI, Some(server + SECOND), answered);
            assert_eq!(millis_left(offset, due, answered), (1985, 1995));
            assert_eq!(millis_left(offset, due, server + 4 * SECOND), (0, 0));
        }
    }

    #[test]
    fn a_long_silence_makes_a_short_deadline_uncertain() {
        let mut offset = Offset::UNKNOWN;
        offset.observe(0, Some(0), 0);
        // The request has waited for two seconds, which drift could explain.
        offset.observe(3598 * SECOND, None, 3600 * SECOND);
        assert_eq!(millis_left(offset, 3599 * SECOND, 3600 * SECOND), (0, 1000));
    }

    #[test]
    fn a_clock_that_runs_slow_makes_no_deadline_early() {
        let mut offset = Offset::UNKNOWN;
        for day in (0..10).map(|day| day * 86_400 * SECOND) {
            let sent = day - day / 2000;
            offset.observe(sent, None, day);
            assert_eq!(offset.time_left(sent + 1000, day).1, 1000);
        }
    }

    #[test]
    fn bounds_that_a_stopped_clock_has_broken_are_replaced() {
        let mut offset = Offset::UNKNOWN;
        offset.observe(0, Some(0), 0);
        offset.observe(60 * SECOND, None, SECOND);
        assert_eq!(millis_left(offset, 61 * SECOND, SECOND), (0, 1000));
        offset.observe(61 * SECOND, Some(90 * SECOND), 90 * SECOND);
        assert_eq!(millis_left(offset, 62 * SECOND, 90 * SECOND), (1000, 1000));
    }
}
