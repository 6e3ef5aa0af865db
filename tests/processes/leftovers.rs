//! Nothing of a job outlives it.

use std::process::Command;

use rma_async::{Result, World};
use rustix::process::{getppid, setsid};

use crate::support::kernel::{KILLED, die, kill};
use crate::support::processes::{Processes, as_rank, number_from_env};
use crate::support::{MIB, PATIENCE, cases, other, procfs, settles_at};

/// Gives the files that this process has opened for its world since it had only `before`.
pub async fn use_memory(world: &World, before: &[String]) -> Result<Vec<String>> {
    let theirs = other(world).alloc::<u8>(MIB).await?;
    theirs.put(0, world.buf(MIB)?).await?;
    world.barrier().await?;
    let is_new = |file: &String| !before.contains(file) && !file.starts_with("/proc/");
    Ok(procfs::open_files("self").into_iter().filter(is_new).collect())
}

fn leaves_nothing(prepare: fn()) {
    let outcome = Processes::ranks(2).run(|| {
        let before = procfs::open_files("self");
        prepare();
        as_rank(async |world| {
            // What has no name cannot be left behind.
            for file in use_memory(&world, &before).await? {
                assert!(!file.starts_with('/') || file.starts_with("/memfd:"), "{file}");
            }
            assert!(procfs::shared_mappings().iter().all(|mapping| mapping.contains("/memfd:")));
            world.barrier().await?;
            if world.rank() == 0 {
                kill(getppid().unwrap().as_raw_nonzero().get() as u32);
            }
            std::thread::sleep(PATIENCE);
            Ok(())
        });
    });
    outcome.ends(KILLED, 0);
    settles_at(Vec::new(), || outcome.survivors());
}

/// Has rank 1 run as a grandchild of the launcher in a session of its own, where no signal that
/// the launcher arranges can reach it.
fn escape() {
    if number_from_env("RMA_RANK") != 1 {
        return;
    }
    if std::env::var_os("IS_WRAPPED").is_some() {
        setsid().unwrap();
    } else {
        let mut again = Command::new(std::env::current_exe().unwrap());
        let status = again.args(std::env::args_os().skip(1)).env("IS_WRAPPED", "1").status();
        panic!("the wrapper outlived its rank: {status:?}");
    }
}

cases! { leaves_nothing:
    killing_the_launcher_leaves_no_file_and_no_process(|| ());
    killing_the_launcher_ends_a_rank_that_left_its_process_group(escape);
}

#[test]
fn killing_every_rank_leaves_no_process() {
    let outcome = Processes::ranks(3).join(async |world| {
        // It may fail already, because of a rank that has passed it.
        let _ = world.barrier().await;
        die()
    });
    outcome.ends(KILLED, 0);
    settles_at(Vec::new(), || outcome.survivors());
}
