//! The rank that fails first decides the job's status, however fast its victims exit.

use std::process::exit;

use rma_async::World;

use crate::support::cases;
use crate::support::kernel::{KILLED, die};
use crate::support::processes::Processes;

const CULPRIT: usize = 2;

fn is_blamed(fail: fn(World), status: i32) {
    for _ in 0..10 {
        let outcome = Processes::ranks(4).keep_going().join(async |world| {
            world.barrier().await?;
            if world.rank() == CULPRIT {
                fail(world);
                unreachable!("it has failed");
            }
            world.peer(CULPRIT)?.closed().await.unwrap_err();
            exit(9)
        });
        outcome.ends(status, 0);
        outcome.says("rank 2 failed first");
    }
}

fn exit_late() -> ! {
    std::thread::sleep(std::time::Duration::from_millis(30));
    exit(3)
}

cases! { is_blamed:
    a_rank_that_exits_is_blamed(|_world| exit(3), 3);
    a_rank_that_is_killed_is_blamed(|_world| die(), KILLED);
    a_rank_that_panics_is_blamed(|_world| panic!("on purpose"), 101);
    a_rank_that_drops_its_world_and_exits_last_is_blamed(|world| { drop(world); exit_late() }, 3);
    a_rank_that_aborts_its_world_and_exits_last_is_blamed(|world| { world.abort(); exit_late() }, 3);
}
