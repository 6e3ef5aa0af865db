//! The job's processes, and the promise that none outlives it.
//!
//! The ranks share a process group led by a *keeper*, which kills the group when its pipe from the
//! launcher closes. Wrappers such as `timeout` and `setsid` move a rank to a group of its own, and
//! the keeper kills those too. A group's leader is reaped last, so the group's id cannot pass to a
//! stranger while it is being signalled.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpgid, kill_process, kill_process_group, waitid,
};

use crate::procfs::{self, Process};
use crate::{Exit, sys};

pub const SHELL: &str = "/bin/sh";

/// Reads `PID 1` for each rank that starts, and `PID` for each that is about to be reaped.
const KEEPER: &str = r#"
    while read -r pid is_ours; do eval "ours_$pid=$is_ours"; pids="$pids $pid"; done
    for pid in $pids; do eval "[ -z \"\$ours_$pid\" ] || kill -s KILL -- -$pid"; done
    kill -s KILL 0
"#;

const PEEK: WaitIdOptions = WaitIdOptions::NOHANG.union(WaitIdOptions::NOWAIT);

pub struct Group {
    /// Holds the keeper's pipe open.
    keeper: Option<Child>,
    /// The keeper, or else the rank that started first.
    leader: Option<Pid>,
    running: Vec<(u32, Pid)>,
    /// The ranks that have exited and lead groups of their own. They are not yet reaped.
    former_leaders: Vec<Pid>,
}

impl Group {
    /// Does without a keeper if there is no `shell` to run.
    pub fn new(shell: &str) -> io::Result<Self> {
        let mut command = Command::new(shell);
        command.args(["-c", KEEPER, "rma-keeper"]);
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
        let leader = keeper.as_ref().map(Pid::from_child);
        Ok(Self { leader, keeper, running: vec![], former_leaders: vec![] })
    }

    pub fn spawn(&mut self, rank: u32, command: &mut Command) -> io::Result<()> {
        let pid = Pid::from_child(&command.process_group(Pid::as_raw(self.leader)).spawn()?);
        self.leader.get_or_insert(pid);
        self.running.push((rank, pid));
        self.tell_keeper(pid, true);
        Ok(())
    }

    fn tell_keeper(&self, pid: Pid, is_ours: bool) {
        if let Some(mut pipe) = self.keeper.as_ref().and_then(|keeper| keeper.stdin.as_ref()) {
            let line = format!("{} {}\n", pid.as_raw_nonzero(), if is_ours { "1" } else { "" });
            // It fails only if the keeper has been killed, and its group with it.
            let _ = pipe.write_all(line.as_bytes());
        }
    }

    /// The ranks whose processes are dying or dead, and have not been collected.
    pub fn exiting(&self) -> impl Iterator<Item = u32> {
        self.running
            .iter()
            .filter(|(_, pid)| procfs::is_exiting(pid.as_raw_nonzero().get()))
            .map(|&(rank, _)| rank)
    }

    /// Whether `process` is in a group whose leader is the keeper or a rank that has exited.
    pub fn holds(&self, process: &Process) -> bool {
        let mut leaders = self.leader.iter().chain(&self.former_leaders);
        process.pid != process.group
            && leaders.any(|leader| leader.as_raw_nonzero().get() == process.group)
    }

    pub fn is_running(&self) -> bool {
        !self.running.is_empty()
    }

    /// Signals the ranks and their descendants. Errors mean that there is nobody left to signal.
    pub fn signal(&self, signal: Signal) {
        let Some(leader) = self.leader else { return };
        for &group in [leader].iter().chain(&self.former_leaders) {
            let _ = kill_process_group(group, signal);
        }
        for &(_, pid) in &self.running {
            let _ = match getpgid(Some(pid)) {
                Ok(group) if group == leader => continue,
                Ok(group) if group == pid => kill_process_group(pid, signal),
                _ => kill_process(pid, signal),
            };
        }
    }

    /// Asks every process to end, stopped ones too.
    pub fn terminate(&self) {
        self.signal(Signal::TERM);
        self.signal(Signal::CONT);
    }

    /// A group whose keeper or rank is stopped by one of `signals`.
    pub fn stopped_by(&self, signals: &[Signal]) -> Option<Pid> {
        let is_stopped = |&pid: &Pid| {
            let status = waitid(WaitId::Pid(pid), PEEK | WaitIdOptions::STOPPED).ok().flatten();
            let signal = status.and_then(|status| status.stopping_signal());
            signals.iter().any(|wanted| Some(wanted.as_raw()) == signal)
        };
        let mut children = self.leader.into_iter().chain(self.running.iter().map(|&(_, pid)| pid));
        getpgid(Some(children.find(is_stopped)?)).ok()
    }

    /// Gives the ranks that have exited since the last call.
    pub fn collect(&mut self) -> io::Result<Vec<(u32, Exit)>> {
        let mut exits = vec![];
        let mut index = 0;
        while let Some(&(rank, pid)) = self.running.get(index) {
            let status =
                waitid(WaitId::Pid(pid), PEEK | WaitIdOptions::EXITED).inspect_err(|_| {
                    // Something else in this process reaped it, so the id is no longer ours to signal.
                    self.running.remove(index);
                    self.tell_keeper(pid, false);
                })?;
            let Some(status) = status else {
                index += 1;
                continue;
            };
            self.running.remove(index);
            if getpgid(Some(pid)) != Ok(pid) {
                self.tell_keeper(pid, false);
                bury(pid);
            } else if Some(pid) != self.leader {
                self.former_leaders.push(pid);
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
        ranks.chain(self.former_leaders.drain(..)).chain(leader).for_each(bury);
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
