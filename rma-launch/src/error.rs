//! The one error type of both sides.

use std::ffi::OsString;
use std::io;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::job::MAX_RANKS;
use crate::ticket::VARIABLE;
use crate::wire::VERSION;

/// Why a job could not be run, or why a rank could not be served by its launcher.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum LaunchError {
    #[error("cannot start {ranks} ranks: choose a number from 1 to {MAX_RANKS}")]
    RankCount { ranks: u32 },

    #[error(
        "cannot run {program:?}: it or its interpreter was not found; \
         check the name, and give a path such as ./NAME for a program outside PATH"
    )]
    NotFound { program: OsString },

    #[error("cannot run {program:?}: {cause}; check that it is an executable file (`chmod +x`)")]
    NotExecutable { program: OsString, cause: io::Error },

    #[error(
        "cannot {action}: out of file descriptors (the limit is {limit}); \
         raise `ulimit -n` or start fewer ranks"
    )]
    OutOfFiles { action: &'static str, limit: u64 },

    #[error("cannot {action}: out of processes; raise `ulimit -u` or start fewer ranks")]
    OutOfProcesses { action: &'static str },

    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },

    #[error(
        "the job was ended because a rank uses the terminal, which it cannot get; \
         run the job in the foreground"
    )]
    NoTerminal,

    #[error(
        "the job was ended with {names} unfinished, long after the last rank, so output may be \
         missing; have each rank `wait` for what it starts, or stop it"
    )]
    Unfinished { names: String },

    #[error("{VARIABLE}={value:?} was not set by `rma run`; unset it")]
    BadVariable { value: String },

    #[error(
        "the launcher speaks protocol {launcher} and this program protocol {VERSION}; \
         use the `rma` of the release that the program was built with"
    )]
    Version { launcher: u32 },

    #[error(
        "this process inherited {VARIABLE} but not the launcher's socket (descriptor {fd}); \
         unset {VARIABLE} in the children of a rank, or have the wrapper keep the descriptor open"
    )]
    NotInherited { fd: i32 },

    #[error("this process has already joined its job; join once and share the result")]
    JoinedTwice,

    #[error(
        "cannot join as rank {rank}: another process has joined as that rank, or the launcher is \
         gone; give each program its own `rma run`"
    )]
    Refused { rank: u32 },

    #[error("the connection to the launcher is lost; see its output for the reason")]
    LauncherLost,

    #[error("the launcher sent a malformed message; use `rma` and the library of one release")]
    Malformed,

    #[error("cannot pass a {what} of {len} bytes through the launcher: the limit is {limit}")]
    TooLong { what: &'static str, len: usize, limit: usize },

    #[error("no rank has put the key {key:?}; put it, then pass a barrier before getting it")]
    MissingKey { key: String },

    #[error(
        "rank {rank} left the job without entering the launcher's barrier; \
         see its output for the reason"
    )]
    RankGone { rank: u32 },
}

impl LaunchError {
    /// The status a launcher exits with: 127 and 126 as in a shell, 2 for bad usage, otherwise 1.
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::NotFound { .. } => 127,
            Self::NotExecutable { .. } => 126,
            Self::RankCount { .. } => 2,
            _ => 1,
        }
    }

    pub(crate) fn system(action: &'static str, cause: io::Error) -> Self {
        match Errno::from_io_error(&cause) {
            Some(Errno::MFILE | Errno::TOOMANYREFS) => {
                let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
                Self::OutOfFiles { action, limit }
            }
            Some(Errno::AGAIN) => Self::OutOfProcesses { action },
            _ => Self::System { action, cause },
        }
    }
}

/// Names the action that a failed system call was part of.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T, LaunchError>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T, LaunchError> {
        self.map_err(|cause| LaunchError::system(action, cause.into()))
    }
}
