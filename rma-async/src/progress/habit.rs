//! Guesses whether the program will await a large transfer at once, or compute first.
//!
//! Where software moves the bytes, it matters. If the program computes, the progress task must take
//! over without delay. If it awaits, waking the task only sets two threads fighting over the work.
//! A wrong guess of that costs one doze of the task, and is not made again for a while.

use std::time::{Duration, Instant};

/// An await within this is at once.
const PROMPT: Duration = Duration::from_micros(100);
/// Prompt awaits in a row that make a habit.
const ENOUGH: u32 = 4;

#[derive(Default)]
pub(crate) struct Habit {
    /// When the latest transfer started, until something is awaited.
    started: Option<Instant>,
    prompt_awaits: u32,
}

impl Habit {
    pub(crate) fn awaits_at_once(&self) -> bool {
        self.prompt_awaits >= ENOUGH
    }

    /// The call that starts a large transfer is about to return.
    pub(super) fn on_start(&mut self, now: Instant) {
        if self.started.replace(now).is_some_and(|earlier| now - earlier >= PROMPT) {
            self.prompt_awaits = 0;
        }
    }

    #[inline(always)]
    pub(super) fn on_await(&mut self, now: impl FnOnce() -> Instant) {
        if let Some(started) = self.started {
            let is_prompt = now() - started < PROMPT;
            self.prompt_awaits = if is_prompt { ENOUGH.min(self.prompt_awaits + 1) } else { 0 };
            self.started = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_several_prompt_awaits_to_make_the_habit_and_one_late_to_break_it() {
        let (mut habit, start) = (Habit::default(), Instant::now());
        let mut await_after = |delay| {
            habit.on_start(start);
            habit.on_await(|| start + delay);
            habit.awaits_at_once()
        };
        let delays = [0, 0, 0, 0, 0, 100, 0].map(Duration::from_micros);
        assert_eq!(delays.map(&mut await_after), [false, false, false, true, true, false, false]);
    }
}
