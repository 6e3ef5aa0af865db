//! The job's processes, and the promise that none outlives it.
//!
//! The ranks share a process group led by a *keeper*, which kills the group when its pipe from the
//! launcher closes. The leader is reaped last, so the group's id cannot pass to a stranger while
//! it is being signalled.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpgid, kill_process, kill_process_group, waitid,
};

use super::blame::Exit;
use crate::sys;

pub const SHELL: &str = "/bin/sh";

pub struct Group {
    /// Holds the keeper's pipe open.
    keeper: Option<Child>,
    /// The keeper, or else rank 0.
    leader: Option<Pid>,
    running: Vec<(u32, Pid)>,
}

impl Group {
    /// Does without a keeper if there is no `shell` to run.
    pub fn new(shell: &str) -> io::Result<Self> {
        let mut command = Command::new(shell);
        command.args(["-c", "read -r line; kill -s KILL 0", "rma-keeper"]);
        command.env_clear().current_dir("/").process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        sys::prepare_keeper(&mut command);
        let keeper = match command.spawn() {
            Ok(keeper) => Some(keeper),
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => None,
                _ => return Err(error),
            },
        };
        Ok(Self { leader: keeper.as_ref().map(Pid::from_child), keeper, running: vec![] })
    }

    pub fn spawn(&mut self, rank: u32, command: &mut Command) -> io::Result<()> {
        let pid = Pid::from_child(&command.process_group(Pid::as_raw(self.leader)).spawn()?);
        self.leader.get_or_insert(pid);
        self.running.push((rank, pid));
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        !self.running.is_empty()
    }

    /// Signals the ranks and their descendants. Errors mean that there is nobody left to signal.
    pub fn signal(&self, signal: Signal) {
        let Some(leader) = self.leader else { return };
        let _ = kill_process_group(leader, signal);
        for &(_, pid) in &self.running {
            // Wrappers such as `timeout` and `setsid` move to a group of their own.
            let _ = match getpgid(Some(pid)) {
                Ok(group) if group == leader => continue,
                Ok(group) if group == pid => kill_process_group(pid, signal),
                _ => kill_process(pid, signal),
            };
        }
    }

    /// Gives the ranks that have exited since the last call.
    pub fn collect(&mut self) -> io::Result<Vec<(u32, Exit)>> {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let mut exits = vec![];
        let mut index = 0;
        while let Some(&(rank, pid)) = self.running.get(index) {
            let status = waitid(WaitId::Pid(pid), peek).inspect_err(|_| {
                // Something else in this process reaped it, so the id is no longer ours to signal.
                self.running.remove(index);
            })?;
            let Some(status) = status else {
                index += 1;
                continue;
            };
            self.running.remove(index);
            if Some(pid) != self.leader {
                bury(pid);
            }
            exits.push(match status.terminating_signal() {
                Some(signal) => (rank, Exit::Killed(signal)),
                None => (rank, Exit::Status(status.exit_status().map_or(1, |code| code as u8))),
            });
        }
        Ok(exits)
    }

    /// Kills whatever is left, and reaps the launcher's children.
    pub fn end(&mut self) {
        self.signal(Signal::KILL);
        let leader = self.leader.take();
        let ranks = self.running.drain(..).map(|(_, pid)| pid).filter(|&pid| Some(pid) != leader);
        ranks.chain(leader).for_each(bury);
        self.keeper = None;
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.end();
    }
}

/// Kills the group that a dead or dying child leads, if any, and reaps the child.
fn bury(pid: Pid) {
    let _ = kill_process_group(pid, Signal::KILL);
    let _ = retry_on_intr(|| waitid(WaitId::Pid(pid), WaitIdOptions::EXITED));
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    fn next_exits(group: &mut Group) -> Vec<(u32, Exit)> {
        let watchdog = Instant::now() + Duration::from_secs(60);
        loop {
            let exits = group.collect().unwrap();
            if !exits.is_empty() {
                return exits;
            }
            assert!(Instant::now() < watchdog, "no rank exited");
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    #[test]
    fn without_a_shell_the_group_outlasts_rank_0() {
        let mut group = Group::new("/no/such/shell").unwrap();
        group.spawn(0, &mut Command::new("false")).unwrap();
        assert_eq!(next_exits(&mut group), [(0, Exit::Status(1))]);
        group.spawn(1, Command::new("sleep").arg("1000")).unwrap();
        group.signal(Signal::TERM);
        assert_eq!(next_exits(&mut group), [(1, Exit::Killed(Signal::TERM.as_raw()))]);
    }
}
