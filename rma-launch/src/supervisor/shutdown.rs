//! When to send which signal to a job that has to end. No I/O, no clock.

use std::time::{Duration, Instant};

use rustix::process::Signal;

/// How long the other ranks get to report their own errors after a failure.
const TIME_TO_REPORT: Duration = Duration::from_secs(1);
/// From SIGTERM to SIGKILL.
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(2);
/// An interrupt gets this long to work even if it is repeated, since `timeout` sends each twice.
const TIME_TO_REACT: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
pub enum Step {
    Terminate,
    Kill,
}

#[derive(Default)]
pub struct Shutdown {
    terminate_at: Option<Instant>,
    kill_at: Option<Instant>,
    interrupted: Option<(Signal, Instant)>,
    terminated: bool,
}

impl Shutdown {
    pub fn on_failure(&mut self, now: Instant) {
        self.terminate_by(now + TIME_TO_REPORT);
    }

    /// No rank is left to terminate, and the filters of a failed job still have its log to write.
    pub fn on_last_exit(&mut self) {
        self.terminate_at = None;
    }

    pub fn terminate_by(&mut self, time: Instant) {
        if !self.terminated {
            bring_forward(&mut self.terminate_at, time);
        }
    }

    /// True for the first SIGINT or SIGTERM, which is the one to forward.
    pub fn on_interrupt(&mut self, signal: Signal, now: Instant) -> bool {
        match self.interrupted {
            Some((_, first)) => bring_forward(&mut self.kill_at, first + TIME_TO_REACT),
            None => {
                self.interrupted = Some((signal, now));
                return true;
            }
        }
        false
    }

    /// The first SIGINT or SIGTERM.
    pub fn interrupt(&self) -> Option<Signal> {
        self.interrupted.map(|(signal, _)| signal)
    }

    /// Whether the launcher has told the ranks to end, after which no exit is their fault.
    pub fn has_terminated(&self) -> bool {
        self.terminated
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.terminate_at.into_iter().chain(self.kill_at).min()
    }

    pub fn due(&mut self, now: Instant) -> Option<Step> {
        if self.terminate_at.take_if(|time| *time <= now).is_some() {
            self.terminated = true;
            bring_forward(&mut self.kill_at, now + TIME_TO_CLEAN_UP);
            return Some(Step::Terminate);
        }
        self.kill_at.take_if(|time| *time <= now).map(|_| Step::Kill)
    }
}

fn bring_forward(deadline: &mut Option<Instant>, time: Instant) {
    *deadline = Some(deadline.map_or(time, |old| old.min(time)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_failures_do_not_postpone_the_end() {
        let (mut shutdown, start) = (Shutdown::default(), Instant::now());
        shutdown.on_failure(start);
        shutdown.on_failure(start + TIME_TO_REPORT / 2);
        assert_eq!(shutdown.due(start + TIME_TO_REPORT / 2), None);
        assert_eq!(shutdown.due(start + TIME_TO_REPORT), Some(Step::Terminate));
        assert_eq!(shutdown.due(start + TIME_TO_REPORT + TIME_TO_CLEAN_UP), Some(Step::Kill));
        assert_eq!(shutdown.deadline(), None);
    }

    #[test]
    fn only_a_repeated_interrupt_sets_a_deadline() {
        let (mut shutdown, start) = (Shutdown::default(), Instant::now());
        assert!(shutdown.on_interrupt(Signal::INT, start));
        assert_eq!(shutdown.deadline(), None);
        assert!(!shutdown.on_interrupt(Signal::INT, start));
        assert_eq!(shutdown.due(start), None);
        assert_eq!(shutdown.due(start + TIME_TO_REACT), Some(Step::Kill));
    }
}
