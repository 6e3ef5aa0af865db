//! Signals sent to the launcher.

mod common;

use std::time::Duration;
use std::{fs, thread};

use common::{Running, await_death, await_stop, eventually, piped, ranks, state};
use rustix::process::Signal;

const SLEEP: &str = "echo $$; exec sleep 1000";
/// Prints the names of signals. Its child ignores them, and `wait` returns on each.
const ECHO_SIGNALS: &str = "all='INT TERM HUP QUIT USR1 USR2'; trap '' $all; sleep 1000 & \
    for s in $all; do trap \"echo $s\" $s; done; echo $$; while :; do wait; done";

#[test]
fn signals_reach_every_rank_and_a_second_interrupt_kills() {
    for (interrupt, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM")] {
        let job = Running::start(&mut ranks("-n 2", ECHO_SIGNALS));
        let pids = job.pids(2);
        for (signal, name) in [
            (Signal::HUP, "HUP"),
            (Signal::QUIT, "QUIT"),
            (Signal::USR1, "USR1"),
            (Signal::USR2, "USR2"),
            (interrupt, name),
        ] {
            // A shell may sleep through a signal that comes just as it enters `wait`.
            eventually("the ranks wait", || pids.iter().all(|&pid| state(pid) == Some('S')));
            job.signal(signal);
            assert_eq!([job.line(), job.line()], [name, name]);
        }
        job.signal(interrupt);
        assert_eq!(job.finish().death(), (Some(interrupt), "rma: the job was ended by SIGKILL\n"));
        await_death(&pids);
    }
}

#[test]
fn no_rank_is_blamed_for_a_forwarded_signal_and_the_launcher_dies_of_it_too() {
    for (options, signal, name) in [
        ("-n 2", Signal::INT, "INT"),
        ("-n 2", Signal::HUP, "HUP"),
        ("-n 2", Signal::USR1, "USR1"),
        ("-n 2 --keep-going", Signal::TERM, "TERM"),
    ] {
        let job = Running::start(&mut ranks(options, SLEEP));
        job.pids(2);
        job.signal(signal);
        let message = format!("rma: the job was ended by SIG{name}\n");
        assert_eq!(job.finish().death(), (Some(signal), &*message));
    }
}

#[test]
fn an_interrupt_outranks_an_earlier_failure() {
    let script = format!("[ $RMA_RANK = 0 ] && exit 3; {SLEEP}");
    let job = Running::start(&mut ranks("-n 2 --keep-going", &script));
    job.pids(1);
    assert_eq!(job.error_line(), "rma: rank 0 exited with status 3");
    job.signal(Signal::INT);
    assert_eq!(job.finish().signal, Some(Signal::INT));
}

#[test]
fn ranks_that_handle_an_interrupt_decide_the_status() {
    let script = "trap 'exit 7' INT; echo $$; while :; do sleep 0.01; done";
    let job = Running::start(&mut ranks("-n 2", script));
    job.pids(2);
    job.signal(Signal::INT);
    assert_eq!(job.finish().status, Some(7));
}

#[test]
fn the_whole_job_stops_and_continues() {
    let job = Running::start(&mut ranks("-n 2", SLEEP));
    let mut pids = job.pids(2);
    pids.push(job.pid());
    for _ in 0..2 {
        job.signal(Signal::TSTP);
        await_stop(&pids);
        job.signal(Signal::CONT);
        eventually("all continue", || pids.iter().all(|&pid| state(pid) == Some('S')));
    }
}

#[test]
fn under_nohup_a_hangup_is_ignored() {
    let job = Running::start(piped("nohup").args([common::RMA, "run", "-n2", "sh", "-c", SLEEP]));
    job.pids(2);
    job.signal(Signal::HUP);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().signal, Some(Signal::TERM));
}

#[test]
fn a_waiting_launcher_is_never_scheduled() {
    let script = "printf 'ready\\nunfinished'; [ $RMA_RANK = 0 ] || exec sleep 1000";
    let job = Running::start(&mut ranks("-n 2", script));
    job.line();
    let activity = || -> Vec<String> {
        let threads = fs::read_dir(format!("/proc/{}/task", job.child.id())).unwrap();
        let read = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("status"));
        let status: String = threads.map(|thread| read(thread.unwrap()).unwrap()).collect();
        let wanted = |line: &&str| line.starts_with("State") || line.contains("ctxt_switches");
        status.lines().filter(wanted).map(str::to_owned).collect()
    };
    eventually("the launcher is at rest", || {
        let before = activity();
        thread::sleep(Duration::from_millis(500));
        before == activity() && !before.iter().any(|line| line.contains("running"))
    });
}
