//! Starts one rank.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::group::Group;
use crate::error::During;
use crate::ticket::{Ticket, VARIABLE};
use crate::{Job, LaunchError, sys};

pub const ACTION: &str = "start the ranks";

/// Scripts redirect the descriptors below this one by number.
const FIRST_PRIVATE_FD: i32 = 10;
/// Two sockets and two pipes.
const FILES_PER_RANK: u64 = 4;
/// For the launcher itself, and for the program it may be part of.
const SPARE_FILES: u64 = 256;

/// Raises the soft limit on open files as far as `ranks` need and the hard limit allows.
pub fn make_room(ranks: u32) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = (FILES_PER_RANK * u64::from(ranks) + SPARE_FILES).min(maximum.unwrap_or(u64::MAX));
    if current.is_some_and(|current| current < wanted) {
        // The job may fit anyway; if not, the call that runs out reports it.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

pub fn rank(
    job: &Job,
    rank: u32,
    door: OwnedFd,
    [stdin, stdout, stderr]: [Stdio; 3],
    group: &mut Group,
) -> Result<(), LaunchError> {
    let door = fcntl_dupfd_cloexec(door, FIRST_PRIVATE_FD).during(ACTION)?;
    let inode = rustix::fs::fstat(&door).during(ACTION)?.st_ino;
    let ticket = Ticket { fd: door.as_raw_fd(), inode, rank, size: job.ranks };

    let mut command = Command::new(&job.program);
    command.arg0(job.name.as_ref().unwrap_or(&job.program));
    command.args(&job.args).envs(job.env.iter().map(|(key, value)| (key, value)));
    command.env(VARIABLE, ticket.to_string());
    command.env("RMA_RANK", rank.to_string()).env("RMA_SIZE", job.ranks.to_string());
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    sys::prepare_rank(&mut command, door.as_raw_fd());
    if rank != 0 {
        // Ranks that read the terminal together would each get a part of what is typed.
        sys::detach_terminal(&mut command);
    }
    group.spawn(rank, &mut command).map_err(|cause| explain(job, cause))
}

fn explain(job: &Job, cause: io::Error) -> LaunchError {
    let program = job.program.clone();
    match Errno::from_io_error(&cause) {
        Some(Errno::NOENT | Errno::NOTDIR) => LaunchError::NotFound { program },
        Some(Errno::MFILE | Errno::NFILE | Errno::AGAIN | Errno::NOMEM | Errno::TOOBIG) | None => {
            LaunchError::system(ACTION, cause)
        }
        Some(_) => LaunchError::NotExecutable { program, cause },
    }
}
