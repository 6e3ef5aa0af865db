//! Tells when two ranks are trading notified puts, large messages or epochs in strict turns.
//!
//! Each is answered, and over tcp the answer costs a system call on either side. In a rally it can
//! ride on the one that is about to go the other way. If none goes after all, the answer waits for
//! the progress task, so a rally must first last long enough to have paid for that, and each time
//! that it breaks with an answer held, twice as long. A turn that is missed and holds nobody up, as
//! when a barrier comes between two, only sets it back a little.

use std::time::{Duration, Instant};

/// A return within this is part of the rally.
const PROMPT: Duration = Duration::from_micros(100);
const FIRST_STREAK: u64 = 256;
/// What a harmless miss takes off the streak.
const SETBACK: u64 = 16;

#[derive(Default)]
pub struct Rally {
    /// When the one came that has not been returned.
    served: Option<Instant>,
    /// Its answer has been left to wait, and has not been seen to go promptly.
    is_held: bool,
    streak: u64,
    breaks: u32,
}

impl Rally {
    fn is_on(&self) -> bool {
        self.streak >= FIRST_STREAK << self.breaks
    }

    fn miss(&mut self) {
        if !std::mem::take(&mut self.is_held) {
            self.streak = self.streak.saturating_sub(SETBACK);
            return;
        }
        // A long rally has paid for its end.
        self.breaks = match self.streak >> self.breaks >= 4 * FIRST_STREAK {
            true => 0,
            false => (self.breaks + 1).min(32),
        };
        self.streak = 0;
    }

    /// One has come. Tells whether to hold its answer for our own next.
    pub fn on_serve(&mut self, now: Instant) -> bool {
        if self.served.replace(now).is_some() {
            self.miss();
        }
        self.is_held = self.is_on();
        self.is_held
    }

    /// The same where one return will do for several. First tells whether this is the first of those.
    pub fn on_serve_more(&mut self, now: Instant) -> (bool, bool) {
        let is_first = self.served.is_none();
        self.served.get_or_insert(now);
        self.is_held = self.is_on();
        (is_first, self.is_held)
    }

    /// The answer has gone by itself.
    #[inline]
    pub fn on_answer(&mut self, now: impl FnOnce() -> Instant) {
        self.is_held = self.is_held && self.served.is_some_and(|served| now() - served >= PROMPT);
    }

    pub fn on_return(&mut self, now: Instant) {
        match self.served.take() {
            Some(served) if now - served < PROMPT => self.streak += 1,
            Some(_) => self.miss(),
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many answers are held in `turns` prompt turns, and one last that is returned late.
    fn held(rally: &mut Rally, turns: u64) -> usize {
        let now = Instant::now();
        let turn = |turn| {
            let holds = rally.on_serve(now);
            rally.on_return(if turn < turns { now } else { now + PROMPT });
            holds
        };
        (0..=turns).map(turn).filter(|&holds| holds).count()
    }

    #[test]
    fn short_rallies_hold_nothing_and_one_that_keeps_breaking_is_left_alone() {
        let mut rally = Rally::default();
        assert!((0..1000).all(|_| held(&mut rally, SETBACK) == 0));
        // Each break doubles the turns before the next, and 256 + 512 + ... fits ten times in 300,000.
        assert_eq!((0..1000).filter(|_| held(&mut rally, 300) > 0).count(), 10);
        let mut rally = Rally::default();
        assert_eq!([300, 5_000, 300].map(|turns| held(&mut rally, turns)), [45, 4_489, 45]);
    }

    #[test]
    fn a_miss_ends_a_rally_only_if_its_answer_was_kept_waiting() {
        for (answered_after, is_on) in [(Duration::ZERO, true), (PROMPT, false)] {
            let (mut rally, now) = (Rally::default(), Instant::now());
            for _ in 0..FIRST_STREAK + SETBACK {
                rally.on_serve(now);
                rally.on_return(now);
            }
            assert!(rally.on_serve(now));
            rally.on_answer(|| now + answered_after);
            rally.on_return(now + PROMPT);
            assert_eq!(rally.on_serve(now), is_on);
        }
    }

    #[test]
    fn a_stream_of_puts_is_no_rally() {
        let (mut rally, now) = (Rally::default(), Instant::now());
        assert!((0..1_000).all(|_| !rally.on_serve(now)));
    }
}
