//! Tests that start their own executable as the ranks of a job.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, process, thread};

use rma_launch::{Job, Member, Notice};
use rustix::event::{PollFd, PollFlags, poll};

/// A test that runs `$rank` in every rank of `$runs` jobs, each of which must end with `$status`.
macro_rules! job_test {
    ($name:ident, ranks: $ranks:expr, runs: $runs:expr, status: $status:expr, $rank:expr) => {
        #[test]
        fn $name() {
            if rma_launch::Member::is_launched() {
                let rank: fn() = $rank;
                rank();
                std::process::exit(0);
            }
            for _ in 0..$runs {
                assert_eq!(common::run(stringify!($name), $ranks), $status);
            }
        }
    };
    ($name:ident, ranks: $ranks:expr, $rank:expr) => {
        job_test!($name, ranks: $ranks, runs: 1, status: 0, $rank);
    };
}

pub fn run(test: &'static str, ranks: u32) -> u8 {
    // A child that another test has forked would hold a copy of a rank's lifeline until it execs,
    // and so delay the news of that rank's death.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _alone = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let (_running, watchdog) = mpsc::channel::<()>();
    thread::spawn(move || {
        if watchdog.recv_timeout(Duration::from_secs(120)) == Err(RecvTimeoutError::Timeout) {
            eprintln!("{test} hangs");
            process::abort();
        }
    });
    // Through a shell, to drop the test harness's banner. Keeping going takes the clock out of it.
    Job::new("sh", ranks)
        .args(["-c", r#"exec "$0" --exact --nocapture "$1" >/dev/null"#])
        .args([env::current_exe().unwrap().into_os_string(), test.into()])
        .keep_going(true)
        .run()
        .unwrap()
        .status()
}

pub fn join() -> Member {
    Member::from_env().unwrap().unwrap()
}

pub fn next_notice(member: &Member) -> Notice {
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(member, PollFlags::IN)], None)).unwrap();
    member.poll_notice().unwrap()
}
