//! How long to wait for the processes that outlast the ranks. No I/O, no clock.
//!
//! A filter or a background command ends by itself, and a daemon never does. Only time tells
//! them apart.

use std::time::Duration;

/// How long a filter may be idle in all, as one that sends its input over a network is.
/// While a filter works there is no limit.
const FILTER_IDLE: Duration = Duration::from_secs(30);
/// Any other process that has been idle for this long in all is taken for a daemon.
const DAEMON_IDLE: Duration = Duration::from_secs(5);
/// How long any other process may go on if it works.
const BACKGROUND_TOTAL: Duration = Duration::from_secs(15);

/// What the remaining processes are doing at one moment.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub has_filter: bool,
    pub is_busy: bool,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Wait,
    /// Nothing suggests that ending them loses anything.
    Daemons,
    /// Ending them loses their work.
    Unfinished,
}

#[derive(Default)]
pub struct Patience {
    filter_idle: Duration,
    background_idle: Duration,
    background_total: Duration,
}

impl Patience {
    /// Takes `activity` to stand for the time that has `elapsed` since the last call.
    pub fn judge(&mut self, activity: Activity, elapsed: Duration) -> Verdict {
        let idle = if activity.is_busy { Duration::ZERO } else { elapsed };
        if activity.has_filter {
            self.filter_idle += idle;
        } else {
            self.background_idle += idle;
            self.background_total += elapsed;
        }
        if self.background_idle >= DAEMON_IDLE {
            Verdict::Daemons
        } else if self.filter_idle >= FILTER_IDLE || self.background_total >= BACKGROUND_TOTAL {
            Verdict::Unfinished
        } else {
            Verdict::Wait
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first verdict within an hour other than to wait, and its second.
    fn end_of(has_filter: bool, is_busy: impl Fn(u64) -> bool) -> Option<(Verdict, u64)> {
        let mut patience = Patience::default();
        let judge = |second| {
            let activity = Activity { has_filter, is_busy: is_busy(second) };
            (patience.judge(activity, Duration::from_secs(1)), second)
        };
        (1..=3600).map(judge).find(|(verdict, _)| *verdict != Verdict::Wait)
    }

    #[test]
    fn a_filter_is_waited_for_while_it_works_and_is_never_taken_for_a_daemon() {
        assert_eq!(end_of(true, |_| true), None);
        assert_eq!(end_of(true, |_| false), Some((Verdict::Unfinished, 30)));
    }

    #[test]
    fn a_daemon_that_works_now_and_then_is_not_waited_for() {
        assert_eq!(end_of(false, |_| false), Some((Verdict::Daemons, 5)));
        assert_eq!(end_of(false, |second| second % 3 == 0), Some((Verdict::Daemons, 7)));
    }

    #[test]
    fn a_background_command_that_works_on_is_unfinished() {
        assert_eq!(end_of(false, |_| true), Some((Verdict::Unfinished, 15)));
    }
}
