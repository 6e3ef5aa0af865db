//! The end of a job: what outlasts the ranks, the last output, and the launcher's own exit.

use std::io;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Signal, kill_current_process_group};

use super::leftovers::Leftovers;
use super::patience::{Patience, Verdict};
use super::{ACTION, Supervisor, time_until};
use crate::error::During;
use crate::{Exit, LaunchError};

/// How long processes that were told to end get to do so, and a reader to take the last output.
const TIME_TO_DRAIN: Duration = Duration::from_secs(2);
/// No event tells of the end of a process that is not the launcher's child, so the launcher polls.
const FIRST_POLL: Duration = Duration::from_millis(2);
const LONGEST_POLL: Duration = Duration::from_millis(50);
/// A longer wait for a filter is explained.
const SILENT_WAIT: Duration = Duration::from_secs(10);

impl Supervisor {
    pub(super) fn finish(mut self) -> Result<Exit, LaunchError> {
        self.shutdown.on_last_exit();
        // Ranks that have handled a signal and succeeded may have left work to finish.
        let handled = self.told_to_end.take_if(|_| self.blame.count() == 0);
        self.outwait_leftovers().during(ACTION)?;
        let is_whole = self.told_to_end.is_none();
        self.told_to_end = self.told_to_end.or(handled);
        self.group.end();
        self.terminal.take_back();
        self.report_first();
        let is_whole = self.drain().during(ACTION)? && is_whole;
        if let Some(signal) = self.typed {
            // The key would have reached the launcher's group too, where a script may be waiting.
            let _ = kill_current_process_group(signal);
        }
        let killed_by = |signal: Signal| Ok(Exit::Killed(signal.as_raw()));
        if let Some(signal) = self.interrupted_by {
            return killed_by(signal);
        }
        match self.blame.first() {
            Some(first) if first.forwarded => return Ok(first.exit),
            Some(first) => return Ok(Exit::Status(first.exit.status())),
            None => {}
        }
        match (self.error.take(), self.output.error(), self.told_to_end.filter(|_| !is_whole)) {
            (Some(error), ..) => Err(error),
            (_, Some(Errno::PIPE), _) if self.shutdown.has_terminated() => killed_by(Signal::PIPE),
            (_, Some(Errno::PIPE) | None, None) => Ok(Exit::Status(0)),
            (_, Some(Errno::PIPE) | None, Some(signal)) => killed_by(signal),
            (_, Some(errno), _) => Err(errno).during("write the output of the ranks"),
        }
    }

    /// Lets filters and background commands finish. After a failure or a signal, only filters.
    fn outwait_leftovers(&mut self) -> io::Result<()> {
        let (mut patience, mut pause) = (Patience::default(), FIRST_POLL);
        let (mut explain_at, mut end_at) = (Some(Instant::now() + SILENT_WAIT), None);
        let (mut elapsed, mut has_given_up) = (Duration::ZERO, false);
        loop {
            let now = Instant::now();
            let leftovers = Leftovers::find(&self.group, &self.output);
            let Some(activity) = leftovers.activity else { return Ok(()) };
            let is_ending = self.told_to_end.is_some() || self.shutdown.has_terminated();
            if !activity.has_filter && !has_given_up && (is_ending || self.blame.count() > 0) {
                return Ok(());
            }
            if is_ending || has_given_up {
                if *end_at.get_or_insert(now + TIME_TO_DRAIN) <= now {
                    return Ok(());
                }
            } else if self.has_run_out(patience.judge(activity, elapsed), &leftovers) {
                has_given_up = true;
                self.group.terminate();
            } else if activity.has_filter && explain_at.take_if(|time| *time <= now).is_some() {
                self.output.say(format_args!("waiting for {} to finish", leftovers.names()));
            }
            self.turn(Some(now + pause))?;
            // Time that the launcher has spent stopped says nothing about the others.
            elapsed = now.elapsed().min(10 * LONGEST_POLL);
            pause = (2 * pause).min(LONGEST_POLL);
        }
    }

    /// Returns true, and tells the user, unless the verdict is to wait.
    fn has_run_out(&mut self, verdict: Verdict, leftovers: &Leftovers) -> bool {
        match verdict {
            Verdict::Wait => return false,
            Verdict::Unfinished if self.blame.count() == 0 => {
                self.error = Some(LaunchError::Unfinished { names: leftovers.names() });
            }
            Verdict::Unfinished | Verdict::Daemons => self.output.say(format_args!(
                "ending the job without waiting longer for {}, which the ranks left running",
                leftovers.names()
            )),
        }
        true
    }

    /// Waits for the last output to be written. Returns false if a signal has made it give up.
    fn drain(&mut self) -> io::Result<bool> {
        self.output.finish();
        let mut deadline = None;
        loop {
            self.signals.take().into_iter().for_each(|signal| self.note_ending(signal));
            if self.told_to_end.is_some() {
                deadline.get_or_insert(Instant::now() + TIME_TO_DRAIN);
            }
            self.output.update();
            if self.output.is_finished() || time_until(deadline) == Some(Duration::ZERO) {
                return Ok(self.output.is_finished());
            }
            self.events.wait(time_until(deadline))?;
        }
    }
}
