//! Filters and background commands get to finish, and no process outlives the job.

mod common;

use std::io::Write;
use std::time::Duration;
use std::{env, thread};

use common::{Running, await_death, await_stop, eventually, ranks, rma, run, shell};
use rma_launch::{LaunchError, Member, Notice};
use rustix::process::{Signal, getpgid, kill_process, kill_process_group, test_kill_process};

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
fn killing_the_launcher_kills_what_runs_under_a_wrapper_with_a_group_of_its_own() {
    for wrapper in ["setsid", "timeout 1000"] {
        let job = Running::start(rma(&format!("run -n 2 {wrapper} sh -c")).arg(WITH_CHILD));
        let pids = job.pids(2);
        // The launcher relays output only once it has started every rank.
        job.signal(Signal::KILL);
        await_death(&pids);
    }
}

#[test]
fn daemons_are_named_and_ended_when_the_job_succeeds() {
    let start = |(wrapper, daemon)| {
        let mut command = rma(&format!("run -n 2 {wrapper} sh -c"));
        Running::start(command.arg(format!("{daemon} & echo $!")))
    };
    let jobs = [
        ("", "sleep 1000"),
        ("setsid", "sleep 1000"),
        ("timeout 1000", "sleep 1000"),
        ("", "sleep 1000 | cat"),
        ("", "trap '' TERM; sleep 1000 >/dev/null 2>&1"),
    ];
    for job in jobs.map(start) {
        let (pids, outcome) = (job.pids(2), job.finish());
        assert!(outcome.status == Some(0) && outcome.stderr.contains("sleep (pid "), "{outcome:?}");
        await_death(&pids);
    }
}

#[test]
fn a_detached_daemon_is_left_alone() {
    let script = "setsid sleep 100 >/dev/null 2>&1 & echo $!";
    let job = Running::start(&mut ranks("-n 1", script));
    let (pid, outcome) = (job.pids(1)[0], job.finish());
    assert_eq!((outcome.all(), common::state(pid).is_some()), ((0, "", ""), true));
    kill_process(pid, Signal::KILL).unwrap();
}

#[test]
fn a_background_command_finishes() {
    for (wrapper, prefix) in [("", ""), ("timeout 1000", ""), ("", "setsid")] {
        let mut command = rma(&format!("run -n 2 {wrapper} sh -c"));
        let outcome = run(command.arg(format!("{prefix} sh -c 'sleep 1; echo late' &")));
        assert_eq!(outcome.all(), (0, "late\nlate\n", ""));
    }
}

#[test]
fn a_filter_finishes_however_it_is_connected_and_however_its_rank_exits() {
    // Each is slower than a daemon or the others of a failed rank are given.
    let cases = [
        ("exec > >(sleep 6; wc -l)", 0),
        ("exec > >(sleep 6; wc -l)", 3),
        ("exec > >({ sleep 6; cat; } | gzip | zcat | wc -l)", 0),
        ("exec > >(timeout 100 sh -c 'sleep 6; wc -l')", 0),
        // This one holds none of the launcher's pipes.
        ("exec > >(exec >&3 2>&3; sleep 6; wc -l)", 0),
    ];
    let start = |(filter, status)| {
        let mut command = shell(r#"exec $0 run -n 1 bash -c "$1" 3>&1"#);
        (Running::start(command.arg(format!("{filter}; seq 1000; exit {status}"))), status)
    };
    for (job, status) in cases.map(start) {
        let outcome = job.finish();
        assert_eq!((outcome.status, &*outcome.stdout), (Some(status), "1000\n"), "{outcome:?}");
    }
}

#[test]
fn a_signal_ends_the_wait_for_a_filter_and_is_no_success() {
    let script = "exec > >(trap '' TERM; cat; echo $$ $BASHPID; exec sleep 1000)";
    let job = Running::start(rma("run -n 1 bash -c").arg(script));
    let pids = job.pids(1);
    eventually("the rank is reaped", || test_kill_process(pids[0]).is_err());
    job.signal(Signal::TERM);
    assert_eq!(job.finish().signal, Some(Signal::TERM));
    await_death(&pids);
}

#[test]
fn a_background_command_that_is_ended_at_work_fails_the_job() {
    let job = Running::start(&mut ranks("-n 1", "nice -n 19 yes >/dev/null & echo $!"));
    let (pids, outcome) = (job.pids(1), job.finish());
    assert!(outcome.status == Some(1) && outcome.stderr.contains("yes (pid "), "{outcome:?}");
    await_death(&pids);
}

#[test]
fn ranks_in_groups_of_their_own_are_still_signalled() {
    let job = Running::start(rma("run -n 2 setsid sh -c").arg("sleep 1000 & echo $$ $!; wait"));
    let pids = job.pids(2);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().signal, Some(Signal::TERM));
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
