//! A limit on memory is an error at the call that names it, and never a signal.

use rma_async::{ErrorKind, Result, World};
use rustix::process::Resource;

use crate::support::kernel::Limit;
use crate::support::processes::{Processes, job};
use crate::support::{MIB, ON_NETWORK, assert_fails, other, procfs};

pub async fn use_peer(world: &World, rank: usize) -> Result<()> {
    let theirs = world.peer(rank)?.alloc::<u8>(MIB).await?;
    theirs.put(0, world.buf(MIB)?).await?;
    Ok(())
}

#[test]
fn running_out_of_address_space_names_the_limit_and_the_world_goes_on() {
    const LARGE: usize = 160 * MIB;
    job(2, async |world| {
        let peer = other(&world);
        use_peer(&world, peer.rank()).await?;
        world.barrier().await?;
        let room = || Limit::set(Resource::As, procfs::memory("VmSize") + LARGE / 2);
        let _limit = (world.rank() == 0).then(room);
        world.barrier().await?;
        if world.rank() == 0 {
            assert_fails(world.buf::<u8>(LARGE), ErrorKind::Limit, "ulimit -v");
        }
        // One cannot make the memory, and the other cannot map it.
        match peer.alloc::<u8>(LARGE).await {
            unmapped if ON_NETWORK && world.rank() == 0 => drop(unmapped?),
            outcome => assert_fails(outcome, ErrorKind::Limit, "ulimit -v"),
        }
        world.barrier().await?;
        use_peer(&world, peer.rank()).await?;
        world.close().await
    });
}

#[test]
fn a_limit_on_file_size_is_an_error_and_not_a_signal() {
    job(1, async |world| {
        let _limit = Limit::set(Resource::Fsize, 32 * MIB);
        assert_fails(world.buf::<u8>(64 * MIB), ErrorKind::Limit, "ulimit -f");
        world.close().await
    });
}

#[test]
fn the_heap_limit_is_named_at_both_ends_and_all_within_it_can_be_used() {
    let outcome = Processes::ranks(2).env("RMA_HEAP_LIMIT", "8MiB").join(async |world| {
        let peer = other(&world);
        assert_fails(world.buf::<u8>(9 * MIB), ErrorKind::OutOfMemory, "RMA_HEAP_LIMIT");
        world.buf::<u8>(8 * MIB)?.fill(1);
        world.barrier().await?;
        assert_fails(peer.alloc::<u8>(9 * MIB).await, ErrorKind::OutOfMemory, "RMA_HEAP_LIMIT");
        use_peer(&world, peer.rank()).await?;
        world.close().await
    });
    outcome.succeeds();
}
