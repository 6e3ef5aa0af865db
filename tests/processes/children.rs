//! Nothing of a rank lives on in its children.

use std::process::{Command, Stdio};

use crate::leftovers::use_memory;
use crate::support::kernel::{KILLED, die};
use crate::support::processes::{Processes, as_rank};
use crate::support::{assert_lost, other, procfs, settles_at};

#[test]
fn a_child_holds_none_of_our_files_so_its_parents_death_is_seen() {
    let outcome = Processes::ranks(2).keep_going().run(|| {
        let before = procfs::open_files("self");
        as_rank(async |world| {
            let (peer, ours) = (other(&world), use_memory(&world, &before).await?);
            if world.rank() == 1 {
                let mut sleep = Command::new("sleep");
                let child = sleep.arg("100").stdout(Stdio::null()).stderr(Stdio::null()).spawn();
                let child = child.unwrap().id();
                settles_at(None, || {
                    procfs::open_files(child).into_iter().find(|f| ours.contains(f))
                });
                peer.send_value(1, child).await?;
                die();
            }
            let child = peer.recv_value(1).await?;
            assert_lost(peer.closed().await, 1);
            assert!(!procfs::has_ended(child));
            Ok(())
        });
    });
    outcome.ends(KILLED, 1);
    settles_at(Vec::new(), || outcome.survivors());
}
