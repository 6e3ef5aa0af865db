//! The crate's unsafe code.
//!
//! S1. Code that runs between `fork` and `exec` makes only async-signal-safe system calls; it
//!     neither allocates nor locks.
//! S2. The socket named by the ticket was inherited for this crate alone, and is claimed once.
//! S3. `stat` and `sigaction` are plain C data, for which all zeroes are valid.

#![allow(unsafe_code)]

use std::mem::zeroed;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::{io, ptr};

use rma_os::signal::Mask;
use rustix::io::Errno;
use rustix::process::{
    DumpableBehavior, Pid, Signal, getpid, getppid, set_dumpable_behavior,
    set_parent_process_death_signal,
};

use crate::LaunchError;
use crate::ticket::Ticket;

/// Takes ownership of the socket that the launcher passed down, and hides it from children.
pub fn claim_door(ticket: &Ticket) -> Result<OwnedFd, LaunchError> {
    static CLAIMED: Mutex<bool> = Mutex::new(false);
    let mut claimed = CLAIMED.lock().unwrap_or_else(PoisonError::into_inner);
    if *claimed {
        return Err(LaunchError::JoinedTwice);
    }
    hide_door(ticket)?;
    *claimed = true;
    // SAFETY: the descriptor is open and is the ticket's socket, which has no other owner by S2.
    Ok(unsafe { OwnedFd::from_raw_fd(ticket.fd) })
}

/// Keeps children from inheriting the socket that the launcher passed down.
pub fn hide_door(ticket: &Ticket) -> Result<(), LaunchError> {
    // SAFETY: valid by S3; `fstat` accepts any number and writes only to `stat`.
    let stat = unsafe {
        let mut stat: libc::stat = zeroed();
        (libc::fstat(ticket.fd, &mut stat) == 0).then_some(stat)
    };
    if !stat.is_some_and(|s| s.st_mode & libc::S_IFMT == libc::S_IFSOCK && s.st_ino == ticket.inode)
    {
        return Err(LaunchError::NotInherited { fd: ticket.fd });
    }
    // SAFETY: `F_SETFD` accepts any number and touches no memory.
    unsafe { libc::fcntl(ticket.fd, libc::F_SETFD, libc::FD_CLOEXEC) };
    Ok(())
}

/// Makes the child inherit `door`, start with no signal blocked, and die with the thread that spawns it.
pub fn prepare_rank(command: &mut Command, door: RawFd) {
    let launcher = getpid();
    // SAFETY: `Mask::clear`, `signal`, `prctl`, `getppid` and `fcntl` keep to S1, and `F_SETFD` accepts any number.
    unsafe {
        command.pre_exec(move || {
            Mask::clear();
            // A shell ignores it within `$(...)`, but the launcher needs it to lend the terminal.
            libc::signal(libc::SIGTTIN, libc::SIG_DFL);
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // The launcher may have died before the request was in place.
            if getppid() != Some(launcher) {
                return Err(Errno::SRCH.into());
            }
            match libc::fcntl(door, libc::F_SETFD, 0) {
                -1 => Err(io::Error::last_os_error()),
                _ => Ok(()),
            }
        });
    }
}

/// Takes the controlling terminal from the child, so that it cannot open `/dev/tty`.
pub fn detach_terminal(command: &mut Command) {
    // SAFETY: `open`, `ioctl` and `close` keep to S1, and `TIOCNOTTY` takes no argument.
    unsafe {
        command.pre_exec(|| {
            let terminal = libc::open(c"/dev/tty".as_ptr(), libc::O_RDONLY | libc::O_NONBLOCK);
            if terminal != -1 {
                libc::ioctl(terminal, libc::TIOCNOTTY);
                libc::close(terminal);
            }
            Ok(())
        });
    }
}

/// Makes the child ignore signals from its first instruction, and resume when the launcher dies.
/// It still stops when its group uses the terminal, which tells the launcher so.
pub fn prepare_keeper(command: &mut Command) {
    // SAFETY: `signal`, `Mask::clear` and `prctl` keep to S1, and `SIG_IGN` runs no code.
    unsafe {
        command.pre_exec(|| {
            for signal in libc::SIGHUP..=libc::SIGSYS {
                if ![libc::SIGTTIN, libc::SIGTTOU].contains(&signal) {
                    // Fails, harmlessly, for SIGKILL and SIGSTOP.
                    libc::signal(signal, libc::SIG_IGN);
                }
            }
            Mask::clear();
            Ok(set_parent_process_death_signal(Some(Signal::CONT))?)
        });
    }
}

/// Returns only if `signal` cannot kill this process, as when it is the first of a container.
pub fn die_of(signal: i32) {
    // A core of the launcher would overwrite that of a rank.
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    // SAFETY: the default action runs no code in this process.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
    let _unblocked = Mask::unblock([signal]);
    let _ = signal_hook::low_level::raise(signal);
}

/// `None` if the group's leader is outside this PID namespace, which rustix does not allow for.
pub fn own_group() -> Option<Pid> {
    // SAFETY: the call takes no arguments and cannot fail.
    Pid::from_raw(unsafe { libc::getpgrp() })
}

/// What the process does on a signal.
#[derive(Clone, Copy, PartialEq)]
pub enum Disposition {
    Default,
    Ignored,
    Handled,
}

pub fn disposition(signal: Signal) -> Disposition {
    // SAFETY: valid by S3; without a new action, `sigaction` only writes to `action`.
    let handler = unsafe {
        let mut action: libc::sigaction = zeroed();
        libc::sigaction(signal.as_raw(), ptr::null(), &mut action);
        action.sa_sigaction
    };
    match handler {
        libc::SIG_DFL => Disposition::Default,
        libc::SIG_IGN => Disposition::Ignored,
        _ => Disposition::Handled,
    }
}
