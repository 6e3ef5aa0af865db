//! A limit on files is an error that names it: never a signal, a hang or a spin.

use futures::future::try_join_all;
use rma_async::{Result, World};
use rustix::process::Resource;

use crate::memory_limits::use_peer;
use crate::support::kernel::{Limit, assert_sleeps, leave_room_for_files};
use crate::support::processes::{Processes, alone, number_from_env};
use crate::support::{cases, procfs, settles_at};

/// Tells whether it succeeded.
#[track_caller]
fn succeeds_or_names<T>(result: Result<T>, limit: &str) -> bool {
    result.inspect_err(|error| assert!(error.to_string().contains(limit), "{error:?}")).is_ok()
}

#[test]
fn running_out_of_files_while_making_a_world_names_the_limit() {
    alone(|| {
        let before = procfs::Holdings::now();
        let fits = |&room: &usize| {
            settles_at(before, procfs::Holdings::now);
            let _limit = leave_room_for_files(room);
            succeeds_or_names(World::local(2), "ulimit -n")
        };
        assert!((0..64).find(fits).is_some_and(|room| room > 0));
    });
}

#[test]
fn running_out_of_files_while_joining_names_the_limit() {
    for room in 0..14 {
        let outcome = Processes::ranks(1).env("ROOM", room).run(|| {
            let _limit = leave_room_for_files(number_from_env("ROOM"));
            let is_joined =
                succeeds_or_names(futures::executor::block_on(World::init()), "ulimit -n");
            assert!(!is_joined || number_from_env("ROOM") > 2);
        });
        outcome.succeeds();
    }
}

/// Rank 0 calls on rank 1 for the first time, while `short` has room for only a few more files.
/// Rank 2 keeps them in step, since a barrier would connect them.
fn first_contact_names_the_limit(short: usize) {
    const PLENTY: usize = 9;
    for room in 0..=PLENTY {
        let outcome = Processes::ranks(3).env("ROOM", room).join(async |world| {
            let room = number_from_env("ROOM");
            if world.rank() == 2 {
                return keep_in_step(&world, 4).await;
            }
            step(&world).await?;
            let _limit = (world.rank() == short).then(|| leave_room_for_files(room));
            step(&world).await?;
            if world.rank() == 0 {
                let is_done = succeeds_or_names(use_peer(&world, 1).await, "ulimit -n");
                assert!(if is_done { room > 0 } else { room < PLENTY });
            }
            step(&world).await?;
            if room == 0 {
                // Measuring opens files.
                let _room = Limit::set(Resource::Nofile, 300);
                assert_sleeps().await;
            }
            step(&world).await
        });
        outcome.succeeds();
    }
}

async fn step(world: &World) -> Result<()> {
    world.peer(2)?.send_value(1, 0u8).await?;
    world.peer(2)?.recv_value::<u8>(1).await.map(drop)
}

async fn keep_in_step(world: &World, steps: usize) -> Result<()> {
    let peers = [world.peer(0)?, world.peer(1)?];
    for _ in 0..steps {
        try_join_all(peers.iter().map(|peer| peer.recv_value::<u8>(1))).await?;
        try_join_all(peers.iter().map(|peer| peer.send_value(1, 0u8))).await?;
    }
    Ok(())
}

cases! { first_contact_names_the_limit:
    a_caller_that_is_out_of_files_gets_an_error_that_names_the_limit(0);
    calling_a_rank_that_is_out_of_files_gets_an_error_that_names_the_limit(1);
}
