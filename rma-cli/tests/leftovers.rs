//! No process outlives the job.

mod common;

use std::io::Write;
use std::time::Duration;
use std::{env, thread};

use common::{Running, await_death, await_stop, ranks, rma};
use rma_launch::{LaunchError, Member, Notice};
use rustix::process::{Signal, getpgid, kill_process_group};

const WITH_CHILD: &str = "trap '' HUP TERM; sleep 1000 & echo $$ $!; wait";

#[test]
fn killing_the_launcher_kills_ranks_grandchildren_and_the_keeper() {
    for signal in [Signal::TERM, Signal::STOP] {
        let job = Running::start(&mut ranks("-n 3", WITH_CHILD));
        let mut pids = job.pids(3);
        let keeper = getpgid(Some(pids[0])).unwrap();
        pids.push(keeper);
        kill_process_group(keeper, signal).unwrap();
        if signal == Signal::STOP {
            await_stop(&pids);
        }
        job.signal(Signal::KILL);
        await_death(&pids);
    }
}

#[test]
fn stragglers_die_when_the_job_succeeds() {
    for wrapper in ["", "setsid", "timeout 1000"] {
        let mut command = rma(&format!("run -n 2 {wrapper} sh -c"));
        let job = Running::start(command.arg("sleep 1000 & echo $!"));
        let pids = job.pids(2);
        assert_eq!(job.finish().all(), (0, "", ""));
        await_death(&pids);
    }
}

#[test]
fn ranks_in_groups_of_their_own_are_still_signalled() {
    let job = Running::start(rma("run -n 2 setsid sh -c").arg("sleep 1000 & echo $$ $!; wait"));
    let pids = job.pids(2);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().status, Some(143));
    await_death(&pids);
}

#[test]
fn a_member_out_of_reach_learns_that_the_launcher_is_lost() {
    if let Some(member) = Member::from_env().unwrap() {
        eprintln!("joined");
        let notice = (0..6000).find_map(|_| {
            thread::sleep(Duration::from_millis(10));
            member.poll_notice()
        });
        let lost = matches!(member.barrier(), Err(LaunchError::LauncherLost));
        let seen = (notice, member.poll_notice(), lost);
        // Its input is the only stream that does not lead to the launcher.
        let mut test = std::fs::File::options().write(true).open("/dev/stdin").unwrap();
        return writeln!(test, "{seen:?}").unwrap();
    }
    let (report, writer) = std::io::pipe().unwrap();
    let mut command = ranks("-n 1", r#"setsid "$0" --exact --nocapture "$1" >/dev/null; :"#);
    command.arg(env::current_exe().unwrap()).stdin(writer);
    let job = Running::start(command.arg("a_member_out_of_reach_learns_that_the_launcher_is_lost"));
    drop(command);
    assert_eq!(job.error_line(), "joined");
    job.signal(Signal::KILL);
    let expected = format!("{:?}\n", (Some(Notice::LauncherLost), None::<Notice>, true));
    assert_eq!(common::run(common::piped("cat").stdin(report)).stdout, expected);
}
