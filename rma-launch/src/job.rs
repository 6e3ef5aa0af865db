//! The description of a job.

use std::ffi::OsString;

use crate::{Exit, LaunchError, supervisor};

/// More than any one machine has cores, and few enough that a typing error cannot exhaust it.
pub const MAX_RANKS: u32 = 4096;

/// A program to run as several local ranks.
#[derive(Clone, Debug)]
#[must_use = "a job does nothing until it is run"]
pub struct Job {
    pub(crate) program: OsString,
    pub(crate) name: Option<OsString>,
    pub(crate) ranks: u32,
    pub(crate) args: Vec<OsString>,
    pub(crate) env: Vec<(OsString, OsString)>,
    pub(crate) keep_going: bool,
}

impl Job {
    /// A job of `ranks` copies of `program`, which is looked up in `PATH` unless it has a slash.
    pub fn new(program: impl Into<OsString>, ranks: u32) -> Self {
        Self {
            program: program.into(),
            name: None,
            ranks,
            args: vec![],
            env: vec![],
            keep_going: false,
        }
    }

    /// Sets the name that the ranks find before their arguments, if it is not that of the program.
    pub fn name(mut self, name: Option<OsString>) -> Self {
        self.name = name;
        self
    }

    /// Adds arguments for every rank.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets an environment variable in every rank.
    pub fn env(mut self, key: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((key.into(), value.into()));
        self
    }

    /// Lets the other ranks run on when one fails.
    pub fn keep_going(mut self, yes: bool) -> Self {
        self.keep_going = yes;
        self
    }

    /// Blocks until the job is over, and tells how this process should end: by the signal that
    /// it has passed on if the job died of that, and otherwise with the status of the first failure
    /// (128 + the signal for a rank killed by one) or 0.
    ///
    /// Meanwhile this process's input and signals go to the ranks, and their output comes out of
    /// it. A soft limit on open files that is too low for the job is raised.
    pub fn run(self) -> Result<Exit, LaunchError> {
        if !(1..=MAX_RANKS).contains(&self.ranks) {
            return Err(LaunchError::RankCount { ranks: self.ranks });
        }
        supervisor::run(&self)
    }
}
