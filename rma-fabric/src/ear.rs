//! Hears the work that a software provider does without reporting it.
//!
//! Serving a peer's read, or moving the middle of a large transfer, brings no completion, so whoever
//! polls would think itself idle and go to sleep. A slow poll of the queue suggests such work. After
//! a quiet spell, polls go to the wait fd instead, exactly as a sleep would, and that decides it.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::ofi::Rails;

/// Turning to the wait fd slows the next completion, so this is longer than a round trip.
const QUIET_SPELL: Duration = Duration::from_micros(80);
/// An empty poll is one system call.
const SLOW_POLL: Duration = Duration::from_micros(4);
/// Slow polls that are believed in a row. Under a tracer, all are slow.
const MOST_GUESSES: u32 = 64;

pub(crate) enum Ear {
    /// The hardware does the work, or there is no wait fd.
    Deaf,
    Polling {
        guesses: u32,
        quiet_since: Option<Instant>,
    },
    Listening,
}

/// What is known before the queue is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Heard {
    /// It need not be.
    Silence,
    Traffic,
    /// Nothing as yet, at this time if that matters.
    Nothing(Option<Instant>),
}

impl Ear {
    const ALERT: Self = Self::Polling { guesses: 0, quiet_since: None };

    pub(crate) fn new(is_needed: bool) -> Self {
        if is_needed { Self::ALERT } else { Self::Deaf }
    }

    /// Something has been posted or completed, so the queue must be read again.
    #[inline]
    pub(crate) fn reset(&mut self) {
        if !matches!(self, Self::Deaf) {
            *self = Self::ALERT;
        }
    }

    /// Tells whether the queue is empty, and its fd, if any, will say when it is not.
    pub(crate) fn turn_to_fd(&mut self, rails: &mut Rails) -> bool {
        let may_sleep = rails.may_sleep();
        if !matches!(self, Self::Deaf) {
            *self = if may_sleep { Self::Listening } else { Self::ALERT };
        }
        may_sleep
    }

    #[inline]
    pub(crate) fn listen(&mut self, rails: &Rails) -> Heard {
        match self {
            Self::Listening => {
                let is_silent = |fd| {
                    let mut fds = [PollFd::new(&fd, PollFlags::IN)];
                    rustix::event::poll(&mut fds, Some(&Timespec::default())) == Ok(0)
                };
                if rails.wait_fds().all(is_silent) {
                    return Heard::Silence;
                }
                self.reset();
                Heard::Traffic
            }
            _ => Heard::Nothing((!matches!(self, Self::Deaf)).then(Instant::now)),
        }
    }

    /// Whether a poll that has found no completion was traffic all the same.
    #[inline]
    pub(crate) fn was_traffic(&mut self, heard: Heard, rails: &mut Rails) -> bool {
        let (Heard::Nothing(Some(start)), Self::Polling { guesses, quiet_since }) =
            (heard, &mut *self)
        else {
            return heard == Heard::Traffic;
        };
        let now = Instant::now();
        if now - start >= SLOW_POLL && *guesses < MOST_GUESSES {
            (*guesses, *quiet_since) = (*guesses + 1, None);
            return true;
        }
        if now - *quiet_since.get_or_insert(start) >= QUIET_SPELL {
            self.turn_to_fd(rails);
        }
        false
    }
}
