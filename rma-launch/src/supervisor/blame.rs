//! Which failure came first. No I/O.
//!
//! The peers of a failing rank often exit before it does, so failures are ordered by when their
//! ranks left the job and not by when they exited.

use std::fmt;

use rustix::process::Signal;

use crate::Exit;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Failure {
    pub rank: u32,
    pub exit: Exit,
    /// It died of a signal that the launcher passed on, so the rank is not at fault.
    pub forwarded: bool,
}

#[derive(Clone, Copy)]
struct Departure {
    round: u64,
    order: u32,
}

pub struct Blame {
    departures: Vec<Option<Departure>>,
    next: Departure,
    failures: Vec<(Departure, Failure)>,
}

impl Blame {
    pub fn new(size: u32) -> Self {
        let next = Departure { round: 0, order: 0 };
        Self { departures: vec![None; size as usize], next, failures: vec![] }
    }

    /// Departures within one round are ties.
    pub fn next_round(&mut self) {
        self.next.round += 1;
    }

    pub fn has_departures(&self) -> bool {
        self.next.order > 0
    }

    /// Only a rank's first departure counts.
    pub fn on_departure(&mut self, rank: u32) {
        self.departure(rank);
    }

    pub fn on_failure(&mut self, failure: Failure) {
        let departure = self.departure(failure.rank);
        self.failures.push((departure, failure));
    }

    pub fn count(&self) -> usize {
        self.failures.len()
    }

    pub fn first(&self) -> Option<Failure> {
        let first = self.failures.iter().min_by_key(|(departure, failure)| {
            // Like a status, and unlike other signals, an abort can be the reaction to a lost peer.
            let sudden = matches!(failure.exit, Exit::Killed(n) if n != Signal::ABORT.as_raw());
            (departure.round, !sudden, departure.order)
        });
        first.map(|&(_, failure)| failure)
    }

    fn departure(&mut self, rank: u32) -> Departure {
        *self.departures[rank as usize].get_or_insert_with(|| {
            self.next.order += 1;
            self.next
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.rank;
        let signal = match self.exit {
            Exit::Status(status) => return write!(f, "rank {rank} exited with status {status}"),
            Exit::Killed(signal) => signal,
        };
        if self.forwarded {
            write!(f, "the job was ended by ")?;
        } else {
            write!(f, "rank {rank} was killed by ")?;
        }
        match signal_hook::low_level::signal_name(signal) {
            Some(name) => f.write_str(name),
            None => write!(f, "signal {signal}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rank 0 leaves before rank 1 and exits after it.
    fn blamed(tie: bool, exit_of_1: Exit) -> Option<u32> {
        let mut blame = Blame::new(2);
        blame.on_departure(0);
        if !tie {
            blame.next_round();
        }
        blame.on_failure(Failure { rank: 1, exit: exit_of_1, forwarded: false });
        blame.next_round();
        blame.on_failure(Failure { rank: 0, exit: Exit::Status(3), forwarded: false });
        blame.first().map(|failure| failure.rank)
    }

    #[test]
    fn the_first_to_leave_is_blamed() {
        assert_eq!(blamed(false, Exit::Killed(Signal::KILL.as_raw())), Some(0));
        assert_eq!(blamed(true, Exit::Status(1)), Some(0));
    }

    #[test]
    fn a_signal_other_than_an_abort_wins_a_tie() {
        assert_eq!(blamed(true, Exit::Killed(Signal::KILL.as_raw())), Some(1));
        assert_eq!(blamed(true, Exit::Killed(Signal::ABORT.as_raw())), Some(0));
    }
}
