//! One rank of the `cluster` tests. It prints `rank R of N`, once every value has checked out.
//!
//! With the argument `die` or `vanish`, rank 1 exits with status 3 or 0 and does not finalize.
//! With `parent`, each rank runs this program as its child, which must be refused.

use std::process::{Command, ExitCode, exit};
use std::time::Duration;
use std::{env, fs, thread};

use rma_pmi::{Client, PmiError};

const ROUNDS: [(&str, usize); 4] =
    [("first", 40), ("empty", 0), ("longest", 1024), ("late-one", 500)];

fn value(rank: u32, len: usize) -> Vec<u8> {
    (0..len).map(|index| (index + len) as u8 ^ rank as u8).collect()
}

fn assert_child_is_refused() {
    let child = Command::new(env::current_exe().unwrap()).output().unwrap();
    let error = String::from_utf8_lossy(&child.stderr);
    assert!(!child.status.success() && error.contains("children of a rank"), "{child:?}");
}

/// PMIx starts threads of its own.
fn assert_other_threads_block_signals() {
    for task in fs::read_dir("/proc/self/task").unwrap().flatten() {
        let status = fs::read_to_string(task.path().join("status")).unwrap_or_default();
        let is_main = task.file_name() == *std::process::id().to_string();
        let is_ending = status.contains("Threads:\t0");
        assert!(is_main || is_ending || !status.contains("SigBlk:\t0000000000000000"), "{status}");
    }
}

fn run() -> Result<String, PmiError> {
    let Some(client) = Client::from_env()? else { return Ok("alone".into()) };
    assert_eq!(Client::from_env().unwrap_err(), PmiError::JoinedTwice);
    assert_other_threads_block_signals();
    let (rank, size) = (client.rank(), client.size());
    client.barrier()?;
    match env::args().nth(1).as_deref() {
        Some("die") if rank == 1 => exit(3),
        Some("vanish") if rank == 1 => exit(0),
        Some("parent") => assert_child_is_refused(),
        _ => {}
    }
    let check =
        |peer, (key, len)| client.get(peer, key).map(|got| assert_eq!(got, value(peer, len)));
    for (key, len) in ROUNDS {
        // A barrier that does not wait then leaves a reader with nothing to get.
        if rank == 0 {
            thread::sleep(Duration::from_millis(20));
        }
        client.put(key, &value(rank, len))?;
        client.barrier()?;
        // Leaves a copy in the launcher's caches that lacks the later keys.
        check((rank + 1) % size, (key, len))?;
    }
    client.barrier()?;
    // The others finalize at once. The pause only makes it likely that they are gone by the gets.
    if rank == 0 {
        thread::sleep(Duration::from_millis(100));
        thread::scope(|scope| {
            let threads = ROUNDS.map(|round| {
                scope.spawn(move || (0..size).try_for_each(|peer| check(peer, round)))
            });
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
    }
    Ok(format!("rank {rank} of {size}"))
}

fn main() -> ExitCode {
    // One write each, so that the lines of several ranks do not mix.
    match run().map(|report| report + "\n").map_err(|error| format!("{error}\n")) {
        Ok(report) => print!("{report}"),
        Err(error) => {
            eprint!("{error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
