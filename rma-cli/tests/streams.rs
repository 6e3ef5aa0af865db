//! Standard input, output and error.

mod common;

use std::fs::File;
use std::io::{self, Write};
use std::process::Stdio;

use common::{
    RMA, Running, await_death, eventually, piped, pseudo_terminal, ranks, rma, run, shell,
};
use rustix::io::ioctl_fionread;
use rustix::process::Signal;

#[test]
fn lines_of_different_ranks_do_not_mix_and_none_is_lost() {
    let outcome = run(&mut ranks("-n 4", "seq -f $RMA_RANK-%.0f-$RMA_RANK 20000; echo e >&2"));
    assert_eq!(outcome.stderr, "e\n".repeat(4));
    for rank in 0..4 {
        let lines = outcome.stdout.lines().filter(|line| line.starts_with(&format!("{rank}-")));
        assert!(lines.eq((1..=20000).map(|n| format!("{rank}-{n}-{rank}"))));
    }
}

#[test]
fn output_and_error_keep_their_order_when_they_lead_to_one_place() {
    let outcome = run(&mut shell("$0 run -n 1 sh -c 'echo 1; echo 2 >&2; echo 3; exit 4' 2>&1"));
    assert_eq!(outcome.all(), (4, "1\n2\n3\nrma: rank 0 exited with status 4\n", ""));
}

#[test]
fn binary_input_goes_to_rank_0_alone_and_comes_out_unchanged() {
    assert_eq!(run(&mut shell("$0 run -n 3 cat <$0 | cmp - $0")).all(), (0, "", ""));
}

#[test]
fn a_prompt_appears_before_its_line_ends() {
    let (reader, writer) = io::pipe().unwrap();
    let _job = Running::start(ranks("-n 1", "printf 'name? '; exec sleep 1000").stdout(writer));
    eventually("the prompt appears", || ioctl_fionread(&reader).unwrap() == 6);
}

#[test]
fn a_closed_pipe_ends_the_job_quietly() {
    let outcome = run(&mut shell("{ $0 run -n 2 --keep-going yes; echo $? >&2; } | head -1"));
    assert_eq!(outcome.all(), (0, "y\n", "141\n"));
}

#[test]
fn lost_output_is_an_error() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let outcome = run(rma("run -n 2 echo hi").stdout(full));
    assert!(outcome.status == Some(1) && outcome.stderr.contains("No space"), "{outcome:?}");
}

#[test]
fn a_reader_that_never_reads_does_not_keep_the_job_alive() {
    let (reader, writer) = io::pipe().unwrap();
    let job = Running::start(ranks("-n 2", "exec yes").stdout(writer));
    eventually("output waits", || ioctl_fionread(&reader).unwrap() > 0);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().signal, Some(Signal::TERM));
}

#[test]
fn rank_0_reads_from_the_controlling_terminal() {
    let (mut keyboard, terminal) = pseudo_terminal();
    let script = "echo $$; [ $RMA_RANK = 0 ] && cat && echo end; exec sleep 1000";
    let mut command = piped("setsid");
    command.args(["--ctty", RMA, "run", "-n2", "sh", "-c", script]).stdin(Stdio::from(terminal));
    let job = Running::start(&mut command);
    let pids = job.pids(2);
    keyboard.write_all(b"hello\n\x04").unwrap();
    assert_eq!([job.line(), job.line()], ["hello", "end"]);
    let sleeps = |pid: &rustix::process::Pid| {
        std::fs::read_to_string(format!("/proc/{}/comm", pid.as_raw_nonzero())).unwrap()
            == "sleep\n"
    };
    eventually("the shells are replaced", || pids.iter().all(sleeps));
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(job.finish().death(), (Some(Signal::INT), "rma: the job was ended by SIGINT\n"));
    await_death(&pids);
}
