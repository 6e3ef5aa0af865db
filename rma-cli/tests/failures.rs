//! What the launcher does and says when a rank fails.

mod common;

use std::process::Stdio;

use common::{Running, await_death, await_stop, ranks, rma, run};
use rustix::process::{Pid, Signal, kill_process};

#[test]
fn the_failing_rank_is_named_after_its_output_and_the_rest_are_ended() {
    let script = "[ $RMA_RANK = 1 ] && { printf oops >&2; exit 3; }; exec sleep 1000";
    let expected = (3, "", "oops\nrma: rank 1 exited with status 3\n");
    assert_eq!(run(&mut ranks("-n 3", script)).all(), expected);
}

#[test]
fn ranks_that_ignore_sigterm_or_are_stopped_are_ended_too() {
    let job = Running::start(&mut ranks("-n 3", "trap '' TERM; echo $$; exec sleep 1000"));
    let pids = job.pids(3);
    kill_process(pids[0], Signal::STOP).unwrap();
    kill_process(pids[1], Signal::KILL).unwrap();
    let outcome = job.finish();
    assert_eq!((outcome.status, outcome.stderr.lines().count()), (Some(137), 1));
    assert!(outcome.stderr.ends_with(" was killed by SIGKILL\n"), "{outcome:?}");
    await_death(&pids);
}

/// Starts three ranks that sleep, except that rank 0 exits with status 5 when its input ends.
/// Gives their ids in order of rank.
fn three_ranks(options: &str) -> (Running, Vec<Pid>) {
    let script = "echo 1$RMA_RANK $$; [ $RMA_RANK = 0 ] || exec sleep 1000; read _; exit 5";
    let job = Running::start(ranks(&format!("-n 3 {options}"), script).stdin(Stdio::piped()));
    let mut pairs = [job.pids(1), job.pids(1), job.pids(1)];
    pairs.sort_by_key(|pair| pair[0].as_raw_nonzero());
    (job, pairs.map(|pair| pair[1]).into())
}

#[test]
fn keep_going_names_every_failure_and_exits_with_the_first() {
    let (mut job, pids) = three_ranks("--keep-going");
    job.child.stdin.take();
    assert_eq!(job.error_line(), "rma: rank 0 exited with status 5");
    kill_process(pids[2], Signal::KILL).unwrap();
    assert_eq!(job.error_line(), "rma: rank 2 was killed by SIGKILL");
    kill_process(pids[1], Signal::TERM).unwrap();
    let rest = "rma: rank 1 was killed by SIGTERM\nrma: rank 0 failed first\n";
    assert_eq!(job.finish().all(), (5, "", rest));
}

#[test]
fn a_signal_wins_among_failures_that_are_seen_together() {
    let (mut job, pids) = three_ranks("");
    job.signal(Signal::STOP);
    await_stop(&[job.pid()]);
    job.child.stdin.take();
    await_death(&pids[..1]);
    kill_process(pids[2], Signal::KILL).unwrap();
    await_death(&pids[2..]);
    job.signal(Signal::CONT);
    assert_eq!(job.finish().all(), (137, "", "rma: rank 2 was killed by SIGKILL\n"));
}

#[test]
fn a_malformed_message_is_reported_and_harms_nobody() {
    let mut command = rma("run -n 1 bash -c");
    command.arg("IFS=: read -r _ fd _ <<<$RMA_LAUNCHER; echo junk >&$fd; cat <&$fd");
    let message = "rma: rank 0 sent the launcher a malformed message and was disconnected\n";
    assert_eq!(run(&mut command).all(), (0, "", message));
}
