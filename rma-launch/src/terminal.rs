//! Lends the controlling terminal to the job when rank 0 uses it. The other ranks have none.
//!
//! The ranks have a process group of their own, so the kernel stops them when one reads `/dev/tty`
//! or changes its modes. The launcher then makes their group the foreground one, as a shell would.

use std::fs::File;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rma_os::signal::Mask;
use rustix::process::{Pid, Signal, kill_current_process_group};
use rustix::termios::{tcgetpgrp, tcsetpgrp};

use crate::procfs::{self, Process};
use crate::sys::{self, Disposition};

#[derive(Default)]
pub struct Terminal(Mutex<Option<Loan>>);

struct Loan {
    terminal: File,
    lender: Pid,
    borrower: Pid,
}

pub enum Lending {
    /// The ranks can try again.
    Retry,
    /// The launcher has no terminal, so something else has stopped the ranks.
    NoTerminal,
    /// The job is in the background, and no shell can bring it to the foreground.
    Impossible,
}

impl Terminal {
    /// If the launcher is in the background itself, this stops it as the kernel would have.
    pub fn lend(&self, borrower: Pid) -> Lending {
        let Ok(terminal) = File::open("/dev/tty") else { return Lending::NoTerminal };
        let Some(lender) = sys::own_group() else { return Lending::Impossible };
        let mut loan = self.loan();
        if tcgetpgrp(&terminal) != Ok(lender) && !loan.as_ref().is_some_and(Loan::is_in_force) {
            return wait_for_foreground();
        }
        if set_foreground(&terminal, borrower).is_err() {
            return Lending::Impossible;
        }
        *loan = Some(Loan { terminal, lender, borrower });
        Lending::Retry
    }

    /// Returns true if the ranks had the terminal, and so got the signals of its keys.
    pub fn take_back(&self) -> bool {
        let loan = self.loan().take().filter(Loan::is_in_force);
        loan.is_some_and(|loan| set_foreground(&loan.terminal, loan.lender).is_ok())
    }

    fn loan(&self) -> MutexGuard<'_, Option<Loan>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Loan {
    /// A shell takes the terminal for itself when the launcher stops.
    fn is_in_force(&self) -> bool {
        tcgetpgrp(&self.terminal) == Ok(self.borrower)
    }
}

fn set_foreground(terminal: &File, group: Pid) -> rustix::io::Result<()> {
    // From the background, the call would otherwise raise SIGTTOU.
    let _blocked = Mask::block_asynchronous();
    tcsetpgrp(terminal, group)
}

fn wait_for_foreground() -> Lending {
    if sys::disposition(Signal::TTIN) != Disposition::Default || is_orphaned() {
        return Lending::Impossible;
    }
    let _unblocked = Mask::unblock([Signal::TTIN.as_raw()]);
    kill_current_process_group(Signal::TTIN).map_or(Lending::Impossible, |()| Lending::Retry)
}

/// Whether no shell controls the launcher's process group. SIGTTIN does not stop such a group.
fn is_orphaned() -> bool {
    let Some((this, all)) = procfs::processes() else { return true };
    let is_shell = |it: &Process| it.session == this.session && it.group != this.group;
    let mut members = all.iter().filter(|it| it.group == this.group);
    !members.any(|member| all.iter().any(|it| it.pid == member.parent && is_shell(it)))
}
