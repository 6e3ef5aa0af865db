//! Joining a job, starting one, and the ways in which that can fail.

use futures::executor::block_on;
use rma_async::{ErrorKind, World};

use crate::support::processes::{Processes, again, alone_async, job, number_from_env};
use crate::support::{assert_fails, cases};

#[test]
fn a_process_with_no_launcher_is_a_world_of_one() {
    alone_async(async {
        let world = World::init().await?;
        assert_eq!((world.rank(), world.size()), (0, 1));
        world.peer(0)?.send_value(1, 7u8).await?;
        assert_eq!(world.recv::<u8>(1).await?[0], 7);
        world.barrier().await?;
        world.close().await
    });
}

fn init_or_spawn_three(expected: usize) {
    block_on(async {
        let world = World::init_or_spawn(3).await?;
        assert_eq!((world.rank(), world.size()), (number_from_env("RMA_RANK"), expected));
        world.barrier().await?;
        world.close().await
    })
    .unwrap();
}

#[test]
fn init_or_spawn_starts_its_own_ranks_and_returns_only_in_them() {
    Processes::one().run(|| init_or_spawn_three(3)).ends(0, 3);
}

#[test]
fn init_or_spawn_under_a_launcher_joins_that_job() {
    Processes::ranks(2).run(|| init_or_spawn_three(2)).succeeds();
}

#[test]
fn init_or_spawn_exits_with_the_status_of_a_rank_that_fails() {
    let outcome = Processes::one().run(|| {
        let world = block_on(World::init_or_spawn(2)).unwrap();
        std::process::exit(5 * world.rank() as i32);
    });
    outcome.ends(5, 0);
    outcome.says("rank 1 exited with status 5");
}

fn is_refused(name: &'static str, value: &str, kind: ErrorKind, remedy: &str) {
    let outcome = Processes::one().env(name, value).run(|| {
        for words in [name, remedy] {
            assert_fails(block_on(World::init()), kind, words);
            assert_fails(block_on(World::init_or_spawn(2)), kind, words);
        }
    });
    outcome.succeeds();
}

cases! { is_refused:
    a_bad_mode_lists_the_right_ones("RMA_PROGRESS_MODE", "fast", ErrorKind::InvalidInput, "adaptive, poll, interrupt");
    a_bad_size_shows_a_right_one("RMA_HEAP_LIMIT", "lots", ErrorKind::InvalidInput, "512MiB");
    a_made_up_launcher_is_refused("RMA_LAUNCHER", "yes", ErrorKind::Bootstrap, "unset it");
    a_pmi_launcher_is_refused("PMI_SIZE", "4", ErrorKind::Bootstrap, "rma run -n 4");
    open_mpis_launcher_is_refused("OMPI_COMM_WORLD_SIZE", "4", ErrorKind::Bootstrap, "rma run -n 4");
    slurms_launcher_is_refused("SLURM_STEP_NUM_TASKS", "4", ErrorKind::Bootstrap, "rma run -n 4");
}

#[test]
fn a_misspelt_variable_is_pointed_out_once_and_fails_nothing() {
    let outcome = Processes::one().env("RMA_HEAPLIMIT", "1M").run(|| {
        drop((block_on(World::init()).unwrap(), World::local(2).unwrap()));
    });
    outcome.succeeds();
    assert_eq!(outcome.output().matches("the nearest is RMA_HEAP_LIMIT").count(), 1);
}

fn has_its_child_refused(join: fn() -> World) {
    let outcome = Processes::ranks(2).run(|| {
        if std::env::var_os("IS_CHILD").is_some() {
            let joined = block_on(World::init_or_spawn(2));
            return assert_fails(joined, ErrorKind::Bootstrap, "children of a rank");
        }
        let world = join();
        assert!(again().env("IS_CHILD", "1").status().unwrap().success());
        block_on(world.barrier()).unwrap();
        block_on(world.close()).unwrap();
    });
    outcome.ends(0, 4);
}

cases! { has_its_child_refused:
    the_child_of_a_rank_is_refused(|| block_on(World::init()).unwrap());
    the_child_of_a_rank_that_has_joined_by_allgather_is_refused(|| {
        let alone = World::builder().init_with_allgather(0, 1, |ours, all| {
            all.copy_from_slice(ours);
            Ok(())
        });
        alone.unwrap()
    });
}

/// Rank 1 runs `instead` and exits with success.
fn is_named_by_the_others(instead: fn()) {
    let outcome = Processes::ranks(3).run(|| match number_from_env("RMA_RANK") {
        1 => instead(),
        _ => assert_fails(block_on(World::init()), ErrorKind::Bootstrap, "rank 1 left the job"),
    });
    outcome.succeeds();
}

cases! { is_named_by_the_others:
    a_rank_that_exits_before_joining_is_named_by_the_others(|| ());
    a_rank_that_fails_half_way_through_joining_is_named_by_the_others(|| {
        let world = World::builder().transport(rma_async::Transport::Fabric).init();
        assert_fails(block_on(world), ErrorKind::InvalidInput, "must agree");
    });
}

#[test]
fn joining_twice_is_an_error_that_leaves_the_first_world_working() {
    job(2, async |world| {
        assert_fails(World::init().await, ErrorKind::Bootstrap, "already joined");
        world.close().await
    });
}

/// There are more ranks than a lock word has slots.
#[test]
fn sixty_four_ranks_start_exchange_in_a_ring_in_every_mode_and_close() {
    use rma_async::window::{Fence, Locks, Pscw, Window};
    crate::support::processes::job(64, async |world| {
        let (rank, size) = (world.rank(), world.size());
        let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
        let epoch = Window::<usize, Fence>::allocate(&world, 1).await?.fence().await?;
        drop(epoch.target(right).await?.put_value(0, rank));
        assert_eq!(*epoch.end().await?, [left]);

        let exposure = Window::<usize, Pscw>::allocate(&world, 1).await?.post([right]).await?;
        let access = exposure.start([left]).await?;
        drop(access.target(left).await?.put_value(0, rank));
        access.complete().await?;
        assert_eq!(*exposure.wait().await?, [right]);

        let counters = Window::<usize, Locks>::allocate(&world, 1).await?;
        for target in [right, 0, 0, 0] {
            let counter = counters.lock(target).await?;
            drop(counter.put_value(0, counter.get_value(0).await? + 1));
        }
        assert_eq!(*counters.free().await?, [if rank == 0 { 1 + 3 * size } else { 1 }]);
        world.close().await
    });
}
