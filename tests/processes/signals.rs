//! The library's threads, and those that libfabric starts for it, leave signals to the program.

use std::fs;
use std::time::Duration;

use futures::executor::block_on;
use rma_async::{Endpoint, World};

use crate::support::processes::{Processes, alone_async};
use crate::support::{ON_FABRIC, pair};

/// The signals that a thread blocks, as bits from 1 up. `None` if it has ended.
fn blocked_by(thread: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{thread}/status")).ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:"))?;
    // One that is ending has no mask to show.
    u64::from_str_radix(mask.trim(), 16).ok().filter(|_| !status.contains("Threads:\t0"))
}

fn threads() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    tasks.map(|task| task.unwrap().file_name().into_string().unwrap()).collect()
}

/// Checks the threads that have started since `before`, of which there are `least` or more.
#[track_caller]
fn assert_deaf(before: &[String], least: usize) {
    let new = threads().into_iter().filter(|thread| !before.contains(thread));
    let masks: Vec<_> = new.filter_map(|thread| blocked_by(&thread)).collect();
    assert!(masks.len() >= least, "{masks:x?}");
    let signals = [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGCHLD, libc::SIGRTMAX()];
    for signal in signals {
        assert!(masks.iter().all(|mask| mask >> (signal - 1) & 1 == 1), "{signal} in {masks:x?}");
    }
    assert_eq!(blocked_by("thread-self"), Some(0), "the caller's mask has changed");
}

#[test]
fn the_threads_of_a_job_block_signals() {
    let outcome = Processes::ranks(2).env("RMA_STALL_WARN", "1h").run(|| {
        let before = threads();
        let world = block_on(World::init()).unwrap();
        block_on(world.barrier()).unwrap();
        assert_deaf(&before, 2);
        block_on(world.close()).unwrap();
    });
    outcome.succeeds();
}

#[test]
fn the_threads_that_listen_and_connect_block_signals() {
    alone_async(async {
        let before = threads();
        let endpoint = Endpoint::builder().peer_timeout(Duration::from_secs(3600)).endpoint()?;
        let _listener = endpoint.listen("127.0.0.1:0")?;
        let mute = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("rma://{}/{:032x}", mute.local_addr().unwrap(), 7);
        let _connecting = endpoint.connect(&address.parse()?);
        assert_deaf(&before, 3);
        Ok(())
    });
}

/// Such a world opens libfabric on the caller's thread, and rxm then starts a thread for each endpoint.
#[test]
fn the_threads_of_a_local_world_and_of_its_provider_block_signals() {
    let one = Processes::one().env("FI_OFI_RXM_DATA_AUTO_PROGRESS", 1);
    let outcome = one.env("RMA_PROVIDER", "tcp;ofi_rxm").run(|| {
        let before = threads();
        let _worlds = pair(World::builder());
        assert_deaf(&before, if ON_FABRIC { 4 } else { 2 });
    });
    outcome.succeeds();
}

#[test]
fn the_ranks_of_init_or_spawn_start_with_no_signal_blocked() {
    let outcome = Processes::one().run(|| {
        let world = block_on(World::init_or_spawn(2)).unwrap();
        assert_eq!(blocked_by("thread-self"), Some(0));
        block_on(world.close()).unwrap();
    });
    outcome.ends(0, 2);
}
